"""Non-blocking socket calls that keep the GIL, for a reactor beside a thread that computes.

The standard calls release the GIL, and a computing thread then keeps it for a whole switch
interval of 5 ms. With these, a reactor pays that once for each turn, however much it does in it.
"""

import ctypes
import os
import select
import socket
from collections.abc import Collection
from struct import Struct

from localray.protocol import wire

_MOST_AT_ONCE = 2**18  # Bytes. Other threads stand still for as long as a call takes.

_libc = ctypes.PyDLL(None, use_errno=True)
_recv, _send, _read = _libc.recv, _libc.send, _libc.read
_recv.argtypes = _send.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int)
_read.argtypes = _recv.argtypes[:3]
_recv.restype = _send.restype = _read.restype = ctypes.c_ssize_t
_poll = _libc.poll
_poll.argtypes = (ctypes.c_void_p, ctypes.c_ulong, ctypes.c_int)
_POLL_ENTRY = Struct("ihh")  # A descriptor, the events that are wanted, and those that have come.
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_SEND_FLAGS = _DONT_WAIT | int(wire.SEND_FLAGS)


class GilKeepingIO:
    """Only a reactor's own thread may use it: it has one buffer, and is not safe against Ctrl-C."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_MOST_AT_ONCE)
        self._view = memoryview(self._buffer)

    def recv(self, sock: socket.socket) -> bytes:
        count = _checked(_recv(sock.fileno(), self._buffer, _MOST_AT_ONCE, _DONT_WAIT))
        return bytes(self._view[:count])

    def send(self, sock: socket.socket, data: bytes | memoryview) -> int:
        piece = bytes(data[:_MOST_AT_ONCE])
        return _checked(_send(sock.fileno(), piece, len(piece), _SEND_FLAGS))

    def readable(self, fds: Collection[int]) -> list[int]:
        packed = b"".join([_POLL_ENTRY.pack(fd, select.POLLIN, 0) for fd in fds])
        entries = ctypes.create_string_buffer(packed, len(packed))
        if _poll(entries, len(fds), 0) <= 0:
            return []
        return [fd for fd, _, came in _POLL_ENTRY.iter_unpack(entries.raw) if came & select.POLLIN]

    def empty_pipe(self, fd: int) -> None:
        _read(fd, self._buffer, _MOST_AT_ONCE)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
