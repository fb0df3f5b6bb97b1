"""Pulls blobs from other nodes: once per node, however many readers wait."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from localray.core import shortages
from localray.core.clock import now
from localray.protocol.messages import AddCopy, Locate, Place
from localray.protocol.peer import ignore
from localray.protocol.specs import Access, NodeInfo
from localray.protocol.values import Failure
from localray.store.store import Reader, Store
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

if TYPE_CHECKING:
    from localray.node.sources import Source
    from localray.store.arena import Arena

_RETRY_DELAY = 0.02  # For control to learn what we have: that the source is gone.
_TIMEOUT = 120
_WORTH_ASKING = 2**22  # For a larger blob, control is asked, so that all copies share the load.


class _Pull:
    def __init__(self, id: bytes, size: int, origin: bytes) -> None:
        self.id = id
        self.origin = origin  # The node in its descriptor, until that says that it has no copy.
        self.size = size
        self.failed_sources: list[bytes] = []
        self.deadline = math.inf  # From the first failure on: a long transfer is no fault.
        self.waiters: list[Callable[[Failure | None], object]] = []


class Transfers:
    def __init__(
        self,
        reactor: Reactor,
        access: Access,
        control: Connection,
        store: Store,
        arena: Callable[[], Arena],
        stop_growing: Callable[[], None],
    ) -> None:
        self.pulls: dict[bytes, _Pull] = {}
        self._reactor = reactor
        self._access = access
        self._control = control
        self._store = store
        self._arena = arena
        self._stop_growing = stop_growing
        self.living: set[bytes] = set()
        self._sources: dict[bytes, Source] = {}
        self._writer = Reader("a transfer")

    def pull(
        self, id: bytes, size: int, origin: bytes, done: Callable[[Failure | None], object]
    ) -> None:
        """Unless `done` gets a failure, the blob is then here, or else nowhere."""
        if pull := self.pulls.get(id):
            pull.waiters.append(done)
            return
        pull = self.pulls[id] = _Pull(id, size, origin)
        pull.waiters.append(done)
        if size < _WORTH_ASKING and origin in self._sources and id not in self._store:
            self._on_located(pull, [self._sources[origin].node])
        else:
            self._locate(pull)

    def on_membership(self, living: list[bytes]) -> None:
        self.living = set(living)
        for id in self._sources.keys() - self.living:
            self._sources.pop(id).close()

    def _locate(self, pull: _Pull) -> None:
        self._control.request(Locate(pull.id, pull.origin), partial(self._on_located, pull), ignore)

    def _on_located(self, pull: _Pull, nodes: list[NodeInfo]) -> None:
        if not nodes:
            self._finish(pull, None)
            return
        if self._store.revive(pull.id):
            self._control.send(AddCopy(pull.id))
            self._finish(pull, None)
            return

        def rank(node: NodeInfo) -> tuple[int, bool, bytes]:
            # Among equals by chance, so that all copies share the load.
            return pull.failed_sources.count(node.id), node.host != self._access.host, os.urandom(2)

        on_allocated = partial(self._on_allocated, pull, min(nodes, key=rank))
        # Later, since the store is in the middle of a step when it answers.
        self._store.allocate(
            self._writer, pull.id, pull.size, partial(self._reactor.call_soon, on_allocated)
        )

    def _on_allocated(self, pull: _Pull, node: NodeInfo, place: Place | Failure) -> None:
        if isinstance(place, Failure):
            self._finish(pull, place)
            return
        done = partial(self._on_copied, pull, node, place)
        try:
            source = self._source(node)
        except (OSError, ImportError) as error:
            done(error)
        else:
            source.copy(pull.id, pull.size, None if place.path else self._arena(), place, done)

    def _source(self, node: NodeInfo) -> Source:
        from localray.node.sources import RemoteSource, SameHostSource

        if node.id not in self.living:
            raise ConnectionError("It has died.")
        if node.id in self._sources and self._sources[node.id].is_broken():
            self._sources.pop(node.id).close()
        if node.id not in self._sources:
            kind = SameHostSource if node.host == self._access.host else RemoteSource
            self._sources[node.id] = kind(self._reactor, self._access, node)
        return self._sources[node.id]

    def _on_copied(
        self, pull: _Pull, node: NodeInfo, place: Place, error: Exception | None
    ) -> None:
        if error is None:
            self._store.seal(pull.id)
            self._control.send(AddCopy(pull.id))
            self._finish(pull, None)
        elif not isinstance(error, OSError) or error.errno in shortages.NO_DESCRIPTORS:
            message = f"This node's daemon cannot copy an object. {shortages.explain(error)}."
            self._finish(pull, Failure("RaySystemError", message))
        elif error.errno in shortages.NO_ROOM and place.path:
            message = f"Cannot copy an object to this node. {self._store.describe()}"
            self._finish(pull, Failure("OutOfDiskError", message))
        else:
            if error.errno in shortages.NO_ROOM:
                self._stop_growing()
            self._retry(pull, node, error)
        self._store.unpin(self._writer, pull.id)

    def _retry(self, pull: _Pull, node: NodeInfo, error: OSError) -> None:
        if node.id == pull.origin and isinstance(error, FileNotFoundError):
            pull.origin = b""
        pull.failed_sources.append(node.id)
        pull.deadline = min(pull.deadline, now() + _TIMEOUT)
        if now() < pull.deadline:
            delay = _RETRY_DELAY * min(len(pull.failed_sources), 25)
            self._reactor.call_later(delay, self._locate, pull)
        else:
            message = (
                f"The nodes that have it did not hand it over within {_TIMEOUT} seconds. The last "
                f"one tried was {node.address}: {error}"
            )
            self._finish(pull, Failure("ObjectFetchTimedOutError", message))

    def _finish(self, pull: _Pull, failure: Failure | None) -> None:
        del self.pulls[pull.id]
        for waiter in pull.waiters:
            waiter(failure)
