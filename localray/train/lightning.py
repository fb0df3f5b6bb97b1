"""Lets a Lightning trainer run in the workers of a `TorchTrainer`."""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
from importlib import import_module
from typing import TYPE_CHECKING, Any

from localray import train
from localray.filesystems import files
from localray.train.checkpoints import CheckpointUploadMode
from localray.train.errors import refuse_unsupported
from localray.train.torch import get_device
from localray.training.checkpoint import Checkpoint
from localray.training.checks import check_count
from localray.training.reporting import import_lightning

__all__ = [
    "RayDDPStrategy",
    "RayFSDPStrategy",
    "RayLightningEnvironment",
    "RayTrainReportCallback",
    "prepare_trainer",
]

_pl = import_lightning()

if TYPE_CHECKING:
    _Callback = object
    _Environment = object
    _DDPStrategy = object
    _FSDPStrategy = object
else:
    _Callback = _pl.Callback
    _Environment = import_module(f"{_pl.__name__}.plugins.environments").LightningEnvironment
    _DDPStrategy, _FSDPStrategy = _pl.strategies.DDPStrategy, _pl.strategies.FSDPStrategy


class RayLightningEnvironment(_Environment):
    """Tells Lightning the ranks that Train has given out, and that their processes exist."""

    @property
    def creates_processes_externally(self) -> bool:
        """Always true."""
        return True

    def world_size(self) -> int:
        """The number of workers."""
        return train.get_context().get_world_size()

    def global_rank(self) -> int:
        """This worker's rank."""
        return train.get_context().get_world_rank()

    def local_rank(self) -> int:
        """This worker's rank on its node."""
        return train.get_context().get_local_rank()

    def node_rank(self) -> int:
        """The rank of this worker's node."""
        return train.get_context().get_node_rank()

    def set_world_size(self, size: int) -> None:
        """Has no effect: Lightning's figure comes from `devices` and `num_nodes`."""

    def set_global_rank(self, rank: int) -> None:
        """Has no effect."""

    def teardown(self) -> None:
        """Leaves the variables as they are, for a later trainer in the same function."""


class _OnTrainsDevice:
    """Makes a strategy use the device and the ranks that Train has given out.

    Lightning would otherwise assume that each node has equally many processes, and that they use
    all its devices.
    """

    @property
    def root_device(self) -> Any:
        """The device that Train has given to this worker."""
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """Divides a DataLoader's rows among all workers."""
        context = train.get_context()
        return {"num_replicas": context.get_world_size(), "rank": context.get_world_rank()}


class RayDDPStrategy(_OnTrainsDevice, _DDPStrategy):
    """Lightning's `DDPStrategy`, on Train's process group, which `TorchConfig` sets up."""


class RayFSDPStrategy(_OnTrainsDevice, _FSDPStrategy):
    """Lightning's `FSDPStrategy`, on Train's process group. It needs GPUs, and is untested."""


class RayTrainReportCallback(_Callback):
    """Reports what the module has logged, with "epoch", "step" and the trainer's checkpoint.

    It does so after every `checkpoint_frequency` epochs. The checkpoint is `CHECKPOINT_NAME` in its
    directory. `checkpoint_upload_mode` is that of `train.report`.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(
        self,
        checkpoint_upload_mode: CheckpointUploadMode | None = None,
        validation: Any = False,
        checkpoint_frequency: int = 1,
    ) -> None:
        check_count("checkpoint_frequency", checkpoint_frequency, at_least=1)
        refuse_unsupported("validation", validation, "Give the Trainer a validation loader.")
        self._frequency = checkpoint_frequency
        self._upload_mode = CheckpointUploadMode(
            checkpoint_upload_mode or CheckpointUploadMode.SYNC
        )

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning calls this on every rank, after the epoch's validation."""
        if (trainer.current_epoch + 1) % self._frequency:
            return
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        metrics |= {"epoch": trainer.current_epoch, "step": trainer.global_step}
        checkpoint = self._save(trainer)
        try:
            train.report(metrics, checkpoint, checkpoint_upload_mode=self._upload_mode)
        finally:
            # An upload in the background deletes its own source.
            if checkpoint and self._upload_mode is CheckpointUploadMode.SYNC:
                files.discard(checkpoint.path)

    def _save(self, trainer: Any) -> Checkpoint | None:
        """The files on this host, for one of its ranks. Under DDP, only rank 0's host has any."""
        # A sharded strategy has every rank write to the path that rank 0 names.
        name = os.path.join(tempfile.gettempdir(), f"checkpoint_{uuid.uuid4().hex}")
        shared = trainer.strategy.broadcast(name)
        trainer.save_checkpoint(os.path.join(shared, self.CHECKPOINT_NAME))  # It ends in a barrier.
        if trainer.local_rank == 0:
            # Nodes may share a disk, and then only one of them gets the directory.
            with contextlib.suppress(FileNotFoundError):
                os.rename(shared, own := f"{shared}_{trainer.global_rank}")
                return Checkpoint(own)
        return None


def prepare_trainer(trainer: Any) -> Any:
    """Check that a Lightning `Trainer` will run on Train's workers, and return it."""
    strategy = trainer.strategy
    if not isinstance(strategy, _OnTrainsDevice):
        raise RuntimeError(
            f"Invalid strategy class: {type(strategy).__name__}. Give the Trainer "
            "strategy=RayDDPStrategy() or RayFSDPStrategy(), or a subclass of one."
        )
    environment = getattr(strategy, "cluster_environment", None)
    if environment and not isinstance(environment, RayLightningEnvironment):
        raise RuntimeError(
            f"Invalid cluster environment plugin: {type(environment).__name__}. Give the Trainer "
            "plugins=[RayLightningEnvironment()]."
        )
    return trainer
