"""The order of rows by key columns. It is stable, and puts NaN and then null last either way."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localray.data import blocks
from localray.data.blocks import Block
from localray.data.relational.kernels import arrays
from localray.data.relational.kernels.arrays import Column, Indices


def order(keys: Block, descending: Sequence[bool]) -> Indices:
    """The rows of `keys`, all of whose columns count, from the first to the last."""
    if not len(keys):
        return np.zeros(0, np.int64)
    for name, column in zip(keys.column_names, keys.columns, strict=True):
        if not arrays.is_scalar(column):
            raise TypeError(
                f"Cannot sort by the column {name!r}, whose values are nested, or objects of "
                "several types. Add a column of numbers, text or times to sort by."
            )
    pairs = [
        (arrays.comparable(column), down)
        for column, down in zip(keys.columns, descending, strict=True)
        if column.null_count < len(column)
    ]
    ranks = [_ranks(column, down) for column, down in pairs]
    numbers = [each for each in ranks if each is not None]
    if len(numbers) == len(pairs):
        return _order_of_ranks(numbers, len(keys))
    table = pa.table({str(index): column for index, (column, _) in enumerate(pairs)})
    by = [(str(i), "descending" if down else "ascending") for i, (_, down) in enumerate(pairs)]
    return np.asarray(pc.sort_indices(table, by)).view(np.int64)


def rows_before(keys: Block, splitters: Block, descending: Sequence[bool]) -> Indices:
    """For each splitter, how many rows of `keys` come before it. Both tables are in order.

    It sorts the splitters among a few evenly spaced rows, and then among the rows between those.
    So it needs no comparison of its own, which might disagree with `order`.
    """
    if not len(keys) or not len(splitters):
        return np.zeros(len(splitters), np.int64)

    def count_among(rows: Indices) -> Indices:
        both = blocks.concatenate([blocks.take(keys, rows), splitters])
        return np.flatnonzero(order(both, descending) >= len(rows)) - np.arange(len(splitters))

    stride = max(1, math.isqrt(len(keys) // len(splitters)))
    passed = count_among(np.arange(0, len(keys), stride))
    near = np.unique((passed * stride)[:, None] - np.arange(stride))
    near = near[(near >= 0) & (near < len(keys))]
    return np.asarray(np.append(near, len(keys))[count_among(near)])


def _ranks(column: Column, descending: bool) -> Indices | None:
    """Unsigned integers from 0 that have the order of the values, if there are such."""
    if column.null_count:
        return None
    if pa.types.is_floating(column.type):
        floats = column.to_numpy()
        if np.isnan(floats).any():
            return None
        bits = floats.view(np.int64)
        ranks = bits ^ ((bits >> 63) & (2**63 - 1))  # The bits of a negative float count down.
    elif (values := arrays.integers(column)) is not None:
        ranks = values
    else:
        return None
    return np.asarray(ranks.max() - ranks if descending else ranks - ranks.min()).view(np.uint64)


def _order_of_ranks(ranks: list[Indices], count: int) -> Indices:
    """Sorts by as many leading bits as fit beside a row number, and then the ties by all bits."""
    room = available = 64 - count.bit_length()
    prefix = np.zeros(count, np.uint64)
    is_exact = True
    for column in ranks:
        bits = int(column.max()).bit_length()
        used = min(bits, room)
        is_exact &= used == bits
        if used:
            prefix <<= np.uint64(used)
            prefix |= column >> np.uint64(bits - used)
        room -= used
    rows = arrays.stable_order(prefix, 2 ** (available - room))
    if not is_exact:
        ties = _unsettled(prefix[rows], ranks, rows)
        tied = rows[ties]
        rows[ties] = tied[np.lexsort([column[tied] for column in reversed(ranks)])]
    return rows


def _unsettled(prefixes: Indices, ranks: list[Indices], rows: Indices) -> Indices:
    """The places in runs of one prefix whose keys differ. Keys that only repeat are in order."""
    places = np.flatnonzero(prefixes[1:] == prefixes[:-1])
    one, following = rows[places], rows[places + 1]
    differs = np.any([column[one] != column[following] for column in ranks], axis=0)
    mixed = np.unique(prefixes[places[differs]])
    starts = np.searchsorted(prefixes, mixed)
    sizes = np.searchsorted(prefixes, mixed, "right") - starts
    return np.asarray(
        np.repeat(starts - arrays.offsets(sizes)[:-1], sizes) + np.arange(sizes.sum())
    )
