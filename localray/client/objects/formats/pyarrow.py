"""Stores Arrow data at its own size.

pyarrow pickles an array with the whole of each buffer that it was sliced from, and does so again
for every chunk that shares the buffer. Tables, batches and chunked arrays are pickled as their
arrays, so trimming arrays serves them all.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from localray.client.objects.formats.buffers import Buffers, Reducer

_NEGLIGIBLE = 512  # Unused bytes that are not worth a copy.
_VIEW_SIZE, _LONGEST_INLINE = 16, 12  # A string view holds a short string within itself.


class _ArrayData(NamedTuple):
    """An array as pyarrow pickles it. The children and the dictionary have this form too."""

    type: Any
    length: int
    null_count: int
    offset: int
    buffers: list[Any]
    children: list[Any]
    dictionary: Any


_restore_array = pa.nulls(0).__reduce__()[0]


def reducer_for(cls: Any) -> Reducer | None:
    if issubclass(cls, pa.Buffer):
        return _reduce_buffer
    is_array = issubclass(cls, pa.Array) and cls.__reduce__ is pa.Array.__reduce__
    return _reduce_array if is_array else None


def _reduce_buffer(buffer: Any, buffers: Buffers) -> Any:
    """Chunks may share a dictionary, or the text of their views, through different objects."""
    first = buffers.state(_buffers_met).setdefault((buffer.address, buffer.size), buffer)
    return NotImplemented if first is buffer else (_same, (first,))


def _buffers_met(buffers: Buffers) -> dict[tuple[int, int], Any]:
    return {}


def _same(buffer: Any) -> Any:
    return buffer


def _reduce_array(array: Any, buffers: Buffers) -> Any:
    if not getattr(array, "is_cpu", True):
        return NotImplemented
    return _restore_array, (tuple(_trimmed(array)),)


def _data_of(array: Any) -> _ArrayData:
    return _ArrayData(*pa.Array.__reduce__(array)[1][0])


def _trimmed(array: Any) -> _ArrayData:
    kind = array.type
    if array.get_total_buffer_size() <= _NEGLIGIBLE:
        return _data_of(array)
    if isinstance(kind, pa.BaseExtensionType):
        return _trimmed(array.storage)._replace(type=kind)
    if pa.types.is_dictionary(kind):
        # Entries that no row uses are part of the value: they are a column's categories.
        return _trimmed(array.indices)._replace(type=kind, dictionary=_data_of(array).dictionary)
    if pa.types.is_primitive(kind) and (data := _sliced_without_copy(array)):
        return data
    try:
        array = _compacted(array)
    except pa.ArrowException:
        pass  # pyarrow has no kernel for this type or size. The array is larger, but right.
    data = _data_of(array)
    children = [tuple(_trimmed(_restore_array(child))) for child in data.children]
    return data._replace(children=children)


def _sliced_without_copy(array: Any) -> _ArrayData | None:
    """For values of one width. None if the array starts in the middle of a byte."""
    start, length, nulls = array.offset, len(array), array.null_count
    validity, values = array.buffers()
    width = array.type.bit_width
    if start % 8 and (nulls or width % 8):
        return None

    def cut(buffer: Any, bits: int) -> Any:
        return buffer.slice(start * bits // 8, (length * bits + 7) // 8)

    kept = [cut(validity, 1) if nulls else None, cut(values, width)]
    return _ArrayData(array.type, length, nulls, 0, kept, [], None)


def _compacted(array: Any) -> Any:
    """A copy that holds only what the rows use, or the array itself if it holds little else."""
    kind = array.type
    name = str(kind).partition("<")[0]  # An older pyarrow has no predicates for the views.
    if name in ("string_view", "binary_view"):
        if _unused_bytes_of_views(array) <= _NEGLIGIBLE:
            return array
        rows = pa.concat_arrays([array])  # The casts would keep the rest of the validity bitmap.
        return rows.cast(pa.large_binary()).cast(pa.binary_view()).view(kind)
    if name in ("list_view", "large_list_view"):  # Their `nbytes` counts values that no row uses.
        return pa.concat_arrays([array])
    with suppress(pa.ArrowTypeError):  # An older pyarrow cannot measure a type that holds views.
        if array.get_total_buffer_size() - array.nbytes <= _NEGLIGIBLE:
            return array
    if name == "dense_union":  # Concatenation would keep its children whole.
        rows = pa.py_buffer(np.arange(len(array), dtype=np.int64))  # `pa.array` imports pandas.
        return array.take(pa.Array.from_buffers(pa.int64(), len(array), [None, rows]))
    return pa.concat_arrays([array])


def _unused_bytes_of_views(array: Any) -> int:
    _, views, *texts = array.buffers()
    fields = np.frombuffer(views, np.int32, 4 * len(array), _VIEW_SIZE * array.offset)
    lengths = fields[::4]
    used = _VIEW_SIZE * len(array) + int(lengths[lengths > _LONGEST_INLINE].sum())
    return int(views.size + sum(text.size for text in texts if text) - used)
