"""The trials of an experiment. Every change to one passes through here, and so into storage."""

from __future__ import annotations

import os
import time
from typing import Any

from localray.training import codec, retention
from localray.training.nested import without_config
from localray.training.records import Json
from localray.training.retention import SavedCheckpoint
from localray.tune.config import ResumeConfig, ResumeType
from localray.tune.placeholders import Placeholders
from localray.tune.storage.records import Encoder
from localray.tune.storage.writing import ExperimentWriter
from localray.tune.trial import Trial


class Ledger:
    def __init__(
        self,
        writer: ExperimentWriter,
        placeholders: Placeholders,
        trials: list[Trial],
        elapsed: float,
    ) -> None:
        self.trials = trials
        self.by_id = {trial.trial_id: trial for trial in trials}
        self.live = {trial: None for trial in trials if not trial.is_finished()}  # An ordered set.
        self.writer = writer
        self._encoder = Encoder(placeholders)
        self._objects = codec.encode(placeholders.objects)
        self._directories = {trial.relative_logdir for trial in trials}
        self._origin = time.monotonic() - elapsed

    @property
    def elapsed(self) -> float:
        """Seconds of running, those before a restore included."""
        return time.monotonic() - self._origin

    def add(self, trial: Trial) -> None:
        if trial.trial_id in self.by_id:
            raise ValueError(f"There is already a trial with the id {trial.trial_id!r}.")
        # A trial_dirname_creator may repeat itself, or the name of an earlier experiment's trial.
        if trial.relative_logdir in self._directories or os.path.exists(trial.local_path):
            trial.relative_logdir += f"_{trial.trial_id}"
        self._directories.add(trial.relative_logdir)
        self.trials.append(trial)
        self.by_id[trial.trial_id] = trial
        self.live[trial] = None
        self.writer.note({"add": self._encoder.trial(trial)})

    def update(self, trial: Trial, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(trial, name, value)
        if trial.is_finished():
            self.live.pop(trial, None)
        self._note(trial, "set", self._encoder.trial(trial, tuple(fields)))

    def record(self, trial: Trial, result: dict[str, Any]) -> None:
        trial.record(result)
        self._note(trial, "result", codec.encode(without_config(result)))

    def add_checkpoint(self, trial: Trial, name: str, metrics: dict[str, Any]) -> None:
        saved = SavedCheckpoint(name, {**without_config(metrics), "checkpoint_dir_name": name})
        trial.add_checkpoint(saved)
        self._note(trial, "checkpoint", codec.encode(saved._asdict()))
        for surplus in retention.surplus(trial.saved_checkpoints, trial.checkpoint_config):
            trial.drop_checkpoint(surplus.name)
            self._note(trial, "drop", surplus.name)
            self.writer.delete_later(trial._location / surplus.name)

    def commit(self) -> None:
        self.writer.commit(self.elapsed)

    def snapshot(self, header: Json, *, final: bool = False) -> None:
        trials = [self._encoder.trial(trial) for trial in self.trials]
        content = {**header, "elapsed": self.elapsed, "objects": self._objects, "trials": trials}
        self.writer.snapshot(content, final=final)

    def _note(self, trial: Trial, kind: str, data: Any) -> None:
        self.writer.note({"trial": trial.trial_id, kind: data})


def reopen(stored: Trial, config: ResumeConfig) -> Trial:
    """What becomes of a stored trial in a restored experiment."""
    choices = {Trial.TERMINATED: config.finished, Trial.ERROR: config.errored}
    choice = choices.get(stored.status, config.unfinished)
    if choice is ResumeType.RESTART and stored.start_time is not None:
        return stored.restarted()
    if choice is ResumeType.SKIP:
        if not stored.is_finished():
            stored.status = Trial.TERMINATED
        return stored
    if stored.status == Trial.ERROR:
        stored.num_failures, stored.error, stored.error_text = 0, None, None
    if stored.status != Trial.PAUSED:  # The scheduler decides when a paused trial goes on.
        stored.status = Trial.PENDING
    return stored
