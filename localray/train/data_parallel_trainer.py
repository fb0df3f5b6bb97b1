"""Runs one function on a gang of workers."""

from __future__ import annotations

import dataclasses
import inspect
import os
import time
import uuid
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import localray
from localray import tune
from localray.filesystems import files
from localray.filesystems.location import Location
from localray.train.backend import BackendConfig
from localray.train.callback import TrainRunContext, UserCallback
from localray.train.config import FailureConfig, RunConfig, ScalingConfig, is_searched
from localray.train.data_config import DataConfig, check_datasets
from localray.train.errors import refuse_unsupported
from localray.training import session as trials
from localray.training.checkpoint import Checkpoint
from localray.training.checks import check_type
from localray.training.resources import PlacementGroupFactory
from localray.util.portability import note_unportable

if TYPE_CHECKING:
    from typing_extensions import Self

    from localray.tune import Result

__all__ = ["DataParallelTrainer"]

_ONLY_FOR_TUNE = ("stop", "progress_reporter", "log_to_file")


class DataParallelTrainer:
    """Runs `train_loop_per_worker` on each worker, with `train_loop_config` if it takes one.

    A run that exists under `run_config`'s name goes on from its latest checkpoint. One that has
    none starts from `resume_from_checkpoint`.
    """

    _follows_checkpoint_frequency = False  # True where the trainer supplies the function itself.

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: dict[str, Any] | None = None,
        backend_config: BackendConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: tune.RunConfig | None = None,
        datasets: dict[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
        metadata: dict[str, Any] | None = None,
        validation_config: Any = None,
    ) -> None:
        remedy = "Validate in the training function."
        refuse_unsupported("validation_config", validation_config, remedy)
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.backend_config = BackendConfig() if backend_config is None else backend_config
        self.scaling_config = ScalingConfig() if scaling_config is None else scaling_config
        self.run_config = RunConfig() if run_config is None else run_config
        self.datasets = {} if datasets is None else datasets
        self.data_config = DataConfig() if dataset_config is None else dataset_config
        self.resume_from_checkpoint = resume_from_checkpoint
        self.metadata = {} if metadata is None else metadata
        _arguments_of(train_loop_per_worker, train_loop_config)
        check_type("backend_config", self.backend_config, BackendConfig)
        check_type("scaling_config", self.scaling_config, ScalingConfig)
        check_type("run_config", self.run_config, tune.RunConfig)
        check_type("datasets", self.datasets, dict)
        check_type("dataset_config", self.data_config, DataConfig)
        check_type("metadata", self.metadata, dict)
        if resume_from_checkpoint is not None:
            check_type("resume_from_checkpoint", resume_from_checkpoint, Checkpoint)
        check_datasets(self.datasets, self.data_config)
        if resume_from_checkpoint or metadata:
            note_unportable(
                "Ray refuses a trainer's resume_from_checkpoint and metadata. "
                "Pass them in train_loop_config."
            )

    def fit(self) -> Result:
        """Train to the end, starting the workers again after up to `max_failures` failures.

        Beyond that it raises WorkerGroupError, with the error of the rank that failed first.
        """
        self._check_untuned()
        run_id, config = uuid.uuid4().hex, self.run_config
        name = config.name or f"ray_train_run-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{run_id[:4]}"
        root = Location.of(config.storage_path or "", config.storage_filesystem)
        home = Location.of((root / name).path, root.filesystem)
        resources = self.scaling_config.as_placement_group_factory()
        identity = trials.TuneContext(name, run_id[:8], name, home.path, resources)
        return self._run(run_id, dataclasses.replace(config, name=name), home, identity)

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        """Whether the directory holds a run."""
        from localray.training import runs

        note_unportable(
            "Ray refuses a trainer's restore and can_restore. Call fit under the run's name."
        )
        return (Location.of(path, storage_filesystem) / runs.TRAINER).exists()

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        train_loop_per_worker: Callable[..., Any] | None = None,
        train_loop_config: dict[str, Any] | None = None,
        *,
        storage_filesystem: Any = None,
        **kwargs: Any,
    ) -> Self:
        """A trainer that goes on with the run in `path`. This loads its pickles.

        Any argument of the constructor can be given anew. `datasets` must be, as must those that
        were too large to store.
        """
        from localray.train import stored

        home = Location.of(path, storage_filesystem)
        if not cls.can_restore(path, storage_filesystem):
            raise ValueError(
                f"Invalid restore path: there is no run in {home}. Give the run's own directory, "
                "which is storage_path/name, and ask can_restore() first."
            )
        given = {"train_loop_per_worker": train_loop_per_worker, **kwargs}
        given["train_loop_config"] = train_loop_config
        replaced = {
            "backend_config" if isinstance(value, BackendConfig) else name: value
            for name, value in given.items()
            if value is not None
        }
        arguments = stored.read_trainer(home, replaced)
        if lacking := sorted(set(arguments.pop("dataset_names")) - set(kwargs.get("datasets", ()))):
            raise ValueError(f"Datasets are not stored with a run. Pass {lacking} to restore().")
        place = {"storage_path": home.parent.path, "storage_filesystem": home.filesystem}
        config = dataclasses.replace(arguments.pop("run_config"), name=home.name, **place)
        return cls._from_arguments({**arguments, "run_config": config})

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """A subclass's constructor only translates its arguments into these."""
        trainer = cls.__new__(cls)
        DataParallelTrainer.__init__(trainer, **arguments)
        return trainer

    def _arguments(self) -> dict[str, Any]:
        return {
            "train_loop_per_worker": self.train_loop_per_worker,
            "train_loop_config": self.train_loop_config,
            "backend_config": self.backend_config,
            "scaling_config": self.scaling_config,
            "run_config": self.run_config,
            "datasets": self.datasets,
            "dataset_config": self.data_config,
            "resume_from_checkpoint": self.resume_from_checkpoint,
            "metadata": self.metadata,
        }

    def _check_untuned(self) -> None:
        config, remedy = self.run_config, "Give the trainer to a Tuner, or leave it out."
        for name in _ONLY_FOR_TUNE:
            if getattr(config, name):
                raise ValueError(f"`RunConfig({name})` is only for Tune. {remedy}")
        checkpoints = config.checkpoint_config
        has_frequency = checkpoints.checkpoint_frequency or checkpoints.checkpoint_at_end
        if has_frequency and not self._follows_checkpoint_frequency:
            raise ValueError(
                "checkpoint_frequency and checkpoint_at_end are only for Tune's class trainables. "
                "A training function hands its checkpoints to report()."
            )
        if any(map(is_searched, vars(self.scaling_config).values())):
            raise ValueError(
                "A ScalingConfig with a search space belongs in a Tuner's param_space."
            )
        for callback in config.callbacks or ():
            if not isinstance(callback, UserCallback):
                raise ValueError(
                    f"All callbacks must be instances of `ray.train.UserCallback`, but got "
                    f"{callback!r}. Tune's callbacks need a Tuner, which can be given the trainer."
                )

    def _run(
        self,
        run_id: str,
        config: tune.RunConfig,
        home: Location,
        identity: trials.TuneContext,
        group: Any = None,
    ) -> Result:
        from localray.train.execution import run
        from localray.train.worker.rank import Program

        function, loop_config = self.train_loop_per_worker, self.train_loop_config
        scaling = self.scaling_config
        stored = self._arguments()
        stored["dataset_names"] = list(stored.pop("datasets"))
        stored["run_config"] = dataclasses.replace(config, storage_filesystem=None)
        plan = run.Plan(
            TrainRunContext(run_id, config, loop_config, scaling, self.backend_config),
            home,
            Program(function, _arguments_of(function, loop_config)),
            self.datasets,
            self.data_config,
            self.resume_from_checkpoint,
            self.metadata,
            identity,
            None if identity.home else stored,  # An experiment stores its own settings.
            group,
        )
        return run.execute(plan)

    # The methods below let Tune run a trainer. A trial's config holds constructor arguments.

    def __call__(self, config: dict[str, Any]) -> None:
        if (trial := trials.current()) is None:
            raise TypeError("Start a trainer with fit(), or give it to a Tuner.")
        arguments = self._tuned(config)
        arguments["resume_from_checkpoint"] = trial.checkpoint or self.resume_from_checkpoint
        # Tune keeps the checkpoints and does the retries, so the run's own directory is temporary.
        home = Location.of(trial.context.trial_dir) / files.partial_name("train")
        own = [each for each in self.run_config.callbacks or () if isinstance(each, UserCallback)]
        run_config = RunConfig(
            name=trial.context.trial_name,
            failure_config=FailureConfig(max_preemption_failures=0),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            verbose=0,
            callbacks=[*own, _ReportToTrial(trial)],
            worker_runtime_env=getattr(self.run_config, "worker_runtime_env", None),
        )
        group = localray.util.get_current_placement_group()
        trainer = self._from_arguments(arguments)
        if group and group.bundle_specs != trainer.default_resource_request({}).bundles:
            group = None  # `with_resources` has replaced the request.
        files.discard(home.path)
        try:
            trainer._run(trial.context.trial_id, run_config, home, trial.context, group)
        finally:
            files.discard(home.path)

    def default_resource_request(self, config: dict[str, Any]) -> PlacementGroupFactory:
        """What a Tune trial with this config reserves."""
        scaling: ScalingConfig = self._tuned(config)["scaling_config"]
        if not scaling.max_workers:
            return PlacementGroupFactory([{"CPU": 1}])
        return scaling.as_placement_group_factory()

    def _for_tuner(
        self, space: dict[str, Any] | None, config: tune.RunConfig | None
    ) -> tuple[dict[str, Any] | None, tune.RunConfig]:
        """Return the search space and the RunConfig for a Tuner that was given this trainer.

        Tune finds domains only in dicts, so a ScalingConfig becomes one. A Tuner that has no
        RunConfig takes the trainer's.
        """
        note_unportable("Ray refuses a trainer given to a Tuner. Call its fit in a function.")
        if isinstance(space, dict):
            self._check_tunable(space)
            scaling = space.get("scaling_config")
            if isinstance(scaling, ScalingConfig):
                space = {**space, "scaling_config": dict(vars(scaling))}
        if config is None:
            callbacks = self.run_config.callbacks or ()
            tunes = [each for each in callbacks if not isinstance(each, UserCallback)]
            config = dataclasses.replace(self.run_config, callbacks=tunes)
        # Tune would take these two settings for those of a class trainable.
        if self._follows_checkpoint_frequency:
            kept = dataclasses.replace(
                config.checkpoint_config, checkpoint_frequency=0, checkpoint_at_end=None
            )
            config = dataclasses.replace(config, checkpoint_config=kept)
        return space, config

    def _check_tunable(self, config: Mapping[str, Any]) -> None:
        known = self._arguments().keys() - {"run_config", "resume_from_checkpoint"}
        for name in config:
            if name not in known and name not in (self.train_loop_config or ()):
                raise ValueError(
                    f"With a trainer, param_space holds its arguments, {sorted(known)}, but has "
                    f"{name!r}. Write {{'train_loop_config': {{{name!r}: ...}}}}."
                )

    def _tuned(self, config: dict[str, Any]) -> dict[str, Any]:
        from localray.tune.utils import merge_dicts

        self._check_tunable(config)
        arguments = self._arguments()
        for name, value in config.items():
            if name not in arguments:
                name, value = "train_loop_config", {name: value}
            if name == "scaling_config" and isinstance(value, dict):
                value = dataclasses.replace(self.scaling_config, **value)
            elif name == "datasets":
                value = {**self.datasets, **value}
            elif isinstance(value, dict) and isinstance(arguments[name], dict):
                value = merge_dicts(arguments[name], value)
            arguments[name] = value
        return arguments


class _ReportToTrial(UserCallback):
    def __init__(self, trial: trials.Session) -> None:
        self._trial = trial

    def after_report(
        self,
        run_context: TrainRunContext,
        metrics: list[dict[str, Any]],
        checkpoint: Checkpoint | None,
    ) -> None:
        assert self._trial.on_report
        self._trial.on_report(dict(metrics[0]), checkpoint)


def _arguments_of(function: Any, config: Any) -> tuple[Any, ...]:
    """Return the arguments with which to call the training function.

    If its parameter has a default, that is replaced only when there is a config.
    """
    name = getattr(function, "__name__", None) or repr(function)
    if not callable(function) or hasattr(function, "remote"):
        raise TypeError(f"train_loop_per_worker must be a plain function, but got {function!r}.")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(
            f"{name} is async or a generator, so calling it would train nothing. Write a plain "
            "function that calls report()."
        )
    signature = inspect.signature(function)
    choices: list[tuple[Any, ...]] = [(), ({},)] if config is None else [(config,), ()]
    for arguments in choices:
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return arguments
    raise ValueError(
        f"train_loop_per_worker should take in 0 or 1 required arguments, but {name} takes "
        f"{signature}. Put its arguments in train_loop_config, which it gets as one dict."
    )
