"""The jobs of a pool that no process has yet, in the order that they were added."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from localray.core import locks
from localray.util.pools.jobs import BATCH_BYTES, Job, JobFunction


class _Wakeup:
    """Wakes one thread, now or when it next waits. Unlike a Condition, it suits a finalizer."""

    def __init__(self) -> None:
        self._tokens: SimpleQueue[None] = SimpleQueue()
        self.wait = self._tokens.get

    def send(self) -> None:
        if self._tokens.empty():
            self._tokens.put(None)


class JobQueue:
    """The threads of the processes `take` from it, and one more thread runs `feed`.

    An iterator of jobs runs the user's code and may block. So only the feeder draws from it, and a
    thread with an idle process is always free to take the jobs that another has given back.
    """

    def __init__(self, takers: int) -> None:
        self.is_closed = False
        self.is_drained = False  # A taker has found that there will be no more jobs.
        self._takers = takers
        self._lock = locks.reentrant()  # `close` may come from a finalizer.
        self._ready: deque[Job] = deque()
        self._sources: deque[Iterator[Job]] = deque()  # Their jobs come after the ready ones.
        self._drawing_for: JobFunction | None = None  # Its batch size sets how far to draw ahead.
        self._idle_takers = 0
        self._open_batches = 0  # Takers stay while there is one, since it may be given back.
        self._taker_wakeup, self._feeder_wakeup = _Wakeup(), _Wakeup()

    def add(self, jobs: Sequence[Job] | Iterator[Job]) -> bool:
        """Returns False if the queue is closed."""
        with self._lock:
            if self.is_closed:
                return False
            # The wake-up goes first, so that Ctrl-C cannot leave jobs that nobody knows of.
            if self._sources or isinstance(jobs, Iterator):
                self._feeder_wakeup.send()
                self._sources.append(iter(jobs))
            else:
                self._taker_wakeup.send()
                self._ready.extend(jobs)
            return True

    def close(self) -> None:
        with self._lock:
            self._taker_wakeup.send()
            self._feeder_wakeup.send()
            self.is_closed = True

    def take(self, most: int | None) -> list[Job]:
        """Wait for jobs of one function, and pass them to `settle` later. At the end it is []."""
        with self._lock:
            if self._ready:
                return self._take_batch(most)
            self._idle_takers += 1
            self._wake_feeder()
            if self.is_closed:
                self._taker_wakeup.send()  # This taker may have had the last open batch.
        while True:
            self._taker_wakeup.wait()
            with self._lock:
                if self._ready:
                    self._idle_takers -= 1
                    return self._take_batch(most)
                if self.is_closed and not (self._sources or self._open_batches):
                    self.is_drained = True
                    self._taker_wakeup.send()  # The next taker must learn of it too.
                    return []

    def give_back(self, jobs: Sequence[Job]) -> None:
        """Put jobs that have not started at the front of the queue."""
        if jobs:
            with self._lock:
                self._ready.extendleft(reversed(jobs))
                self._taker_wakeup.send()

    def settle(self, batch: Sequence[Job]) -> None:
        """Note that each job of what `take` returned has ended, or has been given back."""
        if len(batch) > 1:
            with self._lock:
                self._open_batches -= 1

    def feed(self) -> None:
        """Draw jobs from the iterators as they are needed, until the queue is closed and empty."""
        while True:
            with self._lock:
                if self.is_closed and not self._sources:
                    return
                is_needed = bool(self._sources) and len(self._ready) < self._demand()
            if is_needed:
                self._draw()
            else:
                self._feeder_wakeup.wait()

    def _demand(self) -> int:
        """One job for each idle process, and for short jobs enough to fill a batch for each."""
        batch_size = self._drawing_for.batch_size if self._drawing_for else 1
        return self._idle_takers + self._takers * (batch_size - 1)

    def _draw(self) -> None:
        job = next(self._sources[0], None)
        with self._lock:
            if job:
                self._ready.append(job)
            else:
                self._sources.popleft()
            self._drawing_for = job.function if job and job.size < BATCH_BYTES else None
            if self._idle_takers:
                self._taker_wakeup.send()

    def _take_batch(self, most: int | None) -> list[Job]:
        ready = self._ready
        batch = [ready.popleft()]
        function = batch[0].function
        size = min(function.batch_size, most or function.batch_size)
        while len(batch) < size and ready and ready[0].function is function:
            batch.append(ready.popleft())
        if len(batch) > 1:
            self._open_batches += 1
        if ready:
            self._taker_wakeup.send()
        self._wake_feeder()
        return batch

    def _wake_feeder(self) -> None:
        if self._sources:
            self._feeder_wakeup.send()
