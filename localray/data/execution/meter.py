"""Data's own metrics. A run has a meter only if the cluster exports metrics."""

from __future__ import annotations

import threading
import time
from collections import defaultdict

from localray.data.stats import RunStats, StageStats
from localray.util.metrics import Gauge

_INTERVAL = 0.5  # Seconds between two updates.
_MOST_STAGES = 1000  # That one process tells apart.
_OTHERS = "(other)", "(other)"

_GAUGES = [
    Gauge(f"data_{name}", description, ("dataset", "operator"))
    for name, description in (
        ("output_rows", "Rows that a stage has produced."),
        ("output_bytes", "Bytes that a stage has produced."),
        ("num_task_outputs_generated", "Blocks that a stage has produced."),
        ("block_generation_time", "Seconds that a stage's tasks have worked."),
        ("num_tasks_finished", "Tasks of a stage that have ended."),
        ("num_tasks_running", "Tasks of a stage that are under way."),
    )
]

# As in Ray these are gauges. They add up over the runs of this process, because a series for each
# run would make a long-lived program's series grow without end.
_totals: dict[tuple[str, str], list[float]] = {}
_lock = threading.RLock()  # The garbage collector may close an abandoned run on any thread.


class Meter:
    def __init__(self, stats: RunStats) -> None:
        self._stats = stats
        self._added: defaultdict[int, list[float]] = defaultdict(_zeros)  # By the stage's index.
        self._due = 0.0

    def tick(self) -> None:
        if time.monotonic() >= self._due:
            self.update(is_running=True)

    def update(self, *, is_running: bool) -> None:
        self._due = time.monotonic() + _INTERVAL
        for index, stage in enumerate(self._stats.stages):
            figures = _figures(stage, is_running)
            changes = [new - old for new, old in zip(figures, self._added[index], strict=True)]
            self._added[index] = figures
            _add((self._stats.name or "dataset", stage.name), changes)


def _figures(stage: StageStats, is_running: bool) -> list[float]:
    """One for each of the gauges."""
    under_way = stage.submitted - stage.tasks if is_running else 0
    seconds = sum(stage.seconds.values())
    return [stage.rows, stage.nbytes, stage.blocks, seconds, stage.tasks, under_way]


def _zeros() -> list[float]:
    return [0.0] * len(_GAUGES)


def _add(key: tuple[str, str], changes: list[float]) -> None:
    with _lock:
        if key not in _totals and len(_totals) >= _MOST_STAGES:
            key = _OTHERS
        totals = _totals.setdefault(key, _zeros())
        for index, gauge in enumerate(_GAUGES):
            totals[index] += changes[index]
            gauge.set(totals[index], {"dataset": key[0], "operator": key[1]})
