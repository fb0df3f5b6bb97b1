"""Control as a process of its own: its signals, its child and the final clean-up."""

from __future__ import annotations

import os
import signal
import socket
import time

from localray.control.job_server import JobServerLink
from localray.control.recent import Recent
from localray.control.server import ControlServer
from localray.core import system
from localray.core.clock import now
from localray.protocol.messages import Launch
from localray.protocol.specs import NodeInfo
from localray.transport import directories, processes

_REAP_TIMEOUT = 5
_EXIT_DELAY = 0.1  # Seconds, at most, between a killed process closing its sockets and its end.
_SPARE_DESCRIPTORS = 4
_TRIM_PERIOD = 10  # Seconds.


class ControlProcess(ControlServer):
    def __init__(self, launch: Launch, directory: directories.Directory, node_pid: int) -> None:
        super().__init__(launch)
        self._directory = directory
        self._node_pid: int | None = node_pid  # The daemon's pid is also its session's id.
        self._exits: Recent[int, int] = Recent(100)  # The status of each child, by its pid.
        self._control.nodes.describe_exit = self._describe_exit
        self._job_server = JobServerLink(self._reactor, launch)
        self._control.call_job_server = self._job_server.call
        # Cleaning up needs descriptors too, and must work when connections have taken them all.
        self._spares = [os.open(os.devnull, os.O_RDONLY) for _ in range(_SPARE_DESCRIPTORS)]

    def run(self, listener: socket.socket, lifeline: socket.socket) -> None:
        reactor = self._reactor
        system.raise_descriptor_limit()
        signal.signal(signal.SIGTERM, lambda *_: self.stop())
        signal.signal(signal.SIGCHLD, lambda *_: reactor.call_soon(self._reap))
        if not self._launch.detached:
            reactor.watch(lifeline.fileno(), lambda _: reactor.stop())
        reactor.call_soon(self._reap)
        reactor.call_later(_TRIM_PERIOD, self._trim)
        try:
            system.adopt_orphans()
            self.serve(listener)
        finally:
            self._clean_up()

    def _trim(self) -> None:
        """Records that last lie between buffers that do not, so the heap would stay at its peak."""
        system.return_freed_memory()
        self._reactor.call_later(_TRIM_PERIOD, self._trim)

    def _reap(self) -> None:
        for pid, status in processes.reap():
            self._on_reaped(pid, status)

    def _on_reaped(self, pid: int, status: int) -> None:
        self._exits.add(pid, status, size=0)
        if pid == self._job_server.pid:
            self._job_server.pid = None
        if pid == self._node_pid:
            self._node_pid = None  # Once it is reaped, another process may get that pid.
            self._free_spares()
            processes.kill_session(pid)
            directories.sweep(directories.socket_root(), self._launch.node.spill_root)
            if not self._control.nodes.all:
                self._reactor.stop()  # The daemon crashed as it started. The launcher says so.

    def _describe_exit(self, node: NodeInfo) -> str:
        """Only a parent learns how a process has ended. This may wait a moment for that."""
        deadline = now() + _EXIT_DELAY
        while node.host == self._access.host:
            if (status := self._exits.get(node.pid)) is not None:
                return processes.describe_exit(status)
            try:
                pid, status = os.waitpid(node.pid, os.WNOHANG)
            except ChildProcessError:
                break
            if pid:
                self._on_reaped(pid, status)
            elif now() > deadline:
                break
            time.sleep(0.001)
        return ""

    def _free_spares(self) -> None:
        while self._spares:
            os.close(self._spares.pop())

    def _clean_up(self) -> None:
        self._free_spares()
        self._job_server.stop()
        for node in self._control.nodes.all.values():
            if node.info.host != self._access.host:
                continue  # A node on another host ends itself when control's socket closes.
            # A frozen node cannot end itself. While its lock is held, the pid is still its own.
            if node.info.pid != self._node_pid and directories.is_in_use(node.info.directory):
                processes.kill_session(node.info.pid)
                directories.wait_until_free(node.info.directory, _REAP_TIMEOUT)
        if session := self._node_pid:
            processes.kill_session(session)
            deadline = now() + _REAP_TIMEOUT
            while any(system.session_members(session)) and now() < deadline:
                self._reap()
                os.sched_yield()
        self._directory.remove()
        directories.sweep(directories.socket_root(), self._launch.node.spill_root)
