"""Collectives through torch.distributed: gloo between hosts, and NCCL between GPUs.

The process groups here are private, so a program may also have torch's default one, as under Train.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from localray.transport import tcp
from localray.util.collective.arrays import pieces
from localray.util.collective.calls import Call
from localray.util.collective.mesh import LONGEST_WAIT

# The ranks have met before they come here, so only a fault makes a piece take long, and a timeout
# that is short enough to be of use need not allow for the size of the whole.
_GLOO_PIECE = 2**24
_NCCL_PIECE = 2**40


def open_store(ip: str, timeout: float) -> Any:
    """Where torch's ranks exchange their addresses. Left alone, it would listen everywhere."""
    (listener,) = tcp.listen([ip], 0)
    return dist.TCPStore(
        ip,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def reach_store(ip: str, port: int, timeout: float) -> Any:
    return dist.TCPStore(ip, port, timeout=timedelta(seconds=timeout))


def gloo(store: Any, ranks: Sequence[int], rank: int, ip: str, timeout: float) -> TorchBackend:
    options = dist.ProcessGroupGloo._Options()
    options._timeout = timedelta(seconds=timeout)
    # gloo would use the address of the host's name, which is often a loopback one.
    names = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    places = [{"interface": name} for name in names] or [{"hostname": ip}]
    options._devices = [dist.ProcessGroupGloo.create_device(**place) for place in places]
    store = dist.PrefixStore(f"{len(ranks)} ranks", store)
    group = dist.ProcessGroupGloo(store, ranks.index(rank), len(ranks), options)
    return TorchBackend(group, rank, _GLOO_PIECE)


def nccl(store: Any, size: int, rank: int) -> TorchBackend:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=LONGEST_WAIT)  # It counts kernels that are queued before.
    return TorchBackend(dist.ProcessGroupNCCL(store, rank, size, options), rank, _NCCL_PIECE)


def on_gpu(array: Any) -> tuple[Any, bool]:
    """A flat tensor on a GPU with these values, and whether it had to be a copy."""
    if isinstance(array, np.ndarray):
        native = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(native.ravel()).cuda(), True
    tensor = (array if array.is_cuda else array.cuda()).resolve_conj().resolve_neg().contiguous()
    return tensor.view(-1), tensor is not array


class TorchBackend:
    """Each method takes flat buffers, which are numpy arrays or tensors."""

    def __init__(self, process_group: Any, rank: int, piece_size: int) -> None:
        self._group = process_group
        self._rank = rank
        self._piece_size = piece_size

    def allreduce(self, call: Call, values: Any) -> None:
        options = _reducing(dist.AllreduceOptions(), call)
        for (piece,) in self._pieces(call, values):
            self._group.allreduce([piece], options).wait()

    def reduce(self, call: Call, values: Any, root: int) -> None:
        options = _reducing(dist.ReduceOptions(), call)
        options.rootRank = root
        for (piece,) in self._pieces(call, values):
            # gloo leaves partial sums in the tensors of the other ranks.
            self._group.reduce([piece if root == self._rank else piece.clone()], options).wait()

    def broadcast(self, call: Call, values: Any, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        for (piece,) in self._pieces(call, values):
            self._group.broadcast([piece], options).wait()

    def allgather(self, call: Call, values: Any, *results: Any) -> None:
        for piece, *parts in self._pieces(call, values, *results):
            self._group.allgather([parts], [piece]).wait()

    def reducescatter(self, call: Call, result: Any, *values: Any) -> None:
        options = _reducing(dist.ReduceScatterOptions(), call)
        for piece, *parts in self._pieces(call, result, *values):
            self._group.reduce_scatter([piece], [parts], options).wait()

    def transfer(self, call: Call, values: Any, source: int, peer: int) -> None:
        move = self._group.send if source == self._rank else self._group.recv
        for (piece,) in self._pieces(call, values):
            move([piece], peer, 0).wait()

    def close(self, *, has_failed: bool) -> None:
        """NCCL's kernels may still be running, and after a failure they would never finish."""
        self._group.abort() if has_failed else self._group.shutdown()

    def _pieces(self, call: Call, *buffers: Any) -> Iterable[Sequence[Any]]:
        if not buffers[0].nbytes:
            return ()
        return pieces([_tensor(call, buffer) for buffer in buffers], self._piece_size)


def _tensor(call: Call, buffer: Any) -> Any:
    """What is only moved goes as bytes, so that its type need not be one that the backend has."""
    # torch warns of an array that is read-only, and has no way to promise that it will only read.
    if isinstance(buffer, np.ndarray):
        buffer = torch.from_numpy(buffer if buffer.flags.writeable else buffer.copy())
    if call.op is None or call.dtype == "bool":
        return buffer.view(torch.uint8)
    tensor = buffer.view(getattr(torch, call.dtype))
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


def _reducing(options: Any, call: Call) -> Any:
    assert call.op
    options.reduceOp = getattr(dist.ReduceOp, call.op.name)
    return options
