"""Trials, and changes to them, as the JSON that docs/experiment-format.md describes."""

from __future__ import annotations

import dataclasses
from typing import Any

from localray.tune import codec
from localray.tune.config import CheckpointConfig
from localray.tune.errors import TuneError
from localray.tune.placeholders import Placeholders
from localray.tune.resources import PlacementGroupFactory
from localray.tune.retention import SavedCheckpoint
from localray.tune.storage.context import StorageContext
from localray.tune.trial import Trial

FORMAT = "localray.tune"
VERSION = 1
SNAPSHOT_PREFIX = "experiment_state-"
JOURNAL_PREFIX = "journal-"

SETTINGS = (
    "trainable_name",
    "parameters",
    "param_space",
    "first_checkpoint",
    "tune_config",
    "run_config",
    "failure_config",
    "checkpoint_config",
)
STATE = ("search", "stopper", "callbacks")

Json = dict[str, Any]

# A trial's attributes, by the same names. Changing this list changes the format.
_FIELDS = (
    "trial_id",
    "trainable_name",
    "trial_name",
    "relative_logdir",
    "experiment_tag",
    "config",
    "evaluated_params",
    "search_memo",
    "placement_group_factory",
    "stopping_criterion",
    "checkpoint_config",
    "max_failures",
    "status",
    "start_time",
    "last_result",
    "metric_analysis",
    "saved_checkpoints",
    "next_checkpoint_index",
    "num_failures",
    "error_text",
    "error",
)
_STATUSES = (Trial.PENDING, Trial.RUNNING, Trial.PAUSED, Trial.TERMINATED, Trial.ERROR)


def without_config(result: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key != "config"}


class Encoder:
    def __init__(self, placeholders: Placeholders) -> None:
        self._placeholders = placeholders

    def trial(self, trial: Trial, fields: tuple[str, ...] = _FIELDS) -> Json:
        return {name: codec.encode(self._plain(name, getattr(trial, name))) for name in fields}

    def _plain(self, name: str, value: Any) -> Any:
        match name:
            case "config" | "evaluated_params":
                return self._placeholders.hide(value)
            case "placement_group_factory":
                return value and value.to_json()
            case "checkpoint_config":
                return dataclasses.asdict(value)
            case "last_result":
                return without_config(value)
            case "saved_checkpoints":
                return [saved._asdict() for saved in value]
        return value


class Decoder:
    """Builds trials up from a snapshot's records and the journal's changes."""

    def __init__(self, storage: StorageContext, placeholders: Placeholders, unpickle: bool) -> None:
        self._storage = storage
        self._placeholders = placeholders
        self._unpickle = unpickle
        self._trials: dict[str, Trial] = {}

    def add(self, record: Json) -> None:
        trial = self._trials[record["trial_id"]] = Trial("", storage=self._storage)
        self._set(trial, {name: record[name] for name in _FIELDS})

    def apply(self, change: Json) -> None:
        if "add" in change:
            self.add(change["add"])
            return
        trial = self._trials[change["trial"]]
        if "set" in change:
            self._set(trial, change["set"])
        elif "result" in change:
            trial.record(self._decode(change["result"]))
        elif "checkpoint" in change:
            trial.add_checkpoint(_saved(self._decode(change["checkpoint"])))
        else:
            trial.drop_checkpoint(change["drop"])

    def trials(self) -> list[Trial]:
        for trial in self._trials.values():
            if trial.last_result:
                trial.last_result["config"] = trial.config
            if trial.error_text and not isinstance(trial.error, BaseException):
                trial.error = TuneError(trial.error_text)
        return list(self._trials.values())

    def _set(self, trial: Trial, fields: Json) -> None:
        for name, data in fields.items():
            if name not in _FIELDS:
                raise ValueError(f"a trial has no field {name!r}")
            setattr(trial, name, self._rich(name, self._decode(data)))

    def _decode(self, data: Any) -> Any:
        return codec.decode(data, unpickle=self._unpickle)

    def _rich(self, name: str, value: Any) -> Any:
        match name:
            case "config" | "evaluated_params":
                return self._placeholders.reveal(dict(value))
            case "placement_group_factory":
                return value and PlacementGroupFactory(**value)
            case "checkpoint_config":
                return CheckpointConfig(**value)
            case "saved_checkpoints":
                return [_saved(saved) for saved in value]
            case "relative_logdir":
                return plain_name(value)
            case "status" if value not in _STATUSES:
                raise ValueError(f"{value!r} is no status")
        return value


def plain_name(name: Any) -> str:
    """Stored names are joined to paths that get deleted, so none may lead out of its directory."""
    if not isinstance(name, str) or "/" in name or name in ("", ".", ".."):
        raise ValueError(f"{name!r} is not a plain file name")
    return name


def _saved(record: Json) -> SavedCheckpoint:
    return SavedCheckpoint(plain_name(record["name"]), dict(record["metrics"]))
