"""Writes and reads blobs in this node's store. The copying happens on the calling thread."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from localray.client import errors
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.core.text import byte_size
from localray.core.wake_queue import WakeQueue
from localray.exceptions import OutOfDiskError
from localray.protocol import addresses
from localray.protocol import messages as m
from localray.protocol.values import Blob, Failure
from localray.transport import sockets
from localray.transport.connection import Connection
from localray.transport.reactor import Finalizer

if TYPE_CHECKING:
    from localray.store.arena import Arena, Part

_WORTH_A_ROUND_TRIP = 4 * 2**20


class LocalStore:
    def __init__(self, control: ControlClient, objects: ObjectTable, context: Context) -> None:
        self._control = control
        self._objects = objects
        self._context = context
        self._reactor = control.reactor
        control.on_membership.append(self.on_membership)
        self._daemon: Connection | None = None
        self._arena: Arena | None = None
        self._blocks: WeakValueDictionary[bytes, Any] = WeakValueDictionary()

    # From calling threads

    def write(self, parts: Sequence[Part], sizes: Sequence[int]) -> tuple[Blob, Entry]:
        from localray.store import arena

        size = arena.blob_size(sizes)
        if size >= _WORTH_A_ROUND_TRIP:
            self._objects.confirm()  # So that refs just dropped give up their warm space.
        for arena_failed in (False, True):
            entry = self._objects.new_blob(size)
            place, pin = self._allocate(entry.id, size, arena_failed)
            try:
                if place.path:
                    arena.write_file(place.path, parts, sizes)
                else:
                    self._map_arena().write(place, parts, sizes, pin)
            except OSError as error:
                if error.errno not in arena.NO_ROOM:
                    raise
                if not place.path:
                    continue  # Shared memory is smaller than the store was told. Try once more.
                break
            self._reactor.call_soon(self._send, m.Seal(entry.id))
            return Blob(entry.id, tuple(sizes), self._context.node.id), entry
        del entry, pin
        state = self._control.block(partial(self._request, m.DescribeStore()))
        raise OutOfDiskError(f"Cannot store {byte_size(size)}: the disk refused it. {state}")

    def read(self, blob: Blob, deadline: float | None) -> list[memoryview] | None:
        """None if no node has it. The deadline is for a blob that is on another node."""
        from localray.store import arena

        block = self._blocks.get(blob.id)
        if block is None:
            if (block := self._fetch(blob, arena.blob_size(blob.sizes), deadline)) is None:
                return None
            self._blocks[blob.id] = block
        return arena.split(block, blob.sizes)

    def _fetch(self, blob: Blob, size: int, deadline: float | None) -> Any:
        from localray.store import arena

        is_local = blob.node == self._context.node.id
        pinned = self._pinned(blob.id, m.Pin(blob.id, size), None if is_local else deadline)
        if not pinned:
            return None
        place, pin = pinned
        if place.path:
            block = arena.map_file(place.path, size)
        else:
            block = self._map_arena().block(place.offset, size)
        block.pin = pin  # Whatever happens to the ref, until the last view is gone.
        return block

    def _allocate(self, id: bytes, size: int, arena_failed: bool) -> Any:
        try:
            return self._pinned(id, m.Allocate(id, size, arena_failed))
        except OutOfDiskError:
            # Refs just dropped may not have given up their files yet.
            self._objects.confirm()
            self._control.block(partial(self._request, m.DescribeStore()))
        return self._pinned(id, m.Allocate(id, size, arena_failed))

    def _pinned(self, id: bytes, request: m.Request[Any], deadline: float | None = None) -> Any:
        """The place and its pin."""
        wakeups: WakeQueue[object] = WakeQueue()

        def finish(answer: m.Place | Failure | None) -> None:
            wakeups.put(self._guard(id, answer))

        if self._daemon and not (self._daemon.closed or self._control.failure):
            self._daemon.request_soon(request, finish, lambda: finish(self._on_node_gone()))
        else:
            self._reactor.call_soon(self._request, request, finish)
        return self._control.wait_for(wakeups, deadline)

    def _map_arena(self) -> Arena:
        if self._arena is None:
            from localray.store.arena import Arena

            try:
                self._arena = Arena.of_node(self._context.node.directory)
            except (ConnectionError, FileNotFoundError):
                raise errors.build(self._on_node_gone()) from None
        return self._arena

    # From the reactor's thread

    def on_membership(self) -> None:
        if self._daemon and self._control.own_node_failure():
            self._daemon.close()  # It may be frozen, and would never answer.

    def _request(self, request: m.Request[Any], finish: Callable[[Any], object]) -> None:
        if failure := self._control.failure or self._control.own_node_failure():
            finish(failure)
            return
        if self._daemon is None:
            try:
                sock = sockets.connect(addresses.node_socket(self._context.node.directory))
            except (ConnectionError, FileNotFoundError):
                finish(self._on_node_gone())
                return
            except OSError as error:
                finish(Failure("RaySystemError", f"Cannot reach this node's store: {error}"))
                return
            self._daemon = Connection(self._reactor, sock)
            role = "worker" if self._context.is_worker else "driver"
            self._daemon.send(m.JoinStore(f"{role} {os.getpid()}"))
        self._daemon.request(request, finish, lambda: finish(self._on_node_gone()))

    def _on_node_gone(self) -> Failure:
        """A worker ends here, so that its task is retried rather than failed with this."""
        self._control.on_lost()
        return self._control.failure or _NODE_GONE

    def _guard(self, id: bytes, answer: m.Place | Failure | None) -> object:
        """Made here, so that the pin ends even if an interrupt has taken away whoever asked."""
        if not isinstance(answer, m.Place):
            return answer
        self._reactor.live_finalizers += 1
        return answer, Finalizer(self._reactor, self._unpin, id)

    def _unpin(self, id: bytes) -> None:
        self._reactor.live_finalizers -= 1
        self._send(m.Unpin(id))

    def _send(self, message: m.Message) -> None:
        assert self._daemon, "a request came first"
        self._daemon.send(message)

    def abandon(self) -> None:
        """The reactor drops the connection."""

    def close(self) -> None:
        self._arena = None  # Arrays that outlive the runtime keep the mapping itself.


_NODE_GONE = Failure(
    "LocalRayletDiedError", "This node's daemon, which kept its objects, has ended."
)
