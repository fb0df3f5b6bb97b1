"""The out-of-band buffers of one value, as they are gathered and as its reader receives them."""

from collections.abc import Callable
from functools import cache
from pickle import PickleBuffer
from typing import Any, TypeVar

ALIGNMENT = 64  # Enough for any vector instruction, and what Arrow asks for.

Part = list[bytes | memoryview]  # The pieces of one buffer, to be laid end to end.
T = TypeVar("T")


class Buffers:
    """Nothing here refers to the pickler, since a cycle would keep the value's blobs pinned."""

    def __init__(self, pickled: Part) -> None:
        self.parts = [pickled]
        self.after_pickling: list[Callable[[], None]] = []
        self._reserved: dict[PickleBuffer, Part] = {}
        self._states: dict[object, Any] = {}

    def add(self, buffer: PickleBuffer) -> None:
        """The pickler's `buffer_callback`."""
        self.parts.append(self._reserved[buffer] if buffer in self._reserved else [buffer.raw()])

    def reserve(self, part: Part) -> PickleBuffer:
        """A stand-in to pickle now, for a part that may be filled until pickling has ended."""
        stand_in = PickleBuffer(bytearray())
        self._reserved[stand_in] = part
        return stand_in

    def state(self, create: Callable[["Buffers"], T]) -> T:
        """What a format remembers while this value is pickled. It is created on first use."""
        if create not in self._states:
            self._states[create] = create(self)
        return self._states[create]  # type: ignore[no-any-return]


# It returns what `__reduce__` would, or NotImplemented to leave the object to pickle.
Reducer = Callable[[Any, Buffers], Any]


def aligned_copy(data: bytes | memoryview) -> memoryview:
    memory = bytearray(len(data) + ALIGNMENT)
    start = -_address_finder()(memory) % ALIGNMENT
    copy = memoryview(memory)[start : start + len(data)]
    copy[:] = data
    return copy


@cache
def _address_finder() -> Callable[[bytearray], int]:
    from ctypes import addressof, c_char  # A program with no arrays need not load ctypes.

    return lambda memory: addressof(c_char.from_buffer(memory))
