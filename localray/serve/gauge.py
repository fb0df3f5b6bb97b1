"""A count whose mean over time can be read, so that short requests are not missed by sampling."""

from __future__ import annotations

from time import monotonic


class Gauge:
    def __init__(self) -> None:
        self.level = 0
        self._area = self._area_when_read = 0.0
        self._changed_at = self._read_at = monotonic()

    def set(self, level: int) -> None:
        now = monotonic()
        self._area += self.level * (now - self._changed_at)
        self.level, self._changed_at = level, now

    def mean(self) -> float:
        """The mean since the last call. One other thread may call this."""
        now = monotonic()
        area = self._area + self.level * (now - self._changed_at)
        grown, seconds = area - self._area_when_read, now - self._read_at
        self._area_when_read, self._read_at = area, now
        return max(0.0, round(grown / seconds, 9)) if seconds else self.level
