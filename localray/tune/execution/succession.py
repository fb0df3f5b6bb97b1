"""Keeps a trial's next process clear of one that was given up, and may still be running."""

from __future__ import annotations

from localray.training.shelf import checkpoint_name, clear_drafts, new_series
from localray.tune.storage.writing import ExperimentWriter
from localray.tune.trial import Trial


class Succession:
    """A process waits for the driver after each checkpoint, so it has at most one more to write."""

    def __init__(self, writer: ExperimentWriter) -> None:
        self._writer = writer
        # Nothing says how far the processes of an earlier run have got, or whether they have ended.
        self._first_series = "" if writer.is_first_run else new_series()
        self._series: dict[Trial, str] = {}  # Of the trials that have had a process given up.

    def series(self, trial: Trial) -> str:
        """The series of the checkpoints that are written for the trial from now on."""
        is_remote = trial.storage and trial.storage.is_remote
        return self._series.get(trial, self._first_series) if is_remote else ""

    def give_up(self, trial: Trial) -> None:
        """The outcome of the step that the trial's process is in will never be taken."""
        if (home := trial._location).is_remote:
            unheard = checkpoint_name(trial.next_checkpoint_index, self.series(trial))
            self._writer.delete_later(home / unheard)
        self._series[trial] = new_series()

    def tidy(self) -> None:
        """Remove the drafts that nobody has accepted, once all processes have ended."""
        for trial in self._series:
            clear_drafts(trial._location)
