"""Hyperparameter search, with the API of Ray Tune.

Names are imported on first use, because every trial's process imports this package.
"""

from typing import TYPE_CHECKING

from localray.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from localray.training.checkpoint import Checkpoint
    from localray.training.errors import TuneError
    from localray.training.resources import PlacementGroupFactory
    from localray.training.session import TuneContext, get_checkpoint, get_context, report
    from localray.tune import logger, schedulers, search, stopper
    from localray.tune.analysis.experiment_analysis import ExperimentAnalysis
    from localray.tune.analysis.result import Result
    from localray.tune.analysis.result_grid import ResultGrid
    from localray.tune.callback import Callback
    from localray.tune.config import (
        CheckpointConfig,
        FailureConfig,
        ResumeConfig,
        RunConfig,
        SyncConfig,
        TuneConfig,
    )
    from localray.tune.experiment import Experiment
    from localray.tune.progress import CLIReporter, JupyterNotebookReporter, ProgressReporter
    from localray.tune.schedulers.named import create_scheduler
    from localray.tune.search.named import create_searcher
    from localray.tune.search.sample import (
        choice,
        grid_search,
        lograndint,
        loguniform,
        qlograndint,
        qloguniform,
        qrandint,
        qrandn,
        quniform,
        randint,
        randn,
        sample_from,
        uniform,
    )
    from localray.tune.stopper import Stopper
    from localray.tune.trainable.base import Trainable
    from localray.tune.trainable.registry import register_env, register_trainable
    from localray.tune.trainable.wrappers import with_parameters, with_resources
    from localray.tune.tune import run, run_experiments
    from localray.tune.tuner import Tuner
else:

    def __getattr__(name):
        return lazy_attribute(__name__, name, _SOURCES, "logger schedulers search stopper")

    def __dir__():
        return __all__


_SOURCES = {
    "localray.tune.analysis.experiment_analysis": "ExperimentAnalysis",
    "localray.tune.analysis.result": "Result",
    "localray.tune.analysis.result_grid": "ResultGrid",
    "localray.tune.callback": "Callback",
    "localray.training.checkpoint": "Checkpoint",
    "localray.tune.config": "CheckpointConfig FailureConfig ResumeConfig RunConfig SyncConfig "
    "TuneConfig",
    "localray.tune.errors": "TuneError",
    "localray.tune.experiment": "Experiment",
    "localray.tune.progress": "CLIReporter JupyterNotebookReporter ProgressReporter",
    "localray.training.resources": "PlacementGroupFactory",
    "localray.tune.schedulers.named": "create_scheduler",
    "localray.tune.search.named": "create_searcher",
    "localray.tune.search.sample": (
        "choice grid_search lograndint loguniform qlograndint qloguniform qrandint qrandn "
        "quniform randint randn sample_from uniform"
    ),
    "localray.tune.stopper": "Stopper",
    "localray.tune.trainable.base": "Trainable",
    "localray.tune.trainable.registry": "register_env register_trainable",
    "localray.training.session": "TuneContext get_checkpoint get_context report",
    "localray.tune.trainable.wrappers": "with_parameters with_resources",
    "localray.tune.tune": "run run_experiments",
    "localray.tune.tuner": "Tuner",
}

__all__ = [
    "CLIReporter",
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "Experiment",
    "ExperimentAnalysis",
    "FailureConfig",
    "JupyterNotebookReporter",
    "PlacementGroupFactory",
    "ProgressReporter",
    "Result",
    "ResultGrid",
    "ResumeConfig",
    "RunConfig",
    "Stopper",
    "SyncConfig",
    "Trainable",
    "TuneConfig",
    "TuneContext",
    "TuneError",
    "Tuner",
    "choice",
    "create_scheduler",
    "create_searcher",
    "get_checkpoint",
    "get_context",
    "grid_search",
    "logger",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "register_env",
    "register_trainable",
    "report",
    "run",
    "run_experiments",
    "sample_from",
    "schedulers",
    "search",
    "stopper",
    "uniform",
    "with_parameters",
    "with_resources",
]
