"""The settings of an experiment. Each checks itself when it is made."""

from __future__ import annotations

import datetime
import enum
import os
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

from localray.filesystems.uris import check_filesystem
from localray.training.checks import check_count, check_metric, check_mode, check_number, check_type
from localray.training.retention import CheckpointConfig as CheckpointConfig
from localray.tune.errors import RemovedArgumentError

if TYPE_CHECKING:
    from collections.abc import Callable

    from localray.tune.callback import Callback
    from localray.tune.trial import Trial

DEFAULT_STORAGE = "~/ray_results"
DEPRECATED = "DEPRECATED"  # Ray's default for an argument that it has removed.

_REPLACEMENTS = {
    "local_dir": "To choose where results go, pass storage_path, which may be a URI.",
    "chdir_to_trial_dir": "To keep the driver's directory, set RAY_CHDIR_TO_TRIAL_DIR=0.",
}


def refuse_removed(name: str, value: object) -> None:
    if value not in (None, DEPRECATED):
        raise RemovedArgumentError(f"Tune no longer has {name}. {_REPLACEMENTS[name]}")


@dataclass
class SyncConfig:
    """How files reach remote storage. In a local `storage_path` they are written in place.

    The driver uploads every `sync_period` seconds, and at the end waits `sync_timeout` for a file.
    With `sync_artifacts`, trials on other hosts upload the files in their directories too: at that
    period, at their end and, with `sync_artifacts_on_checkpoint`, with each checkpoint.
    """

    sync_period: float = 300
    sync_timeout: float = 1800
    sync_artifacts: bool = False
    sync_artifacts_on_checkpoint: bool = True

    def __post_init__(self) -> None:
        check_number("sync_period", self.sync_period, at_least=0)
        check_number("sync_timeout", self.sync_timeout, above=0)


@dataclass
class FailureConfig:
    """How often a failed trial is tried again (-1: for ever), or whether it ends the run.

    `fail_fast="raise"` also raises the trial's error in the driver.
    """

    max_failures: int = 0
    fail_fast: bool | str = False

    def __post_init__(self) -> None:
        check_count("max_failures", self.max_failures, at_least=-1)
        if not isinstance(self.fail_fast, bool) and str(self.fail_fast).lower() != "raise":
            raise ValueError(f"fail_fast must be a bool or 'raise', but got {self.fail_fast!r}.")
        if self.fail_fast and self.max_failures:
            raise ValueError("max_failures must be 0 if fail_fast is set.")


class ResumeType(enum.Enum):
    RESUME = "resume"  # From the latest checkpoint.
    RESTART = "restart"  # From the beginning.
    SKIP = "skip"


@dataclass
class ResumeConfig:
    """What a restored experiment does with the trials of each kind."""

    ResumeType: ClassVar[type[ResumeType]] = ResumeType

    finished: Any = ResumeType.SKIP
    unfinished: Any = ResumeType.RESUME
    errored: Any = ResumeType.SKIP

    def __post_init__(self) -> None:
        for kind in ("finished", "unfinished", "errored"):
            choice = getattr(self, kind)
            try:
                setattr(self, kind, ResumeType(choice))
            except ValueError:
                raise ValueError(
                    f"{kind} must be ResumeConfig.ResumeType.RESUME, RESTART or SKIP, but got "
                    f"{choice!r}."
                ) from None


@dataclass
class TuneConfig:
    """What to optimise, how to search, and how many trials to run. `num_samples=-1` is endless."""

    mode: str | None = None
    metric: str | None = None
    search_alg: Any = None
    scheduler: Any = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | datetime.timedelta | None = None
    reuse_actors: bool = False
    trial_name_creator: Callable[[Trial], str] | None = None
    trial_dirname_creator: Callable[[Trial], str] | None = None
    chdir_to_trial_dir: Any = DEPRECATED

    def __post_init__(self) -> None:
        refuse_removed("chdir_to_trial_dir", self.chdir_to_trial_dir)
        check_mode(self.mode)
        check_metric(self.metric)
        check_count("num_samples", self.num_samples, at_least=-1)
        if self.max_concurrent_trials is not None:
            check_count("max_concurrent_trials", self.max_concurrent_trials, at_least=0)
        budget: Any = self.time_budget_s
        if isinstance(budget, datetime.timedelta):
            budget = budget.total_seconds()
        if budget is not None and not (isinstance(budget, Real) and float(budget) >= 0):
            raise ValueError(
                "time_budget_s must be a number of seconds or a timedelta, but got "
                f"{self.time_budget_s!r}."
            )


@dataclass
class RunConfig:
    """Where an experiment is stored, when its trials stop, and who hears about them."""

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: Any = None
    failure_config: FailureConfig = field(default_factory=FailureConfig)
    checkpoint_config: CheckpointConfig = field(default_factory=CheckpointConfig)
    sync_config: SyncConfig | None = None
    verbose: int | None = None
    stop: Any = None
    callbacks: list[Callback] | None = None
    progress_reporter: Any = None
    log_to_file: bool | str | tuple[str, str] = False
    local_dir: None = None

    def __post_init__(self) -> None:
        refuse_removed("local_dir", self.local_dir)
        if isinstance(self.checkpoint_config, dict):
            self.checkpoint_config = CheckpointConfig(**self.checkpoint_config)
        self.failure_config = self.failure_config or FailureConfig()
        self.checkpoint_config = self.checkpoint_config or CheckpointConfig()
        check_type("failure_config", self.failure_config, FailureConfig)
        check_type("checkpoint_config", self.checkpoint_config, CheckpointConfig)
        if self.verbose is not None:
            check_type("verbose", self.verbose, int)
        if self.callbacks is not None:
            self.callbacks = list(self.callbacks)
        if self.storage_path is not None:
            self.storage_path = os.fspath(self.storage_path)
        elif self.storage_filesystem is None:
            self.storage_path = os.path.expanduser(DEFAULT_STORAGE)
        check_filesystem(self.storage_filesystem)
        if self.sync_config is not None:
            check_type("sync_config", self.sync_config, SyncConfig)
