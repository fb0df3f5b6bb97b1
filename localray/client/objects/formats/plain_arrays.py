"""Stores an array of numbers, or a list or tuple of them, without pickle.

These are the commonest large values, and starting a pickler costs more than copying 200 kB.
"""

import marshal
import sys
from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any

from localray.client.objects.formats.buffers import Part

MARK = b"A"  # It starts the first part, where a pickle would start with b"\x80".

Layout = tuple[str, tuple[int, ...], bool]  # The dtype, the shape, and whether the order is C's.


def array_class() -> type | None:
    """None while numpy is not imported, since no value can be an array then."""
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def layout_of(array: Any) -> Layout | None:
    """None unless the array is contiguous, and one letter describes its dtype."""
    dtype, flags = array.dtype, array.flags
    if dtype.isbuiltin == 1 and dtype.kind in "biufc" and flags.forc:
        return dtype.char, array.shape, flags.c_contiguous
    return None


def restore(buffer: memoryview, layout: Layout) -> Any:
    import numpy

    dtype, shape, is_c_order = layout
    # `ndarray(buffer=)` would look through the read-only view, and let `setflags` unlock the store.
    array = numpy.frombuffer(buffer, dtype)
    if len(shape) == 1:
        return array
    return array.reshape(shape) if is_c_order else array.reshape(shape, order="F")


def dump(value: Any, ndarray: type | None) -> list[Part] | None:
    """None for any other value."""
    cls = type(value)
    if cls is ndarray:
        if layout := layout_of(value):
            return [[MARK + marshal.dumps((None, layout))], [PickleBuffer(value).raw()]]
    elif (cls is list or cls is tuple) and value and type(value[0]) is ndarray:
        layouts = [type(item) is ndarray and layout_of(item) for item in value]
        if all(layouts) and len(set(map(id, value))) == len(value):  # Pickle stores a repeat once.
            header = MARK + marshal.dumps((cls is list, layouts))
            parts: list[Part] = [[PickleBuffer(array).raw()] for array in value]
            return [[header], *parts]
    return None


def load(header: bytes | memoryview, buffers: Sequence[memoryview]) -> Any:
    is_list, layouts = marshal.loads(header[1:])
    if is_list is None:
        return restore(buffers[0], layouts)
    arrays = map(restore, buffers, layouts)
    return list(arrays) if is_list else tuple(arrays)
