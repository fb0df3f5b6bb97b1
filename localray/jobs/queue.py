"""Decides which waiting job goes next. It does no I/O, and reads no clock.

Jobs take their turn in the order of their numbers. One that needs resources first *books* them,
which may take long. Until it has them, later jobs that need any of the same kinds stay behind it,
so small jobs cannot starve a large one. All other jobs pass it.
"""

from bisect import insort
from collections.abc import Iterable

Kinds = frozenset[str]


class JobQueue:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # Of the active jobs.
        self._kinds: dict[int, Kinds] = {}  # Each job here is in exactly one of the next three.
        self._lanes: dict[Kinds, list[int]] = {}  # Sorted, and never empty.
        self._resting: dict[int, float] = {}  # When each is to be retried.
        self.active: set[int] = set()
        self._booking: set[int] = set()  # The active jobs that do not have their resources yet.

    def __len__(self) -> int:
        return len(self._kinds)

    def add(self, job: int, kinds: Iterable[str]) -> None:
        self._kinds[job] = frozenset(kinds)
        self._line_up(job)

    def take(self, now: float) -> list[int]:
        """The jobs whose turn has come. They are active from now on."""
        for rested in [job for job, due in self._resting.items() if due <= now]:
            del self._resting[rested]
            self._line_up(rested)
        taken = []
        while not self.is_full() and (job := self._next()) is not None:
            self._leave_lane(job)
            self.active.add(job)
            if self._kinds[job]:
                self._booking.add(job)
            taken.append(job)
        return taken

    def on_booked(self, job: int) -> None:
        self._booking.discard(job)

    def rest(self, job: int, until: float) -> None:
        """An active job has failed. It gets its old place in the order back afterwards."""
        self.active.remove(job)
        self._booking.discard(job)
        self._resting[job] = until

    def remove(self, job: int) -> None:
        if job not in self.active and self._resting.pop(job, None) is None:
            self._leave_lane(job)
        self.active.discard(job)
        self._booking.discard(job)
        del self._kinds[job]

    def is_full(self) -> bool:
        return len(self.active) >= self.limit

    def is_in_line(self, job: int) -> bool:
        return job in self._kinds and job not in self.active and job not in self._resting

    def next_retry(self) -> float | None:
        return min(self._resting.values(), default=None)

    def _next(self) -> int | None:
        contested = set().union(*(self._kinds[job] for job in self._booking))
        for job in sorted(lane[0] for lane in self._lanes.values()):
            if contested.isdisjoint(self._kinds[job]):
                return job
            contested |= self._kinds[job]
        return None

    def _line_up(self, job: int) -> None:
        insort(self._lanes.setdefault(self._kinds[job], []), job)

    def _leave_lane(self, job: int) -> None:
        lane = self._lanes[self._kinds[job]]
        lane.remove(job)
        if not lane:
            del self._lanes[self._kinds[job]]
