"""Writes and reads blobs in this node's store. The copying happens on the calling thread.

`slabs.py` is the quick way. What it cannot do is asked of the daemon here.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from localray.client import errors
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.daemon import DaemonClient, unusable
from localray.client.objects.store import Blocks, Recipient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.core import shortages
from localray.core.clock import now
from localray.core.text import byte_size
from localray.exceptions import OutOfDiskError, RayError
from localray.protocol import messages as m
from localray.protocol.values import Blob, Failure
from localray.transport.reactor import Finalizer

if TYPE_CHECKING:
    from localray.client.objects.slabs import Slabs
    from localray.store.arena import Part

_WORTH_A_ROUND_TRIP = 4 * 2**20
_DAEMON_GRACE = 2.0  # Seconds for a blob that is on this node, however short the timeout.


class LocalStore:
    def __init__(self, control: ControlClient, objects: ObjectTable, context: Context) -> None:
        self._control = control
        self._reactor = control.reactor
        self._objects = objects
        self._client, self._node = context.id, context.node.id
        self._daemon = DaemonClient(control, context)
        self._blocks: WeakValueDictionary[bytes, Any] = WeakValueDictionary()
        self._numbers, self._id_suffix = itertools.count(), os.urandom(14)

    @cached_property
    def _slabs(self) -> Slabs:
        from localray.client.objects.slabs import Slabs

        # Two threads may both come here, and the uses of two instances would share numbers.
        slabs: Slabs = vars(self).setdefault(
            "_slabs", Slabs(self._reactor, self._daemon, self._client)
        )
        return slabs

    def _load_code(self) -> Failure | None:
        """The store's modules are imported on first use, which takes a descriptor."""
        try:
            shortages.with_descriptors(lambda: self._slabs)
        except (OSError, ImportError, MemoryError) as error:
            return unusable(error)
        return None

    def release_dropped(self) -> None:
        if self._daemon.shared:
            self._slabs.release_dropped()

    def keep_pins_after_close(self) -> None:
        if self._daemon.shared and self._blocks:
            self._slabs.give_back_unused()
            self._reactor.call_soon(self._daemon.stay_connected)

    def close(self) -> None:
        self._daemon.close()

    abandon = close

    # Writing, from calling threads

    def write(
        self, parts: Sequence[Part], sizes: Sequence[int], recipient: Recipient | None
    ) -> tuple[Blob, Entry | None]:
        blob, entry = self.begin_write(parts, sizes, recipient)
        if blob.offset < 0:
            self.finish_write(blob, parts)
        return blob, entry

    def begin_write(
        self, parts: Sequence[Part], sizes: Sequence[int], recipient: Recipient | None
    ) -> tuple[Blob, Entry | None]:
        """It never waits. A blob that has no offset afterwards needs `finish_write`."""
        if not self._daemon.shared and (failure := self._load_code()):
            raise errors.build(failure)
        id = next(self._numbers).to_bytes(6, "little") + self._id_suffix
        blob = Blob(id, tuple(sizes), self._node)
        # The announcement is queued first, or an audit could take the blob for a leftover.
        entry = None if recipient else self._objects.announce(id, blob.sizes, self._node)
        if self._slabs.write(blob, parts, recipient):
            blob.is_announced = entry is not None
            return blob, entry
        return blob, entry or self._objects.announce(id, blob.sizes, self._node)

    def finish_write(self, blob: Blob, parts: Sequence[Part]) -> None:
        from localray.store import arena

        size = arena.blob_size(blob.sizes)
        if size >= _WORTH_A_ROUND_TRIP:
            # Let refs that were just dropped give up their warm space, unless control is slow.
            self._control.ask_briefly(m.Sync(), timeout=0.05)
        for arena_failed in (False, True):
            place, pin = self._allocate(blob.id, size + arena.STAMP_SIZE, arena_failed)
            try:
                self._fill(place, pin, blob, parts, size)
            except OSError as error:
                if error.errno not in shortages.NO_ROOM:
                    raise errors.build(unusable(error)) from None
                reason = error.strerror
            else:
                self._reactor.call_soon(self._daemon.send, m.Seal(blob.id))
                return
            del pin
            state = self._describe_store()  # By its answer, the daemon has discarded the attempt.
            if place.path:
                break  # Otherwise shared memory is smaller than the store was told. Try a file.
        raise OutOfDiskError(
            f"Cannot store {byte_size(size)}: the disk refused it ({reason}). {state}"
        )

    def try_finish_write(self, blob: Blob, parts: Sequence[Part], deadline: float) -> bool:
        """False unless the arena has room by the deadline. The blob's id is then of no more use."""
        from localray.store import arena

        self.release_dropped()
        size = arena.blob_size(blob.sizes)
        request = m.Allocate(blob.id, size + arena.STAMP_SIZE, False, has_stamp=True)
        try:
            place, pin = self._control.block(partial(self._request_pin, request), deadline)
            if place.path:
                return False
            self._fill(place, pin, blob, parts, size)
        except (RayError, OSError):  # `finish_write` either overcomes it or reports it.
            return False
        self._reactor.call_soon(self._daemon.send, m.Seal(blob.id))
        return True

    def _fill(
        self, place: m.Place, pin: object, blob: Blob, parts: Sequence[Part], size: int
    ) -> None:
        from localray.store import arena

        if place.path:
            shortages.with_descriptors(partial(arena.write_file, place.path, parts, blob.sizes))
        elif shared := self._daemon.shared:
            shared[0].write(place, parts, blob.sizes, pin)
            shared[0].put_stamp(place.offset + size, blob.id, cold=place.cold)
            blob.offset = place.offset
        else:
            raise errors.build(self._daemon.on_node_gone())

    def _allocate(self, id: bytes, size: int, arena_failed: bool) -> Any:
        """The place and its pin."""
        self.release_dropped()
        start = partial(self._request_pin, m.Allocate(id, size, arena_failed, has_stamp=True))
        try:
            return self._control.block(start)
        except OutOfDiskError:
            # Refs just dropped may not have given up their files yet.
            self._objects.confirm()
            self._describe_store()
        return self._control.block(start)

    def map_now(self) -> None:
        """Map the arena before its first use. If that fails, the first use tries again."""
        with suppress(RayError):
            self._describe_store()

    def _describe_store(self) -> str:
        state: str = self._control.block(partial(self._daemon.request, m.DescribeStore()))
        return state

    # Reading, from any thread

    def peek(self, blobs: Sequence[Blob]) -> Blocks:
        blocks: Blocks = {}
        stamped = {}
        for blob in blobs:
            if (block := self._blocks.get(blob.id)) is not None:
                blocks[blob.id] = block
            elif blob.offset >= 0 and blob.node == self._node and self._daemon.shared:
                stamped[blob.id] = blob
        if stamped:
            self._slabs.read(list(stamped.values()), blocks)
            for id in stamped:
                if id in blocks:
                    self._blocks[id] = blocks[id]
        return blocks

    def load(self, blobs: Sequence[Blob], deadline: float | None) -> Blocks:
        blocks = self.peek(blobs)
        if rest := [blob for blob in blobs if blob.id not in blocks]:
            if deadline is not None and all(blob.node == self._node for blob in rest):
                deadline = max(deadline, now() + _DAEMON_GRACE)
            blocks |= self._control.block(partial(self.load_soon, rest), deadline)
        return blocks

    # From the reactor's thread

    def load_soon(self, blobs: Sequence[Blob], done: Callable[[Blocks], object]) -> None:
        if failure := self._load_code():
            done({blob.id: failure for blob in blobs})
            return
        from localray.store import arena

        blocks: Blocks = {}
        wanted = {blob.id: blob for blob in blobs}

        def on_pinned(id: bytes, size: int, answer: Any) -> None:
            blocks[id] = self._open(id, size, *answer) if type(answer) is tuple else answer
            if len(blocks) == len(wanted):
                done(blocks)

        for id, blob in wanted.items():
            size = arena.blob_size(blob.sizes)
            self._request_pin(m.Pin(id, size, origin=blob.node), partial(on_pinned, id, size))

    def _open(self, id: bytes, size: int, place: m.Place, pin: Finalizer) -> Any:
        from localray.store import arena

        if place.path:
            try:
                block = shortages.with_descriptors(partial(arena.map_file, place.path, size))
            except (OSError, MemoryError) as error:
                why = shortages.explain(error)
                return Failure("RaySystemError", f"Cannot read an object from its file. {why}.")
        elif shared := self._daemon.shared:
            block = shared[0].block(place.offset, size)
        else:
            return self._daemon.on_node_gone()
        block.pin = pin  # Whatever happens to the ref, until the last view is gone.
        self._blocks[id] = block
        return block

    def _request_pin(self, request: m.Pin | m.Allocate, finish: Callable[[Any], object]) -> None:
        """The pin is made here, so that it ends even if an interrupt takes away whoever asked."""

        def on_answer(answer: m.Place | Failure | None) -> None:
            if isinstance(answer, m.Place):
                self._reactor.live_finalizers += 1
                finish((answer, Finalizer(self._reactor, self._unpin, request.id)))
            else:
                finish(answer)

        self._daemon.request(request, on_answer)

    def _unpin(self, id: bytes) -> None:
        self._reactor.live_finalizers -= 1
        self._daemon.send(m.Unpin(id))
