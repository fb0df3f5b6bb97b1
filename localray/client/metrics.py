"""The values of this process's metrics. Recording one sends nothing."""

from __future__ import annotations

import os
import warnings
from bisect import bisect_left
from collections.abc import Callable
from typing import Literal, NamedTuple

from localray.core import locks
from localray.core.text import printable
from localray.protocol import messages as m

MOST_METRICS = 1_000
MOST_SERIES = 2_000  # Of one metric. A series is one combination of tag values.
MOST_SERIES_IN_ALL = 20_000
LONGEST_TAG = 256
OVERFLOW = "(other)"  # The value of every tag in the series that takes what is past the bounds.

Tags = tuple[str, ...]  # A value for each of the definition's keys.


class Definition(NamedTuple):
    """Metric objects with equal definitions share their values."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    tag_keys: tuple[str, ...]
    boundaries: tuple[float, ...] = ()  # A histogram's, in rising order. The last is infinity.


class Table:
    """A series is a list: the value or sum, and then a histogram's count for each bucket."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        # It is reentrant because a finalizer or a signal handler may record too.
        self._lock = locks.reentrant()
        self._metrics: dict[Definition, dict[Tags, list[float]]] = {}
        self._size = 0
        self._reporter = b""
        self.has_news = False  # Since the last deposit.
        self.on_news: Callable[[], object] | None = None

    def record(self, definition: Definition, tags: Tags, value: float) -> None:
        with self._lock:
            try:
                series = self._metrics[definition][tags]
            except KeyError:
                series = self._find_room(definition, tags)
            series[0] = value if definition.kind == "gauge" else series[0] + value
            if definition.boundaries:
                series[1 + bisect_left(definition.boundaries, value)] += 1
            if not self.has_news:
                self.has_news = True
                if on_news := self.on_news:
                    on_news()

    def report(self, client: bytes) -> list[m.ProcessMetrics]:
        """For the reactor, which must not wait for the lock. Each copy is made in one step."""
        # In local mode all clients share this table, and their answers must be known as the same.
        self._reporter = self._reporter or client
        metrics = [
            m.MetricValues(*definition, [(tags, row[:]) for tags, row in series.copy().items()])
            for definition, series in self._metrics.copy().items()
        ]
        return [m.ProcessMetrics(self._reporter, metrics)] if metrics else []

    def _find_room(self, definition: Definition, tags: Tags) -> list[float]:
        blank = [0.0] * (1 + len(definition.boundaries))
        if definition not in self._metrics and len(self._metrics) >= MOST_METRICS:
            warnings.warn(
                f"This process has {MOST_METRICS:,} metrics, and records no further ones. Use "
                "fewer names, and tell the values apart by tags.",
                stacklevel=1,
            )
            return blank
        series = self._metrics.setdefault(definition, {})
        tags = tuple(printable(tag[:LONGEST_TAG]) for tag in tags)
        if tags not in series and (len(series) >= MOST_SERIES or self._size >= MOST_SERIES_IN_ALL):
            tags = (OVERFLOW,) * len(tags)
            if tags and tags not in series:
                warnings.warn(
                    f"The metric {definition.name} has too many combinations of tag values, so new "
                    f"ones count as {OVERFLOW!r}. Do not use ids or users' text as tag values.",
                    stacklevel=1,
                )
        self._size += tags not in series
        return series.setdefault(tags, blank)


table = Table()
os.register_at_fork(after_in_child=table.clear)
