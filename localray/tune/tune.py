"""`tune.run`: the older entry point, with every setting as an argument."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from localray.core.text import suggestion
from localray.training.errors import TuneError
from localray.tune.analysis.experiment_analysis import ExperimentAnalysis
from localray.tune.callback import Callback
from localray.tune.config import (
    DEPRECATED,
    CheckpointConfig,
    FailureConfig,
    ResumeConfig,
    ResumeType,
    RunConfig,
    SyncConfig,
    TuneConfig,
    refuse_removed,
)
from localray.tune.errors import SpecificationError
from localray.tune.execution.running import Run
from localray.tune.experiment import Experiment, as_experiments
from localray.tune.storage.reading import read_experiment, snapshot_names
from localray.tune.storage.settings import SavedSettings
from localray.tune.trainable.wrappers import with_resources
from localray.tune.trial import Trial

_logger = logging.getLogger("localray.tune")

_FOR_RAY_CLIENT = {"_remote", "_remote_string_queue"}  # They have no effect here.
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
    sync_config: SyncConfig | None = None,
    export_formats: str | Sequence[str] | None = None,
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
    chdir_to_trial_dir: Any = DEPRECATED,
    local_dir: None = None,
    **unsupported: Any,
) -> ExperimentAnalysis:
    """Run an experiment, or a list of them in turn. The arguments are those of Tuner's configs.

    `resume=True` goes on with the experiment called `name`, if there is one. `restore` is a
    checkpoint for every trial to start from. A class exports its model in `export_formats` when
    its trial ends.
    """
    for unknown in unsupported.keys() - _FOR_RAY_CLIENT:
        remedy = suggestion(unknown, run.__kwdefaults__ or ())
        raise TypeError(f"tune.run() has no argument {unknown!r}. {remedy}")
    refuse_removed("local_dir", local_dir)
    refuse_removed("chdir_to_trial_dir", chdir_to_trial_dir)
    experiments = _as_experiments(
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
        sync_config=sync_config,
        export_formats=export_formats,
    )
    choices = _resume_config(resume, resume_config)
    older = keep_checkpoints_num, checkpoint_score_attr, checkpoint_freq, checkpoint_at_end
    tune_config = TuneConfig(
        mode,
        metric,
        search_alg,
        scheduler,
        max_concurrent_trials=max_concurrent_trials,
        reuse_actors=reuse_actors,
    )
    attempts = []
    for experiment in experiments:
        run_config = RunConfig(
            failure_config=FailureConfig(experiment.max_failures, fail_fast),
            checkpoint_config=_with_older_arguments(experiment.checkpoint_config, *older),
            verbose=verbose,
            callbacks=list(callbacks or ()),
            progress_reporter=progress_reporter,
        )
        # A searcher or a scheduler learns from the trials, so each experiment needs its own.
        own = copy.deepcopy(tune_config) if len(experiments) > 1 else tune_config
        attempts.append(_plan(experiment, own, run_config, choices))
    return _execute(attempts, raise_on_failed_trial)


def run_experiments(
    experiments: Experiment | Sequence[Experiment] | Mapping[str, Any],
    scheduler: Any = None,
    verbose: int | None = None,
    progress_reporter: Any = None,
    resume: bool | str | None = None,
    resume_config: ResumeConfig | None = None,
    reuse_actors: bool = False,
    raise_on_failed_trial: bool = True,
    concurrent: bool = True,
    callbacks: Sequence[Callback] | None = None,
    _remote: bool | None = None,
) -> list[Trial]:
    """Run Experiments, or a dict of their specs by name, and return all their trials.

    They run one after another, so `concurrent` has no effect.
    """
    return run(
        as_experiments(experiments),
        scheduler=scheduler,
        verbose=verbose,
        progress_reporter=progress_reporter,
        resume=resume,
        resume_config=resume_config,
        reuse_actors=reuse_actors,
        raise_on_failed_trial=raise_on_failed_trial,
        callbacks=callbacks,
    ).trials


def _as_experiments(given: Any, **settings: Any) -> list[Experiment]:
    if not isinstance(given, Experiment | list | tuple):
        return [Experiment(run=given, **settings)]
    defaults = run.__kwdefaults__ or {}
    for name, value in settings.items():
        if value != defaults[name]:
            raise TypeError(f"Give {name} to the Experiment, which tune.run() does not change.")
    if not given:
        raise SpecificationError("There is no experiment to run.")
    each = given if isinstance(given, list | tuple) else [given]
    return [one if isinstance(one, Experiment) else Experiment(None, one) for one in each]


def _plan(
    experiment: Experiment, tune: TuneConfig, run: RunConfig, choices: ResumeConfig | None
) -> Run:
    """Complete the configs with the experiment's own settings."""
    space, num_samples, directory = experiment.config, experiment.num_samples, experiment.directory
    if choices and not (directory and snapshot_names(directory)):
        if not directory:
            _logger.warning("An experiment without a name cannot be resumed, so a new one starts.")
        choices = None
    if choices and directory and not space:
        stored = read_experiment(directory)
        if stored.settings and (saved := SavedSettings(stored)).parameters:
            space = saved.param_space()
            num_samples = saved.num_samples() if num_samples == 1 else num_samples
    trainable = experiment.run
    if experiment.resources:
        trainable = with_resources(trainable, experiment.resources)
    tune = dataclasses.replace(
        tune,
        num_samples=num_samples,
        time_budget_s=experiment.time_budget_s,
        trial_name_creator=experiment.trial_name_creator,
        trial_dirname_creator=experiment.trial_dirname_creator,
    )
    run = dataclasses.replace(
        run,
        name=experiment.name,
        storage_path=experiment.storage_path,
        storage_filesystem=experiment.storage_filesystem,
        sync_config=experiment.sync_config,
        stop=experiment.stop,
        log_to_file=experiment.log_files or False,
    )
    return Run(trainable, space, tune, run, choices, experiment.restore, experiment.export_formats)


def _execute(attempts: list[Run], raise_on_failed_trial: bool) -> ExperimentAnalysis:
    """The analysis is the first experiment's, with the trials of all."""
    analyses = []
    for attempt in attempts:
        analyses.append(latest := attempt.execute())
        has_failed = any(trial.status == Trial.ERROR for trial in latest.trials)
        if attempt.interrupted or (has_failed and attempt.run_config.failure_config.fail_fast):
            break
    analysis = analyses[0]
    analysis.trials = [trial for each in analyses for trial in each.trials]
    incomplete = [trial for trial in analysis.trials if trial.status != Trial.TERMINATED]
    if incomplete and raise_on_failed_trial and not attempt.interrupted:
        cause = next((trial.error for trial in incomplete if trial.error), None)
        raise TuneError("Trials did not complete", incomplete) from cause
    return analysis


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


def _resume_config(resume: bool | str | None, config: ResumeConfig | None) -> ResumeConfig | None:
    if not resume and not config:
        return None
    if not isinstance(resume, str):
        return config or ResumeConfig()
    kind, _, suffix = resume.partition("+")
    if kind != "AUTO" or suffix not in _RESUME_SUFFIXES:
        choices = [f"AUTO+{suffix}".rstrip("+") for suffix in _RESUME_SUFFIXES]
        raise ValueError(f"resume must be a bool or one of {choices}, but got {resume!r}.")
    return config or _RESUME_SUFFIXES[suffix]
