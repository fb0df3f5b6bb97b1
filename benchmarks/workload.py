"""The means to declare a workload, time it and check its results."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

Ray: TypeAlias = Any  # The module `localray` or `ray`, or an adapter.

CPUS = len(os.sched_getaffinity(0))
MEASURING_SECONDS = 0.4


@dataclass(frozen=True)
class Reference:
    """A yardstick, which is measured while no engine runs."""

    label: str
    measure: Callable[[Meter], float]
    needs: Collection[str] = ()  # Optional libraries. It is skipped if `python` lacks one.
    python: str = sys.executable


@dataclass(frozen=True)
class Workload:
    """One row of the report."""

    measure: Callable[..., float]
    title: str
    unit: str
    reference: Reference | None = None
    skip: Collection[str] = ()  # Engines for which the workload means nothing.
    needs: str | None = None  # An optional library. Engines that lack it are skipped, with a note.
    cpus: int | None = None  # None leaves the number to the engine.
    # `measure` takes (ray, meter) in a warmed-up driver; a probe's takes a fresh Session.
    probe: bool = False
    warms_itself: bool = False  # Otherwise a smaller run comes first.
    arguments: tuple[int, ...] = ()  # For `measure`, after the meter.

    @property
    def name(self) -> str:
        return "_".join([self.measure.__name__, *map(str, self.arguments)])

    @property
    def higher_is_better(self) -> bool:
        """Rates and speed-ups should be high, and all else (time, memory, CPU) low."""
        return self.unit.endswith(("/s", "speed-up"))


def workload(title: str, unit: str, **fields: Any) -> Callable[[Callable[..., float]], Workload]:
    """Make a row of a function that returns a figure in `unit`. See Workload for the fields."""
    return lambda measure: Workload(measure, title, unit, **fields)


class Meter:
    """Times laps of a workload for a fixed time: many on a fast engine, one on a slow one."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.wanted_seconds = MEASURING_SECONDS * scale
        self.seconds = 0.0
        self._work = 0.0

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def wants_more(self) -> bool:
        return self.seconds < self.wanted_seconds

    @contextmanager
    def lap(self, work: float = 1) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
        self._work += work

    def repeat(self, action: Callable[[], object], work: float, expected: object) -> float:
        """The rate at which `action` does its work. Each result is checked outside the timing."""
        while self.wants_more():
            with self.lap(work):
                result = action()
            check(result, expected)
        return self.rate

    @property
    def rate(self) -> float:
        return self._work / self.seconds


def check(actual: object, expected: object) -> None:
    """Like an assertion, but `python -O` cannot remove it."""
    if actual != expected:
        raise AssertionError(f"Wrong result: expected {expected!r:.200}, got {actual!r:.200}")
