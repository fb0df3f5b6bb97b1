"""Numbers the rows of a table by their keys. Null is a key like any other, and so is NaN."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from localray.data import columns
from localray.data.relational.kernels import arrays
from localray.data.relational.kernels.arrays import Column, Indices

_SLOTS_PER_ROW = 8  # An array with a slot for each possible key beats hashing, up to this size.
_FEW_SLOTS = 2**12
_EARLY_ROWS = 4096  # A few large groups all have a row among so many.


class Groups:
    """`ids` has the number of each row's group, from 0 up to `count`."""

    def __init__(self, ids: Indices, count: int, *, all_have_rows: bool = False) -> None:
        self.ids = ids
        self.count = count
        self._all_have_rows = all_have_rows

    @classmethod
    def of(cls, keys: Sequence[Column], rows: int) -> Groups:
        """Every group has a row. Without keys there is exactly one group, even of no rows."""
        if not keys:
            groups = cls(np.broadcast_to(np.int64(0), rows), 1)
            groups.sizes = np.array([rows])
            return groups
        if not rows:
            return cls(np.zeros(0, np.int64), 0)
        ids, count = _codes(keys[0])
        for column in keys[1:]:
            codes, width = _codes(column)
            ids *= width
            ids += codes
            count *= width
            if count > _SLOTS_PER_ROW * rows:
                ids, count = _codes(pa.chunked_array([ids]))
        if count <= _FEW_SLOTS:
            sizes = np.bincount(ids, minlength=count)
        else:  # Only to find those that are used, with an eighth of the memory.
            sizes = np.zeros(count, bool)
            sizes[ids] = True
        if len(used := np.flatnonzero(sizes)) < count:
            renumbered = np.empty(count, np.int64)
            renumbered[used] = np.arange(len(used))
            ids = renumbered.take(ids)
        groups = cls(ids, len(used), all_have_rows=True)
        if count <= _FEW_SLOTS:
            groups.sizes = sizes[used]
        return groups

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.ids, minlength=self.count)

    @property
    def empty(self) -> NDArray[np.bool_] | None:
        """Which groups have no rows, or None if it is known that all have some."""
        return None if self._all_have_rows else self.sizes == 0

    @cached_property
    def order(self) -> Indices:
        """The rows of the first group, then those of the second, and so on."""
        return arrays.stable_order(self.ids, self.count)

    @cached_property
    def offsets(self) -> Indices:
        """Where each group starts in `order`."""
        return arrays.offsets(self.sizes)

    @cached_property
    def members(self) -> Indices:
        """One row of each group."""
        rows = np.full(self.count, -1)
        for stop in (min(len(self.ids), _EARLY_ROWS), len(self.ids)):
            rows[self.ids[:stop]] = np.arange(stop)
            if self.count <= stop and rows.min(initial=0) >= 0:
                break
        return rows

    def where(self, keep: NDArray[np.bool_]) -> Groups:
        """The same groups, for only these rows."""
        return Groups(self.ids[keep], self.count)

    def repeated(self, times: Indices) -> Groups:
        """The same groups, with each row so many times."""
        return Groups(np.repeat(self.ids, times), self.count)


def hashable(value: Any) -> Hashable:
    """Something that is equal for equal values, also if those are lists, arrays or dicts."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    if isinstance(value, Mapping):
        return frozenset((key, hashable(each)) for key, each in value.items())
    if isinstance(value, set):
        return frozenset(value)
    return np.nan if isinstance(value, float) and value != value else value


def _codes(column: Column) -> tuple[Indices, int]:
    """A number for each row, and one that is larger than all. Some may be unused."""
    if not arrays.is_scalar(column):
        seen: dict[Hashable, int] = {}
        codes = [seen.setdefault(hashable(each), len(seen)) for each in columns.to_values(column)]
        return np.array(codes, np.int64), len(seen)
    if columns.has_short_dictionaries(column):
        return _codes_of_categories(column)
    if (values := _as_integers(column)) is not None:
        least = values.min()
        if (width := int(values.max()) - int(least) + 1) <= _SLOTS_PER_ROW * len(values):
            dense = (values - least).view(np.int64)
            if (nulls := arrays.nulls(column)) is not None:
                dense[nulls] = width
            return dense, width + (nulls is not None)
    column = arrays.comparable(column)
    if pa.types.is_null(column.type):
        return np.zeros(len(column), np.int64), 1
    chunks = column.dictionary_encode("encode").chunks  # They share one dictionary.
    indices = [chunk.indices.to_numpy() for chunk in chunks]
    return np.concatenate(indices, dtype=np.int64), len(chunks[-1].dictionary)


def _as_integers(column: Column) -> Indices | None:
    """Flags and country codes, which all have one byte or all two, need no hashing either."""
    if column.type not in (pa.string(), pa.large_string()) or column.null_count:
        return arrays.integers(column)
    width = len(column[0].as_buffer())
    if width not in (1, 2):
        return None
    parts = []
    for chunk in filter(len, column.chunks):
        _, offsets, data = chunk.buffers()
        kind = np.int32 if column.type == pa.string() else np.int64
        bounds = np.frombuffer(offsets, kind, chunk.offset + len(chunk) + 1)[chunk.offset :]
        if (np.diff(bounds) != width).any():
            return None
        parts.append(np.frombuffer(data, f">u{width}", len(chunk), int(bounds[0])))
    return np.concatenate(parts, dtype=np.int64)


def _codes_of_categories(column: Column) -> tuple[Indices, int]:
    """Each chunk has a dictionary of its own, which may repeat a value or hold a null."""
    dictionaries = [chunk.dictionary for chunk in column.chunks]
    null = pa.nulls(min(1, column.null_count), column.type.value_type)
    codes, count = _codes(pa.chunked_array([*dictionaries, null]))
    starts = arrays.offsets(np.array([len(dictionary) for dictionary in dictionaries]))
    result, row = np.empty(len(column), np.int64), 0
    for chunk, start in zip(column.chunks, starts, strict=False):
        indices = chunk.indices
        if indices.null_count:
            indices = indices.cast(pa.int64()).fill_null(starts[-1] - start)
        # In the mode "raise", NumPy would fill a copy first.
        codes[start:].take(indices.to_numpy(), out=result[row : row + len(chunk)], mode="clip")
        row += len(chunk)
    return result, count
