"""A run's row on the dashboard, with a part for each rank."""

from __future__ import annotations

from typing import Any

from localray.train.execution.attempt import Attempt
from localray.train.execution.directory import RunDirectory
from localray.train.execution.progress import Progress
from localray.train.worker.rank import Whereabouts
from localray.util.publishing import publish_status


class Status:
    """Publishes a run's state. Use it as a context manager around the run."""

    def __init__(self, name: str, directory: RunDirectory, progress: Progress) -> None:
        self._name, self._directory, self._progress = name, directory, progress
        self._state, self._error = "STARTING", ""
        self._ranks: tuple[Attempt, list[Whereabouts]] | None = None

    def __enter__(self) -> None:
        self._publication = publish_status("Training runs", self._describe)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._state, self._error = "FAILED", str(error) or repr(error)
        else:
            self._state = "STOPPED" if error else "FINISHED"
        self._publication.close()
        self._ranks = None

    def on_training(self, attempt: Attempt, places: list[Whereabouts]) -> None:
        self._state, self._ranks = "RUNNING", (attempt, places)

    def on_restart(self, cause: str) -> None:
        self._state, self._error = "RESTARTING", cause

    def _describe(self) -> list[dict[str, Any]]:
        record, ranks = self._directory.record, self._describe_ranks()
        row = {
            "Run": self._name,
            "State": self._state,
            "Workers": len(ranks) or None,
            "Progress": self._progress.status(),
            "Checkpoints": len(record.checkpoints),
            "Attempts": record.attempts,
            "Latest error": self._error,
            "Directory": str(self._directory.home),
        }
        return [row | {"Parts": ranks}]

    def _describe_ranks(self) -> list[dict[str, Any]]:
        if self._ranks is None:
            return []
        attempt, places = self._ranks
        return [
            {"Rank": rank, "Host": place.host, "Pid": place.pid, "Reports": reports}
            for rank, (place, reports) in enumerate(
                zip(places, attempt.controller.report_counts, strict=False)
            )
        ]
