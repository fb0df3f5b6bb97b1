"""Writes an experiment's settings as JSON, so that they outlive this Python and this release.

Tune's own domains, searchers, schedulers and so on are saved as a class name and the arguments
they were made with. Only the user's objects are pickled, each by itself. What those plug-ins
learn during a run is not saved here: they learn it again from the stored trials.
"""

from __future__ import annotations

import datetime
import importlib
import warnings
from typing import TYPE_CHECKING, Any

from localray.core.optional import require
from localray.training import codec

if TYPE_CHECKING:
    from typing_extensions import Self

_TAG = "$setting"

# The names are part of the stored format. Their modules are not.
_HOMES = {
    "localray.tune.search.sample": "Categorical Float Function Integer",
    "localray.tune.search": "BasicVariantGenerator ConcurrencyLimiter Repeater",
    "localray.tune.search.optuna": "OptunaSearch",
    "localray.tune.search.hyperopt": "HyperOptSearch",
    "localray.tune.search.bayesopt": "BayesOptSearch",
    "localray.tune.search.nevergrad": "NevergradSearch",
    "localray.tune.schedulers.pbt_replay": "PopulationBasedTrainingReplay",
    "localray.tune.schedulers.resource_changing_scheduler": "DistributeResources "
    "DistributeResourcesToTopJob ResourceChangingScheduler",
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
    _dispensable: tuple[str, ...] = ()  # Keyword arguments to do without if they no longer load.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._arguments = args, kwargs
        return self

    def _head_start(self) -> Any:
        """What it was taught between being made and being run, as plain data."""
        return None

    def _take_head_start(self, data: Any) -> None:
        raise NotImplementedError


def encode(value: Any) -> Any:
    return codec.encode(_describe(value))


def decode(data: Any) -> Any:
    return _rebuild(codec.decode(data))


def _describe(value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(_describe, value))
    if kind is dict:
        return {key: _describe(item) for key, item in value.items()}
    if kind is datetime.timedelta:
        return {_TAG: "timedelta", "seconds": value.total_seconds()}
    if kind.__module__ == "optuna.distributions":
        return {_TAG: "distribution", "json": _distributions().distribution_to_json(value)}
    if kind.__module__.startswith("localray.tune.") and kind.__name__ in _MODULE_OF:
        args, kwargs = value._arguments
        parts = {"args": list(args), "kwargs": kwargs, "head_start": value._head_start()}
        return {_TAG: kind.__name__, **_describe(parts)}
    return value


def _rebuild(data: Any) -> Any:
    kind = type(data)
    if kind is codec.Unloadable:
        why = "no longer loads" if data.pickled else "could not be saved"
        raise UnreadableError(f"{data} {why}.")
    if kind is list or kind is tuple:
        return kind(map(_rebuild, data))
    if kind is not dict:
        return data
    match data.get(_TAG):
        case None:
            return {key: _rebuild(item) for key, item in data.items()}
        case "timedelta":
            return datetime.timedelta(seconds=data["seconds"])
        case "distribution":
            return _distributions().json_to_distribution(data["json"])
        case name if name in _MODULE_OF:
            return _construct(getattr(importlib.import_module(_MODULE_OF[name]), name), data)
        case name:
            raise UnreadableError(f"This release of localray knows no setting of type {name!r}.")


def _construct(kind: type[Rebuildable], data: dict[str, Any]) -> Rebuildable:
    kwargs = dict(data["kwargs"])
    for name in kind._dispensable:
        if isinstance(kwargs.get(name), codec.Unloadable):
            warnings.warn(
                f"The {name} of {kind.__name__}, {kwargs.pop(name)}, cannot be restored. "
                "The default takes its place.",
                stacklevel=1,
            )
    value = kind(*_rebuild(data["args"]), **_rebuild(kwargs))
    if data["head_start"] is not None:
        value._take_head_start(_rebuild(data["head_start"]))
    return value


def _distributions() -> Any:
    return require("optuna.distributions", "this search space", extra="tune")
