"""Writes and reads blobs in the arena without waiting for the daemon, which only gets notes.

Any thread may do so, and Ctrl-C may stop it anywhere. `store/notes.py` says why a read is safe.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from localray.client.objects.daemon import DaemonClient
from localray.client.objects.store import Blocks, Recipient
from localray.core.clock import now
from localray.protocol import messages as m
from localray.protocol.values import Blob, Failure
from localray.store import arena as layout
from localray.store.allocator import whole_pages
from localray.store.arena import STAMP_SIZE, Part
from localray.store.notes import MOST_USES, NotePipe
from localray.transport.reactor import Finalizer, Reactor

_LARGEST_BLOB = 2**22
_SMALLEST_SLAB, _LARGEST_SLAB = 2**20, 2**23
_KEPT_UNUSED = 1.0  # Seconds, after which slabs go back to the daemon.
_TICK = 0.05


class _OpenSlab:
    """A thread takes it out of the queue to write, so an interrupt returns it to the daemon."""

    __slots__ = ("number", "next", "end", "cold", "finalizer")

    def __init__(self, slab: m.Slab, finalizer: Finalizer) -> None:
        self.number, self.cold = slab.number, slab.cold
        self.next, self.end = slab.offset, slab.offset + slab.size
        self.finalizer = finalizer


class _Use:
    """Lasts as long as the block that it pins. Like a `Finalizer`, it runs no Python code."""

    __slots__ = ("__del__",)

    def __init__(self, ended: set[int], number: int) -> None:
        self.__del__ = partial(ended.add, number)


class Slabs:
    def __init__(self, reactor: Reactor, daemon: DaemonClient, client: bytes) -> None:
        self._reactor = reactor
        self._daemon = daemon
        self._client = client
        self._open: deque[_OpenSlab] = deque()
        self._slab_size = 0  # Of the last one asked for.
        self._is_reserving = False
        self._last_write = 0.0
        self._numbers = itertools.count()
        self._uses: set[int] = set()  # Those that the daemon may be counting.
        self._ended: set[int] = set()  # Those of them that it is yet to be told the end of.
        self._is_ticking = False

    # From any thread

    def write(self, blob: Blob, parts: Sequence[Part], recipient: Recipient | None) -> bool:
        """Returns whether there was room. Either way, more is asked for if little is left."""
        if (size := layout.blob_size(blob.sizes) + STAMP_SIZE) > _LARGEST_BLOB:
            return False
        is_written = self._write(blob, parts, size, recipient or (self._client, b""))
        self._last_write = now()
        if not self._is_reserving and self._is_low(size):
            self._reactor.call_soon(self._reserve, size)
        elif not self._is_ticking:  # The last tick came while this thread had the slab.
            self._reactor.call_soon(self._keep_ticking)
        return is_written

    def read(self, blobs: Sequence[Blob], blocks: Blocks) -> None:
        """Add those of this node's blobs that are still where their descriptors say."""
        if not (shared := self._daemon.shared):
            return
        arena, pipe = shared
        for start in range(0, len(blobs), MOST_USES):
            found, uses = [], []
            for blob in blobs[start : start + MOST_USES]:
                size = layout.blob_size(blob.sizes)
                if arena.has_stamp(blob.offset + size, blob.id):
                    number = next(self._numbers)
                    found.append((blob, size, _Use(self._ended, number)))
                    uses.append((number, blob.id))
                    self._uses.add(number)
            if not self._is_ticking:
                self._reactor.call_soon(self._keep_ticking)
            if uses and self._tell(pipe, m.Using(self._client, uses)):
                for blob, size, use in found:
                    if arena.has_stamp(blob.offset + size, blob.id):  # Only now does it count.
                        block = blocks[blob.id] = arena.block(blob.offset, size)
                        block.pin = use

    def release_dropped(self) -> None:
        while self._ended and (shared := self._daemon.shared) and self._tell(shared[1]):
            pass

    def give_back_unused(self) -> None:
        self.release_dropped()
        self._open.clear()

    def _write(self, blob: Blob, parts: Sequence[Part], size: int, recipient: Recipient) -> bool:
        if not ((shared := self._daemon.shared) and (slab := self._take_slab(size))):
            return False
        (arena, pipe), offset = shared, slab.next
        if slab.cold and not arena.back(offset, slab.end - offset):
            return False  # The slower way finds out whether shared memory has run out.
        slab.cold = False
        arena.write(m.Place(offset), parts, blob.sizes, slab)
        arena.put_stamp(offset + size - STAMP_SIZE, blob.id, cold=False)
        if not self._tell(pipe, m.Written(self._client, slab.number, blob.id, size, *recipient)):
            return False
        blob.offset, slab.next = offset, offset + whole_pages(size)
        self._open.appendleft(slab)
        return True

    def _take_slab(self, size: int) -> _OpenSlab | None:
        try:
            while (slab := self._open.popleft()).end - slab.next < size:
                pass
        except IndexError:
            return None
        return slab

    def _is_low(self, size: int) -> bool:
        missing = max(size, self._slab_size // 2)
        for slab in self._open.copy():
            missing -= slab.end - slab.next
        return missing > 0

    def _tell(self, pipe: NotePipe, *notes: m.Note) -> bool:
        """Ended uses go along. They are forgotten only afterwards, so an interrupt loses none."""
        if not self._ended:
            return pipe.write(notes)
        ended = list(self._ended)[:MOST_USES]
        if not pipe.write((m.StopUsing(self._client, ended), *notes)):
            return False
        self._uses.difference_update(ended)
        self._ended.difference_update(ended)
        return True

    # From the reactor's thread

    def _reserve(self, blob_size: int) -> None:
        self._keep_ticking()
        if self._daemon.shared and not self._is_reserving and self._is_low(blob_size):
            self._is_reserving = True
            wanted = max(_SMALLEST_SLAB, 2 * self._slab_size, 2 * whole_pages(blob_size))
            self._slab_size = min(wanted, _LARGEST_SLAB)
            self._daemon.request(m.Reserve(self._slab_size), self._on_reserved)

    def _on_reserved(self, slab: Any) -> None:
        self._is_reserving = False
        if slab is None or isinstance(slab, Failure):
            self._slab_size = 0  # A small store may yet lend a small one.
            return
        returner = Finalizer(self._reactor, self._daemon.send, m.ReturnSlab(slab.number))
        self._open.append(_OpenSlab(slab, returner))
        self._last_write = now()
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        if (
            not self._is_ticking
            and self._daemon.shared
            and (self._uses or self._last_write or self._open)
        ):
            self._is_ticking = True
            self._reactor.live_finalizers += 1  # Slabs have one, and a `put` need wake nobody.
            self._reactor.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._reactor.live_finalizers -= 1
        self.release_dropped()
        if now() > self._last_write + _KEPT_UNUSED:
            self._open.clear()
            self._slab_size, self._last_write = 0, 0.0
        # Clear the flag before looking for uses. A reader adds its use before it reads the flag,
        # so one of the two always starts the next tick.
        self._is_ticking = False
        self._keep_ticking()
