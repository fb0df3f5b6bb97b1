"""How the ranks of a group find each other.

Each rank listens, and says where in the key-value store. It then dials the ranks below it, and is
dialled by those above. The listeners and the key go as soon as the rank has all its links.
"""

from __future__ import annotations

import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

import msgspec

from localray.client.context import Context
from localray.core.clock import now
from localray.driver.access import running
from localray.protocol.handshake import Target
from localray.protocol.messages import KeyValueDelete, KeyValueGet, KeyValuePut
from localray.protocol.specs import Endpoint
from localray.protocol.wire import SEND_FLAGS
from localray.transport import sockets, tcp
from localray.util.collective.calls import FRAME_SIZE, JOIN, GroupError, pack, unpack
from localray.util.collective.mesh import Link, Mesh

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05  # Seconds between looks for a lower rank.
_ACCEPT_INTERVAL = 500  # Milliseconds


class Member(msgspec.Struct, frozen=True):
    """The arguments of `init_collective_group`."""

    group_name: str
    size: int
    rank: int
    backend: str
    timeout: float  # Seconds


class _Hello(msgspec.Struct, array_like=True):
    rank: int
    size: int
    backend: str
    place: Endpoint


class Board:
    """A group's keys. Like the name of an actor, that of a group holds within a namespace."""

    def __init__(self, context: Context, group_name: str) -> None:
        self._space = f"collective {(context.job.namespace, group_name)!r}".encode()

    def post(self, key: str, value: object, *, overwrite: bool = True) -> bool:
        """Returns whether the key had a value already."""
        data = msgspec.msgpack.encode(value)
        return bool(running().control.ask(KeyValuePut(self._space, key.encode(), data, overwrite)))

    def read(self, key: str, kind: type[T]) -> T | None:
        data = running().control.ask(KeyValueGet(self._space, key.encode()))
        return None if data is None else msgspec.msgpack.decode(data, type=kind)

    def remove(self, key: str) -> None:
        running().control.ask(KeyValueDelete(self._space, key.encode(), False))


class Joining:
    def __init__(self, context: Context, member: Member, mesh: Mesh) -> None:
        self._context = context
        self._access = context.access
        self._member = member
        self._mesh = mesh
        self._board = Board(context, member.group_name)
        self._start = now()

    def run(self) -> Endpoint:
        """Fill the mesh with links, and return this rank's own place."""
        with ExitStack() as cleanup:
            place, listeners = self._listen(cleanup)
            member = self._member
            hello = pack(_Hello(member.rank, member.size, member.backend, place))
            self._board.post(f"rank {member.rank}", place)
            cleanup.callback(self._board.remove, f"rank {member.rank}")
            for rank in range(member.rank):
                self._dial(rank, place, hello)
            self._accept(listeners, hello)
        self._mesh.meet(JOIN, list(self._mesh.links.values()))
        return place

    def _listen(self, cleanup: ExitStack) -> tuple[Endpoint, list[socket.socket]]:
        node, access = self._context.node, self._access
        listeners, path, port = [], b"", 0
        # A driver whose host has no node has no private directory, and so is a host by itself.
        host = access.host if node.host == access.host else self._context.id.hex()
        if host == access.host:
            path = node.directory + b"/c" + os.urandom(8).hex().encode()
            listeners.append(cleanup.enter_context(sockets.listen(path)))
            cleanup.callback(_unlink, path)
        if access.token:  # Otherwise the cluster has one host, and opens no port.
            listeners.append(cleanup.enter_context(*tcp.listen([access.ip], 0)))
            listeners[-1].setblocking(False)
            port = listeners[-1].getsockname()[1]
        return Endpoint(node.id, host, access.ip, port, path), listeners

    def _dial(self, rank: int, own: Endpoint, hello: bytes) -> None:
        """A rank of an earlier group may have died and left its key, so no refusal is final."""
        pause, why = _FIRST_PAUSE, "It has not joined."
        while True:
            if place := self._board.read(f"rank {rank}", Endpoint):
                try:
                    return self._link(self._connect(place, own), hello)
                except OSError as error:
                    where = "this host" if place.host == own.host else f"{place.ip}:{place.port}"
                    why = f"It cannot be reached at {where}, from {own.ip}: {error}."
            self._note_delay([rank], why)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _connect(self, place: Endpoint, own: Endpoint) -> socket.socket:
        if place.host == own.host:
            return sockets.connect_patiently(place.path)
        access, target = self._access, Target(place.node, b"collective")
        address = place.ip, place.port
        return tcp.connect(address, access.credentials, target, access.patience, persist=False)

    def _accept(self, listeners: Sequence[socket.socket], hello: bytes) -> None:
        by_descriptor = {listener.fileno(): listener for listener in listeners}
        poller = select.poll()
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        above, why = range(self._member.rank + 1, self._member.size), ""
        while missing := [rank for rank in above if rank not in self._mesh.links]:
            self._note_delay(missing, why or "Each rank must join, and be able to reach this one.")
            for descriptor, _ in poller.poll(_ACCEPT_INTERVAL):
                try:
                    self._link(self._admit(by_descriptor[descriptor]), hello)
                except OSError as error:  # A stranger called, or a rank that will try again.
                    why = f"The last connection to this rank failed: {error}"

    def _admit(self, listener: socket.socket) -> socket.socket:
        if listener.family == socket.AF_UNIX:
            return listener.accept()[0]
        return tcp.accept(listener, self._access.credentials, self._access.patience)

    def _link(self, sock: socket.socket, hello: bytes) -> None:
        """Raises OSError if the other end does not say who it is."""
        try:
            sock.settimeout(self._member.timeout)
            sock.sendall(hello, SEND_FLAGS)
            theirs: _Hello = unpack(_read_frame(sock), _Hello)
            self._check(theirs)
        except BaseException:
            sock.close()
            raise
        self._mesh.links[theirs.rank] = Link(theirs.rank, theirs.place, sock)

    def _check(self, theirs: _Hello) -> None:
        ours = self._member
        if (theirs.size, theirs.backend) != (ours.size, ours.backend):
            first, second = sorted(
                f"rank {each.rank} has world_size={each.size} and backend={each.backend!r}"
                for each in (ours, theirs)
            )
            raise GroupError(f"All ranks must pass the same arguments, but {first}, and {second}.")
        if theirs.rank in self._mesh.links:
            self._mesh.check_present([self._mesh.links[theirs.rank]])
            raise GroupError(f"Two processes have joined as rank {theirs.rank}. Give each its own.")

    def _note_delay(self, ranks: Sequence[int], why: str) -> None:
        self._mesh.check_present(self._mesh.links.values())
        seconds = now() - self._start
        if 0 in ranks and seconds > self._member.timeout:
            delay = self._mesh.describe_delay(JOIN, ranks, seconds)
            raise GroupError(f"{delay} {why} If it is only slow to start, raise gloo_timeout.")
        self._mesh.note_delay(JOIN, ranks, seconds, why)


def _read_frame(sock: socket.socket) -> bytes:
    frame = b""
    while len(frame) < FRAME_SIZE:
        if not (part := sock.recv(FRAME_SIZE - len(frame))):
            raise ConnectionResetError("It hung up")
        frame += part
    return frame


def _unlink(path: bytes) -> None:
    with suppress(FileNotFoundError):  # The node has ended.
        os.unlink(path)
