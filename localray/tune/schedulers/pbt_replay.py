"""Trains one trial with the schedule of configs that population-based training has found."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from localray.training.nested import copy_containers
from localray.tune.schedulers.base import FIFOScheduler, History, Result, TrialControl
from localray.tune.schedulers.pbt_policy import read_policy

if TYPE_CHECKING:
    from localray.tune.trial import Trial


class PopulationBasedTrainingReplay(FIFOScheduler):
    """Gives one trial the configs of a `pbt_policy_*.txt`, each from the iteration it began at.

    `config` is the first of them. At each change the trial goes on from its latest checkpoint, so
    it must save them as it did under PopulationBasedTraining.
    """

    needs_population = True

    def __init__(self, policy_file: str | os.PathLike[str]) -> None:
        self.policy_file = os.path.abspath(os.path.expanduser(policy_file))
        self._arguments = (self.policy_file,), {}
        self.config, self._changes = read_policy(self.policy_file)
        self._made = 0  # How many of the changes have been made.
        self._trial_id: str | None = None

    def prepare(self, metric: str | None, mode: str | None) -> None:
        super().prepare(metric, mode)
        self._made, self._trial_id = 0, None

    def on_trial_add(self, tune_controller: TrialControl, trial: Trial) -> None:
        if self._trial_id is not None:
            raise ValueError(
                "More than one trial was added to a PBT replay, and all would follow the same "
                "schedule. Set num_samples=1, and use no grid_search()."
            )
        self._trial_id = trial.trial_id
        if self.config is not None:
            trial.config = copy_containers(self.config)
        elif not trial.config:
            raise ValueError(f"{self.policy_file} is empty, so the trial needs a param_space.")

    def on_trial_result(self, tune_controller: TrialControl, trial: Trial, result: Result) -> str:
        iteration = result.get("training_iteration", 0)
        due = sum(change.iteration <= iteration for change in self._changes)
        if due <= self._made:
            return self.CONTINUE
        self._made = due
        tune_controller.save_trial(trial)
        if trial.checkpoint is None:
            warnings.warn(
                "The replayed trial has no checkpoint, so it starts over with its next config. "
                "Pass one to tune.report().",
                stacklevel=1,
            )
        tune_controller.clone_trial(trial, trial, copy_containers(self._changes[due - 1].config))
        return self.NOOP

    def resume(
        self, tune_controller: TrialControl, trials: Sequence[Trial], history: History
    ) -> None:
        for trial in trials:
            self._trial_id = trial.trial_id
            reached = trial.last_result.get("training_iteration", 0)
            due = [change for change in self._changes if change.iteration <= reached]
            # The run may have ended between a result and the change that it called for.
            self._made = (
                len(due) if due and due[-1].config == trial.config else max(len(due) - 1, 0)
            )
