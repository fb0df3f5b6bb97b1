"""The I/O around a node's store: its segment, its spill files and its clients' requests."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from localray.core import shortages
from localray.core.background import Background
from localray.core.clock import now
from localray.core.text import byte_size, printable
from localray.node.audits import Auditor
from localray.node.note_reader import NoteReader
from localray.node.transfers import Transfers
from localray.protocol import addresses
from localray.protocol.messages import (
    AddCopy,
    Allocate,
    DescribeStore,
    JoinStore,
    Message,
    NoCopy,
    Pin,
    Place,
    Reserve,
    ReturnSlab,
    Seal,
    StopNode,
    TakeCopy,
    Unpin,
)
from localray.protocol.peer import ignore
from localray.protocol.specs import Access, NodeSpec
from localray.protocol.values import Failure
from localray.store.store import Answer, Reader, Store
from localray.transport import directories, network
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

if TYPE_CHECKING:
    from localray.store.arena import Arena

_DISK_RESERVE = 2**20  # Left free, for the logs that will say what happened.
_PASSING = (*shortages.NO_DESCRIPTORS, errno.ENOSPC)
_GROWTH_PAUSE = 2.0  # Seconds after a refusal, before the system is asked for more pages again.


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
        self.transfers = Transfers(
            reactor, access, control, self.store, lambda: self.arena, self.stop_growing
        )
        self.on_trouble: Callable[[str, str], object] = ignore  # It is told what and why.
        self.check_reserve: Callable[[int], object] = ignore  # It may refuse a client's socket.
        self._auditor = Auditor(reactor, control)
        self._notes = NoteReader(reactor, self.store, self._auditor.add)
        self._control = control
        self._directory = directory
        self._access = access
        self._stop_node = stop_node
        self._reactor = reactor
        self._spec = spec
        self._thread = Background("spill")
        self._spill_directory: directories.Directory | None = None
        self._disk_error = ""  # Why the spill directory cannot be used, if it cannot.
        self._has_segment: bool | None = None
        self._refused_at: float | None = None  # When the system last refused the arena pages.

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

    def audit_now(self) -> bool:
        self._notes.catch_up()
        return self._auditor.hurry()

    def is_written(self, id: bytes) -> bool:
        if id not in self.store:
            self._notes.catch_up()
        return self.store.is_sealed(id)

    def take_copy(self, request: TakeCopy) -> None:
        from localray.store.arena import blob_size

        reader = Reader("a handover")

        def on_pinned(place: Place | Failure | None) -> None:
            if has_copy := isinstance(place, Place):
                # It may have been here already, unknown to control.
                self._control.send(AddCopy(request.id))
            self.store.disconnect(reader)
            self._control.reply(request, has_copy)

        self.pin(reader, Pin(request.id, blob_size(request.sizes)), on_pinned)

    def allocate(self, writer: Reader, request: Allocate, answer: Answer) -> None:
        if request.arena_failed:
            self.stop_growing()
        self._prepare_arena()
        self.store.allocate(writer, request.id, request.size, answer, stamped=request.has_stamp)

    def stop_growing(self) -> None:
        """The system has refused the arena more pages, so for a while it does with what it has."""
        self._refused_at = now()
        self.store.stop_growing()

    def pin(
        self, reader: Reader, request: Pin, answer: Callable[[Place | Failure | None], object]
    ) -> None:
        if (id := request.id) not in self.store:
            self._notes.catch_up()
        place = None if id in self.transfers.pulls else self._pin_if_intact(reader, id)
        if not (place or request.may_pull):
            self._control.send(NoCopy(id))  # Or control would go on sending readers here.
        if place or not request.may_pull:
            answer(place)
            return

        def on_pulled(failure: Failure | None) -> None:
            if not reader.gone:
                answer(failure or self.store.pin(reader, id))

        self._prepare_arena()
        self.transfers.pull(id, request.size, request.origin, on_pulled)

    def _pin_if_intact(self, reader: Reader, id: bytes) -> Place | None:
        """A blob whose file somebody has deleted is dropped, so that it is fetched or rebuilt."""
        place = self.store.pin(reader, id)
        if place and place.path and self._spill_directory and _is_missing(place.path):
            self.store.unpin(reader, id)
            self.free(id)
            self._control.send(NoCopy(id))
            return None
        return place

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
                    client.reply(message, self._admit(client, reader))
            case StopNode(graceful):
                self._stop_node(graceful)

    def _admit(self, client: Connection, reader: Reader) -> bool | Failure:
        """A client that is refused hangs up, and tries again with its next request."""
        try:
            self.check_reserve(client.fileno())
            has_segment = self._ensure_segment()
        except (OSError, ImportError) as error:
            why = shortages.explain(error, self._directory)
            return Failure("RaySystemError", f"This node's daemon cannot open its store. {why}.")
        self._notes.clients[reader.client] = reader
        return has_segment

    def _disconnect(self, reader: Reader) -> None:
        self._notes.catch_up()  # Its last results may be in the slabs that it now loses.
        if self._notes.clients.get(reader.client) is reader:  # Not so if it was refused.
            del self._notes.clients[reader.client]
        self.store.disconnect(reader)

    def _erase_stamp(self, end: int, done: Callable[[], None]) -> None:
        self.arena.erase_stamp(end)
        self._notes.after_catching_up(done)

    def _describe_to(self, client: Connection, request: DescribeStore) -> None:
        client.reply(request, self.store.describe())

    @cached_property
    def arena(self) -> Arena:
        """Made on first use: many programs never store anything large."""
        from localray.store.arena import Arena
        from localray.store.segments import create_segment

        return Arena(create_segment(self._spec.store_capacity))

    def _prepare_arena(self) -> None:
        """Let the store use as much of the arena as there is."""
        try:
            has_segment = self._ensure_segment()
        except (OSError, ImportError):
            has_segment = False
        if not has_segment:
            self.stop_growing()
        elif self._refused_at is not None and now() > self._refused_at + _GROWTH_PAUSE:
            self.store.grow_again()

    def _ensure_segment(self) -> bool:
        """Clients rely on the answer for good, so a shortage that may pass is raised instead."""
        if self._has_segment is None:
            try:
                _ = self.arena
                self._notes.open(addresses.notes_pipe(self._directory))
            except Exception as error:
                if isinstance(error, ImportError) or getattr(error, "errno", None) in _PASSING:
                    raise
                what = "has no shared memory, so it keeps all objects in files, which is slower"
                self.on_trouble(what, f"{shortages.explain(error)}.")
                self._has_segment = False
            else:
                self._has_segment = True
        return self._has_segment

    # What the store needs of a disk

    def room(self) -> int:
        try:
            status = os.statvfs(self._ensure_spill_directory().path)
        except OSError as error:
            self._disk_error = shortages.explain(error)
            return 0
        self._disk_error = ""
        return max(0, status.f_bavail * status.f_frsize - _DISK_RESERVE)

    def describe(self) -> str:
        root, room = printable(os.fsdecode(self._spec.spill_root)), self.room()
        if self._disk_error:
            return f"it cannot spill to {root} ({self._disk_error})"
        return f"the disk of {root} has {byte_size(room)} free"

    def _ensure_spill_directory(self) -> directories.Directory:
        """It is made on first use, and again if somebody has tidied it away."""
        old = self._spill_directory
        if old is None or not os.path.isdir(old.path):
            os.makedirs(self._spec.spill_root, exist_ok=True)
            name = str(int.from_bytes(os.urandom(8), "little"))
            self._spill_directory = new = directories.claim(self._spec.spill_root, name)
            if old:
                old.remove()
            return new
        return old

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

        succeeded = False
        try:
            write_file(path, [[self.arena.memory[offset : offset + size]]], [size])
        except OSError:
            _unlink(path)  # The writer who waits for the room then meets the same error itself.
        else:
            succeeded = True
        finally:
            self._reactor.call_soon(done, succeeded)


def _is_missing(path: bytes) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # Any other error is for the reader to report.
    return False


def _unlink(path: bytes) -> None:
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        return
