"""The arena's memory, and the layout of a blob in it or in a file."""

import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from localray.core import shortages, system
from localray.core.text import byte_size
from localray.protocol import addresses
from localray.protocol.messages import Place
from localray.store import copying, mappings
from localray.store.allocator import whole_pages
from localray.transport import sockets

STAMP_SIZE = 20  # A stamp is the id of the blob that it follows.

_STRETCH = 2**18
_ALIGNMENT = 64  # Enough for any vector instruction, and what Arrow asks for.
# A large array starts just past a page boundary. Copying it to a place a little further past one
# can be three times slower, as the CPU mistakes each load for one of the stores before it.
_LARGE, _LARGE_ALIGNMENT = 2**22, 4096

Part = Sequence[bytes | memoryview]  # The pieces of one buffer, to be laid end to end.


def offsets(sizes: Sequence[int]) -> list[int]:
    return _layout(tuple(sizes))[0]


@lru_cache(16)
def _layout(sizes: tuple[int, ...]) -> tuple[list[int], int]:
    """Where each part starts, and where the last ends. One write or read asks several times."""
    starts, position = [], 0
    for size in sizes:
        position += -position % (_LARGE_ALIGNMENT if size >= _LARGE else _ALIGNMENT)
        starts.append(position)
        position += size
    return starts, position


def blob_size(sizes: Sequence[int]) -> int:
    return _layout(tuple(sizes))[1]


def write_all(fd: int, data: bytes | memoryview, position: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, position)
        rest, position = rest[written:], position + written


@lru_cache(256)
def _array_type(size: int) -> Any:
    """Making one takes longer than reading a blob, and ctypes keeps it only while it is in use."""
    return ctypes.c_ubyte * size


class CannotMap(Exception):
    """This process may not map a whole arena."""


def _map_whole(fd: int) -> mmap.mmap:
    size = os.fstat(fd).st_size  # macOS refuses the length 0 for shared memory.
    try:
        return mmap.mmap(fd, size)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise CannotMap(
            f"Its {byte_size(size)} cannot be mapped. {shortages.explain(error)}, or give init() a "
            "smaller object_store_memory"
        ) from None


class Arena:
    """One process's mapping of a node's arena. It lasts as long as any view of it does."""

    def __init__(self, fd: int) -> None:
        """Takes over `fd`."""
        self._fd = fd
        close = weakref.finalize(self, os.close, fd)
        try:
            self._mapping = _map_whole(fd)
        except BaseException:
            close()
            raise
        self._mapped_in: set[int] = set()  # The stretches that this process has page tables for.
        self._gets_huge_pages = True
        self.memory = memoryview(self._mapping)

    @classmethod
    def of_node(cls, directory: bytes, timeout: float | None = None) -> "Arena":
        with sockets.connect_patiently(addresses.arena_socket(directory)) as sock:
            sock.settimeout(timeout)
            _, descriptors = sockets.receive_descriptors(sock, 1, 1)
        if not descriptors:
            raise ConnectionError("The node did not hand over its object store.")
        return cls(descriptors[0])

    def write(
        self, place: Place, parts: Sequence[Part], sizes: Sequence[int], pin: object = None
    ) -> None:
        # Touching a page that the system cannot supply is SIGBUS. A write is an OSError instead.
        through_file = place.cold and system.CAN_WRITE_SEGMENTS
        size = blob_size(sizes)
        if through_file and size >= system.HUGE_PAGE:
            through_file = not self._use_huge_pages(place.offset, size)
        if not through_file:
            self._map_in(place.offset, size)
        for position, piece in pieces(place.offset, parts, sizes):
            if through_file:
                write_all(self._fd, piece, position)
            else:
                copying.copy(self.memory[position : position + len(piece)], piece, pin)

    def _use_huge_pages(self, offset: int, size: int) -> bool:
        """They are quicker to get than small ones, and every process maps one with one fault."""
        if not self._gets_huge_pages:
            return False
        starts = range(offset - offset % system.HUGE_PAGE, offset + size, system.HUGE_PAGE)
        if starts[-1] + system.HUGE_PAGE > len(self.memory):
            return False
        try:
            for start in starts:
                system.make_huge_page(self._fd, self._mapping, start)
        except OSError as error:
            # A page that another process is using may be free later. Anything else would recur.
            self._gets_huge_pages = error.errno in (errno.EAGAIN, errno.EBUSY)
            return False
        return True

    def _map_in(self, offset: int, size: int) -> None:
        """A fault for each page would take eight times as long as the copy itself."""
        first, last = offset // _STRETCH, (offset + size) // _STRETCH
        if not self._mapped_in.issuperset(stretches := range(first, last + 1)):
            system.populate(self._mapping, first * _STRETCH, len(stretches) * _STRETCH)
            self._mapped_in.update(stretches)

    def back(self, offset: int, size: int) -> bool:
        """Give a range its pages now, so that no write to it can fail. False if there are none."""
        try:
            if system.CAN_WRITE_SEGMENTS and not self._use_huge_pages(offset, size):
                os.posix_fallocate(self._fd, offset, size)
        except OSError:
            return False
        return True

    def has_stamp(self, position: int, id: bytes) -> bool:
        return self.memory[position : position + STAMP_SIZE] == id

    def put_stamp(self, position: int, id: bytes, *, cold: bool) -> None:
        if cold and system.CAN_WRITE_SEGMENTS:
            write_all(self._fd, id, position)
        else:
            self.memory[position : position + STAMP_SIZE] = id

    def erase_stamp(self, end: int) -> None:
        # The writer may have failed before the stamp, whose page the system may then refuse.
        with suppress(OSError):
            self.put_stamp(end - STAMP_SIZE, bytes(STAMP_SIZE), cold=True)

    def block(self, offset: int, size: int) -> Any:
        """An object over these bytes that dies with the last array built on it.

        A memoryview would not do: arrays refer to what it views, not to the view.
        """
        block: Any = _array_type(whole_pages(size)).from_buffer(self.memory, offset)
        block.origin = self, offset  # For `mappings.remap`.
        return block

    def fileno(self) -> int:
        return self._fd


def write_file(path: bytes, parts: Sequence[Part], sizes: Sequence[int]) -> None:
    with open(path, "wb", 0) as file:
        file.truncate(blob_size(sizes))
        for position, piece in pieces(0, parts, sizes):
            write_all(file.fileno(), piece, position)


def map_file(path: bytes, size: int) -> Any:
    """Like `Arena.block`. The mmap module would keep a descriptor open for each file."""
    with open(path, "rb", 0) as file:
        block = mappings.map_privately(file.fileno(), 0, size)
        if block is None:  # Out of mappings: make do with a copy.
            return (ctypes.c_ubyte * size).from_buffer_copy(file.readall())
    block.origin = path, 0
    return block


def view(arena: Arena | None, place: Place, size: int) -> memoryview:
    """The bytes of a pinned blob. One that is in a file needs no arena."""
    if arena is None:
        return memoryview(map_file(place.path, size)).cast("B")
    return arena.memory[place.offset : place.offset + size]


def split(block: Any, sizes: Sequence[int]) -> list[memoryview]:
    whole = memoryview(block).cast("B").toreadonly()
    return [whole[start : start + size] for start, size in zip(offsets(sizes), sizes, strict=True)]


def pieces(
    base: int, parts: Sequence[Part], sizes: Sequence[int]
) -> Iterator[tuple[int, bytes | memoryview]]:
    for position, part in zip(offsets(sizes), parts, strict=True):
        for piece in part:
            yield base + position, piece
            position += len(piece)
