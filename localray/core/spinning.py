"""Polls briefly before a thread blocks, unless recent events have come too late for that."""

from collections.abc import Callable
from typing import Any, TypeVar

from localray.core.clock import now

T = TypeVar("T")

_LONGEST_PAUSE = 255  # This many waits in a row may block without polling first.


class Spinner:
    """Waking a sleeping CPU takes longer than a short call, so a quick peer is worth spinning for.

    But the peer may be slow, or may need this very CPU. So each spin that finds nothing doubles the
    number of waits that skip spinning.
    """

    __slots__ = ("_seconds", "_pause", "_paused_for")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._pause = self._paused_for = 0

    def spin(self, poll: Callable[..., list[T]], *args: Any) -> list[T]:
        if self._paused_for:
            self._paused_for -= 1
            return []
        if events := poll(*args):
            return events
        deadline = now() + self._seconds
        while now() < deadline:
            if events := poll(*args):
                self._pause //= 2
                return events
        self._paused_for = self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
        return []
