"""Where each blob of a node is, who pins it, and what to spill. It does no I/O itself.

A blob is written once, into the arena or, when that has no room to make, into a file. A blob in
the arena that nobody pins may move to a file. None moves back: readers map the file instead.

A blob that a client wrote is followed by a *stamp*, its id, and readers use it without asking
while that is intact. So its block is reused only after the stamp has been erased and every note
that was written before has been read. See `notes.py`.
"""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from localray.core.text import byte_size
from localray.protocol.messages import Place, Slab, StoreUsage
from localray.protocol.peer import ignore
from localray.protocol.values import Failure
from localray.store.allocator import Allocator, whole_pages

Answer = Callable[[Place | Failure], object]
# Erases the stamp that ends at a position, and calls back once all earlier notes have been read.
EraseStamp = Callable[[int, Callable[[], None]], object]

_SLABS_UP_TO = 0.75  # Of the capacity. Past that, blobs may need the room that slabs leave unused.
_LARGEST_SLAB = 1 / 8  # Of the capacity.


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
        self.client = b""  # Its id, if it writes notes.
        self.pins: Counter[bytes] = Counter()
        self.uses: dict[int, bytes] = {}  # Those of its pins that notes have made, by number.
        self.slabs: dict[int, tuple[int, int]] = {}  # What is left of each, by number.
        self.gone = False


class _Blob:
    __slots__ = ("id", "size", "offset", "on_disk", "sealed", "stamped", "pins", "busy", "freed")

    def __init__(self, id: bytes, size: int, offset: int | None, stamped: bool) -> None:
        self.id = id
        self.size = size
        self.offset = offset
        self.on_disk = offset is None
        self.sealed = False
        self.stamped = stamped and offset is not None
        self.pins = 0
        self.busy = False  # It is being spilled, or its stamp erased.
        self.freed = False


class Store:
    def __init__(self, capacity: int, disk: Disk, erase_stamp: EraseStamp = ignore) -> None:
        self._allocator = Allocator(capacity)
        self._disk = disk
        self._erase_stamp = erase_stamp
        self._blobs: dict[bytes, _Blob] = {}
        # In the arena and unpinned, oldest use first. A plain dict is slow to empty from the front.
        self._spillable: OrderedDict[bytes, _Blob] = OrderedDict()
        self._busy = 0  # Blobs. Each may be about to give up its block.
        self._spill_failed = False
        self._slab_numbers = itertools.count()
        self._readers: set[Reader] = set()
        self._waiting: deque[tuple[Reader, bytes, int, bool, Answer]] = deque()

    def __contains__(self, id: bytes) -> bool:
        return id in self._blobs

    def allocate(
        self, writer: Reader, id: bytes, size: int, answer: Answer, *, stamped: bool = False
    ) -> None:
        self._waiting.append((writer, id, size, stamped, answer))
        self._serve_waiting()

    def reserve(self, writer: Reader, size: int) -> Slab | None:
        allocator, size = self._allocator, whole_pages(size)
        is_tight = self._waiting or allocator.used + size > allocator.capacity * _SLABS_UP_TO
        if is_tight or size > allocator.capacity * _LARGEST_SLAB:
            return None
        if (offset := allocator.allocate(size)) is None:
            return None
        number = next(self._slab_numbers)
        writer.slabs[number] = offset, offset + size
        self._readers.add(writer)
        return Slab(number, offset, size, cold=not allocator.is_warm(offset, size))

    def add_written(self, writer: Reader, slab: int, id: bytes, size: int) -> None:
        offset, end = writer.slabs[slab]
        self._allocator.mark_warm(offset, end - offset)  # Its writer has backed all of it.
        writer.slabs[slab] = offset + whole_pages(size), end
        blob = self._blobs[id] = self._spillable[id] = _Blob(id, size, offset, stamped=True)
        blob.sealed = True

    def return_slab(self, writer: Reader, slab: int) -> None:
        offset, end = writer.slabs.pop(slab)
        self._allocator.free(offset, end - offset)

    def stop_growing(self) -> None:
        self._allocator.stop_growing()

    def grow_again(self) -> None:
        if not self._waiting:  # One of those may be a second try, which must not fail again.
            self._allocator.grow_again()

    def seal(self, id: bytes) -> None:
        blob = self._blobs[id]
        blob.sealed = True
        if blob.offset is not None:
            self._allocator.mark_warm(blob.offset, blob.size)

    def is_sealed(self, id: bytes) -> bool:
        return id in self._blobs and self._blobs[id].sealed

    def pin(self, reader: Reader, id: bytes) -> Place | None:
        blob = self._blobs.get(id)
        if blob is None or blob.freed:
            return None
        self._add_pin(reader, blob)
        return Place(path=self._disk.path(id)) if blob.offset is None else Place(blob.offset)

    def use(self, reader: Reader, number: int, id: bytes) -> None:
        """Pin even a blob that was freed: its reader may have found the stamp intact."""
        if blob := self._blobs.get(id):
            reader.uses[number] = id
            self._add_pin(reader, blob)

    def stop_using(self, reader: Reader, number: int) -> None:
        if id := reader.uses.pop(number, None):
            self.unpin(reader, id)

    def revive(self, id: bytes) -> bool:
        """Keep a copy that was freed, but whose bytes are still here. False if there is none."""
        if blob := self._blobs.get(id):
            blob.freed = False
        return blob is not None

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
        for slab in list(reader.slabs):
            self.return_slab(reader, slab)

    def free(self, id: bytes) -> None:
        if blob := self._blobs.get(id):
            blob.freed = True
            self._settle(blob)

    def pins(self) -> list[tuple[bytes, int, str, bytes]]:
        """The id and size of each pinned blob, with the name and client of each of its readers."""
        return [
            (id, self._blobs[id].size, r.name, r.client) for r in self._readers for id in r.pins
        ]

    def usage(self) -> StoreUsage:
        on_disk = sum(blob.size for blob in self._blobs.values() if blob.on_disk)
        return StoreUsage(self._used(), self._allocator.capacity, on_disk, len(self._blobs))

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
            f"The object store uses {byte_size(self._used())} of its "
            f"{byte_size(self._allocator.capacity)} of memory and {byte_size(on_disk)} of disk"
            f"{f' (in use: {holders})' if holders else ''}, and {self._disk.describe()}. "
            "Drop the refs and arrays that you have finished with, or give init() a larger "
            "object_store_memory or an object_spilling_directory with more room."
        )

    def check_invariants(self) -> None:
        end = used = 0
        blocks = [(b.offset, b.size) for b in self._blobs.values() if b.offset is not None]
        blocks += [(start, end - start) for start, end in self._unused_in_slabs() if start != end]
        for offset, size in sorted(blocks):
            assert offset >= end and size > 0, "two blocks overlap"
            end, used = offset + size, used + whole_pages(size)
        assert used == self._allocator.used, "the arena is miscounted"
        pins: dict[bytes, int] = {}
        for reader in self._readers:
            for id, count in reader.pins.items():
                pins[id] = pins.get(id, 0) + count
        pinned = {id: blob.pins for id, blob in self._blobs.items() if blob.pins}
        assert pins == pinned, "pins are miscounted"
        assert self._spillable.keys().isdisjoint(pinned), "a pinned blob may be spilled"

    def _unused_in_slabs(self) -> list[tuple[int, int]]:
        return [rest for reader in self._readers for rest in reader.slabs.values()]

    def _used(self) -> int:
        return self._allocator.used - sum(end - start for start, end in self._unused_in_slabs())

    def _add_pin(self, reader: Reader, blob: _Blob) -> None:
        blob.pins += 1
        reader.pins[blob.id] += 1
        self._readers.add(reader)
        self._spillable.pop(blob.id, None)

    def _serve_waiting(self) -> None:
        while self._waiting:
            writer, id, size, stamped, answer = self._waiting[0]
            if not writer.gone:
                offset = self._allocator.allocate(size)
                if offset is None and (self._busy or self._make_room(size)):
                    return  # It is tried again whenever a blob is no longer busy.
                answer(self._create(writer, _Blob(id, size, offset, stamped)))
            self._waiting.popleft()
            self._spill_failed = False

    def _create(self, writer: Reader, blob: _Blob) -> Place | Failure:
        id, size, offset = blob.id, blob.size, blob.offset
        if offset is None and size > self._disk.room():
            return Failure("OutOfDiskError", f"Cannot store {byte_size(size)}. {self.describe()}")
        self._blobs[id] = blob
        place = self.pin(writer, id)
        assert place is not None
        place.cold = offset is not None and not self._allocator.is_warm(offset, size)
        return place

    def _make_room(self, size: int) -> bool:
        """Start spilling the blobs unused for longest, unless even all of them are too few."""
        if self._spill_failed or size > self._allocator.capacity:
            return False
        count = 1
        while True:
            blobs = list(itertools.islice(self._spillable.values(), count))
            if self._allocator.would_fit(size, [(blob.offset or 0, blob.size) for blob in blobs]):
                break
            if count >= len(self._spillable):
                return False
            count *= 2
        for blob in blobs:
            self._set_busy(blob)
            self._disk.spill(blob.id, blob.offset or 0, blob.size, partial(self._on_spilled, blob))
        return True

    def _set_busy(self, blob: _Blob) -> None:
        self._spillable.pop(blob.id, None)
        blob.busy = True
        self._busy += 1

    def _on_spilled(self, blob: _Blob, succeeded: bool) -> None:
        self._spill_failed |= not succeeded
        blob.on_disk = succeeded
        self._end_busy(blob)

    def _end_busy(self, blob: _Blob) -> None:
        self._busy -= 1
        blob.busy = False
        self._settle(blob)
        self._serve_waiting()

    def _settle(self, blob: _Blob) -> None:
        """Let go of whatever this blob no longer needs."""
        if blob.busy:
            return
        unwanted = blob.freed or not blob.sealed
        is_leaving_arena = (unwanted or blob.on_disk) and not blob.pins
        is_withdrawn = blob.freed and blob.sealed  # Before the seal, its writer may yet stamp it.
        # A freed blob loses its stamp even while it is pinned, so that it gains no new reader.
        if blob.stamped and blob.offset is not None and (is_leaving_arena or is_withdrawn):
            blob.stamped = False
            self._set_busy(blob)
            self._erase_stamp(blob.offset + blob.size, partial(self._end_busy, blob))
            return
        if blob.pins:
            return
        if blob.offset is not None:
            if is_leaving_arena:
                self._allocator.free(blob.offset, blob.size)
                self._spillable.pop(blob.id, None)
                blob.offset = None
            else:
                self._spillable[blob.id] = blob
        if unwanted:
            del self._blobs[blob.id]
            if blob.on_disk:
                self._disk.delete(blob.id)
