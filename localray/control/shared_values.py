"""Keeps the small values of shared objects: in memory up to a budget, and past that in a file.

The file is control's own. A node's store would lose the values with the node, and many come from
`put`, so nothing could make them again. What is written is the value as it travels, still pickled.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec

from localray.core.text import byte_size, printable
from localray.protocol.peer import ignore
from localray.protocol.values import Failure, Value, inline_size

BUDGET = 64 * 2**20
_WORTH_SPILLING = 512  # Bytes. A smaller value takes less memory than its object's record does.

_decode: Callable[[bytes], Value] = msgspec.msgpack.Decoder(Value).decode


class File(Protocol):
    directory: str

    def write(self, data: bytes) -> int: ...
    def read(self, offset: int, size: int) -> bytes: ...
    def free(self, offset: int, size: int) -> None: ...


class Spilled(NamedTuple):
    offset: int
    size: int


Kept = Value | Spilled


class SharedValues:
    def __init__(self, file: File | None = None, notify: Callable[[str], object] = ignore) -> None:
        self.in_memory = 0  # Bytes.
        self._file = file
        self._notify = notify
        self._has_warned = False

    def keep(self, value: Value) -> Kept:
        size = size_of(value)
        if self.in_memory + size <= BUDGET // 2:
            self._has_warned = False
        elif self._file and size >= _WORTH_SPILLING and self.in_memory + size > BUDGET:
            data = msgspec.msgpack.encode(value)
            try:
                return Spilled(self._file.write(data), len(data))
            except OSError as error:
                self._warn(self._file, error)  # Nobody waits for an answer that could be an error.
        self.in_memory += size
        return value

    def read(self, id: bytes, kept: Kept) -> Value:
        if not isinstance(kept, Spilled):
            return kept
        assert self._file
        try:
            return _decode(self._file.read(*kept))
        except (OSError, msgspec.DecodeError) as error:
            reason = (
                f"The head cannot read it back from its disk at {self._file.directory}: {error}"
            )
            return Failure("ObjectLostError", printable(reason), facts={"object": id})

    def drop(self, kept: Kept) -> None:
        if isinstance(kept, Spilled):
            assert self._file
            self._file.free(*kept)
        else:
            self.in_memory -= size_of(kept)

    def _warn(self, file: File, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._notify(
                f"The head holds {byte_size(self.in_memory)} of small objects, and cannot move "
                f"more to its disk at {printable(file.directory)}: {error.strerror}. They stay in "
                "its memory until it can. Drop the refs that you have finished with, or give it "
                "an object_spilling_directory with more room."
            )


def size_of(kept: Kept | None) -> int:
    """An error's traceback counts too."""
    if isinstance(kept, Spilled):
        return kept.size
    size = 0
    while isinstance(kept, Failure):
        size, kept = size + len(kept.message), kept.cause
    return size + inline_size(kept)
