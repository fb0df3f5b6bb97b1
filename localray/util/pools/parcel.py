"""Sends a value so that it arrives as a private copy, as it would through a pipe.

Code that was written for the standard library changes its arrays in place, and those that `get`
returns are read-only. So a parcel is pickled here, and its buffers are copied out of the store
when it is unpacked. Code, refs and handles stay loose beside the pickle: the runtime must see them.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import localray

Parcel = tuple[bytes, list[object], list[pickle.PickleBuffer]]
# Returns the position that an object will have in `aside`, or None to have it packed.
SetAside = Callable[[object], int | None]

_LOOSE = (type, FunctionType, ModuleType, localray.ObjectRef, localray.actor.ActorHandle)
_LARGE_BUFFER = 64 * 1024


def pack(value: object, set_aside: SetAside | None = None) -> Parcel:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= _LARGE_BUFFER:
            buffers.append(pickle.PickleBuffer(raw))
        return len(raw) < _LARGE_BUFFER

    pickler = _Pickler(file, protocol=5, buffer_callback=is_in_band)
    pickler.loose, pickler.set_aside = [], set_aside
    pickler.dump(value)
    return file.getvalue(), pickler.loose, buffers


def unpack(parcel: Parcel, aside: Sequence[object] = ()) -> Any:
    data, loose, buffers = parcel
    unpickler = _Unpickler(io.BytesIO(data), buffers=map(_copy, buffers))
    unpickler.shelves = loose, aside
    return unpickler.load()


def _copy(buffer: pickle.PickleBuffer) -> Any:
    import numpy  # Its memory comes in huge pages, and it copies without the GIL.

    return numpy.frombuffer(memoryview(buffer), numpy.uint8).copy()


def _from_shelf(shelf: int, position: int) -> object:
    """Only a name in the pickle. The unpickler supplies the function."""
    raise pickle.UnpicklingError("A parcel can be read only by unpack().")


class _Pickler(localray.cloudpickle.CloudPickler):
    loose: list[object]
    set_aside: SetAside | None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _LOOSE) and obj is not _from_shelf:
            self.loose.append(obj)
            return _from_shelf, (0, len(self.loose) - 1)
        if self.set_aside and (position := self.set_aside(obj)) is not None:
            return _from_shelf, (1, position)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    shelves: tuple[Sequence[object], ...]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (_from_shelf.__module__, _from_shelf.__name__):
            shelves = self.shelves  # Not `self`, whose memo would then be a cycle.
            return lambda shelf, position: shelves[shelf][position]
        return super().find_class(module, name)
