"""The I/O around a node's store: its segment, its spill files and its clients' requests."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from localray.core.background import Background
from localray.core.text import byte_size, printable
from localray.node.audits import Auditor
from localray.node.note_reader import NoteReader
from localray.node.transfers import Transfers
from localray.protocol import addresses
from localray.protocol.messages import (
    Allocate,
    DescribeStore,
    JoinStore,
    Message,
    Pin,
    Place,
    Reserve,
    ReturnSlab,
    Seal,
    StopNode,
    Unpin,
)
from localray.protocol.specs import Access, NodeSpec
from localray.protocol.values import Failure
from localray.store.store import Answer, Reader, Store
from localray.transport import directories, network
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

if TYPE_CHECKING:
    from localray.store.arena import Arena

_DISK_RESERVE = 2**20  # Left free, for the logs that will say what happened.


class Storage:
    def __init__(
        self,
        reactor: Reactor,
        access: Access,
        spec: NodeSpec,
        directory: bytes,
        control: Connection,
        stop_node: Callable[[bool], None],
    ) -> None:
        self.store = Store(spec.store_capacity, self, self._erase_stamp)
        self.transfers = Transfers(reactor, access, control, self.store, lambda: self.arena)
        self._auditor = Auditor(reactor, control)
        self._notes = NoteReader(reactor, self.store, self._auditor.add)
        self._directory = directory
        self._access = access
        self._stop_node = stop_node
        self._reactor = reactor
        self._spec = spec
        self._thread = Background("spill")
        self._spill_directory: directories.Directory | None = None
        self._has_segment: bool | None = None

    def accept_client(self, sock: socket.socket) -> None:
        reader = Reader()
        client = network.adopt(self._access, self._reactor, sock)
        client.on_close = partial(self._disconnect, reader)
        client.on_message = partial(self._on_message, client, reader)

    def hand_over_arena(self, sock: socket.socket) -> None:
        with sock:
            try:
                socket.send_fds(sock, [b"!"], [self.arena.fileno()])
            except OSError:
                return  # The client is gone, or sees the socket close and says so.

    def remove_files(self) -> None:
        if self._spill_directory:
            self._spill_directory.remove()

    def close(self, timeout: float) -> None:
        self._thread.close(timeout)
        self.remove_files()
        self._notes.close()
        vars(self).pop("arena", None)

    def seal(self, id: bytes, announcer: bytes) -> None:
        self.store.seal(id)
        self._auditor.add(id, announcer, b"")

    def free(self, id: bytes) -> None:
        if id not in self.store:
            self._notes.catch_up()
        self._auditor.on_freed(id)
        self.store.free(id)

    def allocate(self, writer: Reader, request: Allocate, answer: Answer) -> None:
        if request.arena_failed or not self._ensure_segment():
            self.store.stop_growing()
        self.store.allocate(writer, request.id, request.size, answer, stamped=request.has_stamp)

    def pin(
        self, reader: Reader, request: Pin, answer: Callable[[Place | Failure | None], object]
    ) -> None:
        if (id := request.id) not in self.store:
            self._notes.catch_up()
        place = None if id in self.transfers.pulls else self.store.pin(reader, id)
        if place or not request.may_pull:
            answer(place)
            return

        def on_pulled(failure: Failure | None) -> None:
            if not reader.gone:
                answer(failure or self.store.pin(reader, id))

        if not self._ensure_segment():
            self.store.stop_growing()
        self.transfers.pull(id, request.size, request.origin, on_pulled)

    def _on_message(self, client: Connection, reader: Reader, message: Message) -> None:
        if type(message) not in (Pin, Unpin):
            self._notes.catch_up()  # The client's notes came first, and may have made room.
        match message:
            case Pin():
                self.pin(reader, message, partial(client.reply, message))
            case Unpin(id):
                self.store.unpin(reader, id)
            case Allocate():
                # It waits for the blocks that this turn frees, whose pages are warm.
                answer = partial(client.reply, message)
                self._notes.after_catching_up(partial(self.allocate, reader, message, answer))
            case Seal(id):
                self.seal(id, reader.client)
            case Reserve(size):
                client.reply(message, self.store.reserve(reader, size))
            case ReturnSlab(slab):
                self.store.return_slab(reader, slab)
            case DescribeStore():
                # Behind the deletions, this turn's too, so that their room counts.
                describe = partial(self._reactor.call_soon, self._describe_to, client, message)
                self._notes.after_catching_up(lambda: self._thread.submit(describe))
            case JoinStore(name, id):
                reader.name, reader.client = name, id
                if id:
                    self._notes.clients[id] = reader
                    client.reply(message, self._ensure_segment())
            case StopNode(graceful):
                self._stop_node(graceful)

    def _disconnect(self, reader: Reader) -> None:
        self._notes.catch_up()  # Its last results may be in the slabs that it now loses.
        self._notes.clients.pop(reader.client, None)
        self.store.disconnect(reader)

    def _erase_stamp(self, end: int, done: Callable[[], None]) -> None:
        self.arena.erase_stamp(end)
        self._notes.after_catching_up(done)

    def _describe_to(self, client: Connection, request: DescribeStore) -> None:
        client.reply(request, self.store.describe())

    @cached_property
    def arena(self) -> Arena:
        """Made on first use: many programs never store anything large."""
        from localray.store.arena import Arena, create_segment

        return Arena(create_segment(self._spec.store_capacity))

    def _ensure_segment(self) -> bool:
        if self._has_segment is None:
            try:
                self._has_segment = self.arena is not None
                self._notes.open(addresses.notes_pipe(self._directory))
            except (OSError, ValueError):
                self._has_segment = False  # No shared memory here, so everything goes to files.
        return self._has_segment

    # What the store needs of a disk

    def room(self) -> int:
        try:
            if self._spill_directory is None:
                name = str(int.from_bytes(os.urandom(8), "little"))
                self._spill_directory = directories.claim(self._spec.spill_root, name)
            status = os.statvfs(self._spill_directory.path)
        except OSError:
            return 0
        return max(0, status.f_bavail * status.f_frsize - _DISK_RESERVE)

    def describe(self) -> str:
        root = printable(os.fsdecode(self._spec.spill_root))
        return f"the disk of {root} has {byte_size(self.room())} free"

    def path(self, id: bytes) -> bytes:
        assert self._spill_directory, "room() comes before any file"
        return os.path.join(self._spill_directory.path, id.hex().encode())

    def delete(self, id: bytes) -> None:
        self._thread.submit(_unlink, self.path(id))

    def spill(self, id: bytes, offset: int, size: int, done: Callable[[bool], None]) -> None:
        if size > self.room():
            self._reactor.call_soon(done, False)
        else:
            self._thread.submit(self._write, self.path(id), offset, size, done)

    def _write(self, path: bytes, offset: int, size: int, done: Callable[[bool], None]) -> None:
        from localray.store.arena import write_file

        try:
            write_file(path, [[self.arena.memory[offset : offset + size]]], [size])
        except OSError:
            _unlink(path)
            self._reactor.call_soon(done, False)
        else:
            self._reactor.call_soon(done, True)


def _unlink(path: bytes) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return
