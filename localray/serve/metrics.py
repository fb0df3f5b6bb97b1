"""The metrics of `localray.util.metrics`, with tags that say where in Serve they were recorded.

One that is made in a replica has the tags `application`, `deployment` and `replica`. One that lists
`route` among its `tag_keys` takes that value from the current request.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from localray.serve.context import current_replica, current_request
from localray.util import metrics

__all__ = ["Counter", "Gauge", "Histogram"]

M = TypeVar("M", bound="_Located")


class _Located(metrics.Metric):
    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        self._location: dict[str, str] = {}
        if (replica := current_replica()) and isinstance(tag_keys := tag_keys or (), tuple):
            self._location = {
                "deployment": replica.deployment,
                "replica": replica.replica_tag,
                "application": replica.app_name,
            }
            self._refuse_reserved(tag_keys)
            tag_keys = (*self._location, *tag_keys)
        super().__init__(name, description, tag_keys)
        self.set_default_tags({})

    def set_default_tags(self: M, default_tags: dict[str, str]) -> M:
        """Replace the values that a tag has when a call leaves it out. Returns this metric."""
        self._refuse_reserved(default_tags)
        return super().set_default_tags({**default_tags, **self._location})

    def _record(self, value: float, tags: Mapping[str, str] | None) -> None:
        if "route" in self._tag_keys:
            request = current_request.get()
            route = request.route if request else self._default_tags.get("route", "")
            tags = {"route": route, **(tags or {})}
        super()._record(value, tags)

    def _refuse_reserved(self, keys: tuple[str, ...] | Mapping[str, str]) -> None:
        for key in self._location:
            if key in keys:
                raise ValueError(f"'{key}' tag is reserved for Serve's metrics. Choose another.")


class Counter(metrics.Counter, _Located):
    """A total that only rises."""


class Gauge(metrics.Gauge, _Located):
    """The latest value of something that rises and falls."""


class Histogram(metrics.Histogram, _Located):
    """Counts values in buckets. Each of the `boundaries` is the largest value of one."""
