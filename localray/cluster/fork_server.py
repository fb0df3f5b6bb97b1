"""Forks the nodes of a fake cluster from a process that has loaded their code already.

A fork is much quicker than a new interpreter. But a new interpreter would inherit the launcher's
environment, working directory and import path, so a fork is used only while those are unchanged.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from localray.core import shortages, system
from localray.transport import processes

if TYPE_CHECKING:
    from localray.protocol.messages import Launch
    from localray.transport.blocking import BlockingConnection

_TIMEOUT = 30


def serve(launcher: socket.socket, run_node: Callable[[Launch], object]) -> None:
    """Run the fork server in this process, until the launcher closes the socket."""
    from localray.protocol.messages import Launch, WorkerExited, WorkerStarted
    from localray.transport.blocking import BlockingConnection

    def become_node(launch: Launch) -> None:
        launcher.close()
        os.setsid()
        run_node(launch)

    def fork_or_refuse(child: Callable[[], object], launch: Launch) -> int:
        try:
            return processes.fork(child)
        except OSError as error:
            connection.send([WorkerExited(launch.node.id, f"{shortages.explain(error)}.")])
            return 0

    def fork_node(launch: Launch) -> None:
        """This process exits at once, so control adopts the node, and learns how it ends."""
        if pid := fork_or_refuse(partial(become_node, launch), launch):
            connection.send([WorkerStarted(launch.node.id, pid)])

    connection = BlockingConnection(launcher)
    while isinstance(launch := connection.receive(), Launch):
        if pid := fork_or_refuse(partial(fork_node, launch), launch):
            os.waitpid(pid, 0)


class ForkedNode:
    def __init__(self, pid: int) -> None:
        import psutil

        # The node is not the launcher's child, so its pid may be reused, which psutil detects.
        self._process = psutil.Process(pid)

    def is_running(self) -> bool:
        return self._process.is_running()

    def close(self) -> None:
        import psutil

        with suppress(psutil.Error):
            self._process.kill()


class NodeForkServer:
    """The launcher's connection to the fork server."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.socket, self.theirs = socket.socketpair()
        self._inherited_state = _inherited_state(variables)
        self._connection: BlockingConnection | None = None

    def suits(self, variables: Mapping[str, str]) -> bool:
        return self.socket.fileno() >= 0 and _inherited_state(variables) == self._inherited_state

    def fork(self, launch: Launch) -> ForkedNode:
        import psutil

        from localray.protocol.messages import WorkerExited, WorkerStarted
        from localray.transport.blocking import BlockingConnection

        self._connection = self._connection or BlockingConnection(self.socket)
        self.socket.settimeout(_TIMEOUT)
        self._connection.send([launch])
        while isinstance(answer := self._connection.receive(), WorkerStarted | WorkerExited):
            if answer.worker != launch.node.id:
                continue  # An interrupt has left an older answer.
            if isinstance(answer, WorkerExited):
                raise ChildProcessError(answer.how)
            with suppress(psutil.Error):
                return ForkedNode(answer.pid)
            break
        raise ChildProcessError("Its daemon has exited.")

    def close(self) -> None:
        """Tell the fork server to exit, and wait until it has."""
        with self.socket, suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
            self.socket.settimeout(1)
            while self.socket.recv(4096):
                pass


def _inherited_state(variables: Mapping[str, str]) -> object:
    environment = {**os.environ, **variables}
    environment.pop("PYTEST_CURRENT_TEST", None)  # It differs between a fixture and its test.
    return environment, system.working_directory(), system.import_path()
