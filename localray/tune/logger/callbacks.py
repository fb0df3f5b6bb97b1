"""The loggers. Each result is in its files by the time that the callback returns."""

from __future__ import annotations

import csv
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from localray.filesystems import files
from localray.filesystems.files import append
from localray.training import variables
from localray.training.nested import flatten, without_config
from localray.training.scores import as_float
from localray.tune.callback import Callback
from localray.tune.logger import events
from localray.tune.logger.appending import drop_torn_line, widen
from localray.tune.logger.text import to_cell, to_json
from localray.tune.saving import Rebuildable

if TYPE_CHECKING:
    from localray.tune.trial import Trial

Result = dict[str, Any]

_MOST_WIDENINGS = 100  # Each rewrites the file, and a trial may invent a name for every result.


class LoggerCallback(Callback, Rebuildable):
    """A Callback with simpler hooks, for writing trials' results somewhere."""

    def log_trial_start(self, trial: Trial) -> None:
        """The trial starts, for the first time or again."""

    def log_trial_restore(self, trial: Trial) -> None:
        """The trial goes on from a checkpoint."""

    def log_trial_save(self, trial: Trial) -> None:
        """The trial has written a checkpoint."""

    def log_trial_result(self, iteration: int, trial: Trial, result: Result) -> None:
        """The trial has reported a result."""

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """The trial has ended for good."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Result, **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=True)


class JsonLoggerCallback(LoggerCallback):
    """Writes the config to params.json, and each result as a line of result.json."""

    def log_trial_start(self, trial: Trial) -> None:
        files.write(f"{trial.local_path}/params.json", f"{to_json(trial.config)}\n".encode())
        if not drop_torn_line(path := f"{trial.local_path}/result.json"):
            append(path, b"")

    def log_trial_result(self, iteration: int, trial: Trial, result: Result) -> None:
        append(f"{trial.local_path}/result.json", f"{to_json(result)}\n".encode())


class CSVLoggerCallback(LoggerCallback):
    """Writes each result as a row of progress.csv, which gains a column for each new name."""

    def __init__(self) -> None:
        self._columns: dict[str, dict[Any, None]] = {}  # An ordered set for each trial.
        self._widenings: Counter[str] = Counter()

    def log_trial_result(self, iteration: int, trial: Trial, result: Result) -> None:
        path = f"{trial.local_path}/progress.csv"
        flat = flatten(without_config(result))
        header = ""
        if trial.trial_id not in self._columns:
            names = self._stored_columns(path)
            if names is None:
                names = list(flat)
                header = _row(names)
            self._columns[trial.trial_id] = dict.fromkeys(names)
        if not flat.keys() <= self._columns[trial.trial_id].keys():
            self._add_columns(trial.trial_id, path, flat)
        append(path, (header + _row(map(flat.get, self._columns[trial.trial_id]))).encode())

    @staticmethod
    def _stored_columns(path: str) -> list[Any] | None:
        if not drop_torn_line(path):
            return None
        with open(path, newline="", encoding="utf-8") as file:
            return [cell.removeprefix("'") for cell in next(csv.reader(file))]

    def _add_columns(self, trial_id: str, path: str, flat: Result) -> None:
        names = {str(name): name for name in flat}  # A stored header has only their text.
        columns = {names.get(str(name), name): None for name in self._columns[trial_id]}
        self._columns[trial_id] = columns
        if not (added := [name for name in flat if name not in columns]):
            return
        if self._widenings[trial_id] == _MOST_WIDENINGS:
            warnings.warn(
                "A trial keeps reporting new names. From now on they are only in result.json, and "
                "not in progress.csv.",
                stacklevel=1,
            )
            return
        self._widenings[trial_id] += 1
        widen(path, _row(added).encode(), len(added))
        columns.update(dict.fromkeys(added))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        self._columns.pop(trial.trial_id, None)
        self._widenings.pop(trial.trial_id, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The columns are read from the files again, so a stored pickle needs none of them."""
        vars(self).update(state, _columns={}, _widenings=Counter())


def _row(values: Iterable[Any]) -> str:
    return ",".join(map(to_cell, values)) + "\n"


class TBXLoggerCallback(LoggerCallback):
    """Writes each result's numbers, and the trial's parameters, for TensorBoard."""

    _NOT_PLOTTED = frozenset({"pid", "timestamp", "time_total_s", "training_iteration"})

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}

    def log_trial_result(self, iteration: int, trial: Trial, result: Result) -> None:
        now = time.time()
        values = {}
        for name, value in flatten(without_config(result)).items():
            number = None if name in self._NOT_PLOTTED else as_float(value)
            if number is not None and not math.isnan(number):
                values[f"ray/tune/{name}"] = number
        step = as_float(result.get("timesteps_total") or result.get("training_iteration"))
        record = events.scalars(now, int(step) if step and math.isfinite(step) else 0, values)
        if trial.trial_id not in self._paths:
            # A new file for each run, since a reader stops at a record that a crash has torn.
            name = f"events.out.tfevents.{now:.6f}.{os.uname().nodename}"
            self._paths[trial.trial_id] = f"{trial.local_path}/{name}"
            params = events.hyperparameters(now, trial.evaluated_params)
            record = events.header(now) + params + record
        append(self._paths[trial.trial_id], record)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        self._paths.pop(trial.trial_id, None)


def default_loggers(callbacks: Iterable[Callback] | None) -> list[Callback]:
    """The loggers that every experiment has, but for those among the user's `callbacks`."""
    kinds: list[type[LoggerCallback]] = [JsonLoggerCallback]  # A restore reads its files.
    if not variables.is_on("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"):
        kinds += [CSVLoggerCallback, TBXLoggerCallback]
    given = list(callbacks or ())
    return [kind() for kind in kinds if not any(isinstance(other, kind) for other in given)]
