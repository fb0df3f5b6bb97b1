"""The torch devices of a worker, for its model and for the batches of its shards."""

from __future__ import annotations

import os
from typing import Any

import localray
from localray.train.functions import get_context


def get_devices() -> list[Any]:
    """This worker's GPUs as torch devices, or else the CPU."""
    import torch

    if not torch.cuda.is_available():
        return [torch.device("cpu")]
    context = localray.get_runtime_context() if localray.is_initialized() else None
    if context is None or context.worker.mode != localray.WORKER_MODE:
        return [torch.device("cuda", get_context().get_local_rank())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    ids = context.get_accelerator_ids()["GPU"]
    indexes = sorted(visible.index(id) if id in visible else int(id) for id in ids)
    return [torch.device("cuda", index) for index in indexes] or [torch.device("cpu")]


def get_device() -> Any:
    """The first of `get_devices()`."""
    return get_devices()[0]
