"""Starts clusters and their nodes.

This module imports little, so a new interpreter can start while its launcher loads the rest.
"""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol

from localray.core import interrupts, system
from localray.protocol import addresses
from localray.transport import directories, discovery, processes, sockets

if TYPE_CHECKING:
    from localray.core.config import Config
    from localray.protocol.messages import Launch
    from localray.protocol.specs import Access, Identity, NodeSpec

_STOP_TIMEOUT = 10
_FORCED_STOP_TIMEOUT = 1

# A forked child must close these sockets, or it would keep their clusters alive.
_lifelines: set[socket.socket] = set()


class Ports(NamedTuple):
    """The TCP sockets that a new process takes over. The launcher opens them, to report errors."""

    control: list[socket.socket]
    node: list[socket.socket]
    jobs: Sequence[socket.socket] = ()


class Interpreter:
    """A new Python process in a session of its own, and a socket to it: the lifeline.

    The lifeline closes however the launcher ends, which tells the new process to end too. A
    parent-death signal would not do, because it fires when the thread that started the child ends.
    """

    def __init__(
        self, role: str, log: BinaryIO, variables: Mapping[str, str], *descriptors: int
    ) -> None:
        ours, theirs = socket.socketpair()
        with interrupts.put_off(undo=self.close), theirs:
            descriptors = (theirs.fileno(), *descriptors)
            command, environment = processes.interpreter(role, *descriptors)
            try:
                self.process = subprocess.Popen(
                    command,
                    env=environment | dict(variables),
                    cwd=system.working_directory(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=descriptors,
                    start_new_session=True,  # Ctrl-C in the terminal is for the driver alone.
                )
            except BaseException:
                ours.close()
                raise
            self.lifeline = ours
            _lifelines.add(ours)

    def send(self, order: Launch) -> None:
        from localray.transport.blocking import BlockingConnection

        BlockingConnection(self.lifeline).send([order])

    def is_running(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.lifeline.close()
        _lifelines.discard(self.lifeline)


class Launcher:
    """A process that this one starts, with a directory and a log of its own.

    It waits for `launch`. Unless `detached`, it lasts until `stop` or the end of this process.
    """

    access: Access
    config: Config

    def __init__(
        self,
        role: str,
        *,
        keep_logs_in: bytes | None = None,
        variables: Mapping[str, str] | None = None,
        ports: Ports | None = None,
        detached: bool = False,
        extra_sockets: Sequence[socket.socket] = (),
    ) -> None:
        """With `ports`, the new process is one that `init()` finds when it is given no address."""
        self.launcher = os.getpid()
        self._ports = ports or Ports([], [])
        listeners = [sock for group in self._ports for sock in group]
        self._note = discovery.STARTED if ports else str(os.getpid())
        self._detached = detached
        self._keep_logs = bool(keep_logs_in)
        self._roots = {directories.socket_root()}
        with interrupts.put_off(undo=lambda: self.stop(force=True)):
            self.port, directory = directories.claim_port(_port_of(listeners))
            self.directory = directory.path
            try:
                self._open_log(keep_logs_in)
                self._start(role, variables or {}, directory.lock, [*listeners, *extra_sockets])
            except BaseException:
                directory.remove()
                raise
            os.close(directory.lock)  # The new process has its own copy.

    def launch(self, config: Config, node: NodeSpec, access: Access) -> None:
        from localray.protocol.messages import Launch

        self.config, self.access = config, access
        discovery.leave_notes(self.directory, access, self._note)
        control, own, jobs = (tuple(sock.fileno() for sock in group) for group in self._ports)
        port = _port_of(self._ports.node) or (0 if isinstance(self, Head) else self.port)
        order = Launch(config, node, access, self.directory, self._detached, control, own, port)
        order.job_listeners = jobs
        self._process.send(self._complete(order))
        for sock in (*self._ports.control, *self._ports.node, *self._ports.jobs):
            sock.close()

    def is_running(self) -> bool:
        return self._process.is_running()

    def wait(self) -> int:
        return self._process.process.wait()

    def last_words(self) -> str:
        """The end of what control and the daemons have written to stderr."""
        log = self._log.fileno()
        return os.pread(log, 4000, max(0, os.fstat(log).st_size - 4000)).decode(errors="replace")

    def stop(self, *, force: bool = False) -> str:
        """End every process and remove every file. Returns the end of their stderr."""
        lifeline = self._process.lifeline
        try:
            lifeline.shutdown(socket.SHUT_WR)
            if self._detached:
                self._process.process.terminate()
            lifeline.settimeout(_FORCED_STOP_TIMEOUT if force else _STOP_TIMEOUT)
            while lifeline.recv(64):  # The process's exit closes the lifeline.
                pass
        except OSError:
            pass  # The process is gone already, or is killed below.
        finally:
            # If this kills control, each daemon notices and ends its own session.
            self._process.close()
            with self._log:
                last_words = self.last_words()
            directories.sweep(*self._roots)
        return last_words

    def _open_log(self, keep_in: bytes | None) -> None:
        self.log_directory = self.directory + b"/logs"
        if keep_in:
            session = f"session_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.port}".encode()
            self.log_directory = os.path.join(keep_in, session, b"logs")
        os.makedirs(self.log_directory, 0o700, exist_ok=True)
        self._log = open(self.log_directory + b"/runtime.log", "a+b")  # noqa: SIM115

    def _start(
        self, role: str, variables: Mapping[str, str], lock: int, given: list[socket.socket]
    ) -> None:
        with ExitStack() as ours:
            if isinstance(self, Head):  # Listening here lets a driver connect while control starts.
                control = sockets.listen(addresses.control_socket(self.directory))
                given = [ours.enter_context(control), *given]
            descriptors = (lock, *(sock.fileno() for sock in given))
            self._process = Interpreter(role, self._log, variables, *descriptors)

    def _complete(self, order: Launch) -> Launch:
        order.node.log_directory, order.node.keep_logs = self.log_directory, self._keep_logs
        self._roots.add(order.node.spill_root)
        return order


class Head(Launcher):
    """A new cluster: control, which forks the first node."""

    def __init__(self, role: str = "head", **options: Any) -> None:
        super().__init__(role, **options)

    @property
    def address(self) -> str:
        return self.access.address

    def found(
        self, config: Config, node: NodeSpec, token: bytes = b"", identity: Identity | None = None
    ) -> None:
        from localray.protocol.specs import Access, Endpoint

        host, address = discovery.this_host(), addresses.address(node.ip, self.port)
        control = Endpoint(b"", host, node.ip, self.port, addresses.control_socket(self.directory))
        access = Access(address, host, node.ip, control, token, config.cutoff, identity=identity)
        self.launch(config, node, access)


class FakeHead(Head):
    """The head of a fake cluster, to which this process adds more nodes on the same host."""

    def __init__(self, *, keep_logs_in: bytes | None, variables: Mapping[str, str]) -> None:
        from localray.cluster.fork_server import NodeForkServer

        self._fork_server = fork_server = NodeForkServer(variables)
        options = {"keep_logs_in": keep_logs_in, "variables": variables}
        with fork_server.theirs, ExitStack() as on_failure:
            on_failure.enter_context(fork_server.socket)
            super().__init__("fake_head", **options, extra_sockets=[fork_server.theirs])
            on_failure.pop_all()
        _lifelines.add(fork_server.socket)

    def start_node(self, node: NodeSpec, variables: Mapping[str, str]) -> AddedNode:
        """Start a node's daemon, which lasts no longer than control."""
        from localray.protocol.messages import Launch

        order = self._complete(Launch(self.config, node, self.access))
        if system.CAN_FORK_WORKERS and self._fork_server.suits(variables):
            return self._fork_server.fork(order)
        interpreter = Interpreter("node", self._log, variables)
        interpreter.send(order)
        return interpreter

    def stop(self, *, force: bool = False) -> str:
        _lifelines.discard(self._fork_server.socket)
        self._fork_server.close()
        return super().stop(force=force)


class AddedNode(Protocol):
    def is_running(self) -> bool: ...
    def close(self) -> None: ...


def _port_of(listeners: list[socket.socket]) -> int:
    return listeners[0].getsockname()[1] if listeners else 0


def _drop_lifelines() -> None:
    while _lifelines:
        _lifelines.pop().close()


os.register_at_fork(after_in_child=_drop_lifelines)
