"""A run's row on the dashboard, with a part for each stage."""

from __future__ import annotations

import threading
import time
from typing import Any

from localray.data.stats import RunStats, StageStats, duration, size
from localray.util.publishing import Publication, publish_status


class Status:
    """Enter it around a run. It shows nothing before `publish`, when there is surely a runtime."""

    def __init__(self, stats: RunStats, left: threading.Event | None) -> None:
        self._left = left
        self._stats = stats
        self._started = time.monotonic()
        self._state, self._error = "RUNNING", ""
        self._publication: Publication | None = None

    def publish(self) -> None:
        self._publication = self._publication or publish_status("Data pipelines", self._describe)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not (self._left and self._left.is_set()):
            self._state, self._error = "FAILED", f"{type(error).__name__}\n{error}"
        else:
            self._state = "STOPPED" if error else "FINISHED"
        publication, self._publication = self._publication, None  # The two refer to each other.
        if publication:
            publication.close()

    def _describe(self) -> list[dict[str, Any]]:
        stats, stages = self._stats, self._stats.stages[:]
        row = {
            "Dataset": stats.name or " -> ".join(stage.name for stage in stages),
            "State": self._state,
            "Rows out": stages[-1].rows,
            "Tasks done": sum(stage.tasks for stage in stages),
            "Time": duration(time.monotonic() - self._started),
            "Consumer busy": duration(stats.consumer_seconds),
            "Skipped": sum(stats.skipped.copy().values()) or None,
            "Error": self._error,
        }
        return [row | {"Parts": list(map(_describe_stage, stages))}]


def _describe_stage(stage: StageStats) -> dict[str, Any]:
    return {
        "Stage": stage.name,
        "Under way": stage.submitted - stage.tasks,
        "Done": stage.tasks,
        "Actors": stage.actors or None,
        "Rows": stage.rows,
        "Output": size(stage.nbytes),
        "Most held": size(stage.most_held),
        "Work": duration(sum(stage.seconds.copy().values())),
    }
