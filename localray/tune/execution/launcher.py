"""Tells a process which trial to run."""

from __future__ import annotations

import os
from typing import Any

import localray
from localray.training import variables
from localray.training.checkpoint import Checkpoint
from localray.training.session import TuneContext
from localray.tune.experiment import Experiment
from localray.tune.trainable.meter import totals_of
from localray.tune.trainable.registry import look_up, saves_checkpoints
from localray.tune.trainable.worker import Assignment
from localray.tune.trial import Trial


class Launcher:
    """Holds this run's trainables. They are stored as objects, which no other run can name."""

    def __init__(self, experiment: Experiment | None) -> None:
        self._experiment = experiment
        self._trainables = {experiment.run_identifier: experiment.trainable} if experiment else {}
        self._refs: dict[str, localray.ObjectRef[Any]] = {}
        self._unwinding_seconds = variables.seconds("TUNE_FUNCTION_THREAD_TIMEOUT_S", 30.0)
        self._restore_retries = variables.count("TUNE_RESTORE_RETRY_NUM", 0)
        self.export_formats = experiment.export_formats if experiment else ()

    def trainable(self, trial: Trial) -> Any:
        name = trial.trainable_name
        if name not in self._trainables:
            self._trainables[name] = look_up(name)[1]
        return self._trainables[name]

    def is_class(self, trial: Trial) -> bool:
        return isinstance(self.trainable(trial), type)

    def saves_when_asked(self, trial: Trial) -> bool:
        return saves_checkpoints(self.trainable(trial))

    def code(self, trial: Trial) -> localray.ObjectRef[Any]:
        name = trial.trainable_name
        if name not in self._refs:
            try:
                self._refs[name] = localray.put(self.trainable(trial))
            except TypeError as error:
                raise TypeError(
                    f"The trainable {name} cannot be sent to a trial. {error}"
                ) from None
        return self._refs[name]

    def assignment(self, trial: Trial, series: str) -> Assignment:
        assert trial.storage and trial.placement_group_factory
        experiment = self._experiment
        progress = trial.saved_checkpoints[-1].metrics if trial.saved_checkpoints else {}
        first = Checkpoint(experiment.restore) if experiment and experiment.restore else None
        context = TuneContext(
            trial.storage.experiment_dir_name,
            trial.trial_id,
            trial.trial_name,
            trial.local_path,
            trial.placement_group_factory,
            trial._location,
        )
        sync = experiment.sync_config if experiment and trial.storage.is_remote else None
        return Assignment(
            context,
            trial.config,
            trial._location,
            checkpoint=trial.checkpoint or first,
            totals=totals_of(progress),
            next_checkpoint_index=trial.next_checkpoint_index,
            checkpoint_series=series,
            checkpoint_frequency=trial.checkpoint_config.checkpoint_frequency or 0,
            chdir=os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0",
            log_files=experiment.log_files if experiment else None,
            unwinding_seconds=self._unwinding_seconds,
            restore_retries=self._restore_retries,
            artifacts=sync if sync and sync.sync_artifacts else None,
        )
