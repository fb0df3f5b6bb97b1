"""The store of a driver that has no node on its host: blobs stream through the head's daemon."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from localray.client import errors
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.store import Blocks, Recipient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.core import shortages
from localray.core.background import Background
from localray.core.clock import now
from localray.exceptions import GetTimeoutError, RaySystemError
from localray.protocol import addresses
from localray.protocol.messages import ReadBlob, WriteBlob
from localray.protocol.values import Blob, Failure
from localray.store import arena, streams
from localray.transport import network

_MOST_REQUESTS = 64  # That are sent before an answer is read. They must fit the socket's buffer.


class RemoteStore:
    def __init__(self, control: ControlClient, objects: ObjectTable, context: Context) -> None:
        self._control = control
        self._objects = objects
        self._context = context
        self._blocks: WeakValueDictionary[bytes, Any] = WeakValueDictionary()
        self._idle: deque[socket.socket] = deque()
        self._open: set[socket.socket] = set()
        self._thread = Background("fetch")
        control.on_membership.append(self._on_membership)

    # From calling threads

    def write(
        self, parts: Sequence[arena.Part], sizes: Sequence[int], recipient: Recipient | None
    ) -> tuple[Blob, Entry]:
        try:
            return self._write(parts, sizes)
        except ConnectionError:
            pass  # The daemon hangs up when shared memory runs out, and then uses files.
        try:
            return self._write(parts, sizes)
        except ConnectionError as error:
            raise errors.build(self._unreachable(error)) from None

    def _write(self, parts: Sequence[arena.Part], sizes: Sequence[int]) -> tuple[Blob, Entry]:
        size = arena.blob_size(sizes)
        entry = self._objects.announce(os.urandom(20), tuple(sizes), self._context.node.id)
        request = WriteBlob(entry.id, size, self._context.id)
        with self._stream() as stream:
            if (refusal := streams.ask(stream, request)) is True:
                streams.send_parts(stream, parts, sizes)
                streams.hear_answer(stream, request)
                return Blob(entry.id, tuple(sizes), self._context.node.id), entry
        raise errors.build(refusal)

    def peek(self, blobs: Sequence[Blob]) -> Blocks:
        found = {blob.id: self._blocks.get(blob.id) for blob in blobs}
        return {id: block for id, block in found.items() if block is not None}

    def load(self, blobs: Sequence[Blob], deadline: float | None) -> Blocks:
        blocks = self.peek(blobs)
        try:
            self._load_missing(blobs, blocks, deadline)
        except ConnectionError:  # A new stream helps if bytes were changed on the way.
            try:
                self._load_missing(blobs, blocks, deadline)
            except ConnectionError as error:
                raise errors.build(self._unreachable(error)) from None
        return blocks

    def _load_missing(self, blobs: Sequence[Blob], blocks: Blocks, deadline: float | None) -> None:
        requests = [
            ReadBlob(blob.id, arena.blob_size(blob.sizes), origin=blob.node)
            for blob in {blob.id: blob for blob in blobs if blob.id not in blocks}.values()
        ]
        for start in range(0, len(requests), _MOST_REQUESTS):
            batch = requests[start : start + _MOST_REQUESTS]
            with self._stream() as stream:
                streams.send_requests(stream, batch)
                blocks |= {ask.id: self._receive(stream, ask, deadline) for ask in batch}

    def release_dropped(self) -> None:
        """Its blocks are copies, which pin nothing."""

    def _receive(self, stream: socket.socket, request: ReadBlob, deadline: float | None) -> Any:
        """The deadline is for the bytes to start coming. Giving up later would waste them."""
        stream.settimeout(deadline and max(0.001, deadline - now()) + self._lag())
        try:
            answer = streams.hear_answer(stream, request)
        except TimeoutError as error:
            if error.errno:
                raise
            raise GetTimeoutError("Get timed out: an object is still being fetched.") from None
        stream.settimeout(None)
        if answer is not True:
            return answer or None
        memory = mmap.mmap(-1, request.size)
        streams.receive(stream, memoryview(memory))
        block = self._blocks[request.id] = (ctypes.c_ubyte * request.size).from_buffer(memory)
        return block

    def _load_for_reactor(self, blobs: Sequence[Blob], done: Callable[[Blocks], object]) -> None:
        try:
            blocks = self.load(blobs, None)
        except Exception as error:
            failure = self._control.failure or Failure("RaySystemError", shortages.explain(error))
            blocks = {blob.id: failure for blob in blobs}
        self._control.reactor.call_soon(done, blocks)

    def _lag(self) -> float:
        return self._context.access.patience / 20

    @contextmanager
    def _stream(self) -> Iterator[socket.socket]:
        """One that no other thread uses. After an interrupt its state is unknown, so it goes."""
        control, stream = self._control, None
        control.check_can_block()
        if failure := control.failure or control.own_node_failure():
            raise errors.build(failure)
        try:
            try:
                stream = self._idle.pop()
            except IndexError:
                endpoint = self._context.node.endpoint(addresses.STREAMS)
                self._open.add(stream := network.open_socket(self._context.access, endpoint))
            yield stream
            self._idle.append(stream)
            stream = None
        except GetTimeoutError:
            raise
        except OSError as error:
            if error.errno in (*shortages.NO_DESCRIPTORS, errno.ENOMEM):
                raise RaySystemError(f"Cannot move an object. {shortages.cause(error)}.") from None
            raise ConnectionError(error) from None
        finally:
            if stream:
                self._open.discard(stream)
                stream.close()

    def _unreachable(self, error: OSError) -> Failure:
        node = self._context.node
        message = f"Cannot reach the object store of the node at {node.address}: {error}"
        return self._control.failure or Failure("RaySystemError", message)

    # From the reactor's thread

    def load_soon(self, blobs: Sequence[Blob], done: Callable[[Blocks], object]) -> None:
        self._thread.submit(self._load_for_reactor, blobs, done)

    def _on_membership(self) -> None:
        if self._control.own_node_failure():
            self._shut_streams()

    def keep_pins_after_close(self) -> None:
        """There are none: what was read is this process's own copy."""

    def close(self) -> None:
        self._shut_streams()
        self._thread.close(timeout=0)

    def _shut_streams(self) -> None:
        for stream in list(self._open):
            try:
                stream.shutdown(socket.SHUT_RDWR)  # A thread that waits on it closes it.
            except OSError:
                continue
        while self._idle:
            self._open.discard(stream := self._idle.pop())
            stream.close()

    def abandon(self) -> None:
        for stream in self._open:
            stream.close()
