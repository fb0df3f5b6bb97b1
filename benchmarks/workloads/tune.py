"""Tune beside Ray Tune, which takes minutes over these and needs `ray[tune]` and scikit-learn."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from benchmarks.tuning import MARKER
from benchmarks.workload import Meter, workload

if TYPE_CHECKING:
    from benchmarks.session import Session

BESIDE_RAY: dict[str, Any] = {"probe": True, "skip": ("pool", "dask")}
ALONE = BESIDE_RAY | {"skip": ("pool", "dask", "ray")}  # Ray would take hours.


def run(session: Session, program: str, trials: int, reports: int = 1) -> dict[str, float]:
    arguments = session.engine.api, dict(session.engine.init_options), program, trials, reports
    output = session.run_python(f"from benchmarks.tuning import main; main{arguments!r}")
    figures: dict[str, float] = json.loads(output.rpartition(MARKER)[2].splitlines()[0])
    return figures


def scaled(session: Session, count: int) -> int:
    return Meter(session.scale).scaled(count)


@workload("Tune: 100 trivial trials", "s", **BESIDE_RAY)
def tune_trivial(session: Session) -> float:
    return run(session, "trivial", scaled(session, 100))["seconds"]


@workload("Tune: 50 trials that import scikit-learn", "s", **BESIDE_RAY)
def tune_sklearn(session: Session) -> float:
    return run(session, "scikit_learn", scaled(session, 50))["seconds"]


@workload("Tune: 20 trials of 200 reports", "s", **BESIDE_RAY)
def tune_reports(session: Session) -> float:
    return run(session, "trivial", scaled(session, 20), scaled(session, 200))["seconds"]


@workload("Tune: `init()` to first result", "ms", **BESIDE_RAY)
def tune_first_result(session: Session) -> float:
    return 1000 * run(session, "trivial", 1)["first_result_seconds"]


@workload("Tune: cost of a trial among 5,000 over that among 500", "ratio", **ALONE)
def tune_scaling(session: Session) -> float:
    few, many = (
        run(session, "trivial", trials)["seconds"] / trials
        for trials in (scaled(session, 500), scaled(session, 5000))
    )
    return many / few


@workload("Tune: driver's growth from 5,000 results to 50,000", "MB", **ALONE)
def tune_memory(session: Session) -> float:
    return max(run(session, "trivial", 2, scaled(session, 25_000))["growth_bytes"], 0) / 1e6
