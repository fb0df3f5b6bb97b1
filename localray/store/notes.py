"""The pipe through which all clients of a node tell its daemon what they did, without waiting.

A write to a pipe is whole or absent, so any thread may make one with no lock, and the kernel puts
all writes in one order. That order is what lets a reader use a blob without asking:

    reader:  writes `Using`,    then checks the blob's stamp
    daemon:  erases the stamp,  then reads the pipe until it is empty

Either the daemon sees the pin or the reader sees that the stamp is gone. For the same reason, a
daemon that reads the pipe first knows every blob whose descriptor has left its writer.
"""

import os
import select
import weakref
from collections.abc import Sequence
from contextlib import suppress

from localray.protocol import wire
from localray.protocol.messages import Message, Note

# So many uses fit in one write, in a `Using` and a `StopUsing` together, beside a `Written`.
MOST_USES = (select.PIPE_BUF - 320) // 48


class NotePipe:
    """One process's opening of the pipe, which is closed when its last user lets go of it."""

    def __init__(self, path: bytes) -> None:
        # Each process opens both ends, so a writer never gets SIGPIPE, nor the daemon an EOF.
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._fd)
        self._parser = wire.Parser()
        self._parser.feed(wire.OPENING)  # Each client has shown its own on its socket.

    @classmethod
    def create(cls, path: bytes) -> "NotePipe":
        with suppress(FileExistsError):  # An earlier attempt had no descriptor to open it.
            os.mkfifo(path, 0o600)
        return cls(path)

    def fileno(self) -> int:
        return self._fd

    def write(self, notes: Sequence[Note]) -> bool:
        """False if the pipe is full, in which case none of them was written."""
        try:
            os.write(self._fd, wire.encode(notes))
        except BlockingIOError:
            return False
        return True

    def read(self) -> list[Message]:
        """At least all that was written before this call."""
        notes: list[Message] = []
        try:
            while True:
                data = os.read(self._fd, wire.READ_SIZE)
                notes += self._parser.feed(data)
                if len(data) < wire.READ_SIZE:
                    return notes
        except BlockingIOError:
            return notes
