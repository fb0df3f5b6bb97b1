"""What one trial, or one run of Train, came to."""

from __future__ import annotations

import os
from typing import Any

from localray.core.text import without_credentials
from localray.filesystems.location import Location
from localray.training import codec, runs
from localray.training.checkpoint import Checkpoint
from localray.training.checks import check_mode
from localray.training.errors import TuneError
from localray.training.nested import flatten
from localray.training.retention import SavedCheckpoint, best
from localray.training.scores import score
from localray.tune.analysis.frames import to_frame
from localray.tune.storage.reading import read_experiment, read_results_in
from localray.tune.trial import Trial
from localray.util.portability import note_unportable

Scored = tuple[Checkpoint, dict[str, Any]]

# The keys that Tune adds to a result, which would crowd the trial's own out of a repr.
_ADDED = frozenset(
    "checkpoint_dir_name config date done experiment_tag hostname iterations_since_restore "  # noqa: SIM905
    "node_ip pid time_since_restore time_this_iter_s time_total_s timestamp training_iteration "
    "trial_id should_checkpoint".split()
)


class Result:
    """A trial's or a run's last `metrics`, its latest `checkpoint`, and its `error` if it failed.

    A run's metrics are those of rank 0, and `return_value` is what its function returned there.
    """

    # Stored pickles may lack these.
    _storage_filesystem: Any = None
    _is_of_run = False
    return_value: Any = None

    def __init__(
        self,
        metrics: dict[str, Any] | None,
        checkpoint: Checkpoint | None,
        error: BaseException | None,
        path: str,
        metrics_dataframe: Any = None,
        best_checkpoints: list[Scored] | None = None,
        _storage_filesystem: Any = None,
    ) -> None:
        self.metrics = metrics
        self.checkpoint = checkpoint
        self.error = error
        self.path = path
        self.best_checkpoints = best_checkpoints  # Each with its result. The best is last.
        self._frame = metrics_dataframe
        self._storage_filesystem = _storage_filesystem

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> Result:
        """Read a run's directory, or a trial's, within its experiment or taken out of it."""
        home = Location.of(path, storage_filesystem)
        if runs.exists(home):
            return result_of_run(home, runs.read_record(home))
        try:
            trials = read_experiment(home.parent).trials
        except TuneError:
            trials = []
        for trial in trials:
            if trial.path == home.path:
                return result_of(trial)
        if not (rows := read_results_in(home)):
            raise RuntimeError(
                f"{home} is not the directory of a trial or a run: it has no results."
            )
        names = set(home.names())
        by_name = {name: row for row in rows if (name := row.get("checkpoint_dir_name")) in names}
        system = home.filesystem
        kept = [(Checkpoint((home / str(name)).path, system), row) for name, row in by_name.items()]
        return cls(rows[-1], kept[-1][0] if kept else None, None, home.path, None, kept, system)

    @property
    def filesystem(self) -> Any:
        """The file system that `path` is within, or None if it is a URI."""
        return self._storage_filesystem or self._location.public_filesystem

    @property
    def _location(self) -> Location:
        return Location.of(self.path, self._storage_filesystem)

    @property
    def config(self) -> dict[str, Any] | None:
        return (self.metrics or {}).get("config")

    @property
    def metrics_dataframe(self) -> Any:
        """A row for each result. It is read from storage on first use."""
        if self._frame is None and self._is_of_run:
            rows = list(runs.read_history(self._location))
            first = min((row["rank"] for row in rows), default=0)
            self._frame = to_frame(row["metrics"] for row in rows if row["rank"] == first)
        elif self._frame is None:
            self._frame = to_frame(read_results_in(self._location))
        return self._frame

    @metrics_dataframe.setter
    def metrics_dataframe(self, frame: Any) -> None:
        self._frame = frame

    @property
    def rank_metrics_dataframe(self) -> Any:
        """Every rank's reports in a run, indexed by `attempt`, `report` and `rank`. Not in Ray."""
        note_unportable("Ray lacks Result.rank_metrics_dataframe. Collect them in a UserCallback.")
        rows = list(runs.read_history(self._location))
        frame, levels = to_frame(row["metrics"] for row in rows), ["attempt", "report", "rank"]
        frame.index = [[row[level] for row in rows] for level in levels]
        return frame.rename_axis(levels).sort_index()

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        """Of the kept checkpoints, the one that came with the best `metric`. Raises if none did."""
        check_mode(mode or "")
        if not self.best_checkpoints:
            raise RuntimeError(f"The trial in {without_credentials(self.path)} has no checkpoint.")
        if found := best_checkpoint(self.best_checkpoints, metric, mode):
            return found
        raise RuntimeError(
            f"No checkpoint has a number for the metric {metric!r}. The latest came with "
            f"{sorted(map(str, flatten(self.best_checkpoints[-1][1])))}."
        )

    def __repr__(self) -> str:
        own = {key: value for key, value in (self.metrics or {}).items() if key not in _ADDED}
        fields = {"error": type(self.error).__name__} if self.error else {}
        path = without_credentials(str(self.path))
        shown = {**fields, "metrics": own, "path": path, "checkpoint": self.checkpoint}
        return "Result(\n" + ",\n".join(f"  {k}={v!r}" for k, v in shown.items()) + "\n)"


def result_of(trial: Trial) -> Result:
    metrics = trial.last_result or {"trial_id": trial.trial_id, "config": trial.config}
    home = trial._location
    kept = checkpoints_of(trial, best(trial.saved_checkpoints, trial.checkpoint_config))
    return Result(metrics, trial.checkpoint, trial.error, home.path, None, kept, home.filesystem)


def result_of_run(home: Location, record: runs.RunRecord) -> Result:
    places = record.locate(home)
    kept = [(places[each.name], each.metrics) for each in best(record.saved(), record.retention)]
    latest = next(reversed(places.values()), None)
    metrics, error = codec.decode(record.metrics), codec.decode(record.error)
    if isinstance(error, codec.Unloadable):
        error = RuntimeError(error.text)
    result = Result(metrics, latest, error, home.path, None, kept, home.filesystem)
    result._is_of_run, result.return_value = True, codec.decode(record.return_value)
    return result


def checkpoints_of(trial: Trial, checkpoints: list[SavedCheckpoint]) -> list[Scored]:
    return [
        (trial.locate(saved), {**saved.metrics, "config": trial.config}) for saved in checkpoints
    ]


def best_checkpoint(checkpoints: list[Scored], metric: str, mode: str) -> Checkpoint | None:
    scores = {each: value for each, row in checkpoints if (value := score(row, metric)) is not None}
    return (max if mode == "max" else min)(scores, key=scores.__getitem__) if scores else None
