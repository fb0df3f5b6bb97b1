"""A private runtime whose control and daemon each have a thread, where they would a process."""

from __future__ import annotations

import gc
import os
import socket
import threading
from collections.abc import Callable
from contextlib import closing

from localray.client import current
from localray.client.client import Client
from localray.client.console import logger
from localray.control.server import ControlServer
from localray.core.config import Config
from localray.local import inheritance
from localray.local.workers import Threads
from localray.node.daemon import Daemon
from localray.protocol import addresses
from localray.protocol.messages import Launch
from localray.protocol.specs import Access, Endpoint, NodeSpec
from localray.shipping import same_code
from localray.transport import directories, discovery, sockets

_PATIENCE = 2.0  # Seconds, with workers that are in calls which an exception cannot end.


class LocalRuntime:
    """It is started and stopped as a `Head` is."""

    access: Access

    def __init__(self) -> None:
        self._port, self._directory = directories.claim_port()
        self._workers = Threads()
        self._control: ControlServer | None = None
        self._daemon: Daemon | None = None
        self._threads: list[threading.Thread] = []

    def found(self, config: Config, node: NodeSpec) -> None:
        path, host = self._directory.path, discovery.this_host()
        control = Endpoint(b"", host, node.ip, self._port, addresses.control_socket(path))
        address = addresses.address(node.ip, self._port)
        self.access = Access(address, host, node.ip, control, b"", config.cutoff)
        discovery.leave_notes(path, self.access, str(os.getpid()))
        node.log_directory = path + b"/logs"
        os.mkdir(node.log_directory)
        launch = Launch(config, node, self.access, path)

        inheritance.begin()
        self._control = ControlServer(launch)
        self._start("control", self._run_control, self._control, sockets.listen(control.path))
        self._daemon = Daemon(launch, None, self._workers.serve)
        self._start("daemon", self._run_daemon, self._daemon)

    def enter(self, driver: Client) -> None:
        driver.serializer.modules.set_shares_process(True)
        current.neighbours[driver.objects] = driver

    def stop(self, *, force: bool = False) -> str:
        stuck = self._workers.end_all(_PATIENCE)  # First, or their tasks would see the rest go.
        if self._control:
            self._control.stop()
        if self._daemon:
            self._daemon.stop()
        for thread in self._threads:
            thread.join()
        self._directory.remove()
        if stuck:
            logger.warning(
                f"The threads of {', '.join(stuck)} are still running. In local_mode nothing can "
                "end a sleep, a wait on a lock or a native call, so they last until that returns."
            )
        current.neighbours.clear()
        same_code.forget()
        inheritance.end()
        gc.collect()  # A task's array that is in a cycle would keep the arena open.
        return ""  # Their last words went to our own stderr.

    def _start(self, name: str, target: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=target, args=args, name=f"localray-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _run_control(self, control: ControlServer, listener: socket.socket) -> None:
        with listener, closing(control):
            control.serve(listener)

    def _run_daemon(self, daemon: Daemon) -> None:
        assert self._control
        try:
            with closing(daemon):
                daemon.serve()
        finally:
            self._control.stop()  # No other node will come. Workers end when they lose it.
