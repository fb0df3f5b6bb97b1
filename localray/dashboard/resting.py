"""Shares one answer among all tabs, so that the cluster does no more work for two than for one."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from localray.core.clock import now
from localray.util.state.source import Ask

T = TypeVar("T")

# A caller with a long queue works hard to list it. So rest in proportion.
_REST = 10
_SHORTEST_REST, _LONGEST_REST = 0.5, 5.0  # Seconds.


class Resting(Generic[T]):
    def __init__(self, fetch: Callable[[Ask], T]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._latest: T | None = None
        self._stale_at = 0.0

    def get(self, ask: Ask) -> T:
        with self._lock:
            if self._latest is None or now() > self._stale_at:
                started = now()
                self._latest = self._fetch(ask)
                rest = min(max(_REST * (now() - started), _SHORTEST_REST), _LONGEST_REST)
                self._stale_at = now() + rest
            return self._latest
