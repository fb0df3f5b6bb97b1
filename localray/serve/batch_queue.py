"""Decides when a batch starts, and which of the waiting calls are in it."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from itertools import islice
from typing import Any

from localray.serve.batch_runs import Call, Shape

logger = logging.getLogger("ray.serve")

_Line = dict[Call, float]  # Calls that can share a batch, oldest first, and when each arrived.


@dataclass
class Settings:
    max_batch_size: int
    batch_wait_timeout_s: float
    max_concurrent_batches: int
    batch_size_fn: Callable[[list[Any]], int] | None

    def check_fit(self, item: Any) -> None:
        """Check that the call can fit into a batch.

        This runs in the caller, so that an item which cannot be measured fails only its own call.
        """
        if self.batch_size_fn and (size := self.batch_size_fn([item])) > self.max_batch_size:
            raise RuntimeError(
                f"Size of item is greater than max_batch_size: batch_size_fn gives {size}, and a "
                f"batch holds {self.max_batch_size}. Split the item, or raise max_batch_size."
            )

    def size_of(self, calls: _Line | list[Call]) -> float:
        if not self.batch_size_fn:
            return len(calls)
        try:
            return float(self.batch_size_fn([call.items[0] for call in calls]))
        except Exception:
            logger.exception("batch_size_fn failed, so these items go in separate batches.")
            return math.inf

    def next_batch(self, line: _Line) -> list[Call]:
        """As many of the oldest calls as fit, and at least one."""
        if not self.batch_size_fn:
            return list(islice(line, self.max_batch_size))
        batch: list[Call] = []
        for call in line:
            if batch and self.size_of([*batch, call]) > self.max_batch_size:
                break
            batch.append(call)
        return batch


class BatchQueue:
    """The calls of one function, for one instance and one event loop.

    No task serves the queue, so there is none that an error or a cancel could end.
    """

    def __init__(
        self,
        settings: Settings,
        run: Callable[[list[Any]], Coroutine[Any, Any, None]],
        on_idle: Callable[[], object],
    ) -> None:
        self._settings = settings
        self._run = run
        self._on_idle = on_idle
        self._loop = asyncio.get_running_loop()
        self._lines: dict[Shape, _Line] = {}
        self._running: set[asyncio.Task[None]] = set()
        # Invariant: while calls wait and a batch could start, the timer is set.
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = math.inf

    def add(self, call: Call) -> None:
        self._lines.setdefault(call.shape, {})[call] = self._loop.time()
        # Even with a timeout of zero, the other calls of this turn of the loop get to join.
        self._dispatch(now=-math.inf)

    def discard(self, call: Call) -> None:
        """Does nothing once the call's batch has started."""
        if call in self._lines.get(call.shape, ()):
            self._remove([call])
            self._dispatch(now=-math.inf)

    def _dispatch(self, now: float) -> None:
        settings = self._settings
        while self._has_room():
            ready = [
                line
                for line in self._lines.values()
                if self._deadline_of(line) <= now
                or settings.size_of(line) >= settings.max_batch_size
            ]
            if not ready:
                break
            batch = settings.next_batch(min(ready, key=self._deadline_of))
            self._remove(batch)
            task = self._loop.create_task(self._run(batch))
            self._running.add(task)
            task.add_done_callback(self._on_batch_done)
        lines = self._lines.values() if self._has_room() else ()
        self._set_timer(min(map(self._deadline_of, lines), default=math.inf))
        if not (self._lines or self._running):
            self._on_idle()

    def _has_room(self) -> bool:
        return len(self._running) < self._settings.max_concurrent_batches

    def _deadline_of(self, line: _Line) -> float:
        return next(iter(line.values())) + self._settings.batch_wait_timeout_s

    def _remove(self, calls: list[Call]) -> None:
        line = self._lines[calls[0].shape]
        for call in calls:
            del line[call]
        if not line:
            del self._lines[calls[0].shape]

    def _set_timer(self, deadline: float) -> None:
        if deadline != self._deadline:
            if self._timer:
                self._timer.cancel()
            self._deadline = deadline
            self._timer = (
                self._loop.call_at(deadline, self._on_timer) if deadline < math.inf else None
            )

    def _on_timer(self) -> None:
        # A timer may fire a little before the clock has reached its time.
        now = max(self._loop.time(), self._deadline)
        self._timer, self._deadline = None, math.inf
        self._dispatch(now)

    def _on_batch_done(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        self._dispatch(self._loop.time())
