"""Unpickles a value onto private copies of its buffers, so that its arrays can be written to."""

import io
import pickle
import pickletools
from collections.abc import Sequence
from typing import Any


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, buffer: Any) -> Any:
        return buffer


def loads_writable(data: bytes | memoryview, copies: Sequence[memoryview]) -> Any:
    data = bytes(data)
    if pickle.NEXT_BUFFER + pickle.READONLY_BUFFER in data:
        data = _without_read_only_marks(data)
    return _Unpickler(io.BytesIO(data), buffers=copies).load()


def _without_read_only_marks(data: bytes) -> bytes:
    """A pickle remembers that an array was read-only, as every one from `get` is.

    Frames have lengths, so a mark cannot be cut out. It becomes an opcode that does nothing here.
    """
    edited = bytearray(data)
    for opcode, _, position in pickletools.genops(data):
        if opcode.name == "READONLY_BUFFER" and position is not None:
            edited[position] = ord(pickle.BINPERSID)
    return bytes(edited)
