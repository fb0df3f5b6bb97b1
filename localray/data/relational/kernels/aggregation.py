"""Aggregates each block into one row of states for each group, and then merges those rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localray.data import aggregate, blocks, columns
from localray.data.aggregate import AggregateFn
from localray.data.blocks import Block
from localray.data.relational.kernels import arrays, ordering, states
from localray.data.relational.kernels.arrays import Column
from localray.data.relational.kernels.groups import Groups
from localray.data.relational.kernels.states import STATES

_Rows = Literal["all", "valid", "numbers"]  # "valid" leaves out nulls, and "numbers" NaN too.


class _Need(NamedTuple):
    """A state that an aggregation is computed from. Those that need the same one share it."""

    kind: str
    column: str | None
    rows: _Rows
    of_elements: bool = False


_ROW_COUNT = _Need("count", None, "all")
_KINDS_OF_NUMBERS: dict[type, tuple[str, ...]] = {
    aggregate.Sum: ("sum",),
    aggregate.Min: ("min",),
    aggregate.Max: ("max",),
    aggregate.AbsMax: ("min", "max"),
    aggregate.Mean: ("sum", "count"),
    aggregate.Std: ("moments",),
    aggregate.Quantile: ("list",),
}
_KINDS_OF_VALUES: dict[type, str] = {
    aggregate.Count: "count",
    aggregate.AsList: "list",
    aggregate.Unique: "distinct",
    aggregate.CountDistinct: "distinct",
}


class Aggregation:
    """A summary has the keys as its first columns, then the states, then users' accumulators."""

    def __init__(self, keys: Sequence[str], functions: Sequence[tuple[str, AggregateFn]]) -> None:
        self._keys = list(keys)
        self._functions = functions
        needs = (need for _, function in functions for need in _needs(function))
        self._needs = list(dict.fromkeys(needs))
        self._custom = [(name, function) for name, function in functions if not _needs(function)]

    @property
    def columns(self) -> list[str]:
        """Those that must be there. A user's aggregation may also read any other."""
        return [*self._keys, *(need.column for need in self._needs if need.column is not None)]

    @property
    def reads_any_column(self) -> bool:
        return bool(self._custom)

    def summarize(self, block: Block) -> Block:
        block = arrays.with_columns(block, self.columns)
        groups = Groups.of([block[key] for key in self._keys], len(block))
        keys = [columns.plain(arrays.take(block[key], groups.members)) for key in self._keys]
        inputs: dict[tuple[Any, ...], tuple[Groups, Column]] = {}
        summary = [*keys]
        for need in self._needs:
            if need[1:] not in inputs:
                inputs[need[1:]] = _input(need, groups, block)
            rows, column = inputs[need[1:]]
            try:
                summary.append(STATES[need.kind].summarize(rows, column))
            except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
                raise self._wrong_type(need, column) from None
        if self._custom:
            summary += self._accumulate(block, groups, keys)
        return pa.table(summary, [str(index) for index in range(len(summary))])

    def finish(self, summaries: Block) -> Block:
        """The results, from all the summaries of some groups."""
        remaining = iter(summaries.columns)
        keys = [next(remaining) for _ in self._keys]
        groups = Groups.of(keys, len(summaries))
        results = {
            name: arrays.take(key, groups.members)
            for name, key in zip(self._keys, keys, strict=True)
        }
        merged = {}
        for need, column in zip(self._needs, remaining, strict=False):
            try:
                merged[need] = STATES[need.kind].merge(groups, column)
            except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
                raise self._wrong_type(need, column) from None
        for name, function in self._functions:
            if not (needs := _needs(function)):
                results[name] = _merge_accumulators(function, groups, next(remaining))
                continue
            try:
                results[name] = _result(function, [merged[need] for need in needs])
            except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
                raise self._wrong_type(needs[0], merged[needs[0]]) from None
        return pa.table(results)

    def _accumulate(self, block: Block, groups: Groups, keys: list[Column]) -> Iterator[pa.Array]:
        ordered = blocks.take(block, groups.order) if keys else block
        parts = [ordered.slice(start, stop - start) for start, stop in pairwise(groups.offsets)]
        values = list(zip(*map(columns.to_values, keys), strict=True)) if keys else [()]
        for _, function in self._custom:
            started = (function.init(key[0] if len(key) == 1 else key) for key in values)
            # Each is in a tuple that is empty for no rows, since None is an accumulator too.
            yield columns.pickled(
                [
                    (function.accumulate_block(state, part),) if len(part) else ()
                    for state, part in zip(started, parts, strict=True)
                ]
            )

    def _wrong_type(self, need: _Need, column: Column) -> TypeError:
        name = next(name for name, function in self._functions if need in _needs(function))
        kind = column.type if columns.is_native(column) else "arrays or mixed Python objects"
        return TypeError(
            f"{name} cannot be computed, because the column {need.column!r} holds {kind}. "
            "Name the columns to aggregate, or cast this one."
        )


def _needs(function: Any) -> list[_Need]:
    """Empty for a user's class, which may have changed what a built-in one does."""
    if kind := _KINDS_OF_VALUES.get(type(function)):
        column, rows = function.get_target_column(), "valid" if function._ignore_nulls else "all"
        of_elements = getattr(function, "_encode_lists", False)
        return [_ROW_COUNT if column is None else _Need(kind, column, rows, of_elements)]  # type: ignore[arg-type]
    if not (kinds := _KINDS_OF_NUMBERS.get(type(function))):
        return []
    needs = [_Need(kind, function.get_target_column(), "numbers") for kind in kinds]
    if function._ignore_nulls:
        return needs
    return [*needs, needs[0]._replace(kind="count"), _ROW_COUNT]


def _input(need: _Need, groups: Groups, block: Block) -> tuple[Groups, Column]:
    if need.column is None:
        return groups, pa.chunked_array([], pa.null())
    column = columns.plain(block[need.column])
    if need.of_elements:
        groups, column = states.elements(groups, column)
    if need.rows == "all":
        return groups, column
    return states.known(groups, column, nan_is_null=need.rows == "numbers")


def _result(function: Any, merged: list[pa.Array]) -> pa.Array:
    result = merged[0]
    match type(function):
        case aggregate.Sum:
            result = _narrowed(result)
        case aggregate.AbsMax:
            result = _abs_max(result, merged[1])
        case aggregate.Mean:
            result = _mean(result, merged[1])
        case aggregate.Std:
            count, _, squares = (field.to_numpy() for field in result.flatten())
            divisor = np.where(count > function._ddof, count - function._ddof, np.nan)
            result = pa.array(np.sqrt(squares / divisor), mask=count == 0)
        case aggregate.Quantile:
            result = _quantile(result, function._q)
        case aggregate.CountDistinct:
            result = pa.array(_rows_of_lists(result)[0].sizes)
    if type(function) in _KINDS_OF_NUMBERS and not function._ignore_nulls:
        has_nulls = merged[-2].to_numpy() < merged[-1].to_numpy()
        result = result.take(pa.array(np.arange(len(result)), mask=has_nulls))
    return result


def _narrowed(sums: pa.Array) -> pa.Array:
    if sums.type != states.WIDE_INTEGER:
        return sums
    return columns.from_values(
        [None if total is None else int(total) for total in sums.to_pylist()]
    )


def _abs_max(least: pa.Array, greatest: pa.Array) -> pa.Array:
    if pa.types.is_null(least.type):
        return least
    if pa.types.is_signed_integer(least.type):  # The least int8 has no opposite among int8.
        least, greatest = least.cast(pa.int64()), greatest.cast(pa.int64())
    return pc.max_element_wise(pc.abs_checked(least), pc.abs_checked(greatest))


def _mean(sums: pa.Array, counts: pa.Array) -> pa.Array:
    if pa.types.is_decimal128(sums.type):
        return pc.divide(
            sums.cast(pa.decimal256(38, sums.type.scale)), pc.max_element_wise(counts, 1)
        )
    if pa.types.is_duration(sums.type):
        return pc.divide(sums, counts)
    return pc.divide(sums.cast(pa.float64(), safe=False), counts.cast(pa.float64()))


def _quantile(lists: pa.Array, q: float) -> pa.Array:
    groups, column = _rows_of_lists(lists)
    values = states.floats(column)
    if groups.count == 1:
        values = np.sort(values)
    else:
        by_value = ordering.order(pa.table({"": values}), [False])
        values = values[by_value[arrays.stable_order(groups.ids[by_value], groups.count)]]
    values = np.append(values, np.nan)  # What an empty last group reads.
    position = np.maximum(groups.sizes - 1, 0) * q
    below = values[groups.offsets[:-1] + np.floor(position).astype(np.int64)]
    above = values[groups.offsets[:-1] + np.ceil(position).astype(np.int64)]
    with np.errstate(invalid="ignore"):
        between = np.where(above == below, below, below + (above - below) * (position % 1))
    return pa.array(between, mask=groups.empty)


def _rows_of_lists(lists: pa.Array) -> tuple[Groups, Column]:
    return states.elements(Groups(np.arange(len(lists)), len(lists)), pa.chunked_array([lists]))


def _merge_accumulators(function: AggregateFn, groups: Groups, column: Column) -> pa.Array:
    wrapped = columns.to_values(arrays.take(column, groups.order))
    results = []
    for start, stop in pairwise(groups.offsets):
        parts = [state for each in wrapped[start:stop] for state in each] or [function.init(())]
        result = function.finalize(reduce(function.merge, parts))
        results.append(result.as_py() if isinstance(result, pa.Scalar) else result)
    return columns.from_values(results)
