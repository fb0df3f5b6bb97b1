"""Starts clusters and their nodes.

It imports little, so that a new interpreter can be starting while its launcher loads the rest.
"""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, BinaryIO

from localray.cluster import directories, discovery, processes
from localray.core import system
from localray.rpc import sockets
from localray.rpc.sockets import LOCAL_IP

if TYPE_CHECKING:
    from localray.core.config import Config
    from localray.rpc.specs import NodeSpec

_STOP_TIMEOUT = 10
_FORCED_STOP_TIMEOUT = 1

# A forked child must drop their lifelines, or it would keep their clusters alive.
_interpreters: set[Interpreter] = set()


class Interpreter:
    """A new Python process in a session of its own, and a socket to it: the lifeline.

    That closes however this process ends. Unlike a parent-death signal, it does not care which
    thread made it.
    """

    def __init__(
        self, role: str, log: BinaryIO, variables: Mapping[str, str], *descriptors: int
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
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
        _interpreters.add(self)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.lifeline.close()
        _interpreters.discard(self)


class Head:
    """A cluster that this process starts: control, which forks the first node.

    It waits for `launch`. Unless `detached`, it lasts until `stop` or the end of this process.
    """

    config: Config

    def __init__(
        self,
        *,
        keep_logs_in: bytes | None = None,
        variables: Mapping[str, str] | None = None,
        port: int | None = None,
        is_public: bool = False,
        detached: bool = False,
    ) -> None:
        """A public cluster is the one that `init()` joins when it is given no address."""
        self.launcher = os.getpid()
        self.port, directory = directories.claim_port(port)
        self.address = f"{LOCAL_IP}:{self.port}"
        self.directory = directory.path
        self.log_directory = directory.path + b"/logs"
        self._detached = detached
        self._keep_logs = bool(keep_logs_in)
        self._roots = {directories.socket_root()}
        if keep_logs_in:
            session = f"session_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.port}".encode()
            self.log_directory = os.path.join(keep_logs_in, session, b"logs")
        try:
            os.makedirs(self.log_directory, 0o700)
            self._log = open(self.log_directory + b"/runtime.log", "a+b")  # noqa: SIM115
            # Listening here lets a driver connect while the interpreter is still starting.
            with sockets.listen(sockets.control_socket(directory.path)) as listener:
                descriptors = (listener.fileno(), directory.lock)
                self._control = Interpreter("head", self._log, variables or {}, *descriptors)
            discovery.leave_note(
                directory.path, discovery.STARTED if is_public else str(os.getpid())
            )
        except BaseException:
            directory.remove()
            raise
        os.close(directory.lock)  # Control has its own copy.

    def launch(self, config: Config, node: NodeSpec) -> None:
        self.config = config
        self._launch(self._control, node, self._detached)

    def start_node(self, node: NodeSpec, variables: Mapping[str, str]) -> Interpreter:
        """The new process is the node's daemon. It lasts no longer than control."""
        interpreter = Interpreter("node", self._log, variables)
        self._launch(interpreter, node, detached=False)
        return interpreter

    def is_running(self) -> bool:
        return self._control.process.poll() is None

    def wait(self) -> int:
        return self._control.process.wait()

    def last_words(self) -> str:
        """The end of what control and the daemons have written to stderr."""
        log = self._log.fileno()
        return os.pread(log, 4000, max(0, os.fstat(log).st_size - 4000)).decode(errors="replace")

    def stop(self, *, force: bool = False) -> str:
        """End every process and remove every file. Returns their last words."""
        lifeline = self._control.lifeline
        try:
            lifeline.shutdown(socket.SHUT_WR)
            if self._detached:
                self._control.process.terminate()
            lifeline.settimeout(_FORCED_STOP_TIMEOUT if force else _STOP_TIMEOUT)
            while lifeline.recv(64):  # Control's exit closes its end.
                pass
        except OSError:
            pass  # Already gone.
        finally:
            self._control.close()  # If it had not ended, each daemon now ends its own session.
            with self._log:
                last_words = self.last_words()
            directories.sweep(*self._roots)
        return last_words

    def _launch(self, interpreter: Interpreter, node: NodeSpec, detached: bool) -> None:
        from localray.rpc.blocking import BlockingConnection
        from localray.rpc.messages import Launch

        node.log_directory, node.keep_logs = self.log_directory, self._keep_logs
        self._roots.add(node.spill_root)
        order = Launch(self.config, node, self.port, self.directory, detached)
        BlockingConnection(interpreter.lifeline).send([order])


def _drop_lifelines() -> None:
    while _interpreters:
        _interpreters.pop().lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)
