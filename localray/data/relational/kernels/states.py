"""What is kept of a column for each group, so that the parts of a group can be merged later.

A state is a column with one value for each group. `summarize` makes it from a block's rows, and
`merge` makes it from the states of several blocks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localray.data import columns
from localray.data.relational.kernels import arrays
from localray.data.relational.kernels.arrays import Column, Indices
from localray.data.relational.kernels.groups import Groups

WIDE_INTEGER = pa.decimal256(76, 0)  # The type of a sum that might not fit in 64 bits.

_Kernel = Callable[[Groups, Column], pa.Array]


class State(NamedTuple):
    summarize: _Kernel
    merge: _Kernel


def known(groups: Groups, column: Column, *, nan_is_null: bool) -> tuple[Groups, Column]:
    """Only the rows that have a value."""
    missing = arrays.nulls(column)
    if nan_is_null and pa.types.is_floating(column.type):
        nans = [np.isnan(chunk.to_numpy(zero_copy_only=False)) for chunk in column.chunks]
        missing = np.concatenate(nans) if any(each.any() for each in nans) else None
    if missing is None:
        return groups, column
    return groups.where(~missing), arrays.take(column, np.flatnonzero(~missing))


def elements(groups: Groups, lists: Column) -> tuple[Groups, Column]:
    """A row for each element of each list. A column of other values is returned as it is."""
    if not columns.is_native(lists):
        rows = [
            value if isinstance(value, list | tuple | np.ndarray) else [value]
            for value in columns.to_values(lists)
        ]
        flat = pa.chunked_array([columns.from_values([each for row in rows for each in row])])
        return groups.repeated(np.array([len(row) for row in rows], np.int64)), flat
    if "list" not in str(lists.type).partition("<")[0]:
        return groups, lists
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    chunks = [chunk.flatten() for chunk in lists.chunks]
    return groups.repeated(lengths), pa.chunked_array(chunks, lists.type.value_type)


def floats(column: Column) -> Indices:
    if not any(test(column.type) for test in _NUMBERS):
        raise pa.ArrowNotImplementedError
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())


_NUMBERS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_null,
)


def _count(groups: Groups, column: Column) -> pa.Array:
    return pa.array(groups.sizes)


def _sum(groups: Groups, column: Column) -> pa.Array:
    kind = column.type
    if pa.types.is_floating(kind):
        if groups.count == 1:
            return pa.repeat(pc.sum(column.cast(pa.float64())), 1)
        sums, row = np.zeros(groups.count), 0
        with np.errstate(invalid="ignore", over="ignore"):
            for chunk in column.cast(pa.float64()).chunks:  # Joining them would take half as long.
                np.add.at(sums, groups.ids[row : (row := row + len(chunk))], chunk.to_numpy())
        return _for_each(groups, sums)
    if pa.types.is_duration(kind):
        return _sum(groups, column.cast(pa.int64())).cast(pa.int64()).cast(kind)
    if not pa.types.is_integer(kind) and not pa.types.is_boolean(kind):
        return _by_arrow("sum", groups, column)
    values = arrays.integers(column)
    assert values is not None
    bound = len(values) * max(int(values.max(initial=0)), -int(values.min(initial=0)))
    if bound >= 2**63:
        return _by_arrow("sum", groups, column.cast(WIDE_INTEGER))
    totals = np.zeros(groups.count, np.int64)
    if groups.count == 1:
        totals[0] = values.sum()
    else:
        np.add.at(totals, groups.ids, values.view(np.int64))
    return _for_each(groups, totals)


def _extreme(function: str, groups: Groups, column: Column) -> pa.Array:
    kind = column.type
    if groups.count < 2 or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        if pa.types.is_duration(kind):
            return _extreme(function, groups, column.cast(pa.int64())).cast(kind)
        return _by_arrow(function, groups, column)
    values = column.to_numpy()
    extremes = np.zeros(groups.count, values.dtype)
    extremes[groups.ids] = values
    (np.minimum if function == "min" else np.maximum).at(extremes, groups.ids, values)
    return _for_each(groups, extremes)


def _moments(groups: Groups, column: Column) -> pa.Array:
    return _pooled(groups, np.ones(len(column)), floats(column), 0.0)


def _merge_moments(groups: Groups, moments: Column) -> pa.Array:
    return _pooled(groups, *(field.to_numpy() for field in moments.flatten()))


def _pooled(groups: Groups, counts: Indices, means: Indices, squares: Any) -> pa.Array:
    """Deviations are taken from the mean, since a sum of plain squares would lose their digits."""

    def total(values: Indices) -> Indices:
        return np.bincount(groups.ids, values, groups.count).astype(np.float64, copy=False)

    with np.errstate(invalid="ignore", over="ignore"):
        count = total(counts)
        mean = total(counts * means) / np.maximum(count, 1)
        squares = total(squares + counts * (means - mean[groups.ids]) ** 2)
    return pa.StructArray.from_arrays([count, mean, squares], ["count", "mean", "squares"])


def _lists(groups: Groups, column: Column) -> pa.Array:
    ordered = column if groups.count == 1 else arrays.take(column, groups.order)
    if not columns.is_native(column):
        values = columns.to_values(ordered)
        return columns.pickled([values[start:stop] for start, stop in pairwise(groups.offsets)])
    return pa.ListArray.from_arrays(groups.offsets.astype(np.int32), arrays.whole(ordered))


def _distinct(groups: Groups, column: Column) -> pa.Array:
    keys = [column] if groups.count == 1 else [pa.chunked_array([groups.ids]), column]
    rows = Groups.of(keys, len(column)).members
    return _lists(Groups(groups.ids[rows], groups.count), arrays.take(column, rows))


def _of_elements(kernel: _Kernel, groups: Groups, lists: Column) -> pa.Array:
    return kernel(*elements(groups, lists))


def _of_known(kernel: _Kernel, groups: Groups, column: Column) -> pa.Array:
    return kernel(*known(groups, column, nan_is_null=False))


def _for_each(groups: Groups, values: Indices) -> pa.Array:
    """A group without rows has no value."""
    return pa.array(values, mask=groups.empty)


def _by_arrow(function: str, groups: Groups, column: Column) -> pa.Array:
    if pa.types.is_null(column.type):
        return pa.nulls(groups.count)
    if function == "sum" and pa.types.is_decimal128(column.type):
        column = pa.chunked_array(  # An older pyarrow gives the sum no more digits than one value.
            [chunk.view(pa.decimal128(38, column.type.scale)) for chunk in column.chunks],
            pa.decimal128(38, column.type.scale),
        )
    if groups.count == 1:
        return pa.repeat(getattr(pc, function)(column), 1)
    table = pa.table({"id": groups.ids, "value": column})
    found = table.group_by("id", use_threads=False).aggregate([("value", function)])
    rows = np.full(groups.count, -1)
    rows[found["id"].to_numpy()] = np.arange(len(found))
    return arrays.whole(found[f"value_{function}"].take(pa.array(rows, mask=rows < 0)))


_least, _greatest = partial(_extreme, "min"), partial(_extreme, "max")

STATES = {
    "count": State(_count, _sum),
    "sum": State(_sum, partial(_of_known, _sum)),
    "min": State(_least, partial(_of_known, _least)),
    "max": State(_greatest, partial(_of_known, _greatest)),
    "moments": State(_moments, _merge_moments),
    "list": State(_lists, partial(_of_elements, _lists)),
    "distinct": State(_distinct, partial(_of_elements, _distinct)),
}
