"""The class API: a trial as an object that is stepped."""

from __future__ import annotations

import json
import os
import pickle
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import localray
from localray.filesystems import files
from localray.training import session
from localray.training.checkpoint import Checkpoint
from localray.training.resources import PlacementGroupFactory
from localray.tune.trainable.meter import Meter, totals_of

if TYPE_CHECKING:
    from datetime import datetime

_DICT = "_dict_checkpoint.pkl"
_PROGRESS = ".tune_progress.json"


class _MissingCheckpointError(FileNotFoundError, ValueError):
    """Ray raises the second of these classes."""


class SavedState(Checkpoint):
    """What `Trainable.save` returns: a checkpoint, with the last result as its `metrics`."""

    def __init__(self, path: str, metrics: dict[str, Any] | None) -> None:
        super().__init__(path)
        self.metrics = metrics

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.path)


class Trainable:
    """Override `setup` and `step`. To pause, retry or resume, also the two checkpoint methods."""

    # A subclass need not call `__init__`, and its own attributes must not meet these.
    _iteration = 0
    _tune_meter: Meter | None = None
    _tune_result: dict[str, Any] | None = None

    def __init__(self, config: dict[str, Any] | None = None, storage: Any = None) -> None:
        """`storage` has no effect: in a trial, Tune decides where checkpoints go."""
        self.config = config or {}
        self.setup(self.config)

    # To override

    def setup(self, config: dict[str, Any]) -> None:
        """Build the model and whatever else `step` needs."""

    def step(self) -> dict[str, Any]:
        """Train for one iteration and return the metrics. `{"done": True}` ends the trial."""
        raise NotImplementedError(f"{type(self).__name__} must implement step().")

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | str | None:
        """Write the state into the directory, or return it as a dict."""
        raise NotImplementedError(
            f"{type(self).__name__} must implement save_checkpoint() to be checkpointed or paused."
        )

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Gets the dict that `save_checkpoint` returned, or else a directory like its own."""
        raise NotImplementedError(
            f"{type(self).__name__} must implement load_checkpoint() to go on from a checkpoint."
        )

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """With `reuse_actors`: become a new trial and return True, which spares a `setup`."""
        return False

    def cleanup(self) -> None:
        """Release what `setup` acquired."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """A dict or a PlacementGroupFactory. None means one CPU."""
        return None

    @classmethod
    def resource_help(cls, config: dict[str, Any]) -> str:
        """Advice to people on how to configure this trainable's resources."""
        return ""

    def log_result(self, result: dict[str, Any]) -> None:
        """Gets each result, in the trial's own process."""

    def _export_model(self, export_formats: list[str], export_dir: str) -> dict[str, Any]:
        """Write the model in each format, and return where. See `export_model`."""
        return {}

    # To read

    @property
    def iteration(self) -> int:
        """How many steps are done, those before the loaded checkpoint included."""
        return self._iteration

    @property
    def training_iteration(self) -> int:
        """The same as `iteration`."""
        return self._iteration

    @property
    def logdir(self) -> str:
        """The trial's directory, or outside an experiment the current one."""
        return now.context.trial_dir if (now := session.current()) else os.getcwd()

    @property
    def trial_id(self) -> str:
        return now.context.trial_id if (now := session.current()) else "default"

    @property
    def trial_name(self) -> str:
        return now.context.trial_name if (now := session.current()) else "default"

    @property
    def trial_resources(self) -> PlacementGroupFactory | None:
        """The trial's bundles, or None outside an experiment."""
        return now.context.resources if (now := session.current()) else None

    def get_config(self) -> dict[str, Any]:
        return self.config

    def get_state(self) -> dict[str, Any]:
        """How far it has got: its counts of steps and time, and its last result."""
        last = self._tune_result or {}
        return {
            "iteration": self._iteration,
            "timesteps_total": last.get("timesteps_total"),
            "time_total": self._tune_counts().readings()["time_total_s"],
            "episodes_total": last.get("episodes_total"),
            "last_result": self._tune_result,
            "ray_version": localray.__version__,
        }

    def get_auto_filled_metrics(
        self,
        now: datetime | None = None,
        time_this_iter: float | None = None,
        timestamp: int | None = None,
        debug_metrics_only: bool = False,
    ) -> dict[str, Any]:
        """The keys that `train` adds. `debug_metrics_only` leaves out those that count steps."""
        metrics = {**self._tune_counts().identity(), "config": self.config}
        if now:
            metrics.update(date=now.strftime("%Y-%m-%d_%H-%M-%S"), timestamp=int(now.timestamp()))
        if timestamp:
            metrics["timestamp"] = timestamp
        if not debug_metrics_only:
            metrics.update(self._tune_counts().readings(), time_this_iter_s=time_this_iter)
        return metrics

    def get_current_ip_pid(self) -> tuple[str, int]:
        """The address of this node, and the id of this process."""
        return localray.util.get_node_ip_address(), os.getpid()

    def is_actor(self) -> bool:
        """Whether this runs in an actor, as a trial does."""
        return localray.is_initialized() and bool(localray.get_runtime_context().get_actor_id())

    def _tune_counts(self) -> Meter:
        self._tune_meter = self._tune_meter or Meter(self.trial_id, {})
        return self._tune_meter

    # To drive it, as Tune does. These work outside an experiment too.

    def train(self) -> dict[str, Any]:
        """Run one `step`, count it, and return its metrics with the keys that Tune adds."""
        started = time.monotonic()
        metrics = self.step()
        if not isinstance(metrics, dict):
            raise TypeError(f"step() must return a dict of metrics, but returned {metrics!r}.")
        self._iteration += 1
        result = {**metrics, "config": getattr(self, "config", {})}
        result.setdefault("training_iteration", self._iteration)
        self._tune_counts().add_step(result, time.monotonic() - started)
        self._tune_result = result
        self.log_result(result)
        return result

    def train_buffered(
        self, buffer_time_s: float, max_buffer_length: int = 1000
    ) -> list[dict[str, Any]]:
        """Repeat `train` until a limit is reached, or a result is done or wants a checkpoint."""
        deadline = time.monotonic() + buffer_time_s
        results = [self.train()]
        while len(results) < max_buffer_length and time.monotonic() < deadline:
            if results[-1].get("done") or results[-1].get("should_checkpoint"):
                break
            results.append(self.train())
        return results

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> SavedState:
        """Write a checkpoint into the directory, or into a new temporary one."""
        directory = os.fspath(checkpoint_dir or files.temporary_directory())
        os.makedirs(directory, exist_ok=True)
        state = self.save_checkpoint(directory)
        if isinstance(state, dict):
            with open(os.path.join(directory, _DICT), "wb") as file:
                localray.cloudpickle.dump(state, file)
        elif state is not None and str(state) != directory:
            raise ValueError(
                f"save_checkpoint() must return a dict, None or its checkpoint_dir, but returned "
                f"{state!r}."
            )
        with open(os.path.join(directory, _PROGRESS), "w") as progress:
            totals = totals_of(self._tune_result or {})
            json.dump({"iteration": self._iteration, "totals": totals}, progress, default=float)
        return SavedState(directory, self._tune_result)

    def restore(self, checkpoint_path: Checkpoint | str | os.PathLike[str]) -> None:
        """Go on from what `save` wrote: its state, and its count of steps."""
        if not isinstance(checkpoint_path, Checkpoint):
            checkpoint_path = Checkpoint(checkpoint_path)
        with checkpoint_path.as_directory() as directory:
            if not os.path.exists(directory):
                raise _MissingCheckpointError(f"There is no checkpoint at {directory}.")
            names, saved = os.listdir(directory), {}
            if _PROGRESS in names:
                with open(os.path.join(directory, _PROGRESS)) as progress:
                    saved = json.load(progress)
                self._iteration = saved["iteration"]
            if _DICT in names:
                with open(os.path.join(directory, _DICT), "rb") as file:
                    self.load_checkpoint(pickle.load(file))
            else:
                self.load_checkpoint(directory)
        self._tune_result = saved.get("totals")  # Checkpoints of the first release have none.
        self._tune_meter = Meter(self.trial_id, self._tune_result or {})

    def export_model(
        self, export_formats: str | Sequence[str], export_dir: str | None = None
    ) -> dict[str, Any]:
        """Have `_export_model` write the model, by default into `logdir`."""
        formats = [export_formats] if isinstance(export_formats, str) else list(export_formats)
        return self._export_model(formats, export_dir or self.logdir)

    def reset(self, new_config: dict[str, Any], storage: Any = None) -> bool:
        """Start anew with another config, if `reset_config` can. Returns whether it could."""
        if not self.reset_config(new_config):
            return False
        self.config, self._iteration = new_config, 0
        self._tune_meter = self._tune_result = None
        return True

    def stop(self) -> None:
        """Run `cleanup`."""
        self.cleanup()
