"""A transport whose socket can be taken back from it, and that asks before it reads.

The event loop's own transports read whenever they can and close their socket when they end, so a
connection could not move between processes at a known byte.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

CHUNK = 2**16  # Bytes in one read. At twice this size, malloc would map a new buffer each time.
_HIGH_WATER = 2**16
_LINGER = 2  # Seconds.


class SocketTransport(asyncio.Transport):
    def __init__(self, sock: socket.socket, protocol: Any, on_closed: Callable[[], object]) -> None:
        """`on_closed` must close the socket. It is not called after `detach`."""
        super().__init__({"socket": sock})
        # This returns how many bytes may be read. With 0, they stay in the socket for now.
        self.may_read: Callable[[], int] | None = None
        self.before_write: Callable[[], object] | None = None  # Called once.
        self.sock = sock
        self._fd = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._protocol = protocol
        self._on_closed: Callable[[], object] | None = on_closed
        self._unsent = bytearray()
        self._after_flush: Callable[[], object] | None = None
        self._is_corked = self._is_reading = self._is_writing = False
        self._is_closing = self._is_full = False
        protocol.connection_made(self)

    def get_protocol(self) -> Any:
        return self._protocol

    def set_protocol(self, protocol: Any) -> None:
        self._protocol = protocol

    # Reading

    def pause_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._fd)

    def resume_reading(self) -> None:
        if not (self._is_reading or self._is_closing):
            self._is_reading = True
            self._loop.add_reader(self._fd, self._on_readable)

    def read(self, size: int = CHUNK) -> None:
        try:
            data = self.sock.recv(size)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._protocol.data_received(data)
        else:
            self.abort()

    def has_more(self) -> bool:
        """Whether a readable socket has data, as opposed to having been closed by the client."""
        try:
            return bool(self.sock.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def _on_readable(self) -> None:
        if size := self.may_read() if self.may_read else CHUNK:
            self.read(size)

    # Writing

    def cork(self) -> None:
        """Hold the next write, a response's head, for one turn, so that its body can go with it."""
        self._is_corked = True

    def write(self, data: Any) -> None:
        if self._is_closing:
            return
        if self.before_write:
            hook, self.before_write = self.before_write, None
            hook()
        self._unsent += data
        if self._is_corked:
            self._is_corked = False
            self._loop.call_soon(self.flush)
        elif not self._is_writing:
            self.flush()
        if len(self._unsent) > _HIGH_WATER and not self._is_full:
            self._is_full = True
            self._protocol.pause_writing()

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def when_flushed(self, then: Callable[[], object]) -> None:
        if self._unsent:
            self._after_flush = then
        else:
            then()

    def flush(self) -> None:
        if not self._unsent:
            return
        try:
            del self._unsent[: self.sock.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.abort()
            return
        if self._unsent:
            if not self._is_writing:
                self._is_writing = True
                self._loop.add_writer(self._fd, self.flush)
            return
        self._stop_writing()
        if self._is_full:
            self._is_full = False
            self._protocol.resume_writing()
        if self._after_flush:
            then, self._after_flush = self._after_flush, None
            then()

    def _stop_writing(self) -> None:
        if self._is_writing:
            self._is_writing = False
            self._loop.remove_writer(self._fd)

    # Closing

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self.pause_reading()
            self.when_flushed(self.abort)

    def abort(self) -> None:
        if on_closed := self._on_closed:
            self.detach()
            on_closed()

    def detach(self) -> None:
        """Leave the socket as it is. To the protocol, the connection has been lost."""
        if self._on_closed:
            self.pause_reading()
            self._stop_writing()
            self._unsent.clear()
            self._is_closing = True
            self._on_closed = self._after_flush = self.may_read = self.before_write = None
            self._loop.call_soon(self._tell_protocol)

    def _tell_protocol(self) -> None:
        protocol, self._protocol = self._protocol, None
        protocol.connection_lost(None)


class Closer:
    """Closes sockets once their clients have. Unread bytes would make the kernel reset the
    connection, and the client might never see the response that says why it was refused.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lingering: dict[socket.socket, asyncio.TimerHandle] = {}

    def close(self, sock: socket.socket) -> None:
        with suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        if _has_ended(sock):
            sock.close()
        else:
            self._lingering[sock] = self._loop.call_later(_LINGER, self._finish, sock)
            self._loop.add_reader(sock.fileno(), self._on_readable, sock)

    def finish_all(self) -> None:
        for sock in list(self._lingering):
            self._finish(sock)

    def _on_readable(self, sock: socket.socket) -> None:
        if _has_ended(sock):
            self._finish(sock)

    def _finish(self, sock: socket.socket) -> None:
        self._lingering.pop(sock).cancel()
        self._loop.remove_reader(sock.fileno())
        sock.close()


def _has_ended(sock: socket.socket) -> bool:
    try:
        return not sock.recv(CHUNK)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
