"""The store of a driver that has no node on its host: blobs stream through the head's daemon."""

from __future__ import annotations

import ctypes
import mmap
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from localray.client import errors
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.local_store import LocalStore
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.core.clock import now
from localray.exceptions import GetTimeoutError
from localray.protocol import addresses
from localray.protocol.messages import ReadBlob, WriteBlob
from localray.protocol.values import Blob, Failure
from localray.store import arena, streams
from localray.transport import network


class RemoteStore(LocalStore):
    def __init__(self, control: ControlClient, objects: ObjectTable, context: Context) -> None:
        super().__init__(control, objects, context)
        self._idle: deque[socket.socket] = deque()
        self._open: set[socket.socket] = set()

    # From calling threads

    def write(self, parts: Sequence[arena.Part], sizes: Sequence[int]) -> tuple[Blob, Entry]:
        try:
            return self._write(parts, sizes)
        except ConnectionError:
            pass  # The daemon hangs up when shared memory runs out, and then uses files.
        try:
            return self._write(parts, sizes)
        except ConnectionError as error:
            raise self._unreachable(error) from None

    def _write(self, parts: Sequence[arena.Part], sizes: Sequence[int]) -> tuple[Blob, Entry]:
        size = arena.blob_size(sizes)
        entry = self._objects.new_blob(size)
        request = WriteBlob(entry.id, size)
        with self._stream() as stream:
            if (refusal := streams.ask(stream, request)) is True:
                streams.send_parts(stream, parts, sizes)
                streams.hear_answer(stream, request)
                return Blob(entry.id, tuple(sizes), self._context.node.id), entry
        raise errors.build(refusal)

    def _fetch(self, blob: Blob, size: int, deadline: float | None) -> Any:
        """The deadline is for the bytes to start coming. Giving up later would waste them."""
        try:
            with self._stream() as stream:
                stream.settimeout(deadline and max(0.001, deadline - now()) + self._lag())
                try:
                    answer = streams.ask(stream, ReadBlob(blob.id, size))
                except TimeoutError as error:
                    if error.errno:
                        raise
                    message = "Get timed out: an object is still being fetched."
                    raise GetTimeoutError(message) from None
                stream.settimeout(None)
                if answer is True:
                    memory = mmap.mmap(-1, size)
                    streams.receive(stream, memoryview(memory))
                    return (ctypes.c_ubyte * size).from_buffer(memory)
        except ConnectionError as error:
            raise self._unreachable(error) from None
        if isinstance(answer, Failure):
            raise errors.build(answer)
        return None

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
            raise ConnectionError(error) from None
        finally:
            if stream:
                self._open.discard(stream)
                stream.close()

    def _unreachable(self, error: OSError) -> BaseException:
        node = self._context.node
        message = f"Cannot reach the object store of the node at {node.address}: {error}"
        return errors.build(self._control.failure or Failure("RaySystemError", message))

    # From the reactor's thread

    def on_membership(self) -> None:
        if self._control.own_node_failure():
            self.close()

    def close(self) -> None:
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
