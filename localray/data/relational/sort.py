"""A sample sort. Each block is sorted, cut at common splitters, and merged with the others.

A splitter includes the place of the row that it was drawn from. So the sort is stable, and rows
with one frequent key are spread over partitions like any others.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from localray.data import blocks, columns, nodes
from localray.data.blocks import Block
from localray.data.expressions import Expr
from localray.data.flow import Flow, Piece, Run, Span, Transform, Work
from localray.data.plan import Node
from localray.data.relational import shuffle
from localray.data.relational.kernels import arrays, ordering
from localray.data.relational.kernels.arrays import Indices
from localray.data.task import current_task

_SAMPLES_PER_BLOCK = 64
_GOLDEN_RATIO = 0.6180339887
_ROWS_PER_BLOCK = 2**32  # More than any has. A row's place is its block times this, and its row.


class Order(NamedTuple):
    keys: tuple[str, ...]
    descending: tuple[bool, ...]

    def sort(self, block: Block, limit: int | None = None) -> Block:
        block = arrays.with_columns(block, self.keys)
        return blocks.take(block, ordering.order(block.select(self.keys), self.descending)[:limit])


class _Sample(NamedTuple):
    keys: Block
    rows: Indices
    schema: pa.Schema


@dataclass(frozen=True, eq=False)
class Sort(nodes.SameColumns):
    order: Order
    boundaries: tuple[Any, ...] = ()
    limit: int | None = None
    wanted: frozenset[str] | None = None

    def __str__(self) -> str:
        keys = (f"{key} descending" if down else key for key, down in zip(*self.order, strict=True))
        return f"Sort({', '.join(keys)}{'' if self.limit is None else f'; first {self.limit}'})"

    def num_rows(self) -> int | None:
        return self.input.num_rows() if self.limit is None else None

    def push_filter(self, predicate: Expr) -> Node | None:
        if self.limit is not None:
            return None
        return replace(self, input=nodes.Filter(self.input, predicate))

    def push_limit(self, rows: int) -> Node | None:
        return replace(self, limit=rows if self.limit is None else min(rows, self.limit))

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        wanted = None if wanted is None else wanted.union(self.order.keys)
        return replace(self, input=self.input.push_columns(wanted), wanted=wanted)

    def lower(self) -> Flow:
        sort_blocks = partial(_sort_blocks, self.order, self.limit, self.wanted)
        runs = self.input.lower().then(Transform("SortBlocks", sort_blocks))
        return Flow.chosen(str(self), partial(self._merging, runs), inputs=(runs,))

    def _merging(self, runs: Flow, run: Run) -> Flow:
        spans = run.collect(runs, in_store=True)
        schema = shuffle.best_schema(span.note.schema for span in spans)
        spans = [span for span in spans if span.rows]
        count = shuffle.partition_count(run, sum(span.nbytes for span in spans))
        if self.boundaries:
            partitions = _partitions(run, spans, *self._given_splitters())
        elif count > 1:
            partitions = _partitions(run, spans, self.order, _splitters(spans, self.order, count))
        else:
            partitions = [spans]
        merge = partial(_merge, self.order, self.limit, schema, bool(self.boundaries))
        works = [Work(merge, partition) for partition in shuffle.localize(run, partitions)]
        split = 1 if self.boundaries else shuffle.split_for(run, len(works), len(spans))
        return Flow(str(self), lambda run: works, split=split)

    def _given_splitters(self) -> tuple[Order, Block]:
        """A row that equals a boundary goes with the greater values."""
        descending = self.order.descending[0]
        values = sorted(self.boundaries, reverse=descending)
        places = np.full(len(values), 2**63 - 1 if descending else -1)
        return Order(self.order.keys[:1], (descending,)), _placed([pa.array(values)], places)


def _sort_blocks(
    order: Order, limit: int | None, wanted: frozenset[str] | None, stream: Iterable[Block]
) -> Iterator[Piece]:
    kept = (blocks.keep(arrays.with_columns(block, order.keys), wanted) for block in stream)
    for number, block in enumerate(shuffle.gathered(kept)):
        block = order.sort(block, limit)
        # If all blocks were sampled at the same ranks, their samples would come in clusters.
        shift = (current_task().index + number * _GOLDEN_RATIO) * _GOLDEN_RATIO % 1
        count = min(len(block), _SAMPLES_PER_BLOCK)
        rows = ((np.arange(count) + shift) * len(block) / max(count, 1)).astype(np.int64)
        keys = [columns.plain(arrays.take(block[key], rows)) for key in order.keys]
        yield Piece(block, _Sample(pa.table(keys, list(order.keys)), rows, block.schema))


def _splitters(spans: list[Span], order: Order, count: int) -> Block:
    samples = blocks.concatenate(
        _placed(span.note.keys.columns, index * _ROWS_PER_BLOCK + span.note.rows)
        for index, span in enumerate(spans)
    )
    sizes = [len(span.note.rows) for span in spans]
    weights = np.repeat(np.array([span.nbytes for span in spans]) / sizes, sizes)
    named = samples.select(range(len(order.keys))).rename_columns(order.keys)
    rows = ordering.order(named, order.descending)
    bytes_before = np.cumsum(weights[rows])
    chosen = np.searchsorted(bytes_before, bytes_before[-1] * np.arange(1, count) / count)
    return blocks.take(samples, rows[np.unique(chosen)])


def _partitions(
    run: Run, spans: list[Span], order: Order, splitters: Block
) -> list[shuffle.Partition]:
    works = [
        Work(partial(_locate, order, splitters, index), [span]) for index, span in enumerate(spans)
    ]
    offsets = [span.note for span in run.collect(Flow("Locate", lambda run: works))]
    return [
        [
            span.cut(cuts[number], cuts[number + 1])
            for span, cuts in zip(spans, offsets, strict=True)
            if cuts[number] < cuts[number + 1]
        ]
        for number in range(len(splitters) + 1)
    ]


def _locate(order: Order, splitters: Block, index: int, block: Block) -> Iterator[Piece]:
    places = np.arange(index * _ROWS_PER_BLOCK, index * _ROWS_PER_BLOCK + len(block))
    keys = _placed([block[key] for key in order.keys], places)
    cuts = ordering.rows_before(keys, splitters, [*order.descending, False])
    yield Piece(None, [0, *cuts.tolist(), len(block)])


def _merge(
    order: Order, limit: int | None, schema: pa.Schema, is_one_block: bool, *parts: Block
) -> Iterator[Block | Piece]:
    block = shuffle.joined(schema, parts)
    if len(parts) > 1:
        block = order.sort(block, limit)
    yield Piece(block) if is_one_block else block


def _placed(keys: list[Any], places: Indices) -> Block:
    return pa.table([*keys, places], [str(index) for index in range(len(keys) + 1)])
