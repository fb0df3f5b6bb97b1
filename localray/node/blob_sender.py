"""Serves a stream of blobs: to another host's daemon, or to and from a driver that has no node."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from localray.core import shortages
from localray.protocol.messages import Allocate, Pin, Place, ReadBlob, WriteBlob
from localray.protocol.specs import LONGEST_SILENCE
from localray.protocol.values import Failure
from localray.store import arena, streams
from localray.store.store import Reader
from localray.transport.reactor import Reactor

if TYPE_CHECKING:
    from localray.node.storage import Storage


class BlobSender:
    """It copies on a thread of its own, and leaves the store's books to the reactor."""

    def __init__(
        self, reactor: Reactor, storage: Storage, sock: socket.socket, patience: float
    ) -> None:
        self._reactor = reactor
        self._storage = storage
        self._socket = sock
        self._longest_pause = LONGEST_SILENCE * patience  # A peer that is gone must lose its pin.
        self._reader = Reader("another host")

    def start(self) -> None:
        try:
            threading.Thread(target=self._serve, name="localray-stream", daemon=True).start()
        except RuntimeError:  # At the process limit. The peer tries again.
            self._socket.close()

    def _serve(self) -> None:
        try:
            while True:
                self._socket.settimeout(None)
                request = streams.hear(self._socket)
                self._socket.settimeout(self._longest_pause)
                if isinstance(request, ReadBlob):
                    self._send(request)
                elif isinstance(request, WriteBlob):
                    self._receive(request)
                else:
                    return
        except OSError:
            return  # The peer has left, or sees us do so.
        finally:
            self._socket.close()
            self._reactor.call_soon(self._storage.store.disconnect, self._reader)

    def _send(self, request: ReadBlob) -> None:
        place = self._ask(
            self._storage.pin, Pin(request.id, request.size, request.may_pull, request.origin)
        )
        if not isinstance(place, Place):
            streams.answer(self._socket, place or False)
            return
        data = arena.view(None if place.path else self._storage.arena, place, request.size)
        streams.answer(self._socket, True)
        streams.send(self._socket, data)
        self._reactor.call_soon(self._storage.store.unpin, self._reader, request.id)

    def _receive(self, request: WriteBlob) -> None:
        store = self._storage.store
        place = self._ask(self._storage.allocate, Allocate(request.id, request.size))
        streams.answer(self._socket, place if isinstance(place, Failure) else True)
        if isinstance(place, Failure):
            return
        into = None if place.path else self._storage.arena
        try:
            streams.receive_into_store(self._socket, into, place, request.size)
        except OSError as error:
            if into and error.errno in shortages.NO_ROOM:
                self._reactor.call_soon(self._storage.stop_growing)  # A second try gets a file.
            raise
        self._reactor.call_soon(self._storage.seal, request.id, request.announcer)
        self._reactor.call_soon(store.unpin, self._reader, request.id)
        streams.answer(self._socket, True)

    def _ask(self, method: Callable[..., None], request: Pin | Allocate) -> Any:
        answers: SimpleQueue[Any] = SimpleQueue()
        self._reactor.call_soon(method, self._reader, request, answers.put)
        return answers.get()
