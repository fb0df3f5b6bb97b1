"""Shares one answer among all tabs, so that the cluster does no more work for two than for one."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from localray.core.clock import now
from localray.util.state.source import Ask

T = TypeVar("T")

# A caller with a long queue works hard to list it, so an answer is kept for this many times as long
# as it took to fetch.
_LIFETIME_FACTOR = 10
_SHORTEST_LIFE, _LONGEST_LIFE = 0.5, 5.0  # Seconds.


class Cached(Generic[T]):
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
                life = _LIFETIME_FACTOR * (now() - started)
                self._stale_at = now() + min(max(life, _SHORTEST_LIFE), _LONGEST_LIFE)
            return self._latest
