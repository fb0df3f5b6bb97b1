"""One buffer that holds the data which a value's reader may write to, such as all its tensors.

Being one, it takes a single copy-on-write mapping for each read, however many tensors it holds.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from localray.client.objects.formats.buffers import ALIGNMENT, Buffers, Part
from localray.store import mappings

# Below this, copying the data is quicker than taking the page faults of a new mapping.
_WORTH_A_MAPPING = 2**20
# An item this small is copied even from a mapping, so that it does not keep a large blob pinned.
SMALL = 2**14


class HeapWriter:
    """It is unpickled as a `Heap`. A shared one gives every reader the store's own memory."""

    def __init__(self, buffers: Buffers, *, is_shared: bool = False) -> None:
        self._pieces: Part = []
        self._size = 0
        self._arguments = buffers.reserve(self._pieces), is_shared

    def append(self, data: memoryview) -> int:
        """Returns where the data starts."""
        if padding := -self._size % ALIGNMENT:
            self._pieces.append(bytes(padding))
        self._pieces.append(data)
        start = self._size + padding
        self._size = start + len(data)
        return start

    def __reduce__(self) -> tuple[Any, ...]:
        return Heap, self._arguments


class Heap:
    def __init__(self, stored: memoryview, is_shared: bool) -> None:
        self._stored = stored
        self._is_shared = is_shared
        self._writable = _writable_view(stored, is_shared)

    def in_place(self, start: int, size: int) -> memoryview | None:
        """Writable memory that holds an item, or None if the caller is to `copy` it."""
        if self._writable is None or size < (1 if self._is_shared else SMALL):
            return None
        return self._writable[start : start + size]

    def copy(self, start: int, size: int, address: int) -> None:
        ctypes.memmove(address, address_of(self._stored) + start, size)


def address_of(memory: Any) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def _writable_view(stored: memoryview, is_shared: bool) -> memoryview | None:
    if not stored.readonly:  # `writable_args` has made a copy already.
        return stored
    block, size = stored.obj, len(stored)
    is_in_the_store = isinstance(block, ctypes.Array)
    if not is_in_the_store or (size < _WORTH_A_MAPPING and not is_shared):
        return None
    start = address_of(stored) - address_of(block)
    if is_shared:
        return memoryview(block).cast("B")[start : start + size]
    return mappings.remap(block, start, size)
