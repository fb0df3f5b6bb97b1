"""What a training function calls to put its model and its data on its own device."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator, Mapping
from typing import Any

from localray.train.devices import get_device
from localray.train.functions import get_context

_STRATEGIES = ("ddp", "fsdp", None)


def prepare_model(
    model: Any,
    move_to_device: Any = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Move a model to this worker's device, or to the one given, and wrap it if there are peers.

    `parallel_strategy` is "ddp", "fsdp" or None, and the keyword arguments are its wrapper's.
    """
    import torch

    if parallel_strategy not in _STRATEGIES:
        raise ValueError(
            f"parallel_strategy must be one of {_STRATEGIES}, but got {parallel_strategy!r}."
        )
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if move_to_device:
        model = model.to(device)
    if parallel_strategy is None or get_context().get_world_size() == 1:
        return model
    options = parallel_strategy_kwargs or {}
    if parallel_strategy == "ddp":
        on_gpu = {"device_ids": [device], "output_device": device} if device.type == "cuda" else {}
        return torch.nn.parallel.DistributedDataParallel(model, **{**on_gpu, **options})
    if device.type != "cuda":
        raise RuntimeError(
            "FSDP is only available with GPU-enabled training. Set `use_gpu=True` in ScalingConfig."
        )
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, **options)


def prepare_data_loader(
    data_loader: Any,
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> Any:
    """A DataLoader over this worker's share, whose batches are on its device.

    To shuffle anew in each epoch, call `sampler.set_epoch(epoch)`. With `auto_transfer`, a copy to
    the GPU from pinned memory does not block.
    """
    from torch.utils import data

    is_split = isinstance(data_loader.sampler, data.DistributedSampler)
    is_stream = isinstance(data_loader.dataset, data.IterableDataset)
    if add_dist_sampler and get_context().get_world_size() > 1 and not (is_split or is_stream):
        data_loader = _with_own_share(data_loader)
    if move_to_device and (device := get_device()).type != "cpu":
        return _OnDevice(data_loader, device, auto_transfer)
    return data_loader


def enable_reproducibility(seed: int = 0) -> None:
    """Seed torch, numpy and `random`, and have torch use only deterministic algorithms."""
    import numpy as np
    import torch

    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is deterministic only with this.


def _with_own_share(loader: Any) -> Any:
    import warnings

    from torch.utils import data

    if loader.batch_sampler is not None and loader.batch_size is None:
        raise ValueError(
            "A DataLoader with a batch_sampler cannot be split among the workers. Build that on a "
            "DistributedSampler, and pass add_dist_sampler=False."
        )
    if not isinstance(loader.sampler, data.SequentialSampler | data.RandomSampler):
        warnings.warn(
            f"The {type(loader.sampler).__name__} is replaced by a DistributedSampler. To keep "
            "it, pass add_dist_sampler=False.",
            stacklevel=3,
        )
    context = get_context()
    sampler = data.DistributedSampler(
        loader.dataset,
        context.get_world_size(),
        context.get_world_rank(),
        shuffle=not isinstance(loader.sampler, data.SequentialSampler),
    )
    kept = "batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn generator"
    if loader.num_workers:
        kept += " multiprocessing_context prefetch_factor persistent_workers"
    options = {name: getattr(loader, name) for name in kept.split()}
    return data.DataLoader(loader.dataset, sampler=sampler, **options)


class _OnDevice:
    """A DataLoader whose batches are moved as they are read."""

    def __init__(self, loader: Any, device: Any, non_blocking: bool) -> None:
        self._loader, self._device, self._non_blocking = loader, device, non_blocking

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._moved, self._loader)

    def _moved(self, value: Any) -> Any:
        import torch

        if isinstance(value, torch.Tensor):
            return value.to(self._device, non_blocking=self._non_blocking)
        if isinstance(value, Mapping):
            return {key: self._moved(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return getattr(type(value), "_make", type(value))(map(self._moved, value))
        return value
