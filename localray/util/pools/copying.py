"""Sends a value so that it arrives as a private copy, as it would through a pipe.

Code that was written for the standard library changes its arrays in place, and those that `get`
returns are read-only. So the value is pickled here, and its buffers are copied out of the store
when it is unpacked. Code, refs and handles are left out of that pickle and attached to it, because
the runtime must see them to ship the code and to count the references.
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

# The pickle, its attachments and its large buffers. A pickle that has neither travels as plain
# bytes, which is faster.
PackedCopy = bytes | tuple[bytes, list[object], list[pickle.PickleBuffer]]
# Returns the ref whose value is to take an object's place, or None to have the object packed.
RefFor = Callable[[object], Any]

_ATTACHED_TYPES = (type, FunctionType, ModuleType, engine.ObjectRef, ActorHandle)
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_SHORT_LIST = 100
_LARGE_BUFFER = 64 * 1024
_ATTACHMENTS, _REF_VALUES = 0, 1  # The two lists that a placeholder can point into.


def pack(value: object) -> PackedCopy:
    parts = value if type(value) is list and len(value) <= _SHORT_LIST else [value]
    if _SCALARS.issuperset(map(type, parts)):
        return pickle.dumps(value, 5)  # Making a `_Pickler` takes longer than a short job.
    return pack_with_refs(value, None)[0]


def pack_with_refs(value: object, ref_for: RefFor | None) -> tuple[PackedCopy, list[Any]]:
    """Leave out the objects that have a ref. `unpack` needs the values of the returned refs."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= _LARGE_BUFFER:
            buffers.append(pickle.PickleBuffer(raw))
        return len(raw) < _LARGE_BUFFER

    pickler = _Pickler(file, protocol=5, buffer_callback=is_in_band)
    pickler.attachments, pickler.refs, pickler.ref_for = [], [], ref_for
    pickler.dump(value)
    data = file.getvalue()
    is_plain = not (pickler.attachments or pickler.refs or buffers)
    return data if is_plain else (data, pickler.attachments, buffers), pickler.refs


def unpack(packed: PackedCopy, ref_values: Sequence[object] = ()) -> Any:
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    data, attachments, buffers = packed
    unpickler = _Unpickler(io.BytesIO(data), buffers=map(_copy, buffers))
    unpickler.left_out = attachments, ref_values
    return unpickler.load()


def size_of(packed: PackedCopy) -> int:
    """Its bytes, not counting the attachments."""
    if isinstance(packed, bytes):
        return len(packed)
    data, _, buffers = packed
    return len(data) + sum(buffer.raw().nbytes for buffer in buffers)


def _copy(buffer: pickle.PickleBuffer) -> Any:
    import numpy  # numpy allocates huge pages, and releases the GIL while it copies.

    return numpy.frombuffer(memoryview(buffer), numpy.uint8).copy()


def _placeholder(which_list: int, position: int) -> object:
    """Stands in the pickle for an object that was left out. `_Unpickler` replaces this function."""
    raise pickle.UnpicklingError("A packed value can be read only by unpack().")


class _Pickler(CloudPickler):
    attachments: list[object]
    refs: list[Any]
    ref_for: RefFor | None

    def reducer_override(self, obj: Any) -> Any:
        if self.ref_for and (ref := self.ref_for(obj)) is not None:
            self.refs.append(ref)
            return _placeholder, (_REF_VALUES, len(self.refs) - 1)
        if isinstance(obj, _ATTACHED_TYPES) and obj is not _placeholder:
            self.attachments.append(obj)
            return _placeholder, (_ATTACHMENTS, len(self.attachments) - 1)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    left_out: tuple[Sequence[object], Sequence[object]]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (_placeholder.__module__, _placeholder.__name__):
            # The memo keeps the function, so capturing `self` would make a reference cycle.
            left_out = self.left_out
            return lambda which_list, position: left_out[which_list][position]
        return super().find_class(module, name)
