"""Lets the user's threads wait for what a pool's threads bring about."""

from __future__ import annotations

import time
from collections.abc import Callable
from queue import Empty

from localray.core.wake_queue import WakeQueue


class Waiters:
    """A `threading.Condition` without its lock.

    Ctrl-C can leave that lock held, and the thread that brings the next result would then wait for
    it for ever.
    """

    __slots__ = ("_sleepers",)

    def __init__(self) -> None:
        self._sleepers: set[WakeQueue[None]] = set()

    def wait_for(self, condition: Callable[[], object], deadline: float | None) -> bool:
        """Returns False if the condition is still false at the deadline."""
        wakeups: WakeQueue[None] = WakeQueue()
        try:
            self._sleepers.add(wakeups)
            while not condition():
                wakeups.get(None if deadline is None else deadline - time.monotonic())
        except Empty:
            return False
        finally:
            self._sleepers.discard(wakeups)
        return True

    def wake(self) -> None:
        """Call it after each change that may make a condition true."""
        for wakeups in self._sleepers.copy():
            wakeups.put(None)
