"""Joins a stream of blocks with one indexed table. A null key matches nothing, not even a null."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localray.data import blocks, columns
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.relational.kernels import arrays
from localray.data.relational.kernels.arrays import Column, Indices
from localray.data.relational.kernels.groups import Groups

Side = Literal[0, 1]
LEFT: Side = 0
RIGHT: Side = 1

JOIN_TYPES = (
    "inner",
    "left_outer",
    "right_outer",
    "full_outer",
    "left_semi",
    "right_semi",
    "left_anti",
    "right_anti",
)
_MOST_SLOTS = 2**23  # Of an index of integers, unless it has more than a quarter as many keys.


def other(side: Side) -> Side:
    return RIGHT if side == LEFT else LEFT


class Source(NamedTuple):
    """Where a column of the result comes from."""

    side: Side
    name: str


@dataclass(frozen=True)
class JoinSpec:
    kind: str
    keys: tuple[tuple[str, ...], tuple[str, ...]]  # Of the left side and of the right.
    suffixes: tuple[str | None, str | None]
    equal: tuple[tuple[str, str], ...] = ()  # Further pairs that must agree, from either side.

    @property
    def only_side(self) -> Side | None:
        """The side whose rows a semi or anti join selects."""
        if self.kind.endswith(("inner", "outer")):
            return None
        return LEFT if self.kind.startswith("left") else RIGHT

    def keeps_unmatched(self, side: Side) -> bool:
        name = ("left", "right")[side]
        return self.kind in ("full_outer", f"{name}_outer", f"{name}_anti")

    def can_copy(self, side: Side) -> bool:
        """Whether several tasks may each join all of this side with a part of the other."""
        return not self.keeps_unmatched(side) and self.only_side != side

    def keys_among(self, side: Side, names: Sequence[str]) -> list[str]:
        """All key columns of a side that has these columns."""
        keys = list(self.keys[side])
        for pair in self.equal:
            if len(own := [name for name in pair if name in names]) != 1 and names:
                raise ValueError(
                    f"The condition col({pair[0]!r}) == col({pair[1]!r}) must compare a column "
                    "that only the left dataset has with one that only the right has, but the "
                    f"{('left', 'right')[side]} has {own or 'neither'}."
                )
            keys.append((own or pair)[0])
        return keys

    def layout(self, left: Sequence[str], right: Sequence[str]) -> dict[str, Source]:
        """The columns of the result. The keys appear once."""
        names = [list(left), list(right)]
        if self.only_side is not None:
            return {name: Source(self.only_side, name) for name in names[self.only_side]}
        keyed = RIGHT if self.kind == "right_outer" else LEFT
        names[1 - keyed] = [name for name in names[1 - keyed] if name not in self.keys[1 - keyed]]
        shared = [name for name in names[LEFT] if name in names[RIGHT]]
        if shared and self.suffixes == (None, None):
            raise ValueError(
                f"Left and right columns suffixes cannot be both None (overlapping columns: "
                f"{shared}). Give left_suffix or right_suffix, or drop the columns from one side."
            )
        layout: dict[str, Source] = {}
        for side in (LEFT, RIGHT):
            for name in names[side]:
                stays = name not in shared or (side == keyed and name in self.keys[side])
                new_name = name if stays else name + (self.suffixes[side] or "")
                if new_name in layout:
                    raise ValueError(
                        f"The join would have two columns {new_name!r}. Give left_suffix and "
                        "right_suffix that tell them apart."
                    )
                layout[new_name] = Source(side, name)
        return layout

    def check_types(self, left: pa.Schema, right: pa.Schema) -> None:
        """Keys of different kinds might never meet in a task, and then would match nothing."""
        if left.names and right.names:
            pairs = self.keys_among(LEFT, left.names), self.keys_among(RIGHT, right.names)
            for one, other in zip(*pairs, strict=True):
                _alike(blocks.empty(left)[one], blocks.empty(right)[other], (one, other))


@dataclass(frozen=True)
class Index:
    """One side of a join, ready for look-ups. It is three tables, so that tasks can share it."""

    rows: Block  # Those with equal keys are adjacent, and form a group.
    groups: Block  # Where each group starts among the rows, and its size.
    slots: Block  # For one key of integers that lie close: the group of each, from the least.

    @classmethod
    def of(cls, rows: Block, spec: JoinSpec, side: Side) -> Index:
        names = spec.keys_among(side, rows.column_names)
        rows = arrays.with_columns(rows, names)
        groups = Groups.of([rows[name] for name in names], len(rows))
        rows = blocks.take(rows, groups.order)
        starts = groups.offsets[:-1]
        index = cls(rows, pa.table({"start": starts, "size": groups.sizes}), pa.table({}))
        if len(names) > 1 or not pa.types.is_signed_integer(rows[names[0]].type):
            return index
        keys = index.keys(names)[0]
        numbers = np.flatnonzero(keys.is_valid().to_numpy())
        values = keys.drop_null().to_numpy().astype(np.int64)
        width = int(values.max()) - int(values.min()) + 1 if len(values) else 0
        if not 0 < width <= max(4 * len(values), min(_MOST_SLOTS, 64 * len(values))):
            return index
        slots = np.full(width + 1, -1, np.int32)  # The last is for all keys that are out of range.
        slots[values - values.min()] = numbers
        return replace(index, slots=pa.table({str(values.min()): slots}))

    def keys(self, names: Sequence[str]) -> list[Column]:
        """The keys of each group."""
        if len(self.groups) == len(self.rows):
            return [self.rows[name] for name in names]
        return [arrays.take(self.rows[name], self.groups["start"].to_numpy()) for name in names]

    def find(self, names: Sequence[str], keys: Block) -> Indices:
        """The group that each row of `keys` matches, or -1."""
        if self.slots.num_columns and pa.types.is_signed_integer(keys[0].type):
            slots, least = self.slots[0].to_numpy(), int(self.slots.column_names[0])
            values = arrays.integers(keys[0])
            assert values is not None
            # As unsigned numbers, those below the least are beyond the last slot too.
            places = np.minimum((values - least).view(np.uint64), np.uint64(len(slots) - 1))
            found: Indices = slots[places.view(np.int64)]
            if (nulls := arrays.nulls(keys[0])) is not None:
                found[nulls] = -1
            return found
        pairs = [
            _alike(own, theirs, both)
            for own, theirs, *both in zip(
                self.keys(names), keys.columns, names, keys.column_names, strict=True
            )
        ]
        if len(pairs) == 1:
            return _index_in(pairs[0][1], pairs[0][0])
        # Each pair of a number so far and the next key becomes one integer, which is hashed again.
        own_ids, ids = np.zeros(len(self.groups), np.int64), np.zeros(len(keys), np.int64)
        for own, theirs in pairs:
            own_column = _combined(own_ids, _index_in(own, own), len(own))
            column = _combined(ids, _index_in(theirs, own), len(own))
            own_ids, ids = _index_in(own_column, own_column), _index_in(column, own_column)
        return ids


def join(spec: JoinSpec, side: Side, index: Index, others: Iterable[Block]) -> Iterator[Block]:
    """`index` holds `side`, and `others` are one or more blocks of the other side."""
    other_side = other(side)
    own_keys = spec.keys_among(side, index.rows.column_names)
    starts, sizes = (column.to_numpy() for column in index.groups.columns)
    was_matched = None if spec.can_copy(side) else np.zeros(len(sizes) + 1, bool)

    def paired(own: Block, other: Block) -> Block:
        return _assemble(spec, *((own, other) if side == LEFT else (other, own)))

    block = None
    for block in others:
        keys = spec.keys_among(other_side, block.column_names)
        block = arrays.with_columns(block, keys)
        found = index.find(own_keys, block.select(keys))
        if was_matched is not None:
            was_matched[found] = True
        if spec.only_side == other_side:
            yield blocks.filter(block, pa.array((found < 0) == spec.keeps_unmatched(other_side)))
        elif spec.only_side is None:
            if not spec.keeps_unmatched(other_side) and found.min(initial=0) < 0:
                matched = np.flatnonzero(found >= 0)
                block, found = blocks.take(block, matched), found[matched]
            if len(sizes) == len(index.rows):
                yield paired(blocks.take(index.rows, _or_null(found)), block)
                continue
            row_size = block.nbytes / max(1, len(block)) + index.rows.nbytes / len(index.rows) + 16
            for rows, own_rows in _pairs(found, starts, sizes, int(BLOCK_SIZE / row_size) + 1):
                yield paired(blocks.take(index.rows, _or_null(own_rows)), blocks.take(block, rows))
    if was_matched is not None and block is not None:
        is_wanted = np.repeat(was_matched[:-1], sizes) != spec.keeps_unmatched(side)
        own = blocks.filter(index.rows, pa.array(is_wanted))
        if spec.only_side is None:
            own = paired(own, blocks.take(block.slice(0, 0), pa.nulls(len(own), pa.int64())))
        yield own


def _pairs(
    found: Indices, starts: Indices, sizes: Indices, most: int
) -> Iterator[tuple[Indices, Indices]]:
    """The rows of both sides that go together, in about `most` pairs at a time. -1 is no row."""
    starts, sizes = np.where(found < 0, -1, starts[found]), np.where(found < 0, 1, sizes[found])
    ends = arrays.offsets(sizes)
    cuts = np.unique(np.searchsorted(ends[:-1], np.arange(0, ends[-1], most)))
    for first, stop in pairwise([0, *cuts[1:], len(found)]):
        rows = np.repeat(np.arange(first, stop), sizes[first:stop])
        yield rows, starts[rows] + np.arange(ends[first], ends[stop]) - ends[rows]


def _assemble(spec: JoinSpec, left: Block, right: Block) -> Block:
    layout = spec.layout(left.column_names, right.column_names)
    result = pa.table(
        [(left, right)[side][name] for side, name in layout.values()],
        schema=pa.schema(
            (left, right)[side].field(name).with_name(new_name).with_nullable(True)
            for new_name, (side, name) in layout.items()
        ),
    )
    if spec.kind == "full_outer":
        for name, other in zip(*spec.keys, strict=True):
            key = _coalesced(left[name], right[other])
            result = result.set_column(result.schema.get_field_index(name), name, key)
    return result


def _coalesced(left: Column, right: Column) -> Column:
    if not left.null_count:
        return left
    right = columns.in_zone_of(right, left)
    both = blocks.concatenate([pa.table([left], [""]), pa.table([right], [""])])[0]
    return arrays.take(both, np.arange(len(left)) + len(left) * left.is_null().to_numpy())


def _alike(one: Column, other: Column, names: Sequence[str]) -> tuple[Column, Column]:
    """Two key columns in one type."""
    kinds = one.type, other.type
    if arrays.is_scalar(one) and arrays.is_scalar(other):
        one, other = arrays.comparable(one), columns.in_zone_of(arrays.comparable(other), one)
        schemas = [pa.schema({"": one.type}), pa.schema({"": other.type})]
        try:
            kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
            kind = pa.int8() if kind == pa.null() else kind
            return one.cast(kind), other.cast(kind)
        except pa.ArrowException:
            pass
    raise TypeError(
        f"Cannot join {names[0]!r}, which holds {kinds[0]}, with {names[1]!r}, which holds "
        f"{kinds[1]}. Cast both to one type of numbers, text or times with with_column()."
    )


def _index_in(values: Column, candidates: Column) -> Indices:
    found = pc.index_in(values, value_set=arrays.whole(candidates), skip_nulls=True)
    return np.asarray(found.fill_null(-1).to_numpy())


def _combined(ids: Indices, codes: Indices, width: int) -> Column:
    numbers = ids.astype(np.int64) * width + codes
    return pa.chunked_array([pa.array(numbers, mask=(ids < 0) | (codes < 0))])


def _or_null(rows: Indices) -> Any:
    return pa.array(rows, mask=rows < 0) if rows.min(initial=0) < 0 else rows
