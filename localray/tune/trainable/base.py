"""The class API: a trial as an object that is stepped."""

from __future__ import annotations

import json
import os
import pickle
from typing import Any

import localray
from localray.tune import files
from localray.tune.checkpoint import Checkpoint
from localray.tune.resources import PlacementGroupFactory
from localray.tune.trainable import session

_DICT = "_dict_checkpoint.pkl"
_PROGRESS = ".tune_progress.json"


class Trainable:
    """Override `setup` and `step`. To pause, retry or resume, also the two checkpoint methods."""

    _iteration = 0

    def __init__(self, config: dict[str, Any] | None = None) -> None:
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

    # To drive it, as Tune does. These work outside an experiment too.

    def train(self) -> dict[str, Any]:
        """Run one `step`, count it, and return its metrics with `training_iteration`."""
        metrics = self.step()
        if not isinstance(metrics, dict):
            raise TypeError(f"step() must return a dict of metrics, but returned {metrics!r}.")
        self._iteration += 1
        return {"training_iteration": self._iteration, **metrics}

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Checkpoint:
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
            json.dump({"iteration": self._iteration}, progress)
        return Checkpoint(directory)

    def restore(self, checkpoint_path: Checkpoint | str | os.PathLike[str]) -> None:
        """Go on from what `save` wrote: its state, and its count of steps."""
        if not isinstance(checkpoint_path, Checkpoint):
            checkpoint_path = Checkpoint(checkpoint_path)
        with checkpoint_path.as_directory() as directory:
            names = os.listdir(directory)
            if _PROGRESS in names:
                with open(os.path.join(directory, _PROGRESS)) as progress:
                    self._iteration = json.load(progress)["iteration"]
            if _DICT in names:
                with open(os.path.join(directory, _DICT), "rb") as file:
                    self.load_checkpoint(pickle.load(file))
            else:
                self.load_checkpoint(directory)

    def reset(self, new_config: dict[str, Any]) -> bool:
        """Start anew with another config, if `reset_config` can. Returns whether it could."""
        if not self.reset_config(new_config):
            return False
        self.config, self._iteration = new_config, 0
        return True

    def stop(self) -> None:
        """Run `cleanup`."""
        self.cleanup()
