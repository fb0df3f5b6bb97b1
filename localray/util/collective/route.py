"""Chooses the way that a call's values take."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from localray.protocol.specs import Endpoint
from localray.util.collective import arrays
from localray.util.collective.calls import JOIN, TRANSFER, Call, GroupError
from localray.util.collective.joining import Board, Member
from localray.util.collective.mesh import Link, Mesh
from localray.util.collective.shared_memory import SharedMemory
from localray.util.collective.types import Backend

if TYPE_CHECKING:
    from localray.util.collective.torch_backend import TorchBackend

_STORE_PORT = "torch's port"
_LAST_WORDS = 0.2  # Seconds for a peer's death to show on its link, once torch has noticed it.


class Route:
    """Uses shared memory within a host, gloo between hosts, and NCCL if that is the backend."""

    def __init__(self, member: Member, mesh: Mesh, place: Endpoint, board: Board) -> None:
        self._rank = member.rank
        self._mesh = mesh
        self._links = [link for _, link in sorted(mesh.links.items())]
        self._neighbours = [link for link in self._links if link.place.host == place.host]
        self.buffer_of: Callable[[Any], tuple[Any, bool]] = arrays.in_host_memory
        self._memory: SharedMemory | None = None
        self._torch: TorchBackend | None = None  # Among all ranks.
        self._leaders: TorchBackend | None = None  # Among the first ranks of the hosts.
        if member.backend == Backend.GLOO:
            self._memory = SharedMemory(mesh, self._neighbours)
        if member.backend == Backend.NCCL or self._neighbours != self._links:
            self._start_torch(member, place, board)
        mesh.meet(JOIN, self._links)

    def run(self, call: Call, buffers: Sequence[Any]) -> None:
        if not buffers:
            self._mesh.meet(call, self._links)
        elif call.name == TRANSFER:
            self._transfer(call, buffers[0])
        elif self._torch is None:
            _perform(self._memory, call, buffers)
        else:
            self._mesh.meet(call, self._links)
            with self._explaining(call, self._links):
                if call.name == "allreduce" and self._memory:
                    self._allreduce_by_host(call, self._memory, buffers[0])
                else:
                    _perform(self._torch, call, buffers)

    def close(self, *, has_failed: bool) -> None:
        for backend in {self._torch, self._leaders}:
            if backend:
                backend.close(has_failed=has_failed)
        self._memory = self._torch = self._leaders = None

    def _transfer(self, call: Call, values: Any) -> None:
        source, destination = call.source, call.destination
        assert source is not None and destination is not None
        link = self._mesh.links[destination if source == self._rank else source]
        if self._memory and link in self._neighbours:
            self._memory.transfer(call, values, source, link)
        else:
            assert self._torch
            self._mesh.meet(call, [link])
            with self._explaining(call, [link]):
                self._torch.transfer(call, values, source, link.rank)

    def _allreduce_by_host(self, call: Call, memory: SharedMemory, values: Any) -> None:
        """Only one rank of each host uses the network."""
        leader = memory.ranks[0]
        if self._neighbours:
            memory.reduce(call, values, leader)
        if self._leaders:
            self._leaders.allreduce(call, values)
        if self._neighbours:
            memory.broadcast(call, values, leader)

    def _start_torch(self, member: Member, place: Endpoint, board: Board) -> None:
        try:
            from localray.util.collective import torch_backend
        except ImportError as error:
            raise GroupError(
                f"A group on several hosts needs torch, which rank {member.rank} cannot import "
                f"({error}). Install it with: pip install torch"
            ) from error

        places = {link.rank: link.place for link in self._links} | {member.rank: place}
        with self._explaining(JOIN, self._links):
            if member.rank == 0:
                store = torch_backend.open_store(place.ip, member.timeout)
                board.post(_STORE_PORT, store.port)
            self._mesh.meet(JOIN, self._links)
            if member.rank != 0:
                port = board.read(_STORE_PORT, int)
                assert port
                store = torch_backend.reach_store(places[0].ip, port, member.timeout)
            self._mesh.meet(JOIN, self._links)
            if member.rank == 0:
                board.remove(_STORE_PORT)
            if member.backend == Backend.NCCL:
                self._torch = torch_backend.nccl(store, member.size, member.rank)
                self.buffer_of = torch_backend.on_gpu
                return
            ranks = sorted(places)
            leaders = sorted({places[rank].host: rank for rank in reversed(ranks)}.values())
            options = member.rank, place.ip, member.timeout
            self._torch = torch_backend.gloo(store, ranks, *options)
            if leaders == ranks:
                self._leaders = self._torch
            elif member.rank in leaders:
                self._leaders = torch_backend.gloo(store, leaders, *options)

    @contextmanager
    def _explaining(self, call: Call, links: Sequence[Link]) -> Iterator[None]:
        """torch names a socket where the cause is a rank."""
        try:
            yield
        except GroupError:
            raise
        except RuntimeError as error:
            time.sleep(_LAST_WORDS)
            self._mesh.check_present(links)
            raise GroupError(
                f"torch.distributed failed on rank {self._rank} in {call}: {error}"
            ) from error


def _perform(way: Any, call: Call, buffers: Sequence[Any]) -> None:
    root = call.destination if call.source is None else call.source
    getattr(way, call.name)(call, *buffers, *(() if root is None else (root,)))
