"""Find all the processes of an engine, and measure what they use."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

import psutil

MARKER = "BENCHMARK_SESSION"


class Processes:
    """The processes that inherited `environment`, and their descendants.

    Neither test is enough alone: a daemon may be re-parented, and a process that sets its title
    overwrites its visible environment. So a process that was found once is remembered, too.
    """

    def __init__(self, marker: str | None = None) -> None:
        self.environment = {MARKER: marker or uuid.uuid4().hex}
        self._known: set[psutil.Process] = set()

    @classmethod
    def of_this_session(cls) -> Processes:
        """For a workload that measures the engine which runs it."""
        return cls(os.environ[MARKER])

    def find(self) -> set[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process in self._known or self._is_marked(process):
                    self._known.update([process, *process.children(recursive=True)])
        self._known = set(filter(_is_alive, self._known))
        return set(self._known)

    def pss(self) -> float:
        """Bytes of memory, with each shared page divided among those who map it."""
        return sum(_read(self.find(), lambda process: process.memory_full_info().pss).values())

    def cpu_load(self, seconds: float) -> float:
        """How many cores are kept busy, on average, over the next `seconds`."""
        before, start = _read(self.find(), _cpu_seconds), time.monotonic()
        time.sleep(seconds)
        after, end = _read(self.find(), _cpu_seconds), time.monotonic()
        return sum(used - before.get(process, 0) for process, used in after.items()) / (end - start)

    def wait_until_quiet(self, timeout: float) -> None:
        """Let work in the background end, such as starting spare workers or freeing objects."""
        deadline = time.monotonic() + timeout
        while self.cpu_load(seconds=min(0.1, timeout / 5)) > 0.25 and time.monotonic() < deadline:
            pass

    def kill(self) -> None:
        while survivors := self.find():
            for process in survivors:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.01)

    def _is_marked(self, process: psutil.Process) -> bool:
        return process.environ().get(MARKER) == self.environment[MARKER]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _cpu_seconds(process: psutil.Process) -> float:
    # The clock that clock_getcpuclockid(3) returns. psutil counts in ticks of 10 ms, and two of
    # those are a large part of what an idle engine uses.
    return time.clock_gettime(~process.pid << 3 | 2)


def _read(
    processes: set[psutil.Process], figure: Callable[[psutil.Process], float]
) -> dict[psutil.Process, float]:
    figures = {}
    for process in processes:
        try:
            figures[process] = figure(process)
        except (psutil.Error, OSError):
            if _is_alive(process):
                raise
    return figures
