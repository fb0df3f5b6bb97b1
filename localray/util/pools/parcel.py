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

from localray.actor import ActorHandle
from localray.cloudpickle import CloudPickler
from localray.util import engine

# The pickle, what is loose and the large buffers. Bare bytes, if that is all, travel faster.
Parcel = bytes | tuple[bytes, list[object], list[pickle.PickleBuffer]]
# Returns the ref whose value is to take an object's place, or None to have the object packed.
RefFor = Callable[[object], Any]

_LOOSE = (type, FunctionType, ModuleType, engine.ObjectRef, ActorHandle)
_LARGE_BUFFER = 64 * 1024


def pack(value: object) -> Parcel:
    return pack_around(value, None)[0]


def pack_around(value: object, ref_for: RefFor | None) -> tuple[Parcel, list[Any]]:
    """Leave out the objects that have a ref. `unpack` needs the values of the returned refs."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= _LARGE_BUFFER:
            buffers.append(pickle.PickleBuffer(raw))
        return len(raw) < _LARGE_BUFFER

    pickler = _Pickler(file, protocol=5, buffer_callback=is_in_band)
    pickler.loose, pickler.refs, pickler.ref_for = [], [], ref_for
    pickler.dump(value)
    data = file.getvalue()
    is_bare = not (pickler.loose or pickler.refs or buffers)
    return data if is_bare else (data, pickler.loose, buffers), pickler.refs


def unpack(parcel: Parcel, left_out: Sequence[object] = ()) -> Any:
    if isinstance(parcel, bytes):
        return pickle.loads(parcel)
    data, loose, buffers = parcel
    unpickler = _Unpickler(io.BytesIO(data), buffers=map(_copy, buffers))
    unpickler.shelves = loose, left_out
    return unpickler.load()


def _copy(buffer: pickle.PickleBuffer) -> Any:
    import numpy  # Its memory comes in huge pages, and it copies without the GIL.

    return numpy.frombuffer(memoryview(buffer), numpy.uint8).copy()


def _from_shelf(shelf: int, position: int) -> object:
    """Only a name in the pickle. The unpickler supplies the function."""
    raise pickle.UnpicklingError("A parcel can be read only by unpack().")


class _Pickler(CloudPickler):
    loose: list[object]
    refs: list[Any]
    ref_for: RefFor | None

    def reducer_override(self, obj: Any) -> Any:
        if self.ref_for and (ref := self.ref_for(obj)) is not None:
            self.refs.append(ref)
            return _from_shelf, (1, len(self.refs) - 1)
        if isinstance(obj, _LOOSE) and obj is not _from_shelf:
            self.loose.append(obj)
            return _from_shelf, (0, len(self.loose) - 1)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    shelves: tuple[Sequence[object], ...]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (_from_shelf.__module__, _from_shelf.__name__):
            shelves = self.shelves  # Not `self`, whose memo would then be a cycle.
            return lambda shelf, position: shelves[shelf][position]
        return super().find_class(module, name)
