"""Measures how busy a node's host is. That blocks, so it must not run on the reactor's thread."""

from collections.abc import Iterator

from localray.core import gpus, system
from localray.protocol.messages import GpuUsage, NodeUsage, StoreUsage
from localray.protocol.specs import NodeSpec

_SAMPLE = 0.1  # Seconds over which the processors are watched.
_PROBE_TIMEOUT = 3
_GPU_COLUMNS = ("index", "uuid", "utilization.gpu", "memory.used", "memory.total", "name")


def measure(node: NodeSpec, store: StoreUsage) -> NodeUsage:
    import psutil

    devices = list(_gpus(node.gpus)) if node.gpus else []
    return NodeUsage(node.id, psutil.cpu_percent(_SAMPLE), *system.memory_use(), devices, store)


def _gpus(devices: list[str]) -> Iterator[GpuUsage]:
    """Measure those of the node's devices that nvidia-smi knows. Fake GPUs are left out."""
    try:
        rows = gpus.nvidia_smi(*_GPU_COLUMNS, timeout=_PROBE_TIMEOUT)
    except OSError:
        return
    for index, uuid, percent, used, total, name in rows:
        for id in devices:
            if id == index or uuid.startswith(id):  # CUDA accepts the start of a UUID.
                yield GpuUsage(
                    id, name, _number(percent), _number(used, 2**20), _number(total, 2**20)
                )


def _number(text: str, unit: int = 1) -> int | None:
    return int(text) * unit if text.isdigit() else None  # nvidia-smi may say "[N/A]".
