"""One configuration, and what has become of it."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

from localray.filesystems.location import Location
from localray.training.checkpoint import Checkpoint
from localray.training.errors import TuneError
from localray.training.nested import flatten, without_config
from localray.training.resources import PlacementGroupFactory, as_factory
from localray.training.retention import CheckpointConfig, SavedCheckpoint
from localray.training.scores import as_float
from localray.training.shelf import checkpoint_index

if TYPE_CHECKING:
    from localray.training.storage_context import StorageContext

# Tune adds these keys to results. Their minimum, maximum and mean would be meaningless.
_BOOKKEEPING = frozenset({"done", "timestamp", "pid", "should_checkpoint"})


class Trial:
    """A record that the controller keeps up to date, and that others only read."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    def __init__(
        self,
        trainable_name: str,
        *,
        config: dict[str, Any] | None = None,
        trial_id: str | None = None,
        storage: StorageContext | None = None,
        evaluated_params: dict[str, Any] | None = None,
        experiment_tag: str = "",
        placement_group_factory: PlacementGroupFactory | None = None,
        stopping_criterion: dict[str, float] | None = None,
        checkpoint_config: CheckpointConfig | None = None,
        max_failures: int = 0,
    ) -> None:
        self.trainable_name = trainable_name
        self.trial_id = trial_id or self.generate_id()
        self.trial_name = f"{trainable_name}_{self.trial_id}"
        self.relative_logdir = self.trial_name
        self.storage = storage
        self.config = config or {}
        self.evaluated_params = evaluated_params or {}
        # What the search algorithm needs in order to take this trial back after a restore.
        self.search_memo: Any = None
        self.experiment_tag = experiment_tag
        # If this is None, the trial gets the resources that its trainable asks for.
        self.placement_group_factory = placement_group_factory
        self.stopping_criterion = stopping_criterion or {}
        self.checkpoint_config = checkpoint_config or CheckpointConfig()
        self.max_failures = max_failures

        self.status = Trial.PENDING
        self.start_time: float | None = None
        self.last_result: dict[str, Any] = {}
        # For each flattened metric name: its min, max, avg and last, and how many were not NaN.
        self.metric_analysis: dict[str, dict[str, float]] = {}
        self.saved_checkpoints: list[SavedCheckpoint] = []  # Oldest first.
        self.next_checkpoint_index = 0
        self.num_failures = 0
        self.error: BaseException | None = None
        self.error_text: str | None = None

    @property
    def path(self) -> str:
        """The trial's directory in storage."""
        return self._location.path

    @property
    def _location(self) -> Location:
        return self._storage().location / self.relative_logdir

    @property
    def local_path(self) -> str:
        """Where the driver writes the trial's logs. It is `path`, unless that is remote."""
        return f"{self._storage().experiment_driver_staging_path}/{self.relative_logdir}"

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The trial's latest checkpoint, or None if it has saved none."""
        return self.locate(self.saved_checkpoints[-1]) if self.saved_checkpoints else None

    @property
    def error_file(self) -> str | None:
        return (self._location / "error.txt").path if self.error_text else None

    @property
    def has_reported_at_least_once(self) -> bool:
        return "training_iteration" in self.last_result

    @property
    def checkpoint_freq(self) -> int:
        return self.checkpoint_config.checkpoint_frequency or 0

    @property
    def checkpoint_at_end(self) -> bool:
        return bool(self.checkpoint_config.checkpoint_at_end)

    @property
    def experiment_dir_name(self) -> str:
        return self._storage().experiment_dir_name

    @property
    def remote_experiment_path(self) -> str:
        """The experiment's directory in storage, which may be local too."""
        return self._storage().experiment_path

    @property
    def local_experiment_path(self) -> str:
        """The directory that holds `local_path`."""
        return self._storage().experiment_driver_staging_path

    @property
    def node_ip(self) -> str | None:
        """The address of the node from which the last result came."""
        return self.last_result.get("node_ip")

    @classmethod
    def generate_id(cls) -> str:
        return os.urandom(4).hex()

    def get_error(self) -> str | None:
        """The traceback of a failed trial."""
        return self.error_text

    def get_pickled_error(self) -> BaseException | None:
        """The exception of a failed trial."""
        return self.error

    def set_status(self, status: str) -> None:
        """For a trial that is made by hand. In an experiment, only the controller changes it."""
        self.status = status

    def set_config(self, config: dict[str, Any]) -> None:
        """The trial gets this config when it next starts."""
        self.config = config

    def set_experiment_tag(self, experiment_tag: str) -> None:
        self.experiment_tag = experiment_tag

    def update_resources(self, resources: Any) -> None:
        """The trial gets these, a dict or a PlacementGroupFactory, when it next starts."""
        if self.status == Trial.RUNNING:
            raise ValueError(f"Trial {self} is running. Pause it before its resources change.")
        self.placement_group_factory = as_factory(resources)

    def locate(self, saved: SavedCheckpoint) -> Checkpoint:
        location = self._location / saved.name
        return Checkpoint(location.path, location.filesystem)

    def has_checkpoint(self) -> bool:
        return bool(self.saved_checkpoints)

    def is_finished(self) -> bool:
        return self.status in (Trial.TERMINATED, Trial.ERROR)

    def init_local_path(self) -> None:
        os.makedirs(self.local_path, exist_ok=True)

    def should_stop(self, flat_result: dict[str, Any]) -> bool:
        return bool(flat_result.get("done")) or any(
            name in flat_result and flat_result[name] >= limit
            for name, limit in self.stopping_criterion.items()
        )

    def record(self, result: dict[str, Any]) -> None:
        """Make this the last result. Earlier results survive only in `metric_analysis`."""
        self.last_result = result
        for name, value in flatten(without_config(result)).items():
            kind = type(value)
            if kind is str or name in _BOOKKEEPING:
                continue
            number = value if kind is float or kind is int else _as_number(value)
            if number is not None:
                self._summarise(name, number)

    def add_checkpoint(self, saved: SavedCheckpoint) -> None:
        self.saved_checkpoints.append(saved)
        self.next_checkpoint_index = checkpoint_index(saved.name) + 1

    def drop_checkpoint(self, name: str) -> None:
        self.saved_checkpoints = [saved for saved in self.saved_checkpoints if saved.name != name]

    def restarted(self) -> Trial:
        """A copy of this trial that has never run. It gets a new directory, so no file is lost."""
        trial = Trial(
            self.trainable_name,
            config=self.config,
            trial_id=self.trial_id,
            storage=self.storage,
            evaluated_params=self.evaluated_params,
            experiment_tag=self.experiment_tag,
            placement_group_factory=self.placement_group_factory,
            stopping_criterion=self.stopping_criterion,
            checkpoint_config=self.checkpoint_config,
            max_failures=self.max_failures,
        )
        stem = self.relative_logdir.partition("_restart-")[0]
        trial.relative_logdir = f"{stem}_restart-{os.urandom(3).hex()}"
        trial.trial_name, trial.search_memo = self.trial_name, self.search_memo
        return trial

    def _summarise(self, name: str, value: Any) -> None:
        summary = self.metric_analysis.get(name)
        if summary is None or not summary["count"]:
            summary = dict.fromkeys(("min", "max", "avg", "last"), value)
            self.metric_analysis[name] = {**summary, "count": int(not math.isnan(value))}
            return
        summary["last"] = value
        if not math.isnan(value):
            count = summary["count"] = summary["count"] + 1
            if value < summary["min"]:
                summary["min"] = value
            elif value > summary["max"]:
                summary["max"] = value
            summary["avg"] = (summary["avg"] * (count - 1) + value) / count

    def _storage(self) -> StorageContext:
        if self.storage is None:
            raise TuneError(f"Trial {self} has no directory until it is added to an experiment.")
        return self.storage

    def __repr__(self) -> str:
        return self.trial_name


def _as_number(value: Any) -> float | None:
    """A tensor or array with no dimensions counts as a number, because a loss often is one."""
    return as_float(value) if getattr(value, "ndim", 0) == 0 else None
