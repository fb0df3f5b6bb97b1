"""Waiting for an earlier trial's process to free a GPU's memory."""

from __future__ import annotations

import time

import localray
from localray.core.gpus import nvidia_smi

_ANSWER = 30.0  # Seconds for nvidia-smi.


def wait_for_gpu(
    gpu_id: int | str | None = None,
    target_util: float = 0.01,
    retry: int = 20,
    delay_s: float = 5,
    gpu_memory_limit: float | None = None,
) -> bool:
    """Return True once at most the share `target_util` of an NVIDIA GPU's memory is in use.

    `gpu_id` is an index or a UUID, and by default this trial's first GPU. After `retry` looks,
    `delay_s` apart, this raises RuntimeError. `gpu_memory_limit` has no effect.
    """
    if gpu_id is None:
        if not (own := localray.get_gpu_ids()):
            raise RuntimeError(
                "This process has no GPU. Pass gpu_id, or ask for one with tune.with_resources()."
            )
        gpu_id = own[0]
    for attempt in range(int(retry)):
        if attempt:
            time.sleep(delay_s)
        if _share_in_use(str(gpu_id)) <= target_util:
            return True
    raise RuntimeError(
        f"GPU memory was not freed: after {retry} looks, more than {target_util:.1%} of GPU "
        f"{gpu_id} is in use. End the process that holds it, or raise target_util."
    )


def _share_in_use(gpu_id: str) -> float:
    try:
        gpus = nvidia_smi("index", "uuid", "memory.used", "memory.total", timeout=_ANSWER)
    except OSError as error:
        raise RuntimeError(f"wait_for_gpu() needs NVIDIA's nvidia-smi: {error}") from error
    for index, uuid, used, total in gpus:
        if gpu_id in (index, uuid):
            if not (used.isdigit() and total.isdigit()):
                raise RuntimeError(f"nvidia-smi gives GPU {gpu_id}'s memory as {used} of {total}.")
            return int(used) / int(total)
    raise ValueError(f"There is no GPU {gpu_id}. This host has {[gpu[:2] for gpu in gpus]}.")
