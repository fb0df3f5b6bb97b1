"""Joins. The side that seems smaller runs first, and its real size decides how they meet.

If it is small, it is indexed once and the other side streams past it, with no shuffle. Otherwise
both sides are partitioned by key.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from localray.data import blocks, nodes
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.compute import Compute
from localray.data.expressions import Expr
from localray.data.flow import Flow, Piece, Run, Span, Transform, Work
from localray.data.plan import Node
from localray.data.relational import shuffle
from localray.data.relational.kernels import arrays, matching
from localray.data.relational.kernels.matching import LEFT, RIGHT, Index, JoinSpec, Side
from localray.data.relational.shuffle import Buckets, Partition

_LARGEST_BROADCAST = 4 * BLOCK_SIZE


@dataclass(frozen=True, eq=False)
class Join(Node):
    left: Node
    right: Node
    spec: JoinSpec
    fewest_partitions: int
    compute: Compute | None = None
    wanted: frozenset[str] | None = None  # Of the inputs' columns.

    def __str__(self) -> str:
        pairs = [*zip(*self.spec.keys, strict=True), *self.spec.equal]
        on = (one if one == other else f"{one} = {other}" for one, other in pairs)
        return f"Join({self.spec.kind} on {', '.join(on)})"

    def likely_schema(self) -> pa.Schema | None:
        schemas, layout = [node.schema() or pa.schema([]) for node in self.inputs], self._layout()
        if layout is None:
            return None
        return pa.schema(
            {new: schemas[side].field(old).type for new, (side, old) in layout.items()}
        )

    def names(self) -> list[str] | None:
        layout = self._layout()
        return None if layout is None else list(layout)

    def push_filter(self, predicate: Expr) -> Node | None:
        layout = self._layout()
        if layout is None or not predicate._columns().issubset(layout):
            return None
        sources = {name: layout[name] for name in predicate._columns()}
        if len(sides := {source.side for source in sources.values()}) != 1:
            return None
        side = sides.pop()
        if self.spec.keeps_unmatched(matching.other(side)):
            return None  # A row that lost its match would come back with nulls.
        renamed = predicate._renamed({name: source.name for name, source in sources.items()})
        inputs = list(self.inputs)
        inputs[side] = nodes.Filter(inputs[side], renamed)
        return self.with_inputs(*inputs)

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        """Both sides keep a name that either needs, or else a suffix would no longer be added."""
        keys = frozenset(name for names in (*self.spec.keys, *self.spec.equal) for name in names)
        if wanted is not None:
            suffixes = [suffix for suffix in self.spec.suffixes if suffix]
            wanted |= keys | {name.removesuffix(suffix) for name in wanted for suffix in suffixes}
        left, right = (
            node.push_columns(wanted if self.spec.only_side in (None, side) else keys)
            for side, node in enumerate(self.inputs)
        )
        return replace(self, left=left, right=right, wanted=wanted)

    def lower(self) -> Flow:
        flows = self.left.lower(), self.right.lower()
        return Flow.chosen(str(self), partial(self._choose, flows), inputs=flows)

    def _layout(self) -> dict[str, matching.Source] | None:
        left, right = self.left.names(), self.right.names()
        return None if left is None or right is None else self.spec.layout(left, right)

    def _choose(self, flows: tuple[Flow, Flow], run: Run) -> Flow:
        limit = min(_LARGEST_BROADCAST, run.store_bytes // (8 * run.nodes))
        estimates = [node.size_bytes() for node in self.inputs]
        count = max(self.fewest_partitions, shuffle.bucket_count(*estimates))

        def promise(side: Side) -> tuple[bool, float]:
            size = estimates[side]
            return not self.spec.can_copy(side), limit if size is None else size

        origins: list[Hashable] = []

        def partitioned(side: Side) -> Buckets:
            flow = flows[side].then(shuffle.by_hash(self.spec.keys[side], count, self.wanted))
            spans = run.collect(flow, in_store=True)
            origins.extend(span.origin for span in spans)
            return Buckets(spans, count)

        side = min(RIGHT, LEFT, key=promise)
        first = partitioned(side)
        if self.spec.can_copy(side) and first.nbytes <= limit:
            build = Work(partial(_index, self.spec, side, first.schema), first.spans)
            index = run.collect(Flow("Index", lambda run: [build]), in_store=True)
            probe = partial(_probe, self.spec, side, self.wanted, index)
            streamed = flows[matching.other(side)].resolved(run).depending_on(origins)
            return streamed.then(Transform(str(self), probe, self.compute))
        second = partitioned(matching.other(side))
        works = self._partition_works(run, (first, second) if side == LEFT else (second, first))
        return Flow(str(self), lambda run: works, compute=self.compute)

    def _partition_works(self, run: Run, sides: tuple[Buckets, Buckets]) -> list[Work]:
        """A task indexes the smaller side of its partition, and streams the other past it."""
        schemas = sides[LEFT].schema, sides[RIGHT].schema
        self.spec.check_types(*schemas)
        sizes = sides[LEFT].sizes + sides[RIGHT].sizes
        count = max(self.fewest_partitions, shuffle.partition_count(run, sizes.sum()))
        indexed: list[Side] = []
        partitions: tuple[list[Partition], list[Partition]] = [], []
        for first, stop in shuffle.balanced(sizes, count):
            side = min(RIGHT, LEFT, key=lambda side: sides[side].sizes[first:stop].sum())
            other = matching.other(side)
            most = shuffle.partition_size(run) if self.spec.can_copy(side) else math.inf
            for share in _shares(sides[other].partition(first, stop), most):
                indexed.append(side)
                partitions[side].append(sides[side].partition(first, stop))
                partitions[other].append(share)
        works = []
        for side, *pair in zip(
            indexed, *(shuffle.localize(run, p) for p in partitions), strict=True
        ):
            own, others = pair[side], pair[matching.other(side)]
            works.append(Work(partial(_join, self.spec, side, schemas, len(own)), [*own, *others]))
        return works


def _shares(partition: Partition, most: float) -> Iterator[Partition]:
    """A frequent key makes a partition many times too large, and so it is shared among tasks."""
    if sum(span.nbytes for span in partition) <= 2 * most:
        yield partition
        return
    share: Partition = []
    for span in partition:
        share.append(span)
        if sum(each.nbytes for each in share) >= most:
            yield share
            share = []
    if share:
        yield share


def _index(spec: JoinSpec, side: Side, schema: pa.Schema, *parts: Block) -> Iterator[Piece]:
    index = Index.of(shuffle.joined(schema, parts), spec, side)
    return map(Piece, (index.rows, index.groups, index.slots))


def _probe(
    spec: JoinSpec,
    side: Side,
    wanted: frozenset[str] | None,
    index: list[Span],
    stream: Iterable[Block],
) -> Iterator[Block]:
    keys = spec.keys[matching.other(side)]
    kept = (blocks.keep(arrays.with_columns(block, keys), wanted) for block in stream)
    tables = (span.fetch() for span in index)
    return matching.join(spec, side, Index(*tables), shuffle.gathered(kept, BLOCK_SIZE // 2))


def _join(
    spec: JoinSpec, side: Side, schemas: tuple[pa.Schema, pa.Schema], indexed: int, *parts: Block
) -> Iterator[Block]:
    index = Index.of(shuffle.joined(schemas[side], parts[:indexed]), spec, side)
    others = parts[indexed:] or [shuffle.joined(schemas[matching.other(side)], ())]
    return matching.join(spec, side, index, shuffle.gathered(others))
