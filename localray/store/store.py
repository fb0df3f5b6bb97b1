"""Where each blob of a node is, who pins it, and what to spill. It does no I/O itself.

A blob is written once, into the arena or, when that has no room to make, into a file. A blob in
the arena that nobody pins may move to a file. None moves back: readers map the file instead.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from typing import Protocol

from localray.core.text import byte_size
from localray.protocol.messages import Place, StoreUsage
from localray.protocol.values import Failure
from localray.store.allocator import Allocator, whole_pages

Answer = Callable[[Place | Failure], object]


class Disk(Protocol):
    def path(self, id: bytes) -> bytes: ...
    def room(self) -> int: ...
    def describe(self) -> str: ...
    def delete(self, id: bytes) -> None: ...
    def spill(self, id: bytes, offset: int, size: int, done: Callable[[bool], None]) -> None: ...


class Reader:
    """A process that uses the store."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.pins: Counter[bytes] = Counter()
        self.gone = False


class _Blob:
    __slots__ = ("id", "size", "offset", "on_disk", "sealed", "pins", "spilling", "freed")

    def __init__(self, id: bytes, size: int, offset: int | None) -> None:
        self.id = id
        self.size = size
        self.offset = offset
        self.on_disk = offset is None
        self.sealed = False
        self.pins = 0
        self.spilling = False
        self.freed = False


class Store:
    def __init__(self, capacity: int, disk: Disk) -> None:
        self._allocator = Allocator(capacity)
        self._disk = disk
        self._blobs: dict[bytes, _Blob] = {}
        self._spillable: dict[bytes, _Blob] = {}  # In the arena and unpinned, oldest use first.
        self._spills = 0
        self._spill_failed = False
        self._readers: set[Reader] = set()
        self._waiting: deque[tuple[Reader, bytes, int, Answer]] = deque()

    def allocate(self, writer: Reader, id: bytes, size: int, answer: Answer) -> None:
        self._waiting.append((writer, id, size, answer))
        self._serve_waiting()

    def stop_growing(self) -> None:
        self._allocator.stop_growing()

    def seal(self, id: bytes) -> None:
        blob = self._blobs[id]
        blob.sealed = True
        if blob.offset is not None:
            self._allocator.mark_warm(blob.offset, blob.size)

    def pin(self, reader: Reader, id: bytes) -> Place | None:
        blob = self._blobs.get(id)
        if blob is None or blob.freed:
            return None
        blob.pins += 1
        reader.pins[id] += 1
        self._readers.add(reader)
        self._spillable.pop(id, None)
        return Place(path=self._disk.path(id)) if blob.offset is None else Place(blob.offset)

    def unpin(self, reader: Reader, id: bytes, count: int = 1) -> None:
        reader.pins[id] -= count
        if not reader.pins[id]:
            del reader.pins[id]
        self._blobs[id].pins -= count
        self._settle(self._blobs[id])

    def disconnect(self, reader: Reader) -> None:
        reader.gone = True
        self._readers.discard(reader)
        for id, count in list(reader.pins.items()):
            self.unpin(reader, id, count)

    def free(self, id: bytes) -> None:
        if blob := self._blobs.get(id):
            blob.freed = True
            self._settle(blob)

    def pins(self) -> list[tuple[bytes, int, str]]:
        """The id and size of each pinned blob, with the name of each of its readers."""
        return [(id, self._blobs[id].size, r.name) for r in self._readers for id in r.pins]

    def usage(self) -> StoreUsage:
        on_disk = sum(blob.size for blob in self._blobs.values() if blob.on_disk)
        return StoreUsage(self._allocator.used, self._allocator.capacity, on_disk, len(self._blobs))

    def describe(self) -> str:
        """Why there is no room, and what to do about it."""
        pinned = {
            reader.name: size
            for reader in self._readers
            if (size := sum(self._blobs[id].size for id in reader.pins))
        }
        largest = sorted(pinned, key=pinned.__getitem__, reverse=True)[:5]
        holders = ", ".join(f"{byte_size(pinned[name])} by {name}" for name in largest)
        on_disk = sum(blob.size for blob in self._blobs.values() if blob.on_disk)
        return (
            f"The object store uses {byte_size(self._allocator.used)} of its "
            f"{byte_size(self._allocator.capacity)} of memory and {byte_size(on_disk)} of disk"
            f"{f' (in use: {holders})' if holders else ''}, and {self._disk.describe()}. "
            "Drop the refs and arrays that you have finished with, or give init() a larger "
            "object_store_memory or an object_spilling_directory with more room."
        )

    def check_invariants(self) -> None:
        end = used = 0
        in_arena = ((b.offset, b.size) for b in self._blobs.values() if b.offset is not None)
        for offset, size in sorted(in_arena):
            assert offset >= end, "two blobs overlap"
            end, used = offset + size, used + whole_pages(size)
        assert used == self._allocator.used, "the arena is miscounted"
        for id, blob in self._blobs.items():
            assert blob.pins == sum(r.pins[id] for r in self._readers), "pins are miscounted"
            assert not (blob.pins and id in self._spillable), "a pinned blob may be spilled"

    def _serve_waiting(self) -> None:
        while self._waiting:
            writer, id, size, answer = self._waiting[0]
            if not writer.gone:
                offset = self._allocator.allocate(size)
                if offset is None and (self._spills or self._make_room(size)):
                    return  # The end of the spill comes back here.
                answer(self._create(writer, id, size, offset))
            self._waiting.popleft()
            self._spill_failed = False

    def _create(self, writer: Reader, id: bytes, size: int, offset: int | None) -> Place | Failure:
        if offset is None and size > self._disk.room():
            return Failure("OutOfDiskError", f"Cannot store {byte_size(size)}. {self.describe()}")
        self._blobs[id] = _Blob(id, size, offset)
        place = self.pin(writer, id)
        assert place is not None
        place.cold = offset is not None and not self._allocator.is_warm(offset, size)
        return place

    def _make_room(self, size: int) -> bool:
        """Start spilling the blobs unused for longest, unless even all of them are too few."""
        if self._spill_failed:
            return False
        blobs = list(self._spillable.values())
        blocks = [(blob.offset or 0, blob.size) for blob in blobs]
        count = 1
        while not self._allocator.would_fit(size, blocks[:count]):
            if count >= len(blobs):
                return False
            count *= 2
        for blob, (offset, length) in zip(blobs[:count], blocks, strict=False):
            del self._spillable[blob.id]
            blob.spilling = True
            self._spills += 1
            self._disk.spill(blob.id, offset, length, lambda ok, b=blob: self._spilled(b, ok))  # type: ignore[misc]
        return True

    def _spilled(self, blob: _Blob, succeeded: bool) -> None:
        self._spills -= 1
        self._spill_failed |= not succeeded
        blob.spilling = False
        blob.on_disk = succeeded
        self._settle(blob)
        self._serve_waiting()

    def _settle(self, blob: _Blob) -> None:
        """Let go of whatever this blob no longer needs."""
        if blob.pins or blob.spilling:
            return
        unwanted = blob.freed or not blob.sealed
        if blob.offset is not None:
            if unwanted or blob.on_disk:
                self._allocator.free(blob.offset, blob.size)
                self._spillable.pop(blob.id, None)
                blob.offset = None
            else:
                self._spillable[blob.id] = blob
        if unwanted:
            del self._blobs[blob.id]
            if blob.on_disk:
                self._disk.delete(blob.id)
