"""What an expression does to Arrow's values, where that is more than one call of Arrow's.

A value is a chunked array, an array or a scalar. The operators also take `pyarrow.compute`
expressions, whose types are not known, and leave those to Arrow.
"""

from __future__ import annotations

import decimal
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localray.data import columns

Value: TypeAlias = Any

_EXACT_DIGITS = 15  # An integer of this many digits is exact as a float64.


def binary(function: str, left: Value, right: Value) -> Value:
    """Arrow's `function` of two operands, once their types agree."""
    if isinstance(left, pc.Expression):
        return getattr(pc, function)(left, right)
    left, right = _like(left, right), columns.in_zone_of(_like(right, left), left)
    if function == "add" and _is_text(left.type) and _is_text(right.type):
        kind = left.type if left.type == right.type else pa.large_string()
        return pc.binary_join_element_wise(left.cast(kind), right.cast(kind), pa.scalar("", kind))
    if pa.types.is_decimal128(left.type) and pa.types.is_decimal128(right.type):
        try:
            return getattr(pc, function)(left, right)
        except pa.ArrowInvalid:  # The result's type would have too many digits.
            left = left.cast(pa.decimal256(left.type.precision, left.type.scale))
    return getattr(pc, function)(left, right)


def floor_divide(left: Value, right: Value) -> Value:
    return pc.floor(binary("divide", left, right))


def modulo(left: Value, right: Value) -> Value:
    """As in Ray, the remainder of integers is a float with the sign of the dividend."""
    quotient = binary("divide", left, right)
    if not pa.types.is_integer(quotient.type):
        return binary("subtract", left, binary("multiply", pc.floor(quotient), right))
    remainder = binary("subtract", left, binary("multiply", quotient, right))
    return remainder.cast(pa.float64(), safe=False)


def is_in(value: Value, candidates: Value) -> Value:
    """`candidates` is an array. A null matches a null among them."""
    if not isinstance(value, pc.Expression):
        if _is_text(candidates.type) and pa.types.is_temporal(value.type):
            candidates = candidates.cast(value.type)
        elif pa.types.is_null(value.type):
            value = value.cast(candidates.type)
        elif pa.types.is_null(candidates.type):
            candidates = candidates.cast(value.type)
        candidates = columns.in_zone_of(candidates, value)
    return pc.is_in(value, value_set=candidates)


def logical(function: str, *operands: Value) -> Value:
    """A column that holds only nulls has no type, and counts as unknown."""
    known = [
        operand.cast(pa.bool_()) if getattr(operand, "type", None) == pa.null() else operand
        for operand in operands
    ]
    return getattr(pc, function)(*known)


def cast(value: Value, target: pa.DataType, safe: bool) -> Value:
    if target == pa.float64() and not isinstance(value, pc.Expression):
        value = _decimals_as_floats(value)
    return value.cast(target, safe=safe)


def on_text(function: str, value: Value, *args: Any, **options: Any) -> Value:
    if getattr(value, "type", None) == pa.null():
        value = value.cast(pa.string())
    return getattr(pc, function)(value, *args, **options)


def list_get(lists: Value, index: int) -> Value:
    if index >= 0:
        return pc.list_element(lists, index)

    def from_the_end(chunk: pa.Array) -> pa.Array:
        lengths = _lengths(chunk)
        is_null = chunk.is_null().to_numpy(zero_copy_only=False)
        if (lengths[~is_null] < -index).any():
            raise IndexError(f"The index {index} is out of bounds for a list.")
        return chunk.flatten().take(pa.array(np.cumsum(lengths) + index, mask=is_null))

    return _by_chunk(from_the_end, lists)


def list_sort(lists: Value, order: str, null_placement: str) -> Value:
    def sort(chunk: pa.Array) -> pa.Array:
        lengths, values = _lengths(chunk), chunk.flatten()
        is_null = values.is_null()
        keys = {
            "row": np.repeat(np.arange(len(chunk)), lengths),
            "is_null": is_null,
            "value": columns.plain(pa.chunked_array([values])),
        }
        nulls = "ascending" if null_placement == "at_end" else "descending"
        by = [("row", "ascending"), ("is_null", nulls), ("value", order)]
        return _lists(values.take(pc.sort_indices(pa.table(keys), by)), lengths, chunk)

    return _by_chunk(sort, lists)


def list_flatten(lists: Value) -> Value:
    def flatten(chunk: pa.Array) -> pa.Array:
        inner = chunk.flatten()
        ends = np.concatenate([[0], np.cumsum(_lengths(inner))])[np.cumsum(_lengths(chunk))]
        return _lists(inner.flatten(), np.diff(ends, prepend=0), chunk)

    return _by_chunk(flatten, lists)


def _like(value: Value, other: Value) -> Value:
    """`value` in a type that Arrow can combine with `other`."""
    kind = other.type
    if pa.types.is_null(value.type):
        return value.cast(kind)
    if pa.types.is_floating(kind):
        return _decimals_as_floats(value)
    if not isinstance(value, pa.Scalar) or not value.is_valid:
        return value
    if _is_text(value.type) and pa.types.is_temporal(kind):
        return value.cast(kind)
    if pa.types.is_integer(value.type):
        if pa.types.is_decimal(kind):  # Arrow would make room for all 19 digits of an int64.
            return pa.scalar(decimal.Decimal(value.as_py()))
        if kind == pa.uint64() and value.as_py() >= 0:
            return value.cast(kind)
    return value


def _decimals_as_floats(value: Value) -> Value:
    """Short decimals fit their low word, and one division is several times faster than a cast."""
    kind = value.type
    if (
        isinstance(value, pa.Scalar)
        or not pa.types.is_decimal128(kind)
        or not 0 <= kind.scale <= kind.precision <= _EXACT_DIGITS
    ):
        return value

    def divide(chunk: pa.Array) -> pa.Array:
        validity, words = chunk.buffers()
        low = np.frombuffer(words, np.int64, 2 * (chunk.offset + len(chunk)))[::2]
        floats = pa.py_buffer(low / 10.0**kind.scale)
        return pa.Array.from_buffers(
            pa.float64(), len(chunk), [validity, floats], chunk.null_count, chunk.offset
        )

    return _by_chunk(lambda chunk: divide(_at_start(chunk)), value) if len(value) else value


def _at_start(chunk: pa.Array) -> pa.Array:
    return pa.concat_arrays([chunk]) if chunk.offset else chunk


def _by_chunk(function: Callable[[pa.Array], pa.Array], value: Value) -> Value:
    if isinstance(value, pa.Scalar):
        return function(pa.repeat(value, 1))[0]
    if isinstance(value, pa.Array):
        return function(value)
    return pa.chunked_array(map(function, value.chunks or [pa.array([], value.type)]))


def _lengths(lists: pa.Array) -> Any:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _lists(values: pa.Array, lengths: Any, like: pa.Array) -> pa.Array:
    kind = pa.LargeListArray if pa.types.is_large_list(like.type) else pa.ListArray
    return kind.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values, mask=like.is_null())


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))
