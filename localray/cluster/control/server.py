"""The control process: sockets, timers and signals around `Control`, and the final clean-up."""

import os
import signal
import socket

from localray.cluster import directories, processes
from localray.cluster.control.control import Control
from localray.core import system
from localray.core.clock import now
from localray.rpc import sockets
from localray.rpc.connection import Connection, serve
from localray.rpc.messages import Launch, Message
from localray.rpc.reactor import Reactor
from localray.rpc.specs import LOCAL_IP

_TICK = 0.2
_REAP_TIMEOUT = 5


class ControlServer:
    def __init__(self, launch: Launch, directory: directories.Directory, node_pid: int) -> None:
        self._launch = launch
        self._directory = directory
        self._node_pid: int | None = node_pid  # Our child, and the id of its session.
        self._reactor = Reactor()
        address = (f"{LOCAL_IP}:{launch.port}", sockets.control_socket(directory.path))
        self._control = Control(launch.config, now, address)

    def run(self, listener: socket.socket, lifeline: socket.socket) -> None:
        reactor = self._reactor
        system.raise_descriptor_limit()
        signal.signal(signal.SIGTERM, lambda *_: reactor.call_soon(reactor.stop))
        signal.signal(signal.SIGCHLD, lambda *_: reactor.call_soon(self._reap))
        listener.setblocking(False)
        serve(reactor, listener, self._accept)
        reactor.watch(lifeline.fileno(), lambda _: reactor.stop())
        reactor.call_soon(self._reap)
        reactor.call_later(_TICK, self._tick)
        try:
            system.adopt_orphans()
            reactor.run()
        finally:
            self._clean_up()

    def _accept(self, sock: socket.socket) -> None:
        connection = Connection(self._reactor, sock)
        schedule = self._control.schedule

        def greet(hello: Message) -> None:
            session = self._control.greet(connection, hello)
            if session is None:
                connection.close()
                return
            handle, end = session

            def on_message(message: Message) -> None:
                self._reactor.before_sleep(schedule)
                handle(message)

            def on_close() -> None:
                self._reactor.before_sleep(schedule)
                end()

            connection.on_message, connection.on_close = on_message, on_close
            self._reactor.before_sleep(schedule)

        connection.on_message = greet

    def _tick(self) -> None:
        self._control.tick()
        self._control.schedule()
        self._reactor.call_later(_TICK, self._tick)

    def _reap(self) -> None:
        try:
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                if pid == self._node_pid:
                    self._node_pid = None  # From here on, the number may be someone else's.
                    processes.kill_session(pid)
                    directories.sweep(directories.socket_root(), self._launch.node.spill_root)
                    self._reactor.stop()  # Nothing can run any more, and the drivers must know.
        except ChildProcessError:
            return

    def _clean_up(self) -> None:
        if session := self._node_pid:
            processes.kill_session(session)
            deadline = now() + _REAP_TIMEOUT
            while any(system.session_members(session)) and now() < deadline:
                self._reap()
                os.sched_yield()
        self._directory.remove()
        directories.sweep(directories.socket_root(), self._launch.node.spill_root)
