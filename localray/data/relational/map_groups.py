"""Calls a user's function once for each group.

A partition is converted to the batch format once, and its results are converted together. So a
small group costs little more than the call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from localray.data import blocks, columns
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.compute import Compute
from localray.data.flow import Flow, Run, Transform, Work
from localray.data.plan import Unary
from localray.data.relational import shuffle
from localray.data.relational.kernels import arrays, ordering
from localray.data.relational.kernels.groups import Groups
from localray.data.user_code import UserCode

_TASKS_PER_CPU = 4  # The function may be slow however few the rows are, as when it fits a model.
_RESULTS_AT_ONCE = 2048
_VALUES_AT_ONCE = BLOCK_SIZE // 8


@dataclass(frozen=True, eq=False)
class MapGroups(Unary):
    keys: tuple[str, ...]
    partitions: int | None
    code: UserCode
    compute: Compute
    batch_format: str | None
    writable: bool

    def __str__(self) -> str:
        return f"MapGroups({self.code.name}{' by ' if self.keys else ''}{', '.join(self.keys)})"

    def size_bytes(self) -> int | None:
        return None

    def lower(self) -> Flow:
        flow = self.input.lower()

        def work(run: Run) -> Iterator[Work]:
            wanted = self.partitions or _TASKS_PER_CPU * run.cpus
            count = max(wanted, shuffle.bucket_count(self.input.size_bytes())) if self.keys else 1
            spans = run.collect(flow.then(shuffle.by_hash(self.keys, count)), in_store=True)
            buckets = shuffle.Buckets(spans, count)
            wanted = max(wanted, shuffle.partition_count(run, buckets.nbytes))
            partitions = [
                buckets.partition(*each) for each in shuffle.balanced(buckets.sizes, wanted)
            ]
            make = partial(shuffle.as_one_block, buckets.schema)
            return (Work(make, each) for each in shuffle.localize(run, partitions))

        apply = partial(_map_groups, self.keys, self.batch_format, self.writable)
        call = Transform(str(self), apply, self.compute, code=self.code)
        return Flow("Group", work, inputs=(flow,)).then(call)


def _map_groups(
    keys: tuple[str, ...],
    batch_format: str | None,
    writable: bool,
    function: Callable[[Any], Any],
    stream: Iterable[Block],
) -> Iterator[Block]:
    for block in filter(len, stream):
        for rows, offsets in _in_groups(block, keys):
            held: list[Any] = []
            values = first = 0  # `first` is the row at which the groups of the held results begin.
            groups = _batches(rows, pairwise(offsets), batch_format, writable)
            for group, (start, stop) in zip(groups, pairwise(offsets), strict=True):
                result = function(group)
                for batch in result if isinstance(result, Iterator) else [result]:
                    first = first if held else start
                    held.append(batch := _kept(batch, rows, start, stop))
                    values += _count_values(batch)
                    if len(held) >= _RESULTS_AT_ONCE or values >= _VALUES_AT_ONCE:
                        yield from _to_blocks(held, rows[first:stop])
                        held, values = [], 0
            yield from _to_blocks(held, rows[first:])


def _in_groups(block: Block, keys: tuple[str, ...]) -> Iterator[tuple[Block, list[int]]]:
    """Runs of whole groups, each with the offsets of its groups."""
    groups = Groups.of([block[key] for key in keys], len(block))
    # A null turns integers into floats, which must not reach the groups that have none. So groups
    # are converted together only if they have nulls in the same columns.
    gaps = [
        pa.chunked_array([groups.where(column.is_null().to_numpy()).sizes > 0])
        for column in block.columns
        if columns.has_gaps(column)
    ]
    alike = Groups.of(gaps, groups.count)
    sortable = [arrays.take(block[k], groups.members) for k in keys if arrays.is_scalar(block[k])]
    by = pa.table([alike.ids.copy(), *sortable], ["", *map(str, range(len(sortable)))])
    ranks = np.argsort(ordering.order(by, [False] * by.num_columns))
    groups = Groups(ranks[groups.ids], groups.count)
    if groups.count > 1:
        block = blocks.take(block, groups.order)
    for first, stop in pairwise(alike.offsets):
        offsets = groups.offsets[first : stop + 1]
        rows = block.slice(offsets[0], offsets[-1] - offsets[0])
        yield rows, (offsets - offsets[0]).tolist()


def _batches(
    block: Block, bounds: Iterable[tuple[int, int]], batch_format: str | None, writable: bool
) -> Iterator[Any]:
    if batch_format in ("pyarrow", None):
        yield from (block.slice(start, stop - start) for start, stop in bounds)
    elif batch_format == "numpy":
        whole = blocks.to_batch(block, "numpy", writable=writable).items()
        yield from ({name: array[start:stop] for name, array in whole} for start, stop in bounds)
    else:
        frame = blocks.to_frame(block)
        # Before pandas 3, assigning to a column of a plain slice gives a warning.
        yield from (frame.iloc[start:stop].reset_index(drop=True) for start, stop in bounds)


def _kept(batch: Any, rows: Block, start: int, stop: int) -> Any:
    """A copy that the function cannot change later. What cannot join others becomes a block."""
    if blocks.is_frame(batch) and batch.index.names == [None] and batch.index.dtype.kind == "i":
        return batch.copy()
    if type(batch) is dict and batch:
        copy = {name: _kept_column(values) for name, values in batch.items()}
        lengths = {-1 if values is None else len(values) for values in copy.values()}
        if len(lengths) == 1 and -1 not in lengths:
            return copy
    return batch if type(batch) is pa.Table else blocks.from_batch(batch, rows[start:stop])


def _kept_column(values: Any) -> Any:
    if type(values) is list:
        return values.copy()
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.ndim:
        return None if np.ma.isMaskedArray(values) else np.array(values)
    return None


def _count_values(batch: Any) -> int:
    if type(batch) is dict:
        return sum(getattr(values, "size", len(values)) for values in batch.values())
    rows, width = batch.shape
    return int(rows * width)


def _form(batch: Any) -> object:
    """Results with the same form can be joined without changing any value."""
    if type(batch) is dict:
        return dict, [
            (name, list if type(values) is list else (values.dtype.str, values.shape[1:]))
            for name, values in batch.items()
        ]
    if blocks.is_frame(batch):
        return "frame", batch.columns.tolist(), batch.dtypes.tolist()
    return None


def _to_blocks(batches: list[Any], given: Block) -> Iterator[Block]:
    for form, run in groupby(batches, _form):
        alike = list(run)
        if form is None:
            yield blocks.concatenate(alike).combine_chunks()
        elif type(alike[0]) is dict:
            joined = {name: _joined([batch[name] for batch in alike]) for name in alike[0]}
            yield blocks.from_batch(joined, given)
        else:
            import pandas as pd

            yield blocks.from_batch(pd.concat(alike, ignore_index=True), given)


def _joined(parts: list[Any]) -> Any:
    return list(chain.from_iterable(parts)) if type(parts[0]) is list else np.concatenate(parts)
