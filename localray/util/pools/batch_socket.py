"""The socket on which a process reports its way through a batch, and the pool recalls the rest.

An actor cannot be reached while it runs a call, and what the call has done is lost if the actor
dies. So a batch that was only a call would be stuck behind one slow job, and would fail as a whole.
A process on the pool's own host therefore has a Unix socket to it, with two rules:

1. Before each job, the process writes a report, which holds the result of the job before. It then
   looks for a recall, and starts the job only if there is none.
2. To recall a batch, the pool writes a byte, and then reads the reports.

Each side writes before it reads, so at least one sees the other. If the pool reads n reports after
a recall or a death, then n - 1 jobs are done, one may have started, and the others never will.
That holds even while a job keeps the GIL. Neither side ever waits for the socket, and the pool
reads it only once or twice for each batch.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType

from localray.util.pools.copying import PackedCopy

# A report is this header, a byte for each attachment that gives its position in the known code, and
# the pickle. The header counts the attachments and the pickle's bytes.
_HEADER = struct.Struct("<HI")
_LARGEST_PICKLE = 64 * 1024
_MOST_KNOWN_CODE = 256
_READ_SIZE = 256 * 1024
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # A program may have restored that signal.


class PoolEnd:
    """`known_code` has the classes and functions that reports may refer to. See `ProcessEnd`."""

    def __init__(self, connection: socket.socket) -> None:
        self.known_code: list[object] = []
        self._socket = connection
        self._unparsed = b""

    @classmethod
    def open(cls, connect: Callable[[str, bytes], bool]) -> PoolEnd | None:
        """`connect` has the process make a `ProcessEnd`. Returns None if it is on another host."""
        name, token = f"localray-pool-{os.urandom(8).hex()}", os.urandom(16)
        # An abstract name needs no file, so a process that is killed here leaves nothing behind.
        address = f"\0{name}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/{name}"
        try:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen()
                listener.setblocking(False)
                if not connect(address, token):
                    return None
                end = cls(listener.accept()[0])
        except OSError:
            return None
        finally:
            with suppress(OSError, ValueError):  # There is no file for an abstract name.
                os.unlink(address)
        end._socket.setblocking(False)
        if end._receive() == token:  # Any user of the host may connect, and reports are unpickled.
            return end
        end.close()
        return None

    def begin_batch(self) -> None:
        self._unparsed = b""  # The last batch may have ended with a report that did not fit.

    def recall(self) -> None:
        with suppress(OSError):  # The process is dead, or has yet to read earlier recalls.
            self._socket.send(b"!", _NO_SIGPIPE)

    def read_reports(self) -> list[PackedCopy]:
        data, start = self._unparsed + self._receive(), 0
        reports: list[PackedCopy] = []
        while (positions := start + _HEADER.size) <= len(data):
            count, size = _HEADER.unpack_from(data, start)
            if (end := positions + count + size) > len(data):
                break
            pickled, start = data[positions + count : end], end
            if count:
                code = [self.known_code[index] for index in data[positions : positions + count]]
                reports.append((pickled, code, []))
            else:
                reports.append(pickled)
        self._unparsed = data[start:]
        return reports

    def close(self) -> None:
        self._socket.close()

    def _receive(self) -> bytes:
        pieces = []
        # A process that dies with a recall unread resets the socket, after all that it wrote.
        with suppress(BlockingIOError, ConnectionResetError):
            while piece := self._socket.recv(_READ_SIZE):
                pieces.append(piece)
        return b"".join(pieces)


class ProcessEnd:
    """Only the runtime can ship code, so a report names only code that a reply has brought before.

    Both ends list that code in the same order. Each request says how long the pool's list is,
    because a reply may have failed.
    """

    def __init__(self, address: str, token: bytes) -> None:
        self._known_code: list[object] = []
        self._positions: dict[int, int] = {}  # By the `id` of the code.
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._socket.connect(address)
        self._socket.send(token, _NO_SIGPIPE)
        self._recalls = select.poll()  # It is cheaper than a `recv` that raises.
        self._recalls.register(self._socket, select.POLLIN)

    def report(self, result: PackedCopy) -> bool:
        """Returns False if the result cannot go this way. The call must then return it."""
        try:
            if isinstance(result, bytes):
                pickled, positions = result, b""
            else:
                pickled, attachments, buffers = result
                if buffers:
                    return False
                positions = bytes([self._positions[id(code)] for code in attachments])
            if len(pickled) + len(positions) >= _LARGEST_PICKLE:
                return False
            report = _HEADER.pack(len(positions), len(pickled)) + positions + pickled
            return self._socket.send(report, _NO_SIGPIPE) == len(report)
        except (KeyError, OSError):  # The pool lacks an attachment, or the socket is full.
            return False

    def is_recalled(self) -> bool:
        """A recall that came too late for its batch ends the next one, which does no harm."""
        if not self._recalls.poll(0):
            return False
        with suppress(OSError):
            self._socket.recv(_READ_SIZE)
        return True

    def keep_known_code(self, count: int) -> None:
        while len(self._known_code) > count:
            del self._positions[id(self._known_code.pop())]

    def learn_code(self, result: PackedCopy | None) -> list[object]:
        """Add the new code of a result that the call returns. The pool must add the same."""
        first_new = len(self._known_code)
        for code in result[1] if isinstance(result, tuple) else ():
            has_room = len(self._known_code) < _MOST_KNOWN_CODE
            if has_room and id(code) not in self._positions and _is_definition(code):
                self._positions[id(code)] = len(self._known_code)
                self._known_code.append(code)
        return self._known_code[first_new:]

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()


def _is_definition(attachment: object) -> bool:
    """A closure or a script's function carries values, which each result must bring anew."""
    if isinstance(attachment, FunctionType):
        return attachment.__module__ != "__main__" and "<" not in attachment.__qualname__
    return isinstance(attachment, type)
