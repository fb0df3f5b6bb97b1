"""What a proxy and a replica say about a lent connection, and the Unix socket that carries it."""

from __future__ import annotations

import asyncio
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

from localray.serve.http.transport import CHUNK

_SIZE = struct.Struct("<I")


class LoanState(IntEnum):
    """A loan's state on the board, which tells the proxy what to do if the replica dies."""

    OFFERED = 0  # Nothing has happened, so offer the request to another.
    IDLE = 1  # Every request that was read has been answered, so carry on.
    RUNNING = 2  # Answer 500.
    ANSWERING = 3  # Close it.


class Offer(NamedTuple):
    """Proxy to replica, with the socket: answer this request."""

    loan: int  # Its index on the board.
    received: bytes  # All that has been read of the request.
    route: str
    request_id: str
    deadline: float
    allowance: int  # How many more requests the replica may read, as long as they are quick.
    is_invited: bool


class Outcome(IntEnum):
    FULL = 0  # The replica refuses the offer, because it has no free slot.
    STOPPING = 1  # The replica refuses the offer, because it is about to stop.
    KEPT = 2  # The offered request has been answered. Another notice will end the loan.
    RETURNED = 3
    CLOSED = 4


class Notice(NamedTuple):
    """Replica to proxy."""

    loan: int
    outcome: int
    received: bytes = b""  # What has been read of a request that the replica leaves to the proxy.
    quick: int = 0  # The number of requests that were quick, or -1 if the last was not.


class Link:
    """Carries tuples both ways, each with at most one descriptor, and never blocks."""

    def __init__(
        self, sock: socket.socket, on_message: Callable[[Any], object], on_end: Callable[[], object]
    ) -> None:
        sock.setblocking(False)
        self._sock = sock
        self._loop = asyncio.get_running_loop()
        self._on_message, self._on_end = on_message, on_end
        self._received = bytearray()
        self._descriptors: deque[int] = deque()
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self._is_writing = self._is_broken = False
        self._loop.add_reader(sock.fileno(), self._read)

    def send(self, message: Any, descriptor: int | None = None) -> None:
        """The descriptor must stay open until the other end has answered, or has ended."""
        if not self._is_broken:
            data = pickle.dumps(message)
            descriptors = [] if descriptor is None else [descriptor]
            self._unsent.append((memoryview(_SIZE.pack(len(data)) + data), descriptors))
            if not self._is_writing:
                self._write()

    def take_socket(self) -> socket.socket | None:
        """Return the current message's socket, or None if this process is out of descriptors."""
        if (descriptor := self._descriptors.popleft()) < 0:
            return None
        os.set_inheritable(descriptor, False)
        sock = socket.socket(fileno=descriptor)
        sock.setblocking(False)
        return sock

    def read_rest(self) -> None:
        """Deliver what a process that has died had sent."""
        while self._sock.fileno() >= 0 and self._read():
            pass

    def close(self) -> None:
        if self._sock.fileno() >= 0:
            self._break()
            self._loop.remove_reader(self._sock.fileno())
            self._sock.close()
            for descriptor in self._descriptors:
                with suppress(OSError):
                    os.close(descriptor)

    def _write(self) -> None:
        while self._unsent:
            data, descriptors = self._unsent[0]
            try:
                if descriptors:
                    sent = socket.send_fds(self._sock, [data], descriptors)
                else:
                    sent = self._sock.send(data)
            except BlockingIOError:
                break
            except OSError:
                self._break()
                return
            self._unsent[0] = data[sent:], []
            if sent == len(data):
                self._unsent.popleft()
        self._watch_for_room(bool(self._unsent))

    def _watch_for_room(self, is_wanted: bool) -> None:
        if is_wanted and not self._is_writing:
            self._loop.add_writer(self._sock.fileno(), self._write)
        elif self._is_writing and not is_wanted:
            self._loop.remove_writer(self._sock.fileno())
        self._is_writing = is_wanted

    def _break(self) -> None:
        """Stop sending, but go on reading.

        The other process may be alive and using its loans, so they end only when it closes its end.
        """
        self._is_broken = True
        self._unsent.clear()
        self._watch_for_room(False)
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)

    def _read(self) -> bool:
        try:
            data, descriptors, flags, _ = socket.recv_fds(self._sock, CHUNK, 16)
        except BlockingIOError:
            return False
        except OSError:
            data, descriptors, flags = b"", [], 0
        if not data:
            self._loop.remove_reader(self._sock.fileno())
            self._on_end()
            return False
        self._descriptors += descriptors or ([-1] if flags & socket.MSG_CTRUNC else [])
        received = self._received
        received += data
        while len(received) >= _SIZE.size:
            if len(received) < (end := _SIZE.size + _SIZE.unpack_from(received)[0]):
                break
            message = pickle.loads(received[_SIZE.size : end])
            del received[:end]
            self._on_message(message)
        return True
