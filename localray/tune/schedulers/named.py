"""Turns the `scheduler` of a TuneConfig, which may be a name, into a scheduler."""

from __future__ import annotations

from collections.abc import Callable

from localray.core.text import suggestion
from localray.tune.schedulers.async_hyperband import ASHAScheduler
from localray.tune.schedulers.base import FIFOScheduler, TrialScheduler
from localray.tune.schedulers.hyperband import HyperBandScheduler
from localray.tune.schedulers.median_stopping_rule import MedianStoppingRule

_BY_NAME: dict[str, Callable[[], TrialScheduler]] = {
    "fifo": FIFOScheduler,
    "asha": ASHAScheduler,
    "async_hyperband": ASHAScheduler,
    "asynchyperband": ASHAScheduler,
    "hyperband": HyperBandScheduler,
    "median_stopping_rule": MedianStoppingRule,
    "medianstopping": MedianStoppingRule,
}


def as_scheduler(scheduler: TrialScheduler | str | None) -> TrialScheduler:
    if scheduler is None:
        return FIFOScheduler()
    if isinstance(scheduler, TrialScheduler):
        return scheduler
    if not isinstance(scheduler, str):
        raise TypeError(f"scheduler must be a TrialScheduler, but got {scheduler!r}.")
    if scheduler not in _BY_NAME:
        remedy = suggestion(scheduler, _BY_NAME)
        raise ValueError(f"There is no scheduler named {scheduler!r}. {remedy}")
    return _BY_NAME[scheduler]()
