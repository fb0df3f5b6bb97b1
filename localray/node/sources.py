"""The two ways to copy a blob from another node: through its memory, or over a stream."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

from localray.core.background import Background
from localray.protocol import addresses
from localray.protocol.messages import JoinStore, Pin, Place, ReadBlob, Unpin
from localray.protocol.specs import LONGEST_SILENCE, Access, NodeInfo
from localray.protocol.values import Failure
from localray.store import arena, streams
from localray.store.arena import Arena
from localray.transport import network
from localray.transport.reactor import Reactor

Done = Callable[[Exception | None], object]  # Called on the reactor, once nothing writes any more.


class Source:
    """Each has a thread, so one that is frozen or cut off holds up no other."""

    def __init__(self, reactor: Reactor, access: Access, node: NodeInfo) -> None:
        self._reactor = reactor
        self._access = access
        self.node = node
        self._thread = Background("transfers")

    def copy(self, id: bytes, size: int, into: Arena | None, place: Place, done: Done) -> None:
        raise NotImplementedError

    def is_broken(self) -> bool:
        """Whether it can copy nothing more, though its node may live."""
        return False

    def close(self) -> None:
        """The node has died, or another source takes over."""
        self._thread.close(timeout=0)

    def _in_background(self, work: Callable[[], None], done: Done) -> None:
        def attempt() -> None:
            try:
                work()
            except Exception as error:
                self._reactor.call_soon(done, error.with_traceback(None))
            else:
                self._reactor.call_soon(done, None)

        self._thread.submit(attempt)


class SameHostSource(Source):
    """A node of this host."""

    def __init__(self, reactor: Reactor, access: Access, node: NodeInfo) -> None:
        super().__init__(reactor, access, node)
        endpoint = node.endpoint(addresses.node_socket(node.directory))
        self._connection = network.connect(access, reactor, endpoint)
        self._connection.send(JoinStore("another node"))

    def copy(self, id: bytes, size: int, into: Arena | None, place: Place, done: Done) -> None:
        def on_pinned(origin: Place | Failure | None) -> None:
            if isinstance(origin, Place):
                self._in_background(partial(self._copy, origin, size, into, place), on_copied)
            else:
                done(FileNotFoundError("It has no copy."))

        def on_copied(error: Exception | None) -> None:
            self._connection.send(Unpin(id))
            done(error)

        on_loss = partial(done, ConnectionError("It has ended."))
        self._connection.request(Pin(id, size, may_pull=False), on_pinned, on_loss)

    def is_broken(self) -> bool:
        return self._connection.closed  # A daemon that is out of descriptors turns us away.

    def close(self) -> None:
        self._connection.close()
        super().close()

    @cached_property
    def _arena(self) -> Arena:
        return Arena.of_node(self.node.directory, timeout=2)  # It may be frozen.

    def _copy(self, origin: Place, size: int, into: Arena | None, place: Place) -> None:
        data = arena.view(None if origin.path else self._arena, origin, size)
        if into:
            into.write(place, [[data]], [size])
        else:
            arena.write_file(place.path, [[data]], [size])


class RemoteSource(Source):
    """A node of another host."""

    _stream: socket.socket | None = None
    _is_closed = False

    def copy(self, id: bytes, size: int, into: Arena | None, place: Place, done: Done) -> None:
        self._in_background(partial(self._copy, id, size, into, place), done)

    def close(self) -> None:
        self._is_closed = True
        if stream := self._stream:
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)  # Its host may have vanished without a word.
        self._thread.submit(self._hang_up)
        super().close()

    def _copy(self, id: bytes, size: int, into: Arena | None, place: Place) -> None:
        try:
            if not (self._stream or self._is_closed):
                endpoint = self.node.endpoint(addresses.STREAMS)
                self._stream = network.open_socket(self._access, endpoint, persist=False)
            if self._is_closed or not self._stream:
                raise ConnectionError("It has died.")
            # Keepalive notices a cut link only once our request has been acknowledged.
            self._stream.settimeout(LONGEST_SILENCE * self._access.patience)
            if streams.ask(self._stream, ReadBlob(id, size, may_pull=False)) is not True:
                raise FileNotFoundError("It has no copy.")
            self._stream.settimeout(None)
            streams.receive_into_store(self._stream, into, place, size)
        except OSError:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
