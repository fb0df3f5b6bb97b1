"""Collectives among the ranks of one host, through a segment that has no name.

The segment has a slot for each rank in each of two areas. In a step, ranks write into one area,
meet, and read from it. The next step uses the other area, so one meeting a step is enough: a rank
that has come to a meeting has finished reading the step before. Transfers involve only two ranks,
and so have two areas of their own.
"""

from __future__ import annotations

import mmap
import os
import socket
import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from localray.protocol.wire import SEND_FLAGS
from localray.store.segments import create_segment
from localray.transport import sockets
from localray.util.collective.arrays import pieces
from localray.util.collective.calls import FRAME_SIZE, JOIN, Call
from localray.util.collective.mesh import Link, Mesh
from localray.util.collective.types import ReduceOp

SLOT_SIZE = 2**20  # Small enough to stay in the processor's cache between writer and reader.

_AREAS = 4
_FIRST_TRANSFER_AREA = 2
_WORTH_DIVIDING = 2**16  # For fewer bytes, a second meeting costs more than it saves.

# numpy and torch have the same names for these.
_FUNCTIONS = {
    ReduceOp.SUM: "add",
    ReduceOp.PRODUCT: "multiply",
    ReduceOp.MIN: "minimum",
    ReduceOp.MAX: "maximum",
}


class SharedMemory:
    """Each method takes flat numpy arrays. `links` lead to the host's other ranks, in order."""

    def __init__(self, mesh: Mesh, links: Sequence[Link]) -> None:
        self.ranks = sorted([mesh.rank, *(link.rank for link in links)])
        self._mesh = mesh
        self._links = links
        self._position = self.ranks.index(mesh.rank)
        self._turn = 0
        memory = np.frombuffer(self._map(_AREAS * len(self.ranks) * SLOT_SIZE), np.uint8)
        self._areas = lru_cache(64)(partial(_view, memory.reshape(_AREAS, -1, SLOT_SIZE)))

    def allreduce(self, call: Call, values: np.ndarray) -> None:
        for (piece,) in pieces([values], SLOT_SIZE):
            slots = self._share(call, piece)
            if len(slots) <= 2 or piece.nbytes < _WORTH_DIVIDING:
                _combine(call, slots, piece)
                continue
            # Each rank combines one part for all, so the work does not grow with the ranks.
            result = self._next_area(piece.dtype, len(piece))[0]
            start, end = (len(piece) * (self._position + n) // len(slots) for n in (0, 1))
            _combine(call, [slot[start:end] for slot in slots], result[start:end])
            self._mesh.meet(call, self._links)
            piece[:] = result

    def reduce(self, call: Call, values: np.ndarray, root: int) -> None:
        for (piece,) in pieces([values], SLOT_SIZE):
            slots = self._share(call, piece)
            if root == self._mesh.rank:
                _combine(call, slots, piece)

    def broadcast(self, call: Call, values: np.ndarray, root: int) -> None:
        for (piece,) in pieces([values], SLOT_SIZE):
            slot = self._next_area(piece.dtype, len(piece))[0]
            self._pass(call, piece, slot, root, self._links)

    def allgather(self, call: Call, values: np.ndarray, *results: np.ndarray) -> None:
        for piece, *parts in pieces([values, *results], SLOT_SIZE):
            for part, slot in zip(parts, self._share(call, piece), strict=True):
                part[:] = slot

    def reducescatter(self, call: Call, result: np.ndarray, *values: np.ndarray) -> None:
        for piece, *parts in pieces([result, *values], SLOT_SIZE // len(values)):
            slots = self._next_area(piece.dtype, len(piece) * len(parts))
            np.concatenate(parts, out=slots[self._position])
            self._mesh.meet(call, self._links)
            start = self._position * len(piece)
            _combine(call, [slot[start : start + len(piece)] for slot in slots], piece)

    def transfer(self, call: Call, values: np.ndarray, source: int, link: Link) -> None:
        for number, (piece,) in enumerate(pieces([values], SLOT_SIZE)):
            area = self._areas(piece.dtype, len(piece))[_FIRST_TRANSFER_AREA + number % 2]
            self._pass(call, piece, area[self.ranks.index(source)], source, [link])
        self._mesh.meet(call, [link])  # The sender's next transfer may be to another rank.

    def _share(self, call: Call, piece: np.ndarray) -> list[np.ndarray]:
        """Every rank's piece."""
        slots = self._next_area(piece.dtype, len(piece))
        slots[self._position][...] = piece
        self._mesh.meet(call, self._links)
        return slots

    def _pass(
        self, call: Call, piece: np.ndarray, slot: np.ndarray, source: int, links: Sequence[Link]
    ) -> None:
        if source == self._mesh.rank:
            slot[...] = piece
        self._mesh.meet(call, links)
        if source != self._mesh.rank:
            piece[...] = slot

    def _next_area(self, dtype: np.dtype[Any], count: int) -> list[np.ndarray]:
        self._turn ^= 1
        return self._areas(dtype, count)[self._turn]

    def _map(self, size: int) -> mmap.mmap:
        """The host's first rank makes the segment, and passes its descriptor to the others."""
        is_first = self._position == 0
        descriptor = create_segment(size) if is_first else self._receive_segment()
        try:
            for link in self._links if is_first else ():
                try:
                    socket.send_fds(link.socket, [JOIN.frame], [descriptor], SEND_FLAGS)
                except ConnectionError:
                    self._mesh.check(JOIN, link, link.receive())
            return mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)

    def _receive_segment(self) -> int:
        first = self._links[0]
        self._mesh.wait(JOIN, [first])
        self._mesh.check_present([first])
        return sockets.receive_descriptors(first.socket, FRAME_SIZE, 1)[1][0]


def _view(memory: np.ndarray, dtype: np.dtype[Any], count: int) -> list[list[np.ndarray]]:
    """Each area's slots, as arrays of this type and length."""
    return [list(area) for area in memory.view(dtype)[:, :, :count]]


def _combine(call: Call, slots: Sequence[Any], result: Any) -> None:
    """The order is that of the ranks, so that all of them get the very same bits."""
    assert call.op
    if len(slots) == 1:
        result[...] = slots[0]
        return
    library: Any = np
    if call.dtype == "bfloat16":
        library = sys.modules["torch"]
        result, *slots = (library.from_numpy(a).view(library.bfloat16) for a in (result, *slots))
    function = getattr(library, _FUNCTIONS[call.op])
    with np.errstate(all="ignore"):  # Gradients overflow as a matter of course.
        function(slots[0], slots[1], out=result)
        for slot in slots[2:]:
            function(result, slot, out=result)
