"""Moves rows between tasks so that those which belong together meet.

Each task of the input stores its rows once, ordered by where they go, and tells the driver only
the offsets. A partition is then a list of ranges of those blocks. Rows are hashed into many more
buckets than there will be partitions, so the driver can size the partitions by the bytes that it
has seen, and need not guess before the input has run.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from localray.data import blocks
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.flow import Flow, Piece, Run, Span, Transform, Work
from localray.data.relational.kernels import arrays, hashing
from localray.data.relational.kernels.arrays import Indices
from localray.experimental import get_local_object_locations

Partition = list[Span]

_LARGEST_PARTITION = 2 * BLOCK_SIZE
_WORTH_A_TASK = 2**20  # Bytes.
_FEWEST_BUCKETS, _MOST_BUCKETS = 256, 2**14
_BLOCKS_PER_GATHER = 16


def partition_size(run: Run) -> int:
    """The bytes that one task should get. All that run at once fit in a part of the store."""
    return max(_WORTH_A_TASK // 4, min(_LARGEST_PARTITION, run.store_bytes // (8 * run.cpus)))


def partition_count(run: Run, nbytes: float) -> int:
    """Enough to keep each partition small, and every CPU busy to the end."""
    needed = math.ceil(nbytes / partition_size(run))
    rounded = math.ceil(needed / run.cpus) * run.cpus
    return max(1, needed, min(rounded, int(nbytes // _WORTH_A_TASK)))


def split_for(run: Run, partitions: int, input_blocks: int) -> int:
    """Into how many spans to cut each result, so that a slow step after it can use every CPU."""
    return max(1, min(input_blocks, run.cpus) // partitions)


def bucket_count(*estimates: int | None) -> int:
    """For inputs of about these sizes in bytes. One of unknown size may be large."""
    wanted = sum(4 * _FEWEST_BUCKETS if size is None else size // BLOCK_SIZE for size in estimates)
    return min(max(wanted, _FEWEST_BUCKETS), _MOST_BUCKETS)


def gathered(stream: Iterable[Block], size: int = BLOCK_SIZE) -> Iterator[Block]:
    """The rows in at least one block. Each but the last has at least `size` bytes."""
    held: list[Block] = []
    nbytes, has_yielded = 0, False
    for block in stream:
        held.append(block)
        nbytes += blocks.size_of(block)
        if nbytes >= size:
            yield blocks.concatenate(held)
            held, nbytes, has_yielded = [], 0, True
    if held or not has_yielded:
        yield blocks.concatenate(held)


def joined(schema: pa.Schema, parts: Sequence[Block]) -> Block:
    """A partition as one block, which has its columns even if it has no rows."""
    return blocks.concatenate(parts) if parts else blocks.empty(schema)


def as_one_block(schema: pa.Schema, *parts: Block) -> Iterator[Piece]:
    yield Piece(joined(schema, parts))


def best_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """The one that says most, since a block of only nulls does not know its types."""
    null = pa.null()
    return max(
        schemas, key=lambda s: (len(s), sum(t != null for t in s.types)), default=pa.schema([])
    )


def stored(run: Run, flow: Flow) -> tuple[list[Span], pa.Schema]:
    """All blocks of a flow that have rows, as they are, and their schema."""
    spans = run.collect(flow.then(Transform("Store", _with_schemas)), in_store=True)
    return [span for span in spans if span.rows], best_schema(span.note for span in spans)


def _with_schemas(stream: Iterable[Block]) -> Iterator[Piece]:
    return (Piece(block, block.schema) for block in gathered(stream))


class Cuts(NamedTuple):
    """What the driver is told of a block whose rows are ordered by bucket."""

    offsets: Indices
    schema: pa.Schema


def by_hash(keys: Sequence[str], buckets: int, wanted: frozenset[str] | None = None) -> Transform:
    return Transform("Partition", partial(_by_hash, tuple(keys), buckets, wanted))


def _by_hash(
    keys: tuple[str, ...], buckets: int, wanted: frozenset[str] | None, stream: Iterable[Block]
) -> Iterator[Piece]:
    for block in gathered(blocks.keep(arrays.with_columns(each, keys), wanted) for each in stream):
        yield bucketed(arrays.with_columns(block, keys), keys, buckets)


def bucketed(block: Block, keys: Sequence[str], buckets: int) -> Piece:
    if buckets == 1:
        return Piece(block, Cuts(np.array([0, len(block)]), block.schema))
    numbers = hashing.buckets_of((block[key] for key in keys), buckets)
    offsets = arrays.offsets(np.bincount(numbers, minlength=buckets)).astype(np.uint32)
    block = blocks.take(block, arrays.stable_order(numbers, buckets))
    return Piece(block, Cuts(offsets, block.schema))


class Buckets:
    """The stored blocks of a flow whose notes are `Cuts`."""

    def __init__(self, spans: list[Span], count: int) -> None:
        self.schema = best_schema(span.note.schema for span in spans)
        self.spans = [span for span in spans if span.rows]
        self.sizes = np.zeros(count)  # In bytes, as if all rows of a block were equally large.
        for span in self.spans:
            self.sizes += np.diff(span.note.offsets) * (max(1, span.nbytes) / span.rows)
        self.nbytes = float(self.sizes.sum())

    def partition(self, first: int, stop: int) -> Partition:
        bounds = ((span, span.note.offsets) for span in self.spans)
        cuts = (span.cut(int(offsets[first]), int(offsets[stop])) for span, offsets in bounds)
        return [cut for cut in cuts if cut.rows]


def balanced(sizes: Indices, count: int) -> list[tuple[int, int]]:
    """At most `count` runs of buckets with about equal bytes. A very large bucket is left alone."""
    if not (total := sizes.sum()):
        return [(0, len(sizes))]
    used = np.flatnonzero(sizes)
    middles = (np.cumsum(sizes) - sizes / 2)[used]
    shares = np.arange(len(used)) if len(used) <= count else (middles * count / total).astype(int)
    starts = used[1:][np.diff(shares) > 0]
    return list(pairwise([0, *starts.tolist(), len(sizes)]))


def localize(run: Run, partitions: list[Partition]) -> list[Partition]:
    """The same rows, in blocks that each belong to one partition, if there are several nodes.

    A task fetches the whole block of each range that it is given. On one node that costs nothing,
    but among several, every node would copy every block. So the ranges are first cut out by tasks
    on the nodes that hold them.
    """
    if run.nodes == 1 or len(partitions) == 1:
        return partitions
    refs = list(dict.fromkeys(span.ref for partition in partitions for span in partition))
    places = get_local_object_locations(refs)
    refs_by_node = defaultdict(list)
    for ref in refs:
        refs_by_node[tuple(places[ref]["node_ids"][:1])].append(ref)
    batches = [
        held[start : start + _BLOCKS_PER_GATHER]
        for held in refs_by_node.values()
        for start in range(0, len(held), _BLOCKS_PER_GATHER)
    ]
    batch_of = {ref: number for number, batch in enumerate(batches) for ref in batch}
    # For each task, and each partition that it serves, the ranges to put in one block.
    orders: list[dict[int, list[Span]]] = [defaultdict(list) for _ in batches]
    for number, partition in enumerate(partitions):
        for span in partition:
            orders[batch_of[span.ref]][number].append(span)

    works = [
        Work(partial(_gather, [*map(len, order.values())]), [*chain(*order.values())])
        for order in orders
    ]
    results = iter(run.collect(Flow("Gather", lambda run: works), in_store=True))
    replacements: list[dict[int, Iterator[Span]]] = []
    for order in orders:
        replacements.append({})
        for number, spans in order.items():
            bounds = arrays.offsets(np.array([span.rows for span in spans])).tolist()
            replacements[-1][number] = map(next(results).cut, bounds, bounds[1:])
    return [
        [next(replacements[batch_of[span.ref]][number]) for span in partition]
        for number, partition in enumerate(partitions)
    ]


def _gather(counts: list[int], *parts: Block) -> Iterator[Piece]:
    remaining = iter(parts)
    return (Piece(blocks.concatenate(islice(remaining, count))) for count in counts)
