"""Let the engines take turns, so that a change in the machine's speed reaches them all."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TypeVar

from benchmarks.engines import Engine, has_library
from benchmarks.session import EngineError, Session
from benchmarks.workload import Meter, Workload

T = TypeVar("T")


@dataclass
class Results:
    rounds: int
    scale: float
    # Both are keyed by the names of a workload and of an engine, or "reference".
    samples: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    failures: set[tuple[str, str]] = field(default_factory=set)
    skipped: set[tuple[str, str]] = field(default_factory=set)  # For want of a library.
    versions: dict[str, str] = field(default_factory=dict)

    def take(self, workload: Workload, column: str, measure: Callable[[T], float], of: T) -> bool:
        """Record a sample or a failure, and say whether it was a sample."""
        try:
            sample = measure(of)
        except EngineError as error:
            self.failures.add((workload.name, column))
            print(f"{workload.name} failed: {error}", file=sys.stderr)
            return False
        self.samples[workload.name, column].append(sample)
        return True


def run_rounds(
    engines: Sequence[Engine], workloads: Sequence[Workload], rounds: int, scale: float
) -> Results:
    """Take one sample a round. Only one engine is alive at a time, since idle ones use CPU."""
    results = Results(rounds, scale)
    results.skipped = {
        (workload.name, engine.name)
        for workload in workloads
        for engine in engines
        if workload.needs
        and engine.name not in workload.skip
        and not engine.can_import(workload.needs)
    }
    results.skipped |= {
        (workload.name, "reference")
        for workload in workloads
        if (reference := workload.reference)
        and not all(has_library(reference.python, library) for library in reference.needs)
    }
    for number in range(rounds):
        for workload in workloads:
            if workload.reference and (workload.name, "reference") not in results.skipped:
                results.take(workload, "reference", workload.reference.measure, Meter(scale))

        first = number % len(engines)
        for engine in (*engines[first:], *engines[:first]):
            start = time.monotonic()
            runnable = [row for row in workloads if (row.name, engine.name) not in results.skipped]
            for cpus, pending in plan_sessions(engine, runnable).items():
                while pending:
                    run_session(engine, cpus, pending, results)
            progress = f"Round {number + 1} of {rounds}, {engine.label}"
            print(f"{progress}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    return results


def plan_sessions(
    engine: Engine, workloads: Sequence[Workload]
) -> dict[int | None, list[Workload]]:
    """Group workloads by the CPUs to start with. Probes go first: they need an unused engine."""
    sessions = defaultdict(list)
    for workload in sorted(workloads, key=lambda workload: not workload.probe):
        if engine.name not in workload.skip:
            sessions[None if workload.cpus == os.cpu_count() else workload.cpus].append(workload)
    return sessions


def run_session(
    engine: Engine, cpus: int | None, pending: list[Workload], results: Results
) -> None:
    """Take workloads from `pending` until one fails, which leaves the rest to a new session."""
    with closing(Session(engine, cpus, results.scale)) as session:
        while pending:
            workload = pending.pop(0)
            if not results.take(workload, engine.name, session.measure, workload):
                return
            if session.started:
                results.versions[engine.name] = session.started.version
