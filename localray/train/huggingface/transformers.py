"""Lets a Transformers trainer run in the workers of a `TorchTrainer`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localray import train
from localray.core.optional import require
from localray.filesystems import files
from localray.training.checkpoint import Checkpoint

__all__ = ["RayTrainReportCallback", "prepare_trainer"]

_transformers = require("transformers", "Train's Transformers callback")
_torch = require("torch", "Train's Transformers callback")

if TYPE_CHECKING:
    _Callback = object
    _IterableDataset = object
else:
    _Callback, _IterableDataset = _transformers.TrainerCallback, _torch.utils.data.IterableDataset


class RayTrainReportCallback(_Callback):
    """Reports each checkpoint that the trainer saves, with the latest value of all that it logged.

    The trainer's files are in the checkpoint's subdirectory `CHECKPOINT_NAME`. For an evaluation's
    metrics to be those of the checkpoint, evaluate whenever you save.
    """

    CHECKPOINT_NAME = "checkpoint"

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Transformers calls this on every rank, once that rank has saved its part."""
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        saved = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
        with files.scratch_directory() as directory:
            # Links put the files under their name in the checkpoint, with no copy of the model.
            for name in (names := _files_to_report(saved)):
                link = Path(directory, self.CHECKPOINT_NAME, name)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(saved / name)
            train.report(metrics, checkpoint=Checkpoint(directory) if names else None)


def _files_to_report(directory: Path) -> set[str]:
    """Choose the files that this rank reports.

    The ranks may or may not share the directory, so each file falls to the first rank that sees it.
    """
    distributed = _torch.distributed
    if is_distributed := distributed.is_available() and distributed.is_initialized():
        distributed.barrier()  # The others may still be writing.
    names = {os.path.relpath(path, directory) for path in directory.rglob("*") if path.is_file()}
    if not is_distributed:
        return names
    seen: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(seen, names)
    return names.difference(*seen[: distributed.get_rank()])


def prepare_trainer(trainer: Any) -> Any:
    """Let a `Trainer` read the `iter_torch_batches()` of a Dataset's shard, and return it."""
    workers = train.get_context().get_world_size()
    if trainer.args.world_size != workers:
        warnings.warn(
            f"Transformers sees {trainer.args.world_size} of the {workers} workers, so they will "
            "not train one model together. On CPUs, give TrainingArguments use_cpu=True.",
            stacklevel=2,
        )
    if not isinstance(trainer, _ReadsBatches):
        kind = type(trainer)
        trainer.__class__ = type(kind.__name__, (_ReadsBatches, kind), {})
    return trainer


class _ReadsBatches:
    """A shard is batched and divided already, and the trainer would do both again."""

    accelerator: Any
    args: Any
    train_dataset: Any
    eval_dataset: Any

    def get_train_dataloader(self) -> Any:
        return _loader(self.train_dataset, super().get_train_dataloader)  # type: ignore[misc]

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str) and isinstance(self.eval_dataset, Mapping):
            data = self.eval_dataset[data]
        return _loader(data, super().get_eval_dataloader, eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return _loader(test_dataset, super().get_test_dataloader, test_dataset)  # type: ignore[misc]

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        is_shard = isinstance(getattr(dataloader, "dataset", None), _Batches)
        if is_shard and not self.args.eval_use_gather_object:
            # The trainer puts its own function back at the end of the loop.
            self.gather_function = partial(_gather_uneven, self.accelerator)
        return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]


def _gather_uneven(accelerator: Any, tensors: Any) -> Any:
    """Shards drop no row, so one rank's last batch may be longer than another's."""

    def gather(tensor: Any) -> Any:
        tensor = _torch.atleast_1d(tensor)
        lengths = accelerator.gather(_torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = accelerator.gather(accelerator.pad_across_processes(tensor, dim=0))
        parts = zip(padded.tensor_split(len(lengths)), lengths, strict=True)
        return _torch.cat([part[:length] for part, length in parts])

    return import_module("accelerate.utils").recursively_apply(gather, tensors)


class _Batches(_IterableDataset):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def _loader(data: Any, usual_loader: Callable[..., Any], *arguments: Any) -> Any:
    # The class is recognised by its name, because Data's dependencies may be missing.
    if not type(data).__module__.startswith("localray."):
        return usual_loader(*arguments)
    if hasattr(data, "iter_torch_batches"):
        raise TypeError(
            f"A Trainer takes batches, but got {data!r}. Pass its "
            ".iter_torch_batches(batch_size=...)."
        )
    return _torch.utils.data.DataLoader(_Batches(data), batch_size=None)
