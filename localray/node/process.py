"""A daemon as a process of its own: its signals, its watch on memory and orphans, and its end."""

from __future__ import annotations

import os
import signal
import socket

from localray.core import system
from localray.node.daemon import Daemon
from localray.node.forking import Forker
from localray.node.orphans import kill_orphans
from localray.protocol.messages import Launch, MemoryPressure, Message, WorkerExited
from localray.transport import directories, processes

_ORPHAN_DELAY = 0.1


class DaemonProcess(Daemon):
    """This process leads the node's session, which holds its templates and workers."""

    def __init__(
        self,
        launch: Launch,
        directory: directories.Directory | None,
        template_pid: int,
        orders: socket.socket,
        descriptors: socket.socket,
    ) -> None:
        system.raise_descriptor_limit()
        super().__init__(
            launch, directory, lambda reactor, report: Forker(reactor, orders, descriptors, report)
        )
        self._template_pid = template_pid
        self._is_orphan_search_due = False
        self._is_low_on_memory = False

    def run(self, lifeline: socket.socket | None) -> None:
        """Serve until control, the template or the lifeline is gone, then end the whole node."""
        reactor = self._reactor
        signal.signal(signal.SIGTERM, lambda *_: reactor.call_soon(self._stop, True))
        status = 1
        try:
            if lifeline:
                reactor.watch(fd := lifeline.fileno(), lambda _: self._on_launcher_gone(fd))
            if self._config.memory_monitor_refresh_ms:
                self._watch_memory()
            self.serve()
            status = int(self._is_cut_off)
        except BaseException:
            import traceback

            traceback.print_exc()  # The exit below would cut the usual report short.
        finally:
            # Kill the workers first, since control may be about to restart their actors elsewhere.
            processes.kill_session(os.getpid(), spare_self=True)
            self._storage.remove_files()
            self._directory.remove()
            self._sweep()
            os._exit(status)

    def _crash(self) -> None:
        os.killpg(0, signal.SIGKILL)

    def _on_launcher_gone(self, lifeline: int) -> None:
        self._reactor.unwatch(lifeline)
        self._stop(graceful=True)

    def _watch_memory(self) -> None:
        # Control holds retries back while the reports come, so they outlast the last worker.
        if self._workers or self._is_low_on_memory:
            with self._troubles.surviving("could not measure its memory"):
                used, limit = system.memory_use()
                self._is_low_on_memory = used > limit * self._config.memory_usage_threshold
                if self._is_low_on_memory:
                    self._control.send(MemoryPressure(used, limit))
        self._reactor.call_later(self._config.memory_monitor_refresh_ms / 1000, self._watch_memory)

    def _on_report(self, message: Message) -> None:
        super()._on_report(message)
        if isinstance(message, WorkerExited) and not self._is_orphan_search_due:
            self._is_orphan_search_due = True  # One search serves a whole wave of exits.
            self._reactor.call_later(_ORPHAN_DELAY, self._search_for_orphans)

    def _search_for_orphans(self) -> None:
        self._is_orphan_search_due = False
        pids = {self._template_pid, *(w.stdout.lines.pid for w in self._workers.values())}
        self._background.submit(self._kill_orphans, {id.hex() for id in self._workers}, pids)

    def _kill_orphans(self, living: set[str], known_pids: set[int]) -> None:
        with self._troubles.surviving("could not end the processes that dead workers have left"):
            kill_orphans(living, known_pids)
