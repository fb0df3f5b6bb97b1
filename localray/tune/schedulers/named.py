"""Makes a scheduler from its name, and from whatever a TuneConfig's `scheduler` is."""

from __future__ import annotations

from typing import Any

from localray.tune.schedulers.base import FIFOScheduler, TrialScheduler
from localray.tune.search.named import create_named

# None stands for what only Ray has.
_BY_NAME = {
    "fifo": "localray.tune.schedulers.FIFOScheduler",
    "asha": "localray.tune.schedulers.ASHAScheduler",
    "async_hyperband": "localray.tune.schedulers.ASHAScheduler",
    "asynchyperband": "localray.tune.schedulers.ASHAScheduler",
    "hyperband": "localray.tune.schedulers.HyperBandScheduler",
    "median_stopping_rule": "localray.tune.schedulers.MedianStoppingRule",
    "medianstopping": "localray.tune.schedulers.MedianStoppingRule",
    "pbt": "localray.tune.schedulers.PopulationBasedTraining",
    "pbt_replay": "localray.tune.schedulers.PopulationBasedTrainingReplay",
    "resource_changing": "localray.tune.schedulers.ResourceChangingScheduler",
    **dict.fromkeys(("hb_bohb", "pb2")),
}


def create_scheduler(scheduler: str, **kwargs: Any) -> TrialScheduler:
    """Make a scheduler by name, such as "pbt". Arguments that it does not take are left out."""
    created: TrialScheduler = create_named("scheduler", scheduler, _BY_NAME, kwargs)
    return created


def as_scheduler(scheduler: TrialScheduler | str | None) -> TrialScheduler:
    if scheduler is None:
        return FIFOScheduler()
    if isinstance(scheduler, TrialScheduler):
        return scheduler
    if not isinstance(scheduler, str):
        raise TypeError(f"scheduler must be a TrialScheduler, but got {scheduler!r}.")
    return create_scheduler(scheduler)
