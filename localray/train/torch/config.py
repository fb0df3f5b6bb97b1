"""Sets up torch's default process group in each worker."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from localray.core.optional import require
from localray.core.owners import is_in_shared_process, process_state
from localray.train import network
from localray.train.backend import Backend, BackendConfig, WorkerGroup
from localray.train.devices import get_device
from localray.train.errors import UnusableRunError
from localray.train.functions import get_context
from localray.training.checks import check_number, check_type

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass
class TorchConfig(BackendConfig):
    """`backend` is by default NCCL with GPUs, and otherwise gloo. A collective fails after
    `timeout_s`. `init_method` has no effect: the ranks meet at a store that rank 0 holds.
    """

    backend: str | None = None
    init_method: str = "env"
    timeout_s: int = 1800

    def __post_init__(self) -> None:
        if self.backend is not None:
            check_type("backend", self.backend, str)
        if self.init_method not in ("env", "tcp"):
            raise ValueError(f"init_method must be 'env' or 'tcp', but got {self.init_method!r}.")
        check_number("timeout_s", self.timeout_s, above=0)

    @property
    def backend_cls(self) -> type[Backend]:
        """The Backend that makes the process group."""
        return _TorchBackend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Makes the worker's GPU the current one of the training thread."""
        return _on_own_device


class _TorchBackend(Backend):
    share_cuda_visible_devices = True  # NCCL connects the GPUs of a node directly.
    # Optimizers and DistributedDataParallel import torch._dynamo on first use, which takes as long
    # as importing torch.
    _preloaded_modules = ("torch", "torch._dynamo", "localray.train.torch")

    def __init__(self) -> None:
        self._has_group = False
        # These were added to the environment of the process that called `fit`.
        self._added_variables: list[str] = []

    def on_start(self, worker_group: WorkerGroup, backend_config: TorchConfig) -> None:
        has_gpus = worker_group.get_resources_per_worker().get("GPU", 0) > 0
        timeout = datetime.timedelta(seconds=backend_config.timeout_s)
        if worker_group.execute_single(0, os.getpid) == os.getpid() and len(worker_group) == 1:
            self._has_group = _join_launched_group(backend_config.backend, timeout)
            absent = {name: value for name, value in _ranks().items() if name not in os.environ}
            self._added_variables = list(absent)
            os.environ.update(absent)
            return
        backend = backend_config.backend or ("nccl" if has_gpus else "gloo")
        last = len(worker_group) - 1
        has_several_nodes, lacking = worker_group.execute_single(last, _survey, backend)
        if lacking:  # Starting the workers again would not help.
            raise UnusableRunError(
                f"The workers' torch has no backend {lacking[0]!r}. 'nccl', the default with "
                "use_gpu, needs a build of torch for CUDA. For CPUs, and for GPUs that are only "
                "declared, pass torch_config=TorchConfig(backend='gloo')."
            )
        if has_several_nodes:
            network.check_connections(worker_group, _GLOO_INTERFACE)
        address = worker_group.execute_single(0, _open_store, timeout)
        self._has_group = True
        worker_group.execute(_join_group, backend, address, timeout)

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: TorchConfig) -> None:
        for name in self._added_variables:
            os.environ.pop(name, None)
        if self._has_group:
            worker_group.execute(_leave_group)


def _distributed() -> Any:
    return require("torch.distributed", "TorchTrainer")


def _survey(backend: str) -> tuple[bool, list[str]]:
    """Whether the gang has several nodes, and which of the backends torch lacks."""
    if is_in_shared_process():
        raise RuntimeError(
            "torch has one default process group in a process, so local_mode cannot run several "
            "ranks. To debug in this process, use ScalingConfig(num_workers=0)."
        )
    context = get_context()
    names = [part.rpartition(":")[2] for part in backend.split(",")]  # As "cpu:gloo,cuda:nccl".
    lacking = [name for name in names if not _distributed().is_backend_available(name)]
    return context.get_local_world_size() < context.get_world_size(), lacking


def _ranks() -> dict[str, str]:
    """Return this worker's ranks as the environment variables that torchrun would set."""
    context = get_context()
    return {
        "RANK": str(context.get_world_rank()),
        "WORLD_SIZE": str(context.get_world_size()),
        "LOCAL_RANK": str(context.get_local_rank()),
        "LOCAL_WORLD_SIZE": str(context.get_local_world_size()),
        "NODE_RANK": str(context.get_node_rank()),
    }


def _open_store(timeout: datetime.timedelta) -> tuple[str, int]:
    """Start torch's store, and return its address and port.

    It is given a bound socket, so that it listens only on the node's address, and no other program
    can take the port first.
    """
    listener = network.listen(network.interface(_GLOO_INTERFACE)[1])
    ip, port = listener.getsockname()[:2]
    process_state()[__name__] = _distributed().TCPStore(
        ip,
        port,
        get_context().get_world_size(),
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,  # So the function can meet at MASTER_PORT again, as torch's RPC does.
        master_listen_fd=listener.detach(),
    )
    return ip, port


def _join_group(backend: str, address: tuple[str, int], timeout: datetime.timedelta) -> None:
    distributed, context = _distributed(), get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    variables = {
        **_ranks(),
        "MASTER_ADDR": address[0],
        "MASTER_PORT": address[1],
        "ACCELERATE_TORCH_DEVICE": get_device(),
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    # gloo would use the address of the host's name, which is often a loopback one.
    if name := network.interface(_GLOO_INTERFACE)[0]:
        os.environ.setdefault(_GLOO_INTERFACE, name)
    if "nccl" in backend and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    store = process_state().get(__name__) or distributed.TCPStore(*address, size, timeout=timeout)
    with _on_own_device():
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timeout
        )


def _join_launched_group(backend: str | None, timeout: datetime.timedelta) -> bool:
    """In the process that called `fit`, which torchrun may have launched as one of several."""
    distributed = _distributed()
    if distributed.is_initialized():
        return False
    backend = backend or ("nccl" if get_device().type == "cuda" else "gloo")
    with _on_own_device():
        if get_context().get_world_size() > 1:
            distributed.init_process_group(backend, timeout=timeout)
        else:  # Collectives work here too, so the function needs no change to be debugged.
            store = distributed.HashStore()
            distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    return True


def _leave_group() -> None:
    if _distributed().is_initialized():
        _distributed().destroy_process_group()


@contextlib.contextmanager
def _on_own_device() -> Iterator[None]:
    if (device := get_device()).type == "cuda":
        require("torch", "TorchTrainer").cuda.set_device(device)
    yield
