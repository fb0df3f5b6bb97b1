"""The means to declare a workload, time it and check its results."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Ray: TypeAlias = Any  # The module `localray` or `ray`, or an adapter.

MEASURING_SECONDS = 0.4


@dataclass(frozen=True)
class Reference:
    """A yardstick that needs no engine, and is measured while none runs."""

    label: str
    measure: Callable[[Meter], float]


@dataclass(frozen=True)
class Workload:
    """One row of the report."""

    measure: Callable[..., float]
    title: str
    unit: str
    # How many times better than a peer, or than the "reference", localray should be.
    at_least: Mapping[str, float] = field(default_factory=dict)
    under: float | None = None  # A target in the row's own unit.
    reference: Reference | None = None
    skip: Collection[str] = ()  # Engines for which the workload means nothing.
    cpus: int | None = None  # None leaves the number to the engine.
    # `measure` takes (ray, meter) in a warmed-up driver; a probe's takes a fresh Session.
    probe: bool = False
    on_request: bool = False  # Too slow, on some engine, to run unless it is named.

    @property
    def name(self) -> str:
        return self.measure.__name__

    @property
    def higher_is_better(self) -> bool:
        """Rates should be high, and all else (time, memory, CPU) low."""
        return self.unit.endswith("/s")


def workload(title: str, unit: str, **fields: Any) -> Callable[[Callable[..., float]], Workload]:
    """Make a row of a function that returns a figure in `unit`. See Workload for the fields."""
    return lambda measure: Workload(measure, title, unit, **fields)


class Meter:
    """Times laps of a workload for a fixed time: many on a fast engine, one on a slow one."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.seconds = 0.0
        self._work = 0.0

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def wants_more(self) -> bool:
        return self.seconds < MEASURING_SECONDS * self.scale

    @contextmanager
    def lap(self, work: float = 1) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
        self._work += work

    @property
    def rate(self) -> float:
        return self._work / self.seconds


def check(actual: object, expected: object) -> None:
    """Like an assertion, but `python -O` cannot remove it."""
    if actual != expected:
        raise AssertionError(f"Wrong result: expected {expected!r:.200}, got {actual!r:.200}")
