"""A file in which a worker notes the last task that it has read, for its daemon to report.

Linux needs none: when a process dies with data unread, its peer's socket is reset. On macOS the
socket only closes, so a caller could not tell a task that never started from one that crashed.
"""

import mmap
import os
import struct
from contextlib import suppress

from localray.core import system

Receipt = tuple[int, bytes]  # A lease, and the call with which its last message ended.

_FORMAT = struct.Struct("Q 56p")


class ReceiptFile:
    """It is mapped, so that a note costs no system call. Making it can raise OSError."""

    def __init__(self, worker_socket: bytes) -> None:
        with open(_path(worker_socket), "w+b", buffering=0) as file:
            file.write(_FORMAT.pack(0, b""))
            self._memory = mmap.mmap(file.fileno(), _FORMAT.size)

    def note(self, lease: int, call: bytes) -> None:
        self._memory[:] = _FORMAT.pack(lease, call)


def collect(worker_socket: bytes) -> Receipt | None:
    """Read and delete the file of a worker that has ended."""
    if not system.LINUX:
        with suppress(OSError, struct.error), open(_path(worker_socket), "rb") as file:
            os.unlink(file.name)
            return _FORMAT.unpack(file.read())
    return None


def _path(worker_socket: bytes) -> bytes:
    return worker_socket + b".read"
