"""numpy's arrays and their subclasses.

numpy pickles a plain, contiguous array out of band, and it arrives read-only. It copies all others
into the pickle: subclasses, strided views and dates. Programs may rely on writing to those, so
they go to a heap, as the columns of a DataFrame do.
"""

from __future__ import annotations

from pickle import PickleBuffer
from typing import Any

import numpy as np

from localray.client.objects.formats import plain_arrays
from localray.client.objects.formats.buffers import ALIGNMENT, Buffers, Reducer
from localray.client.objects.formats.heap import SMALL, Heap, HeapWriter, address_of

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


def reducer_for(cls: type) -> Reducer | None:
    if not issubclass(cls, np.ndarray):
        return None
    if _pickles_like(cls, np.ndarray):
        return _reduce_array
    return _reduce_masked if _pickles_like(cls, np.ma.MaskedArray) else None


def _pickles_like(cls: type, base: type) -> bool:
    return all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in _HOOKS)


def keep_writable(array: Any, buffers: Buffers) -> None:
    """Let the reader write to this array, which is about to be pickled."""
    buffers.state(_writable_arrays)[id(array)] = array


def _writable_arrays(buffers: Buffers) -> dict[int, Any]:
    return {}


def _reduce_array(array: Any, buffers: Buffers) -> Any:
    cls = type(array)
    if id(array) not in buffers.state(_writable_arrays):
        if cls is np.ndarray and (layout := plain_arrays.layout_of(array)):
            return plain_arrays.restore, (PickleBuffer(array), layout)
        if np.asarray(array).nbytes < SMALL or (cls is np.ndarray and _goes_out_of_band(array)):
            return NotImplemented
    array = np.asarray(array)  # A subclass may have changed any method.
    if array.dtype.hasobject or not array.itemsize:
        return NotImplemented
    order = "F" if array.flags.fnc else "C"
    data = array.ravel(order).view(np.uint8).data
    heap = buffers.state(HeapWriter)
    return _restore_array, (
        cls,
        array.shape,
        array.dtype,
        order,
        heap,
        heap.append(data),
        len(data),
    )


def _goes_out_of_band(array: Any) -> bool:
    axes = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    try:
        return memoryview(array.transpose(axes)).c_contiguous
    except (ValueError, BufferError):  # The buffer protocol has no format for this dtype.
        return False


def _restore_array(
    cls: Any, shape: tuple[int, ...], dtype: Any, order: Any, heap: Heap, start: int, size: int
) -> Any:
    memory: Any = heap.in_place(start, size)
    if memory is None:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        address = address_of(memory)
        padding = -address % ALIGNMENT
        heap.copy(start, size, address + padding)
        memory = memory[padding : padding + size]
    # As in numpy's own unpickling, a subclass's `__new__` is passed over.
    return np.ndarray.__new__(cls, shape, dtype, memory, order=order)


def _reduce_masked(array: Any, buffers: Buffers) -> Any:
    if array.dtype.hasobject or not array.ndim:
        return NotImplemented
    data, mask = array.data, np.ma.getmask(array)
    keep_writable(data, buffers)
    if mask is np.ma.nomask:
        mask = None
    else:
        keep_writable(mask := mask.view(), buffers)  # A new object, which the pickler has not met.
    return _restore_masked, (type(array), data, mask, array._fill_value)


def _restore_masked(cls: Any, data: Any, mask: Any, fill_value: Any) -> Any:
    if mask is None:  # numpy's own pickling gives a full mask, and programs assign into it.
        mask = np.ma.make_mask_none(data.shape, data.dtype)
    array = cls.__new__(cls, data, mask=mask, dtype=data.dtype)
    if fill_value is not None:
        array.fill_value = fill_value
    return array
