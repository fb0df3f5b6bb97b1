"""Aggregation. Only one row for each group and block is exchanged, so a frequent key is cheap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from localray.data import blocks, nodes
from localray.data.aggregate import AggregateFn
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.expressions import Expr
from localray.data.flow import Flow, Piece, Run, Transform, Work
from localray.data.plan import Node, Unary
from localray.data.relational import shuffle
from localray.data.relational.kernels import arrays
from localray.data.relational.kernels.aggregation import Aggregation
from localray.data.relational.sort import Order


@dataclass(frozen=True, eq=False)
class Aggregate(Unary):
    """A row for each distinct value of the keys. Without keys there is exactly one."""

    keys: tuple[str, ...]
    functions: tuple[tuple[str, AggregateFn], ...]  # Each with the name of its column.
    fewest_partitions: int = 1

    @classmethod
    def of(
        cls,
        node: Node,
        keys: tuple[str, ...],
        functions: Iterable[AggregateFn],
        fewest_partitions: int = 1,
    ) -> Aggregate:
        named: dict[str, AggregateFn] = {}
        for function in functions:
            if not isinstance(function, AggregateFn):
                raise TypeError(
                    "aggregate() takes aggregations as separate arguments, such as Sum('price') "
                    f"from localray.data.aggregate, but got {function!r}."
                )
            name, repeat = function.name, 1
            while name in named or name in keys:
                repeat += 1
                name = f"{function.name}_{repeat}"
            named[name] = function
        return cls(node, keys, tuple(named.items()), fewest_partitions)

    def __str__(self) -> str:
        by = f" by {', '.join(self.keys)}" if self.keys else ""
        return f"Aggregate({(', '.join(name for name, _ in self.functions) + by).strip()})"

    @property
    def columns(self) -> list[str]:
        """Those that its input must have."""
        return Aggregation(self.keys, self.functions).columns

    def likely_schema(self) -> pa.Schema | None:
        aggregation, schema = Aggregation(self.keys, self.functions), self.input.schema()
        if schema is None or aggregation.reads_any_column:
            return None
        return aggregation.finish(aggregation.summarize(blocks.empty(schema))).schema

    def names(self) -> list[str] | None:
        return [*self.keys, *(name for name, _ in self.functions)]

    def num_rows(self) -> int | None:
        return None if self.keys else 1

    def push_filter(self, predicate: Expr) -> Node | None:
        if not self.keys or not predicate._columns().issubset(self.keys):
            return None
        return replace(self, input=nodes.Filter(self.input, predicate))

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        functions = tuple(each for each in self.functions if wanted is None or each[0] in wanted)
        if not self.keys:
            functions = functions or self.functions[:1]  # The one row needs a column.
        aggregation = Aggregation(self.keys, functions)
        needed = None if aggregation.reads_any_column else frozenset(aggregation.columns)
        return replace(self, input=self.input.push_columns(needed), functions=functions)

    def lower(self) -> Flow:
        aggregation = Aggregation(self.keys, self.functions)
        before = self.input if aggregation.reads_any_column else self.input.encoded()
        summarize = Transform(
            "Summarize",
            partial(_summarize, aggregation, len(self.keys)),
            prepare=lambda run: self._bucket_count(),
        )
        summaries = before.lower().then(summarize)
        return Flow.chosen(str(self), partial(self._merging, summaries), inputs=(summaries,))

    def _bucket_count(self) -> int:
        if not self.keys:
            return 1
        return max(self.fewest_partitions, shuffle.bucket_count(self.input.size_bytes()))

    def _merging(self, summaries: Flow, run: Run) -> Flow:
        spans = run.collect(summaries, in_store=True)
        buckets = shuffle.Buckets(spans, self._bucket_count())
        count = max(self.fewest_partitions, shuffle.partition_count(run, buckets.nbytes))
        partitions = [buckets.partition(*each) for each in shuffle.balanced(buckets.sizes, count)]
        if not buckets.spans:  # An empty summary still has the types of the columns.
            partitions = [[span for span in spans if span.note.schema == buckets.schema][:1]]
        order = Order(self.keys, (False,) * len(self.keys)) if len(partitions) == 1 else None
        finish = partial(_finish, Aggregation(self.keys, self.functions), order)
        works = [Work(finish, partition) for partition in shuffle.localize(run, partitions)]
        split = shuffle.split_for(run, len(works), len(spans))
        return Flow(str(self), lambda run: works, split=split)


def _summarize(
    aggregation: Aggregation, key_count: int, buckets: int, stream: Iterable[Block]
) -> Iterator[Piece]:
    needed = None if aggregation.reads_any_column else frozenset(aggregation.columns)
    kept = (blocks.keep(arrays.with_columns(each, aggregation.columns), needed) for each in stream)
    for block in shuffle.gathered(kept, 2 * BLOCK_SIZE if key_count else BLOCK_SIZE // 2):
        summary = aggregation.summarize(block)
        yield shuffle.bucketed(summary, summary.column_names[:key_count], buckets)


def _finish(aggregation: Aggregation, order: Order | None, *summaries: Block) -> Iterator[Block]:
    """A result that is small enough for one task is also put in the order of its keys."""
    merged = blocks.concatenate(summaries) if summaries else aggregation.summarize(blocks.EMPTY)
    result = aggregation.finish(merged)
    if order and order.keys and all(arrays.is_scalar(result[key]) for key in order.keys):
        result = order.sort(result)
    yield result
