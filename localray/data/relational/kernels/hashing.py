"""A hash of key columns that is the same in every process.

It depends on the values and not on their types, because blocks that were made apart may hold one
value as an int32, an int64, a float, a category or a pickle.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from localray.data import columns
from localray.data.relational.kernels import arrays
from localray.data.relational.kernels.arrays import Column, Indices

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio.
_HALF = np.uint64(32)
_NANOSECONDS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_LONGEST_BY_WORDS = 128  # Longer text is hashed a value at a time.
_BYTE_MASKS = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


def buckets_of(keys: Iterable[Column], count: int) -> Indices:
    """A number below `count` for each row. Rows with equal keys get the same one."""
    hashes: Any = np.uint64(0)
    for column in keys:
        hashes = _mix(_words(column) + hashes)
    hashes >>= _HALF
    hashes *= np.uint64(count)
    hashes >>= _HALF
    return np.asarray(hashes).view(np.int64)


def _mix(words: Indices) -> Indices:
    words = words * _MULTIPLIER
    words ^= words >> _HALF
    words *= _MULTIPLIER
    return words


def _words(column: Column) -> Indices:
    """64 bits for each value, and 0 for a null."""
    if not len(column) or pa.types.is_null(column.type):
        return np.zeros(len(column), np.uint64)
    if not arrays.is_scalar(column):
        return _words_of_objects(columns.to_values(column))
    column = arrays.comparable(column)
    kind = column.type
    if (values := arrays.integers(column)) is not None:
        unit = "day" if kind == pa.date32() else "ms" if kind == pa.date64() else None
        scale = _NANOSECONDS[unit or getattr(kind, "unit", "ns")]
        return values.view(np.uint64) * np.uint64(scale) if scale > 1 else values.view(np.uint64)
    if pa.types.is_decimal(kind):
        return _words_of_decimals(column)
    if pa.types.is_floating(column.type):
        return _words_of_floats(column.fill_null(0).to_numpy())
    text = column.cast(pa.large_binary()).fill_null(b"")
    return np.concatenate([_words_of_text(chunk) for chunk in text.chunks if len(chunk)])


def _words_of_decimals(column: Column) -> Indices:
    """Those of the nearest floats, or of the integers if those are too large for a float."""
    # Through text, the rounding does not depend on the scale.
    floats = column.cast(pa.string()).cast(pa.float64()).fill_null(0).to_numpy()
    words = _words_of_floats(floats)
    rows = np.flatnonzero((np.abs(floats) >= 2.0**53) & (np.abs(floats) <= 2.0**64))
    words[rows] = [int(value) % 2**64 for value in column.take(rows).to_pylist()]
    return words


def _words_of_floats(floats: Indices) -> Indices:
    """A whole number has the bits of its integer."""
    is_whole = (floats == np.floor(floats)) & (floats >= -(2.0**63)) & (floats < 2.0**64)
    words = floats.view(np.uint64).copy()
    whole = floats[is_whole]
    words[is_whole] = np.where(whole >= 2.0**63, whole - 2.0**64, whole).astype(np.int64)
    return words


def _words_of_text(text: pa.Array) -> Indices:
    """Takes the first eight bytes of every value, then the next eight of those that have more."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    padded = np.zeros(bounds[-1] - bounds[0] + 8, np.uint8)
    padded[:-8] = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
    word_at = np.ndarray(len(padded) - 7, np.uint64, padded.data, strides=(1,))
    starts, lengths = bounds[:-1] - bounds[0], np.diff(bounds)
    words: Indices = word_at[starts] & _BYTE_MASKS[np.minimum(lengths, 8)]
    rows, done = np.flatnonzero((lengths > 8) & (lengths <= _LONGEST_BY_WORDS)), 8
    while len(rows):
        left = lengths[rows] - done
        word = word_at[starts[rows] + done] & _BYTE_MASKS[np.minimum(left, 8)]
        words[rows] = _mix(words[rows]) + word
        rows, done = rows[left > 8], done + 8
    for row in np.flatnonzero(lengths > _LONGEST_BY_WORDS):
        words[row] = zlib.crc32(padded[starts[row] : starts[row] + lengths[row]].data)
    return words


def _words_of_objects(values: list[Any]) -> Indices:
    """Values of a type that Arrow has get the words that they have in a column of that type."""
    words = np.zeros(len(values), np.uint64)
    rows_by_type = defaultdict(list)
    for row, value in enumerate(values):
        rows_by_type[type(value)].append(row)
    for kind, rows in rows_by_type.items():
        alike = [values[row] for row in rows]
        if issubclass(kind, Mapping):
            words[rows] = _words_of_collections([value.values() for value in alike])
        elif issubclass(kind, list | tuple | set | frozenset | np.ndarray):
            words[rows] = _words_of_collections(alike)
        elif issubclass(kind, int):  # Only the low bits, since a large one fits no column.
            words[rows] = [value % 2**64 for value in alike]
        elif arrays.is_scalar(column := pa.chunked_array([columns.from_values(alike)])):
            words[rows] = _words(column)
    return words  # Other objects all get 0, because Python's hash differs between processes.


def _words_of_collections(collections: list[Any]) -> Indices:
    elements = _mix(_words_of_objects([element for each in collections for element in each]))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(elements)])
    return np.diff(sums[arrays.offsets(np.array([len(each) for each in collections]))])
