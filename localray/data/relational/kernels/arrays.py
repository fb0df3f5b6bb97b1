"""Arrow columns as the NumPy arrays that the kernels work on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from localray.data import blocks, columns
from localray.data.blocks import Block

Column: TypeAlias = pa.ChunkedArray
Indices: TypeAlias = NDArray[Any]


def with_columns(block: Block, names: Iterable[str]) -> Block:
    """A step that got no rows gives a block without columns, which may stand for any."""
    names = list(dict.fromkeys(names))
    if blocks.is_blank(block):
        return pa.table({name: pa.nulls(0) for name in names})
    blocks.require(names, block.column_names)
    return block


def take(column: Column, indices: Indices | pa.Array) -> Column:
    return blocks.take(pa.table([column], [""]), indices)[0]


def whole(column: Column) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def is_scalar(column: Column) -> bool:
    """Whether Arrow can hash and compare the values."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return columns.is_native(column) and not pa.types.is_nested(getattr(kind, "storage_type", kind))


def comparable(column: Column) -> Column:
    """A scalar column in a form in which equal values have equal bits."""
    column = columns.plain(column)
    if isinstance(column.type, pa.BaseExtensionType):
        column = pa.chunked_array([c.storage for c in column.chunks], column.type.storage_type)
    if not pa.types.is_floating(column.type):
        return column
    with np.errstate(invalid="ignore"):
        floats = column.to_numpy().astype(np.float64, copy=False) + 0.0  # -0.0 becomes 0.0.
    floats[np.isnan(floats)] = np.nan
    return pa.chunked_array([pa.array(floats, mask=nulls(column))])


def integers(column: Column) -> Indices | None:
    """The integers, times or booleans of a column as int64 or uint64. A null is 0."""
    kind = column.type
    if pa.types.is_temporal(kind) and kind.bit_width <= 64:
        column = column.cast(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif pa.types.is_boolean(kind):
        column = column.cast(pa.int8())
    elif not pa.types.is_integer(kind):
        return None
    values: Indices = (column.fill_null(0) if column.null_count else column).to_numpy()
    return values if kind == pa.uint64() else values.astype(np.int64, copy=False)


def nulls(column: Column) -> NDArray[np.bool_] | None:
    """Where a column is null, or None if it is nowhere."""
    if not columns.is_native(column):
        return np.array([value is None for value in columns.to_values(column)], bool)
    return np.asarray(column.is_null().to_numpy()) if column.null_count else None


def stable_order(codes: Indices, count: int) -> Indices:
    """The order of integers from 0 up to `count`, with equal ones as they came."""
    if count <= 2**16:  # NumPy sorts these types by radix.
        return np.argsort(codes.astype(np.uint8 if count <= 2**8 else np.uint16), kind="stable")
    # NumPy sorts values many times faster than it finds their order, so the row goes in the value.
    row_bits = len(codes).bit_length()
    assert (count - 1).bit_length() + row_bits <= 64
    packed = codes.astype(np.uint64)
    packed <<= np.uint64(row_bits)
    packed |= np.arange(len(codes), dtype=np.uint64)
    packed.sort()
    packed &= np.uint64(2**row_bits - 1)
    return packed.view(np.int64)


def offsets(sizes: Indices) -> Indices:
    """Where each of these runs starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
