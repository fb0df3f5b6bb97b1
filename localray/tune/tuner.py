"""The entry point of an experiment."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from localray.filesystems.location import Location
from localray.training.checks import check_type
from localray.tune.analysis.experiment_analysis import ExperimentAnalysis
from localray.tune.analysis.result_grid import ResultGrid
from localray.tune.config import ResumeConfig, ResumeType, RunConfig, TuneConfig
from localray.tune.execution.running import Run
from localray.tune.experiment import storage_root
from localray.tune.storage import plans
from localray.tune.storage.reading import read_experiment, snapshot_names
from localray.tune.storage.settings import SavedSettings
from localray.tune.trainable.registry import check_sendable, look_up


class Tuner:
    """Runs a trainable on configs from `param_space`.

    >>> Tuner(train, param_space={"lr": loguniform(1e-4, 1)}).fit().get_best_result("loss", "min")
    """

    def __init__(
        self,
        trainable: Any = None,
        *,
        param_space: dict[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        if for_tuner := getattr(trainable, "_for_tuner", None):  # It is one of Train's trainers.
            param_space, run_config = for_tuner(param_space, run_config)
        check_sendable(trainable)
        self._trainable = trainable
        self._param_space = param_space
        self._tune_config = tune_config or TuneConfig()
        self._run_config = run_config or RunConfig()
        check_type("param_space", {} if param_space is None else param_space, dict)
        check_type("tune_config", self._tune_config, TuneConfig)
        check_type("run_config", self._run_config, RunConfig)
        self._restore: tuple[Location, ResumeConfig] | None = None
        self._results: ResultGrid | None = None
        self._planned_in: Location | None = None
        if self._run_config.name:
            with contextlib.suppress(Exception):  # `fit` meets the same fault, and explains it.
                self._store_plan(self._run_config.name)

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        """Whether the directory holds an experiment. `restore` says if that is unusable."""
        directory = Location.of(path, storage_filesystem)
        return bool(snapshot_names(directory)) or plans.exists(directory)

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: dict[str, Any] | None = None,
        storage_filesystem: Any = None,
        *,
        _resume_config: ResumeConfig | None = None,
    ) -> Tuner:
        """A Tuner that goes on with the experiment in `path`. This loads its pickles.

        `param_space` is needed only for objects that cannot be stored, such as ObjectRefs.
        `resume_errored` wins over `restart_errored`.
        """
        directory = Location.of(path, storage_filesystem)
        tuner = cls(trainable, param_space=param_space)
        stored = read_experiment(directory, unpickle=False)
        saved = SavedSettings(stored)
        if (name := look_up(trainable)[0]) != saved.trainable_name:
            raise ValueError(
                f"The experiment in {directory} ran the trainable {saved.trainable_name!r}, but "
                f"got {name!r}. Restore it with the same one."
            )
        if param_space is not None and sorted(map(str, param_space)) != saved.parameters:
            raise ValueError(
                f"param_space must have the experiment's parameters, {saved.parameters}, but has "
                f"{sorted(map(str, param_space))}. To search another space, start a new experiment."
            )
        errored = ResumeType.RESTART if restart_errored else ResumeType.SKIP
        choices = _resume_config or ResumeConfig(
            unfinished=ResumeType.RESUME if resume_unfinished else ResumeType.SKIP,
            errored=ResumeType.RESUME if resume_errored else errored,
        )
        tuner._restore = directory, choices
        return tuner

    def fit(self) -> ResultGrid:
        """Run the trials. One that fails raises nothing here: see the results' `errors`."""
        if self._restore:
            run = self._restored_run(*self._restore)
        else:
            run = Run(self._trainable, self._param_space or {}, self._tune_config, self._run_config)
        if self._planned_in:  # Settings that the run refuses must not be restored.
            with contextlib.suppress(Exception):  # Storage may forbid deleting, which is harmless.
                plans.withdraw(self._planned_in)
            self._planned_in = None
        self._results = ResultGrid(run.execute())
        return self._results

    def get_results(self) -> ResultGrid:
        """Those of `fit`, or those stored in a restored experiment."""
        if self._results is not None:
            return self._results
        if self._restore and snapshot_names(self._restore[0]):
            directory, _ = self._restore
            return ResultGrid(
                ExperimentAnalysis(directory.path, storage_filesystem=directory.filesystem)
            )
        raise RuntimeError("There are no results yet. Call fit(), or use Tuner.restore().")

    def _store_plan(self, name: str) -> None:
        run, space = self._run_config, self._param_space or {}
        directory = storage_root(run.storage_path, run.storage_filesystem) / name
        if plans.write(directory, look_up(self._trainable)[0], space, self._tune_config, run):
            self._planned_in = directory

    def _restored_run(self, directory: Location, choices: ResumeConfig) -> Run:
        saved = SavedSettings(read_experiment(directory, unpickle=self._param_space is None))
        if not snapshot_names(directory):
            self._planned_in = directory
        return Run(
            self._trainable,
            saved.param_space() if self._param_space is None else self._param_space,
            saved.tune_config(),
            saved.run_config(directory),
            None if self._planned_in else choices,
            saved.first_checkpoint,
        )
