"""What all trials of an experiment have in common."""

from __future__ import annotations

import datetime
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from localray.filesystems.location import Location
from localray.training import variables
from localray.training.resources import as_factory
from localray.training.storage_context import StorageContext
from localray.tune.config import DEFAULT_STORAGE, CheckpointConfig, SyncConfig, refuse_removed
from localray.tune.errors import SpecificationError
from localray.tune.trainable.registry import look_up, register_trainable, saves_checkpoints
from localray.tune.trainable.wrappers import resources_of
from localray.tune.trial import Trial

__all__ = ["Experiment", "Trial"]

_LONGEST_NAME = 130  # Of a trial's directory, before its date.
_DATE = "%Y-%m-%d_%H-%M-%S"


class Experiment:
    """A trainable and its search space. `tune.run` takes one in place of its own arguments."""

    PUBLIC_KEYS = frozenset({"stop", "num_samples", "time_budget_s"})

    # Stored pickles may lack these.
    storage_filesystem: Any = None
    sync_config: SyncConfig | None = None
    export_formats: Sequence[str] = ()

    def __init__(
        self,
        name: str | None,
        run: Any,
        *,
        stop: Any = None,
        time_budget_s: float | datetime.timedelta | None = None,
        config: dict[str, Any] | None = None,
        resources_per_trial: Any = None,
        num_samples: int = 1,
        storage_path: str | os.PathLike[str] | None = None,
        storage_filesystem: Any = None,
        checkpoint_config: CheckpointConfig | dict[str, Any] | None = None,
        trial_name_creator: Callable[[Trial], str] | None = None,
        trial_dirname_creator: Callable[[Trial], str] | None = None,
        log_to_file: bool | str | tuple[str, str] = False,
        max_failures: int = 0,
        restore: str | os.PathLike[str] | None = None,
        sync_config: SyncConfig | None = None,
        export_formats: str | Sequence[str] | None = None,
        local_dir: None = None,
    ) -> None:
        refuse_removed("local_dir", local_dir)
        if isinstance(time_budget_s, datetime.timedelta):
            time_budget_s = time_budget_s.total_seconds()
        if isinstance(checkpoint_config, dict):
            checkpoint_config = CheckpointConfig(**checkpoint_config)
        self.run = run
        self.run_identifier, self.trainable = look_up(run)
        self.stop = stop
        self.time_budget_s = time_budget_s
        self.config = {} if config is None else config
        self.resources = None if resources_per_trial is None else as_factory(resources_per_trial)
        self.num_samples = num_samples
        storage = storage_root(storage_path, storage_filesystem)
        self.storage_path, self.storage_filesystem = storage.path, storage.filesystem
        self.name = name
        self.checkpoint_config = _checked(checkpoint_config or CheckpointConfig(), self.trainable)
        self.trial_name_creator = trial_name_creator
        self.trial_dirname_creator = trial_dirname_creator
        self.log_files = _log_files(log_to_file)
        self.max_failures = max_failures
        self.sync_config = sync_config
        self.export_formats = (
            [export_formats] if isinstance(export_formats, str) else list(export_formats or ())
        )
        self.restore = Location.of(restore).path if restore else None
        if self.restore and not Location(self.restore).exists():
            raise ValueError(f"restore must be a checkpoint's directory; {self.restore} is none.")

    @classmethod
    def from_json(cls, name: str, spec: dict[str, Any]) -> Experiment:
        """`spec` is a dict of the constructor's other arguments, with the trainable as `run`."""
        if "run" not in spec:
            raise SpecificationError("The spec of an experiment needs 'run', its trainable.")
        spec = dict(spec)
        if "env" in spec:
            spec["config"] = {**(spec.get("config") or {}), "env": spec.pop("env")}
        if isinstance(spec.get("sync_config"), dict):
            spec["sync_config"] = SyncConfig(**spec["sync_config"])
        try:
            return cls(name, **spec)
        except TypeError as error:
            raise SpecificationError(f"The spec of experiment {name!r} is wrong: {error}") from None

    @classmethod
    def get_trainable_name(cls, run_object: Any) -> str:
        """The name by which trials know a function, a class or a registered name."""
        return run_object if isinstance(run_object, str) else look_up(run_object)[0]

    @classmethod
    def register_if_needed(cls, run_object: Any) -> str:
        """Register a function or class under its own name, and return that."""
        name = cls.get_trainable_name(run_object)
        if not isinstance(run_object, str):
            register_trainable(name, run_object)
        return name

    @property
    def spec(self) -> dict[str, Any]:
        """A copy of its settings, by the constructor's names. `run` is the trainable's name."""
        return {
            "run": self.run_identifier,
            **self.public_spec,
            "config": self.config,
            "resources_per_trial": self.resources,
            "checkpoint_config": self.checkpoint_config,
            "trial_name_creator": self.trial_name_creator,
            "trial_dirname_creator": self.trial_dirname_creator,
            "log_to_file": self.log_files or False,
            "export_formats": list(self.export_formats),
            "max_failures": self.max_failures,
            "restore": self.restore,
        }

    @property
    def public_spec(self) -> dict[str, Any]:
        """The settings that callbacks and searchers are told."""
        return {name: getattr(self, name) for name in sorted(self.PUBLIC_KEYS)}

    @property
    def path(self) -> str | None:
        """Its directory, or None if that will be named after the time at which it is run."""
        return directory.path if (directory := self.directory) else None

    @property
    def directory(self) -> Location | None:
        """The location that `path` names."""
        root = Location(self.storage_path, self.storage_filesystem)
        if self.name or variables.is_on("TUNE_DISABLE_DATED_SUBDIR"):
            return root / (self.name or _file_safe(self.run_identifier))
        return None

    def claim_storage(self) -> StorageContext:
        """Its directory. An unnamed experiment gets one that no other has, even at this second."""
        if directory := self.directory:
            return StorageContext.at(directory)
        root = Location(self.storage_path, self.storage_filesystem)
        name = f"{_file_safe(self.run_identifier)[:40]}_{time.strftime(_DATE)}"
        if not root.is_remote:
            try:
                os.makedirs((root / name).path)
                return StorageContext.at(root / name)
            except FileExistsError:
                pass
        return StorageContext.at(root / f"{name}_{os.urandom(3).hex()}")

    def new_trial(
        self, trial_id: str, index: int, config: dict[str, Any], varied: dict[str, Any]
    ) -> Trial:
        """Make and name the trial for a config, of which the search chose `varied`."""
        values = ",".join(
            f"{_last_part(name)}={_brief(value)}" for name, value in sorted(varied.items())
        )
        trial = Trial(
            self.run_identifier,
            config=config,
            trial_id=trial_id,
            evaluated_params=varied,
            experiment_tag=f"{index}_{values}" if values else str(index),
            checkpoint_config=self.checkpoint_config,
        )
        self.equip(trial)
        directory = f"{self.run_identifier[:40]}_{trial_id}_{trial.experiment_tag}"
        longest = variables.count("TUNE_MAX_LEN_IDENTIFIER", _LONGEST_NAME)
        trial.relative_logdir = _file_safe(f"{directory[:longest]}_{time.strftime(_DATE)}")
        if self.trial_name_creator:
            trial.trial_name = str(self.trial_name_creator(trial))
        if self.trial_dirname_creator:
            name = trial.relative_logdir = str(self.trial_dirname_creator(trial))
            if "/" in name or name in ("", ".", ".."):
                raise ValueError(
                    f"trial_dirname_creator must return a name, not the path {name!r}."
                )
        return trial

    def equip(self, trial: Trial) -> None:
        """Set what follows this run's code, in a restored trial too."""
        trial.trainable_name = self.run_identifier
        trial.placement_group_factory = self.resources or resources_of(self.trainable, trial.config)
        trial.max_failures = self.max_failures


def as_experiments(given: Any) -> list[Experiment]:
    """Accepts an Experiment, a list of them, or a dict of their specs by name."""
    if isinstance(given, Experiment):
        return [given]
    if isinstance(given, Mapping) and all(isinstance(spec, dict) for spec in given.values()):
        return [Experiment.from_json(name, spec) for name, spec in given.items()]
    if isinstance(given, list | tuple) and all(isinstance(each, Experiment) for each in given):
        return list(given)
    raise SpecificationError(
        "Experiments must be an Experiment, a list of them, or a dict such as "
        f"{{'name': {{'run': trainable}}}}, but got {given!r}."
    )


def storage_root(path: str | os.PathLike[str] | None, filesystem: Any) -> Location:
    if filesystem is None:
        return Location.of(path or DEFAULT_STORAGE)
    if path is None:
        raise ValueError("A storage_filesystem needs a storage_path, which is a directory in it.")
    return Location.of(path, filesystem)


def _checked(config: CheckpointConfig, trainable: Any) -> CheckpointConfig:
    if not config.checkpoint_frequency and not config.checkpoint_at_end:
        return config
    if not isinstance(trainable, type):
        raise ValueError(
            "checkpoint_frequency and checkpoint_at_end are for class trainables. A function "
            "saves when it chooses to, with report(metrics, checkpoint=...)."
        )
    if not saves_checkpoints(trainable):
        raise ValueError(
            f"checkpoint_frequency and checkpoint_at_end need {trainable.__name__} to implement "
            "save_checkpoint()."
        )
    return config


def _log_files(choice: Any) -> tuple[str, str] | None:
    match choice:
        case False | None:
            return None
        case True:
            return "stdout", "stderr"
        case str():
            return choice, choice
        case [str(out), str(err)]:
            return out, err
    raise ValueError(f"log_to_file must be a bool, a file name or two of them, but got {choice!r}.")


def _last_part(name: Any) -> str:
    return str(name).rpartition("/")[2]


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    if isinstance(value, str | Real | None):
        return str(value)[:40]
    return str(getattr(value, "__name__", type(value).__name__))


def _file_safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_=,.-]+", "_", text)
