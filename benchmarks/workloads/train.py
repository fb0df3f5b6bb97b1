"""Train and collectives on two CPU ranks, beside torchrun and Ray, which needs `ray[train]`."""

from __future__ import annotations

import json
import time
from contextlib import closing
from functools import lru_cache
from importlib import import_module
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks import training
from benchmarks.workload import Meter, Ray, Reference, check, workload

if TYPE_CHECKING:
    from benchmarks.session import Session

BESIDE_RAY: dict[str, Any] = {"skip": ("pool", "dask"), "needs": "torch", "cpus": training.RANKS}
FRESH = BESIDE_RAY | {"probe": True}
# A fit takes Ray half a minute, so each of these warms up within its one fit.
RUNNING = BESIDE_RAY | {"warms_itself": True}

REPORTING_SECONDS, STEPPING_SECONDS = 2, 8


def run(session: Session, program: str, *arguments: object) -> dict[str, float]:
    output = session.run_python(f"from benchmarks.training import {program} as f; f{arguments!r}")
    figures: dict[str, float] = json.loads(output.rpartition(training.MARKER)[2].splitlines()[0])
    return figures


@lru_cache(1)
def two_fits(session: Session) -> dict[str, float]:
    """Two rows share this run."""
    options = {**session.engine.init_options, "num_cpus": training.RANKS}
    return run(session, "fit_twice", session.engine.api, options)


def under_torchrun(function: str, seconds: float = 0) -> dict[str, float]:
    """It gets the engines' sandbox, and localray's interpreter."""
    from benchmarks.engines import ENGINES
    from benchmarks.session import Session

    with closing(Session(ENGINES["localray"], None, 1)) as session:
        return run(session, "torchrun", function, seconds)


def torchrun_start(meter: Meter) -> float:
    figures = under_torchrun("one_step")
    check(figures["weight"], 0.75)
    return figures["seconds"]


def torchrun_steps(meter: Meter) -> float:
    return under_torchrun("steps", STEPPING_SECONDS * meter.scale)["rate"]


@workload(
    "Train: `init()` to the end of a one-step fit",
    "s",
    reference=Reference("torchrun", torchrun_start, needs=["torch"]),
    **FRESH,
)
def train_first_fit(session: Session) -> float:
    return two_fits(session)["first"]


@workload("Train: a second fit in the same runtime", "s", **FRESH)
def train_second_fit(session: Session) -> float:
    return two_fits(session)["second"]


@workload("Train: `report` on each rank", "calls/s", **RUNNING)
def train_reports(ray: Ray, meter: Meter) -> float:
    figures = training.fit(ray.__name__, training.reports, REPORTING_SECONDS * meter.scale)
    check(figures["received"], figures["sent"])
    return figures["sent"] / (figures["end"] - figures["start"])


@workload("Train: a worker's death to the next step", "s", **RUNNING)
def train_recovery(ray: Ray, meter: Meter) -> float:
    figures = training.fit(ray.__name__, training.crash)
    check(figures["weight"], 1.125)
    return figures["resumed"] - figures["died"]


@workload(
    "Train: a convolutional network, with a report on each step",
    "steps/s",
    reference=Reference("torchrun", torchrun_steps, needs=["torch"]),
    **RUNNING,
)
def train_steps(ray: Ray, meter: Meter) -> float:
    return training.fit(ray.__name__, training.steps, STEPPING_SECONDS * meter.scale)["rate"]


class Reducer:
    def time_laps(self, api: str, rank: int, size: int, laps: int, calls: int) -> list[float]:
        """The seconds of a call in each lap. Each call doubles the values, which stay exact."""
        collective, name = import_module(f"{api}.util.collective"), f"{size} bytes"
        collective.init_collective_group(training.RANKS, rank, "gloo", name)
        pattern, seconds = np.arange(size // 4, dtype="float32") % 7, []
        for _ in range(1 + laps):
            values = pattern * (rank + 1)
            collective.barrier(name)
            start = time.perf_counter()
            for _ in range(calls):
                collective.allreduce(values, name)
            seconds.append((time.perf_counter() - start) / calls)
            check(np.array_equal(values, pattern * 3 * 2.0 ** (calls - 1)), True)
        collective.destroy_collective_group(name)
        return seconds[1:]


def allreduce_seconds(ray: Ray, size: int, laps: int, calls: int) -> float:
    ranks = [ray.remote(Reducer).remote() for _ in range(training.RANKS)]
    timings = [a.time_laps.remote(ray.__name__, n, size, laps, calls) for n, a in enumerate(ranks)]
    return float(median(map(max, *ray.get(timings))))


@workload("`allreduce` of 4 kB on one host", "µs", **RUNNING)
def allreduce_small(ray: Ray, meter: Meter) -> float:
    return 1e6 * allreduce_seconds(ray, 4_000, meter.scaled(30), 100)


@workload("`allreduce` of 16 MB on one host", "ms", **RUNNING)
def allreduce_large(ray: Ray, meter: Meter) -> float:
    return 1e3 * allreduce_seconds(ray, 16_000_000, meter.scaled(15), 10)
