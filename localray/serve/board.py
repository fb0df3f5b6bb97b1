"""A page that a replica writes and the routers on its host read. It outlasts the replica.

After a crash it says which requests had not started, and so may go to another replica. Otherwise
each request would need a message of its own to say that it has.
"""

from __future__ import annotations

import mmap
import os
from contextlib import suppress

_PREFIX = "serve-"
_NUMBERS = 16  # Bytes.
MOST_LOANS = 2**16 - _NUMBERS

# The indexes of `numbers`.
NEWEST = 0  # A call with no reply has not started if it was sent later than this.
LOAD = 1  # The requests that run in the replica, or wait there.


class Board:
    def __init__(self, path: str, *, create: bool = False) -> None:
        self.path = path
        self.socket_path = f"{path}.s"  # Where an ingress takes the proxy's connections.
        with open(path, "x+b" if create else "r+b") as file:
            if create:
                # The bytes are really written, because touching a sparse page on a full disk raises
                # SIGBUS.
                file.write(bytes(_NUMBERS + MOST_LOANS))
                file.flush()
            page = memoryview(mmap.mmap(file.fileno(), 0))
        self.numbers = page[:_NUMBERS].cast("d")
        self.loans = page[_NUMBERS:]  # The `LoanState` of each connection that it has been lent.

    @classmethod
    def create(cls, directory: str, replica: str) -> Board:
        _remove_those_of_the_dead(directory)
        return cls(os.path.join(directory, f"{_PREFIX}{os.getpid()}-{replica}"), create=True)

    @classmethod
    def find(cls, path: str) -> Board | None:
        """Open a replica's board, or return None if the replica is on another host."""
        try:
            return cls(path)
        except OSError:
            return None

    def remove(self) -> None:
        for path in (self.path, self.socket_path):
            with suppress(FileNotFoundError):
                os.unlink(path)


def _remove_those_of_the_dead(directory: str) -> None:
    for name in os.listdir(directory):
        if name.startswith(_PREFIX):
            try:
                os.kill(int(name.split("-")[1]), 0)
            except (ProcessLookupError, PermissionError):  # The pid may be another user's by now.
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(directory, name))
