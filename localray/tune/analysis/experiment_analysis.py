"""The trials of an experiment, compared."""

from __future__ import annotations

import logging
import os
from functools import cached_property
from typing import Any

from localray.filesystems.location import Location
from localray.training.checkpoint import Checkpoint
from localray.training.checks import check_mode
from localray.training.nested import flatten
from localray.training.scores import score
from localray.tune import ranking
from localray.tune.analysis.frames import to_frame
from localray.tune.analysis.result import best_checkpoint, checkpoints_of
from localray.tune.storage.reading import read_experiment, read_results
from localray.tune.trainable.runners import DEFAULT_METRIC
from localray.tune.trial import Trial

_logger = logging.getLogger("localray.tune")


class ExperimentAnalysis:
    """What `tune.run` returns. Given only a path, it reads that experiment and its pickles."""

    _filesystem: Any = None  # Stored pickles may lack it.

    def __init__(
        self,
        experiment_checkpoint_path: str | os.PathLike[str],
        *,
        storage_filesystem: Any = None,
        trials: list[Trial] | None = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        check_mode(default_mode, "default_mode")
        directory = Location.of(experiment_checkpoint_path, storage_filesystem)
        if directory.name.startswith("experiment_state") and directory.name.endswith(".json"):
            directory = directory.parent
        if trials is None:
            stored = read_experiment(directory)
            trials = stored.trials
            if default_metric in (None, stored.metric):
                default_metric, default_mode = stored.metric, default_mode or stored.mode
        self.experiment_path, self._filesystem = directory.path, directory.filesystem
        self.trials = trials
        self.default_metric = default_metric or (DEFAULT_METRIC if default_mode else None)
        self.default_mode = default_mode

    # The best, by the default metric and mode

    @property
    def best_trial(self) -> Trial | None:
        """The trial whose last result is best, by the default metric and mode."""
        return self.get_best_trial()

    @property
    def best_config(self) -> dict[str, Any] | None:
        """The config of `best_trial`."""
        return self.get_best_config()

    @property
    def best_result(self) -> dict[str, Any]:
        """The last result of `best_trial`."""
        return self._best().last_result

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The best checkpoint of `best_trial`."""
        return self.get_best_checkpoint(self._best())

    @property
    def best_dataframe(self) -> Any:
        """A row for each result of `best_trial`."""
        return to_frame(read_results(self._best()))

    @property
    def best_result_df(self) -> Any:
        """`best_result` as one row, indexed by the trial's id."""
        return to_frame([self.best_result]).set_index("trial_id")

    # All trials

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        """The last result of each trial, by its id."""
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> Any:
        """The last result of each trial, indexed by its id."""
        frame = to_frame(_row(trial, trial.last_result) for trial in self.trials)
        return frame.set_index("trial_id") if self.trials else frame

    @cached_property
    def trial_dataframes(self) -> dict[str, Any]:
        """All results of each trial, by its id."""
        return {trial.trial_id: to_frame(read_results(trial)) for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> Any:
        """A row for each trial that has a result: its last, or its best by `metric` and `mode`."""
        check_mode(mode)
        if mode and not metric:
            raise ValueError("A mode needs a metric to go with it.")
        rows = []
        for trial in self.trials:
            result = trial.last_result
            if metric and mode:
                scored = [row for row in read_results(trial) if score(row, metric) is not None]
                pick = max if mode == "max" else min
                result = pick(scored, key=lambda row: score(row, metric) or 0.0, default={})
            if result and trial.has_reported_at_least_once:
                rows.append({**_row(trial, result), "logdir": trial.trial_id})
        # A number that only other results had is a column too, with nothing in it.
        return to_frame(rows, (name for trial in self.trials for name in trial.metric_analysis))

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[str, Any]]:
        """Each trial's config, by its id. `prefix` flattens it, to keys such as `config/lr`."""
        return {
            trial.trial_id: flatten({"config": trial.config}) if prefix else trial.config
            for trial in self.trials
        }

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        """`scope` says which of a trial's values counts: "all" means its best.

        The others are "last", "avg", "last-5-avg" and "last-10-avg".
        """
        if len(self.trials) == 1:
            return self.trials[0]
        try:
            return self._best(metric, mode, scope, filter_nan_and_inf)
        except RuntimeError as error:
            _logger.warning("%s", error)
            return None

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any] | None:
        """The config of the trial that `get_best_trial` gives."""
        trial = self.get_best_trial(metric, mode, scope)
        return trial.config if trial else None

    def get_best_checkpoint(
        self, trial: Trial | str, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        """Of the trial's kept checkpoints, the one that came with the best `metric`, or None.

        `trial` may also be its directory.
        """
        if isinstance(trial, str):
            by_path = {each.path: each for each in self.trials}
            place = Location.of(trial, self._filesystem)
            if (path := place.path) not in by_path:
                raise ValueError(
                    f"{place} is not the directory of one of this experiment's trials."
                )
            trial = by_path[path]
        metric = metric or self.default_metric or "training_iteration"
        kept = checkpoints_of(trial, trial.saved_checkpoints)
        return best_checkpoint(kept, *self._goal(metric, mode))

    def get_last_checkpoint(
        self, trial: Trial | None = None, metric: str = "training_iteration", mode: str = "max"
    ) -> Checkpoint | None:
        """Of `trial`, or else of the best by `metric`: by default, the one that got furthest."""
        return (trial or self._best(metric, mode)).checkpoint

    def _best(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial:
        if scope not in ranking.SCOPES:
            raise ValueError(f"scope must be one of {ranking.SCOPES}, but got {scope!r}.")
        if len(self.trials) == 1 and not (metric or self.default_metric):
            return self.trials[0]
        metric, mode = self._goal(metric, mode)
        best = ranking.Ranking(metric, mode, scope, filter_nan_and_inf).best(self.trials)
        if best is None:
            known = sorted({str(name) for trial in self.trials for name in trial.metric_analysis})
            raise RuntimeError(
                f"No best trial found for the given metric: {metric!r}. "
                + ("Its values are all NaN or infinite." if metric in known else f"Try {known}.")
            )
        return best

    def _goal(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        check_mode(mode)
        metric, mode = metric or self.default_metric, mode or self.default_mode
        if not metric or not mode:
            raise ValueError(
                f"No {'mode' if metric else 'metric'} is provided. Pass `metric` and `mode` here, "
                "or to TuneConfig or tune.run()."
            )
        return metric, mode


def _row(trial: Trial, result: dict[str, Any]) -> dict[str, Any]:
    return {**result, "trial_id": trial.trial_id, "config": trial.config}
