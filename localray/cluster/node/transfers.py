"""Pulls blobs from other nodes, arena to arena: once per node, however many readers wait."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from localray.core.background import Background
from localray.core.clock import now
from localray.rpc import sockets
from localray.rpc.connection import Connection, ignore
from localray.rpc.messages import AddCopy, JoinStore, Locate, Pin, Place, Unpin
from localray.rpc.reactor import Reactor
from localray.rpc.specs import NodeInfo
from localray.rpc.values import Failure
from localray.store.store import Reader, Store

if TYPE_CHECKING:
    from localray.store.arena import Arena

_RETRY_DELAY = 0.02  # For control to learn what we have: that the source is gone.
_TIMEOUT = 120


class _Source:
    def __init__(self, info: NodeInfo, connection: Connection) -> None:
        self.info = info
        self.connection = connection

    @cached_property
    def arena(self) -> Arena:
        from localray.store.arena import Arena

        return Arena.of_node(self.info.directory, timeout=2)  # It may be frozen.


class _Pull:
    def __init__(self, id: bytes, size: int) -> None:
        self.id = id
        self.size = size
        self.attempts = 0
        self.deadline = now() + _TIMEOUT
        self.waiters: list[Callable[[Failure | None], object]] = []


class Transfers:
    def __init__(
        self, reactor: Reactor, control: Connection, store: Store, arena: Callable[[], Arena]
    ) -> None:
        self.pulls: dict[bytes, _Pull] = {}
        self._reactor = reactor
        self._control = control
        self._store = store
        self._arena = arena
        self._sources: dict[bytes, _Source] = {}
        self._writer = Reader("a transfer")
        self._thread = Background("transfers")

    def pull(self, id: bytes, size: int, done: Callable[[Failure | None], object]) -> None:
        """Unless `done` gets a failure, the blob is then here, or else nowhere."""
        if id not in self.pulls:
            self.pulls[id] = _Pull(id, size)
            self._locate(self.pulls[id])
        self.pulls[id].waiters.append(done)

    def on_membership(self, living: list[bytes]) -> None:
        for id in self._sources.keys() - set(living):
            self._sources[id].connection.close()

    def _locate(self, pull: _Pull) -> None:
        self._control.request(Locate(pull.id), partial(self._on_located, pull), ignore)

    def _on_located(self, pull: _Pull, nodes: list[NodeInfo]) -> None:
        if not nodes:
            self._finish(pull, None)
            return
        try:
            source = self._source(nodes[pull.attempts % len(nodes)])
        except OSError:
            self._retry(pull)
            return
        request = Pin(pull.id, pull.size, may_pull=False)
        on_pinned = partial(self._on_pinned, pull, source)
        source.connection.request(request, on_pinned, partial(self._retry, pull))

    def _source(self, info: NodeInfo) -> _Source:
        if info.id not in self._sources:
            sock = sockets.connect(sockets.node_socket(info.directory))
            connection = Connection(
                self._reactor, sock, on_close=partial(self._sources.pop, info.id)
            )
            connection.send(JoinStore("another node"))
            self._sources[info.id] = _Source(info, connection)
        return self._sources[info.id]

    def _on_pinned(self, pull: _Pull, source: _Source, origin: Place | Failure | None) -> None:
        if not isinstance(origin, Place):
            self._retry(pull)
            return

        def on_allocated(target: Place | Failure) -> None:
            if isinstance(target, Place):
                self._thread.submit(self._copy, pull, source, origin, target)
            else:
                source.connection.send(Unpin(pull.id))
                self._finish(pull, target)

        self._store.allocate(self._writer, pull.id, pull.size, on_allocated)

    def _copy(self, pull: _Pull, source: _Source, origin: Place, target: Place) -> None:
        """On the transfer thread."""
        from localray.store import arena

        is_copied = is_full = False
        try:
            if origin.path:
                data = memoryview(arena.map_file(origin.path, pull.size)).cast("B")
            else:
                data = source.arena.memory[origin.offset : origin.offset + pull.size]
            if target.path:
                arena.write_file(target.path, [[data]], [pull.size])
            else:
                self._arena().write(target, [[data]], [pull.size])
            is_copied = True
        except OSError as error:
            is_full = error.errno in arena.NO_ROOM and not target.path
        self._reactor.call_soon(self._on_copied, pull, source, is_copied, is_full)

    def _on_copied(self, pull: _Pull, source: _Source, is_copied: bool, is_full: bool) -> None:
        source.connection.send(Unpin(pull.id))
        if is_full:
            self._store.stop_growing()
        if is_copied:
            self._store.seal(pull.id)
            self._control.send(AddCopy(pull.id))
            self._finish(pull, None)
        else:
            self._retry(pull)
        self._store.unpin(self._writer, pull.id)

    def _retry(self, pull: _Pull) -> None:
        pull.attempts += 1
        if now() < pull.deadline:
            self._reactor.call_later(_RETRY_DELAY, self._locate, pull)
        else:
            message = f"The nodes that have it did not hand it over within {_TIMEOUT} seconds."
            self._finish(pull, Failure("ObjectFetchTimedOutError", message))

    def _finish(self, pull: _Pull, failure: Failure | None) -> None:
        del self.pulls[pull.id]
        for waiter in pull.waiters:
            waiter(failure)
