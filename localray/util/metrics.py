"""Counters, gauges and histograms, which any driver, task or actor may record.

Recording changes only this process's memory. `util.collect_metrics` and the Prometheus endpoint
ask every process for its values.
"""

from __future__ import annotations

import math
import numbers
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeVar

from localray.client import current, portability
from localray.client.metrics import Definition, table
from localray.core.text import printable

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]

M = TypeVar("M", bound="Metric")


def metrics_are_enabled() -> bool:
    """Whether the cluster has `enable_metrics_collection`, as one with a Prometheus endpoint does.

    Recording works either way. Data and Serve ask this, to skip the cost where nobody is watching.
    """
    portability.note("util.metrics_are_enabled")
    return bool((client := current.client) and client.context.config.enable_metrics_collection)


class Metric:
    """What counters, gauges and histograms have in common. Each can be pickled."""

    _kind: ClassVar[Literal["counter", "gauge", "histogram"]]

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A metric's name must be a str, but got {name!r}.")
        if not name:
            raise ValueError("Empty name is not allowed. Give the metric a name.")
        tag_keys = tag_keys or ()
        if not isinstance(tag_keys, tuple):
            raise TypeError(f"tag_keys should be a tuple such as ('model',), but got {tag_keys!r}.")
        if not all(isinstance(key, str) for key in tag_keys):
            raise TypeError(f"Tag keys must be str, but got {tag_keys!r}.")
        if "__name__" in tag_keys:  # Prometheus would refuse every metric of the cluster.
            raise ValueError("The tag key '__name__' holds a metric's name. Choose another.")
        self._name = name
        self._description = description
        self._tag_keys = tag_keys
        self._default_tags: dict[str, str] = {}
        keys = {_identifier("tag key", key): key for key in tag_keys}
        self._sorted_keys = tuple(keys[key] for key in sorted(keys))
        self._definition = Definition(
            _identifier("metric name", name),
            self._kind,
            printable(str(description or "")),
            tuple(sorted(keys)),
        )

    def set_default_tags(self: M, default_tags: dict[str, str]) -> M:
        """Replace the values that a tag has when a call leaves it out. Returns this metric."""
        _check_tags(default_tags)
        for key in default_tags:
            if key not in self._tag_keys:
                raise ValueError(f"Unrecognized tag key {key}. The keys are {self._tag_keys}.")
        self._default_tags = dict(default_tags)
        return self

    @property
    def info(self) -> dict[str, Any]:
        """The name, description, tag keys and default tags."""
        return {
            "name": self._name,
            "description": self._description,
            "tag_keys": self._tag_keys,
            "default_tags": self._default_tags,
        }

    def _record(self, value: float, tags: Mapping[str, str] | None) -> None:
        given = self._default_tags
        if tags is not None:
            _check_tags(tags)
            given = {**given, **tags}
        try:
            values = tuple([given[key] for key in self._sorted_keys])
        except KeyError:
            missing = ",".join(key for key in self._tag_keys if key not in given)
            raise ValueError(
                f"Missing value for tag key(s): {missing}. Pass tags=, or call set_default_tags()."
            ) from None
        table.record(self._definition, values, value)


class Counter(Metric):
    """A total that only rises."""

    _kind = "counter"

    def inc(self, value: float = 1.0, tags: dict[str, str] | None = None) -> None:
        """Add a positive amount."""
        if not (amount := _number(value)) > 0:
            raise ValueError(f"value must be >0, got {value}. For one that can fall, use a Gauge.")
        self._record(amount, tags)


class Gauge(Metric):
    """The latest value of something that rises and falls."""

    _kind = "gauge"

    def set(self, value: float | None, tags: dict[str, str] | None = None) -> None:
        """Replace the value. None leaves it as it is."""
        if value is not None:
            self._record(_number(value), tags)


class Histogram(Metric):
    """Counts values in buckets. Each of the `boundaries` is the largest value of one."""

    _kind = "histogram"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Iterable[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(name, description, tag_keys)
        self.boundaries = [] if boundaries is None else list(boundaries)
        if not self.boundaries:
            raise ValueError(
                "boundaries argument should be provided, as in Histogram(name, boundaries=[1, 10])."
            )
        for index, boundary in enumerate(self.boundaries):
            if not isinstance(boundary, numbers.Real) or not float(boundary) > 0:
                raise ValueError(
                    f"Invalid `boundaries` argument at index {index}, {self.boundaries}. Each must "
                    "be a positive number."
                )
        if "le" in self._tag_keys:
            raise ValueError("The tag key 'le' names a histogram's buckets. Choose another.")
        # The last bucket has no upper end, whether or not the user has said so.
        rising = sorted({float(each) for each in self.boundaries} | {math.inf})
        self._definition = self._definition._replace(boundaries=tuple(rising))

    def observe(self, value: float, tags: dict[str, str] | None = None) -> None:
        """Count one value."""
        self._record(_number(value), tags)

    @property
    def info(self) -> dict[str, Any]:
        """The name, description, tag keys, default tags and boundaries."""
        return {**super().info, "boundaries": self.boundaries}


def _number(value: object) -> float:
    if not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"value must be int or float, but got {value!r}.")
    return float(value)


def _check_tags(tags: Mapping[str, str]) -> None:
    if not isinstance(tags, dict | Mapping):
        raise TypeError(f"Tags must be a dict such as {{'model': 'a'}}, but got {tags!r}.")
    for key, value in tags.items():
        if not isinstance(value, str):
            raise TypeError(f"Tag values must be str, but {key!r} is {value!r}.")


def _identifier(what: str, name: str) -> str:
    """Ray accepts a name that Prometheus does not, so this repairs it."""
    if not re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII):
        wrong, name = name, re.sub(r"\W|^(?=\d|$)", "_", name, flags=re.ASCII)
        warnings.warn(
            f"Invalid {what} {wrong!r} is recorded as {name!r}. Use letters, digits and _.",
            stacklevel=4,
        )
    return name
