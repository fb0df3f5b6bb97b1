"""Writes an experiment's settings as JSON, so that they outlive this Python and this release.

Tune's own domains, searchers, schedulers and so on are saved as a class name and the arguments
they were made with. Only the user's objects are pickled, each by itself. What those plug-ins
learn during a run is not saved here: they learn it again from the stored trials.
"""

from __future__ import annotations

import base64
import datetime
import importlib
import math
import pickle
import sys
from typing import Any

_TAG = "$type"

# The names are part of the stored format. Their modules are not.
_HOMES = {
    "localray.tune.search.sample": "Categorical Float Function Integer",
    "localray.tune.search": "BasicVariantGenerator ConcurrencyLimiter Repeater",
    "localray.tune.search.optuna": "OptunaSearch",
    "localray.tune.schedulers": "AsyncHyperBandScheduler FIFOScheduler HyperBandScheduler "
    "MedianStoppingRule PopulationBasedTraining",
    "localray.tune.stopper": "CombinedStopper ExperimentPlateauStopper FunctionStopper "
    "MaximumIterationStopper NoopStopper ThresholdStopper TimeoutStopper TrialPlateauStopper",
    "localray.tune.logger": "CSVLoggerCallback JsonLoggerCallback TBXLoggerCallback",
    "localray.tune.progress": "CLIReporter JupyterNotebookReporter",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}


class UnreadableError(Exception):
    """A saved setting cannot be rebuilt here."""


class Rebuildable:
    """Remembers the arguments that it was made with."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._arguments = args, kwargs
        return self

    @classmethod
    def _decode_options(cls, data: Any) -> Any:
        return decode(data)

    def _head_start(self) -> Any:
        """What it was taught between being made and being run, as JSON."""
        return None

    def _take_head_start(self, data: Any) -> None:
        raise NotImplementedError


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {_TAG: "float", "value": repr(value)}
    if kind is list:
        return [encode(item) for item in value]
    if kind is tuple:
        return {_TAG: "tuple", "items": [encode(item) for item in value]}
    if kind is range:
        return {_TAG: "range", "items": [value.start, value.stop, value.step]}
    if kind is dict:
        if _TAG not in value and all(type(key) is str for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {_TAG: "dict", "items": [[encode(key), encode(item)] for key, item in value.items()]}
    if kind is datetime.timedelta:
        return {_TAG: "timedelta", "seconds": value.total_seconds()}
    if isinstance(value, Rebuildable) and kind.__module__.startswith("localray.tune."):
        args, kwargs = value._arguments
        return {
            _TAG: kind.__name__,
            "args": encode(list(args)),
            "kwargs": encode(kwargs),
            "head_start": value._head_start(),
        }
    if _is_optuna_distribution(value):
        text = sys.modules["optuna"].distributions.distribution_to_json(value)
        return {_TAG: "optuna_distribution", "json": text}
    return _encode_foreign(value)


def _is_optuna_distribution(value: Any) -> bool:
    return type(value).__module__ == "optuna.distributions"


def _encode_foreign(value: Any) -> Any:
    import cloudpickle

    name = getattr(value, "__qualname__", type(value).__qualname__)
    try:
        data = base64.b64encode(cloudpickle.dumps(value)).decode()
    except Exception as error:  # The run itself does not need the pickle; only a restore does.
        return {_TAG: "unsaved", "name": str(name), "reason": str(error)}
    return {_TAG: "pickle", "name": str(name), "data": data}


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    match data.get(_TAG):
        case None:
            return {key: decode(item) for key, item in data.items()}
        case "float":
            return float(data["value"])
        case "tuple":
            return tuple(decode(data["items"]))
        case "range":
            return range(*data["items"])
        case "dict":
            return dict(decode(data["items"]))
        case "timedelta":
            return datetime.timedelta(seconds=data["seconds"])
        case "optuna_distribution":
            from localray.tune.search.optuna_spaces import import_optuna

            return import_optuna().distributions.json_to_distribution(data["json"])
        case "pickle":
            return _unpickle(data)
        case "unsaved":
            raise UnreadableError(f"{data['name']} could not be saved: {data['reason']}")
        case name if name in _MODULE_OF:
            return _rebuild(name, data)
        case name:
            raise UnreadableError(f"This release of localray knows no setting of type {name!r}.")


def _unpickle(data: dict[str, Any]) -> Any:
    try:
        return pickle.loads(base64.b64decode(data["data"]))
    except Exception as error:
        raise UnreadableError(f"The saved {data['name']} no longer loads: {error!r}") from error


def _rebuild(name: str, data: dict[str, Any]) -> Any:
    kind = getattr(importlib.import_module(_MODULE_OF[name]), name)
    value = kind(*decode(data["args"]), **kind._decode_options(data["kwargs"]))
    if data["head_start"] is not None:
        value._take_head_start(data["head_start"])
    return value
