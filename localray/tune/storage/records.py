"""Trials, and changes to them, as the JSON that docs/reference/formats.md describes."""

from __future__ import annotations

from typing import Any

from localray.training import codec
from localray.training.errors import TuneError
from localray.training.nested import without_config
from localray.training.records import SNAPSHOT_PREFIX as SNAPSHOT_PREFIX
from localray.training.records import Json, plain_name
from localray.training.resources import PlacementGroupFactory
from localray.training.retention import SavedCheckpoint
from localray.training.storage_context import StorageContext
from localray.tune.config import CheckpointConfig
from localray.tune.placeholders import Placeholders
from localray.tune.trial import Trial

FORMAT = "localray.tune"
VERSION = 1
JOURNAL_PREFIX = "journal-"
PLAN = "planned_experiment.json"  # A snapshot with no trials, from before the first run.

_SETTINGS: dict[str, Any] = {
    "trainable_name": str,
    "parameters": list,
    "param_space": dict,
    "first_checkpoint": str | None,
    "tune_config": dict,
    "run_config": dict,
    "failure_config": dict,
    "checkpoint_config": dict,
}
STATE = ("search", "stopper", "callbacks")


# A trial's attributes, by the same names. Changing this list changes the format.
_KINDS: dict[str, Any] = {
    "trial_id": str,
    "trainable_name": str,
    "trial_name": object,  # Whatever the user's creator returned.
    "relative_logdir": str,
    "experiment_tag": str,
    "config": object,  # Any mapping.
    "evaluated_params": dict,
    "search_memo": object,
    "placement_group_factory": dict | None,
    "stopping_criterion": dict,
    "checkpoint_config": dict,
    "max_failures": int,
    "status": str,
    "start_time": float | int | None,
    "last_result": dict,
    "metric_analysis": dict,
    "saved_checkpoints": list,
    "next_checkpoint_index": int,
    "num_failures": int,
    "error_text": str | None,
    "error": object,
}
_FIELDS = tuple(_KINDS)
_STATUSES = (Trial.PENDING, Trial.RUNNING, Trial.PAUSED, Trial.TERMINATED, Trial.ERROR)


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
                return vars(value)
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
            if name not in _KINDS:
                raise ValueError(f"a trial has no field {name!r}")
            value = _checked(name, self._decode(data), _KINDS[name])
            setattr(trial, name, self._rich(name, value))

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


def settings(data: Json | None) -> Json | None:
    if data is None:
        return None
    return {name: _checked(name, data[name], kind) for name, kind in _SETTINGS.items()}


def _checked(name: str, value: Any, kind: Any) -> Any:
    """An object of the user's, such as a subclass of dict, may have come to be unloadable."""
    if not isinstance(value, kind | codec.Unloadable):
        raise TypeError(f"{name} cannot be {value!r:.50}")
    return value


def _saved(record: Json) -> SavedCheckpoint:
    return SavedCheckpoint(plain_name(record["name"]), dict(record["metrics"]))
