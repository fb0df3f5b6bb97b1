"""Copy-on-write mappings of stored bytes: a write costs one page, and never reaches the store.

They are made through libc, because the mmap module would keep a descriptor open for each.
"""

import ctypes
import mmap
import os
import threading
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

# Linux allows a process 65,530 mappings, and malloc and new threads fail once they are used up.
_MOST_MAPPINGS = 16_384

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_FAILED = ctypes.c_void_p(-1).value

_remapped: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _Mapping:
    __slots__ = ("__del__",)  # As in a Finalizer, so that no interrupt can land in it.

    def __init__(self, address: int, size: int) -> None:
        self.__del__ = partial(_libc.munmap, address, size)


def map_privately(fd: int, offset: int, size: int) -> Any:
    """A ctypes array that is unmapped with its last view, or None if the system refuses."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc.mmap(None, lead + size, access, mmap.MAP_PRIVATE, fd, offset - lead)
    if address == _FAILED:
        return None
    mapping = _Mapping(address, lead + size)
    array: Any = (ctypes.c_ubyte * size).from_address(address + lead)
    array.mapping = mapping
    return array


def remap(block: Any, start: int, size: int) -> memoryview | None:
    """Map a range of a block again, for one reader. None means that the reader must copy it.

    A block that can be mapped has an `origin`: its arena or its file's path, and its offset there.
    """
    if not hasattr(block, "origin") or len(_remapped) >= _MOST_MAPPINGS:
        return None
    source, offset = block.origin
    if isinstance(source, bytes):
        try:
            with open(source, "rb", 0) as file:
                array = map_privately(file.fileno(), offset + start, size)
        except OSError:  # No descriptor is free, or the file went with its node.
            return None
    else:
        array = map_privately(source.fileno(), offset + start, size)
    if array is None:
        return None
    # Pages that were never written still show the store, so the blob must stay pinned.
    array.block = block
    _remapped[id(array)] = array
    return memoryview(array).cast("B")


class _Fork(threading.local):
    """Keeps blobs pinned for a forked child, which inherits mappings but can hold no pin itself.

    The child inherits the writing end of a pipe, which closes when it exits or execs.
    """

    inherited: tuple[list[Any], int, int] | None = None

    def before(self) -> None:
        arrays = [reference() for reference in _remapped.valuerefs()]
        if blocks := [array.block for array in arrays if array is not None]:
            self.inherited = blocks, *os.pipe()

    def after_in_parent(self) -> None:
        if self.inherited:
            (blocks, reading, writing), self.inherited = self.inherited, None
            os.close(writing)
            threading.Thread(
                target=_hold_until_closed, args=(blocks, reading), name="localray-fork", daemon=True
            ).start()

    def after_in_child(self) -> None:
        if self.inherited:
            (_, reading, _), self.inherited = self.inherited, None
            os.close(reading)
            _remapped.clear()  # The pipe is passed on to this child's own children.


def _hold_until_closed(blocks: list[Any], pipe: int) -> None:
    os.read(pipe, 1)
    os.close(pipe)


_fork = _Fork()
os.register_at_fork(
    before=_fork.before, after_in_parent=_fork.after_in_parent, after_in_child=_fork.after_in_child
)
