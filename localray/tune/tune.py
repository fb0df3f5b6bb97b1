"""`tune.run`: the older entry point, with every setting as an argument."""

from __future__ import annotations

import dataclasses
import datetime
import os
from collections.abc import Callable, Sequence
from typing import Any

from localray.core.text import suggestion
from localray.tune.analysis.experiment_analysis import ExperimentAnalysis
from localray.tune.callback import Callback
from localray.tune.config import (
    CheckpointConfig,
    FailureConfig,
    ResumeConfig,
    ResumeType,
    RunConfig,
    TuneConfig,
)
from localray.tune.errors import TuneError
from localray.tune.execution.running import Run
from localray.tune.experiment import Experiment
from localray.tune.storage.reading import snapshot_names
from localray.tune.trainable.wrappers import with_resources
from localray.tune.trial import Trial

_USE_STORAGE_PATH = "To choose where results go, pass storage_path, which may be a URI."
_UNSUPPORTED = {
    "local_dir": _USE_STORAGE_PATH,
    "sync_config": _USE_STORAGE_PATH,
    "export_formats": "Write the exported model into a checkpoint.",
    "chdir_to_trial_dir": "To keep the driver's directory, set RAY_CHDIR_TO_TRIAL_DIR=0.",
}
_RESUME_SUFFIXES = {
    "": ResumeConfig(),
    "ERRORED": ResumeConfig(errored=ResumeType.RESUME),
    "RESTART_ERRORED": ResumeConfig(errored=ResumeType.RESTART),
    "ERRORED_ONLY": ResumeConfig(unfinished=ResumeType.SKIP, errored=ResumeType.RESUME),
    "RESTART_ERRORED_ONLY": ResumeConfig(unfinished=ResumeType.SKIP, errored=ResumeType.RESTART),
}


def run(
    run_or_experiment: Any,
    *,
    name: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    stop: Any = None,
    time_budget_s: float | datetime.timedelta | None = None,
    config: dict[str, Any] | None = None,
    resources_per_trial: Any = None,
    num_samples: int = 1,
    storage_path: str | os.PathLike[str] | None = None,
    storage_filesystem: Any = None,
    search_alg: Any = None,
    scheduler: Any = None,
    checkpoint_config: CheckpointConfig | dict[str, Any] | None = None,
    verbose: int | None = None,
    progress_reporter: Any = None,
    log_to_file: bool | str | tuple[str, str] = False,
    trial_name_creator: Callable[[Trial], str] | None = None,
    trial_dirname_creator: Callable[[Trial], str] | None = None,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    restore: str | None = None,
    resume: bool | str | None = None,
    resume_config: ResumeConfig | None = None,
    reuse_actors: bool = False,
    raise_on_failed_trial: bool = True,
    callbacks: Sequence[Callback] | None = None,
    max_concurrent_trials: int | None = None,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool = False,
    **unsupported: Any,
) -> ExperimentAnalysis:
    """Run an experiment. The arguments are those of Tuner's configs.

    `resume=True` goes on with the experiment called `name`, and `resume="AUTO"` does if there is
    one. `restore` is a checkpoint for every trial to start from.
    """
    _refuse(unsupported)
    if isinstance(run_or_experiment, list | tuple):
        raise TypeError("tune.run() takes one experiment. Call it once for each.")
    experiment = _as_experiment(
        run_or_experiment,
        name=name,
        stop=stop,
        time_budget_s=time_budget_s,
        config=config,
        resources_per_trial=resources_per_trial,
        num_samples=num_samples,
        storage_path=storage_path,
        storage_filesystem=storage_filesystem,
        checkpoint_config=checkpoint_config,
        trial_name_creator=trial_name_creator,
        trial_dirname_creator=trial_dirname_creator,
        log_to_file=log_to_file,
        max_failures=max_failures,
        restore=restore,
    )
    checkpoints = _with_older_arguments(
        experiment.checkpoint_config,
        keep_checkpoints_num,
        checkpoint_score_attr,
        checkpoint_freq,
        checkpoint_at_end,
    )
    trainable = experiment.run
    if experiment.resources:
        trainable = with_resources(trainable, experiment.resources)
    attempt = Run(
        trainable,
        experiment.config,
        TuneConfig(
            mode=mode,
            metric=metric,
            search_alg=search_alg,
            scheduler=scheduler,
            num_samples=experiment.num_samples,
            max_concurrent_trials=max_concurrent_trials,
            time_budget_s=experiment.time_budget_s,
            reuse_actors=reuse_actors,
            trial_name_creator=experiment.trial_name_creator,
            trial_dirname_creator=experiment.trial_dirname_creator,
        ),
        RunConfig(
            name=experiment.name,
            storage_path=experiment.storage_path,
            storage_filesystem=experiment.storage_filesystem,
            failure_config=FailureConfig(experiment.max_failures, fail_fast),
            checkpoint_config=checkpoints,
            verbose=verbose,
            stop=experiment.stop,
            callbacks=list(callbacks or ()),
            progress_reporter=progress_reporter,
            log_to_file=experiment.log_files or False,
        ),
        _resumption(experiment, resume, resume_config),
        experiment.restore,
    )
    analysis = attempt.execute()
    incomplete = [trial for trial in analysis.trials if trial.status != Trial.TERMINATED]
    if incomplete and raise_on_failed_trial and not attempt.interrupted:
        cause = next((trial.error for trial in incomplete if trial.error), None)
        raise TuneError("Trials did not complete", incomplete) from cause
    return analysis


def _refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNSUPPORTED:
            remedy = suggestion(name, run.__kwdefaults__ or ())
            raise TypeError(f"tune.run() has no argument {name!r}. {remedy}")
        if value is not None:
            raise TypeError(f"tune.run() does not support {name!r}. {_UNSUPPORTED[name]}")


def _as_experiment(given: Any, **settings: Any) -> Experiment:
    if not isinstance(given, Experiment):
        return Experiment(run=given, **settings)
    defaults = run.__kwdefaults__ or {}
    for name, value in settings.items():
        if value != defaults[name]:
            raise TypeError(f"Give {name} to the Experiment, which tune.run() does not change.")
    return given


def _with_older_arguments(
    config: CheckpointConfig, keep: int | None, score: str | None, frequency: int, at_end: bool
) -> CheckpointConfig:
    if score:
        config = dataclasses.replace(
            config,
            checkpoint_score_attribute=score.removeprefix("min-"),
            checkpoint_score_order="min" if score.startswith("min-") else "max",
        )
    return dataclasses.replace(
        config,
        num_to_keep=config.num_to_keep if keep is None else keep,
        checkpoint_frequency=frequency or config.checkpoint_frequency,
        checkpoint_at_end=bool(at_end or config.checkpoint_at_end),
    )


def _resumption(
    experiment: Experiment, resume: bool | str | None, config: ResumeConfig | None
) -> ResumeConfig | None:
    if not resume and not config:
        return None
    if not experiment.name:
        raise ValueError("To resume an experiment, give its name.")
    if not isinstance(resume, str):
        return config or ResumeConfig()
    kind, _, suffix = resume.partition("+")
    if kind != "AUTO" or suffix not in _RESUME_SUFFIXES:
        choices = [f"AUTO+{suffix}".rstrip("+") for suffix in _RESUME_SUFFIXES]
        raise ValueError(f"resume must be a bool or one of {choices}, but got {resume!r}.")
    exists = snapshot_names(experiment.claim_storage().location)
    return (config or _RESUME_SUFFIXES[suffix]) if exists else None
