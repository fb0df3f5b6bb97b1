"""Steps that deal the same rows into other blocks: repartition, random_shuffle and zip."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count, pairwise

import numpy as np
import pyarrow as pa

from localray.data import blocks, nodes
from localray.data.blocks import Block
from localray.data.compute import Compute
from localray.data.expressions import Expr
from localray.data.flow import Flow, Piece, Run, Span, Transform, Work, cut_spans
from localray.data.plan import Node
from localray.data.relational import shuffle
from localray.data.relational.shuffle import Partition
from localray.data.relational.sort import Order
from localray.data.seeds import Seeds
from localray.data.task import current_task


@dataclass(frozen=True, eq=False)
class _SameRows(nodes.SameColumns):
    def num_rows(self) -> int | None:
        return self.input.num_rows()

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        return replace(self, input=self.input.push_columns(wanted))


@dataclass(frozen=True, eq=False)
class Repartition(_SameRows):
    """Exactly `count` blocks of about equal length. If `mixes`, each has a part of every input."""

    count: int
    mixes: bool

    def __str__(self) -> str:
        return f"Repartition({self.count} blocks{', shuffled' if self.mixes else ''})"

    def num_blocks(self) -> int | None:
        return self.count

    def lower(self) -> Flow:
        flow = self.input.lower()

        def work(run: Run) -> Iterator[Work]:
            spans, schema = shuffle.stored(run, flow)
            if self.mixes:
                partitions = shuffle.localize(run, _dealt(spans, self.count))
            else:
                rows = sum(span.rows for span in spans)
                bounds = [rows * index // self.count for index in range(self.count + 1)]
                partitions = cut_spans(spans, bounds)
            return (Work(partial(shuffle.as_one_block, schema), each) for each in partitions)

        return Flow(str(self), work, inputs=(flow,))


@dataclass(frozen=True, eq=False)
class RepartitionByKeys(_SameRows):
    """Exactly `count` blocks, with all rows of a key in one."""

    count: int
    keys: tuple[str, ...]
    sorts: bool

    def __str__(self) -> str:
        return f"Repartition({self.count} blocks by {', '.join(self.keys)})"

    def num_blocks(self) -> int | None:
        return self.count

    def push_filter(self, predicate: Expr) -> Node | None:
        return replace(self, input=nodes.Filter(self.input, predicate))

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        return super().push_columns(None if wanted is None else wanted.union(self.keys))

    def lower(self) -> Flow:
        flow = self.input.lower().then(shuffle.by_hash(self.keys, self.count))

        def work(run: Run) -> Iterator[Work]:
            buckets = shuffle.Buckets(run.collect(flow, in_store=True), self.count)
            partitions = [buckets.partition(index, index + 1) for index in range(self.count)]
            make = partial(shuffle.as_one_block, buckets.schema)
            if self.sorts:
                order = Order(self.keys, (False,) * len(self.keys))
                make = partial(_sorted, order, buckets.schema)
            return (Work(make, each) for each in shuffle.localize(run, partitions))

        return Flow(str(self), work, inputs=(flow,))


@dataclass(frozen=True, eq=False)
class Rebatch(_SameRows):
    """Blocks of `rows` rows but for the last, made as the input streams."""

    rows: int

    def __str__(self) -> str:
        return f"Repartition({self.rows} rows in a block)"

    def push_limit(self, rows: int) -> Node | None:
        limited = self.input.push_limit(rows)
        return limited and replace(self, input=limited)

    def lower(self) -> Flow:
        flow = self.input.lower()
        make = partial(shuffle.as_one_block, pa.schema([]))

        def work(run: Run) -> Iterator[Work]:
            held: list[Span] = []
            missing, is_first = self.rows, True
            with contextlib.closing(run.stream(flow)) as spans:
                for span in spans:
                    while span.rows >= missing:
                        yield Work(make, [*held, span.cut(0, missing)])
                        span, held, is_first = span.cut(missing, span.rows), [], False
                        missing = self.rows
                    if span.rows or (is_first and not held):
                        held.append(span)
                        missing -= span.rows
            if held:
                yield Work(make, held)

        return Flow(str(self), work, inputs=(flow,))


@dataclass(frozen=True, eq=False)
class RandomShuffle(_SameRows):
    """Every order is equally likely: rows go to random partitions, and each of those is mixed."""

    seeds: Seeds
    compute: Compute | None

    def lower(self) -> Flow:
        flow = self.input.lower()
        return Flow.chosen(str(self), partial(self._shuffled, flow), inputs=(flow,))

    def _shuffled(self, flow: Flow, run: Run) -> Flow:
        # The driver draws the seed, because a task that is run again must mix as it did before.
        random = np.random.default_rng(self.seeds.draw())
        mix = Transform("Mix", partial(_mix_blocks, int(random.integers(2**63))))
        spans = run.collect(flow.then(mix), in_store=True)
        schema = shuffle.best_schema(span.note for span in spans)
        parts = shuffle.partition_count(run, sum(span.nbytes for span in spans))
        partitions: list[Partition] = [[] for _ in range(parts)]
        for span in spans:
            sizes = random.multinomial(span.rows, np.full(parts, 1 / parts)).tolist()
            for partition, size, stop in zip(partitions, sizes, accumulate(sizes), strict=True):
                if size:
                    partition.append(span.cut(stop - size, stop))
        works = [
            Work(partial(_mix, int(random.integers(2**63)), schema), partition)
            for partition in shuffle.localize(run, partitions)
        ]
        split = shuffle.split_for(run, parts, len(spans))
        return Flow(str(self), lambda run: works, compute=self.compute, split=split)


@dataclass(frozen=True, eq=False)
class Zip(Node):
    parts: tuple[Node, ...]

    def __str__(self) -> str:
        return "Zip()"

    def likely_schema(self) -> pa.Schema | None:
        schemas = [part.schema() or pa.schema([]) for part in self.parts]
        return next(_zip(schemas, [0] * len(schemas))).schema

    def names(self) -> list[str] | None:
        names = [part.names() for part in self.parts]
        return None if None in names else _distinct(name for each in names for name in each or ())

    def num_rows(self) -> int | None:
        counts = {part.num_rows() for part in self.parts}
        return counts.pop() if len(counts) == 1 else None

    def lower(self) -> Flow:
        flows = tuple(part.lower() for part in self.parts)

        def work(run: Run) -> Iterator[Work]:
            stored = [shuffle.stored(run, flow) for flow in flows]
            sides = [spans for spans, _ in stored]
            counts = [sum(span.rows for span in spans) for spans in sides]
            if len(set(counts)) > 1:
                raise ValueError(
                    "Cannot zip datasets of different number of rows: "
                    f"{', '.join(map(str, counts))}. Use join() to match rows by a key."
                )
            # The blocks of the largest side stay where they are, and the other sides are cut.
            largest = max(sides, key=lambda spans: sum(span.nbytes for span in spans))
            bounds = [0, *accumulate(span.rows for span in largest)] if largest else [0, 0]
            for cuts in zip(*(cut_spans(spans, bounds) for spans in sides), strict=True):
                make = partial(_zip, [schema for _, schema in stored], [len(each) for each in cuts])
                yield Work(make, [span for each in cuts for span in each])

        return Flow(str(self), work, inputs=flows)


def _dealt(spans: list[Span], parts: int) -> list[Partition]:
    """The partitions take turns in getting the odd rows, so that they end up equally long."""
    partitions: list[Partition] = [[] for _ in range(parts)]
    turn = 0
    for span in spans:
        size, odd = divmod(span.rows, parts)
        start = 0
        for index, partition in enumerate(partitions):
            if rows := size + ((index - turn) % parts < odd):
                partition.append(span.cut(start, start + rows))
                start += rows
        turn += odd
    return partitions


def _sorted(order: Order, schema: pa.Schema, *parts: Block) -> Iterator[Piece]:
    yield Piece(order.sort(shuffle.joined(schema, parts)))


def _mix_blocks(seed: int, stream: Iterable[Block]) -> Iterator[Piece]:
    random = np.random.default_rng([seed, current_task().index])
    for block in shuffle.gathered(stream):
        yield Piece(blocks.take(block, random.permutation(block.num_rows)), block.schema)


def _mix(seed: int, schema: pa.Schema, *parts: Block) -> Iterator[Block]:
    block = shuffle.joined(schema, parts)
    yield blocks.take(block, np.random.default_rng(seed).permutation(block.num_rows))


def _zip(schemas: list[pa.Schema], counts: list[int], *parts: Block) -> Iterator[Block]:
    bounds = pairwise([0, *accumulate(counts)])
    sides = [
        shuffle.joined(schema, parts[a:b]) for schema, (a, b) in zip(schemas, bounds, strict=True)
    ]
    fields = [field for side in sides for field in side.schema]
    names = _distinct(field.name for field in fields)
    schema = pa.schema(field.with_name(name) for field, name in zip(fields, names, strict=True))
    yield pa.table([column for side in sides for column in side.columns], schema=schema)


def _distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets the first of the endings _1, _2 and so on that is free."""
    taken: dict[str, None] = {}
    for name in names:
        candidates = (f"{name}_{number}" if number else name for number in count())
        taken[next(each for each in candidates if each not in taken)] = None
    return list(taken)
