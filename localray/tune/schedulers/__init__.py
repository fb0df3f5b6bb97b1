"""Schedulers, which stop, pause and change trials while they run."""

from localray.tune.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from localray.tune.schedulers.base import FIFOScheduler, TrialScheduler
from localray.tune.schedulers.hyperband import HyperBandScheduler
from localray.tune.schedulers.median_stopping_rule import MedianStoppingRule
from localray.tune.schedulers.named import create_scheduler
from localray.tune.schedulers.pbt import PopulationBasedTraining
from localray.tune.schedulers.pbt_replay import PopulationBasedTrainingReplay
from localray.tune.schedulers.resource_changing_scheduler import ResourceChangingScheduler

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
    "PopulationBasedTrainingReplay",
    "ResourceChangingScheduler",
    "TrialScheduler",
    "create_scheduler",
]
