"""The nodes that handle each block by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from localray.data import blocks
from localray.data.blocks import Block
from localray.data.compute import Compute
from localray.data.expressions import Expr
from localray.data.flow import Flow, Head, Piece, Run, Span, Spread, Transform
from localray.data.plan import Node, Unary
from localray.data.seeds import Seeds
from localray.data.steps import Step
from localray.data.task import current_task


@dataclass(frozen=True, eq=False)
class Apply(Unary):
    """A user's function, of which the optimizer knows almost nothing."""

    step: Step

    def __str__(self) -> str:
        return str(self.step)

    def size_bytes(self) -> None:
        return None

    def push_limit(self, rows: int) -> Node | None:
        return replace(self, input=Limit(self.input, rows)) if self.step.keeps_rows else None

    def lower(self) -> Flow:
        step = self.step
        before = self.input.encoded() if step.hides_dictionaries else self.input
        return before.lower().then(
            Transform(
                str(step),
                step.apply,
                step.compute,
                step.code,
                min_rows=step.batch_size,
                whole_batches=bool(step.batch_size),
            )
        )


@dataclass(frozen=True, eq=False)
class _Projection(Unary):
    """It changes the columns and keeps the rows. `compute` is None unless the user has set it."""

    compute: Compute | None

    def function(self) -> Callable[[Block], Block]:
        raise NotImplementedError

    def schema(self) -> pa.Schema | None:
        schema = self.input.schema()
        return None if schema is None else self.function()(blocks.empty(schema)).schema

    def num_rows(self) -> int | None:
        return self.input.num_rows()

    def num_blocks(self) -> int | None:
        return self.input.num_blocks()

    def push_limit(self, rows: int) -> Node | None:
        limited = self.input.push_limit(rows)
        return limited and replace(self, input=limited)

    def encoded(self) -> Node:
        return replace(self, input=self.input.encoded())

    def lower(self) -> Flow:
        apply = partial(_unless_blank, self.function())
        return self.input.lower().then(Transform.per_block(str(self), apply, self.compute))

    def _filtered(self, predicate: Expr) -> Node:
        return replace(self, input=Filter(self.input, predicate))

    def _input_has(self, names: frozenset[str]) -> bool:
        """Only then may a rule drop the use of a column, which would otherwise hide a mistake."""
        return names <= set(self.input.names() or ())


@dataclass(frozen=True, eq=False)
class Select(_Projection):
    columns: tuple[str, ...]

    def __str__(self) -> str:
        return f"Select({', '.join(self.columns)})"

    def function(self) -> Callable[[Block], Block]:
        return partial(blocks.select, names=self.columns)

    def names(self) -> list[str]:
        return list(self.columns)

    def size_bytes(self) -> int | None:
        return self.input.push_columns(frozenset(self.columns)).size_bytes()

    def push_filter(self, predicate: Expr) -> Node | None:
        return self._filtered(predicate) if predicate._columns() <= set(self.columns) else None

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        columns = self.columns
        if wanted is not None and self._input_has(frozenset(columns) | wanted):
            columns = tuple(name for name in columns if name in wanted)
        return replace(self, input=self.input.push_columns(frozenset(columns)), columns=columns)


@dataclass(frozen=True, eq=False)
class Drop(_Projection):
    columns: frozenset[str]
    is_checked: bool = False  # Whether they are known to exist, so that they need not be read.

    def __str__(self) -> str:
        return f"Drop({', '.join(sorted(self.columns))})"

    def function(self) -> Callable[[Block], Block]:
        return partial(_drop, self.columns, self.is_checked)

    def push_filter(self, predicate: Expr) -> Node | None:
        return None if predicate._columns() & self.columns else self._filtered(predicate)

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        is_checked = self.is_checked or self._input_has(self.columns)
        if wanted is not None:
            wanted = wanted - self.columns if is_checked else wanted | self.columns
        return replace(self, input=self.input.push_columns(wanted), is_checked=is_checked)


@dataclass(frozen=True, eq=False)
class Rename(_Projection):
    new: Mapping[str, str] | tuple[str, ...]  # For some old names, or for every position.

    def __str__(self) -> str:
        return f"Rename({self.new})"

    def function(self) -> Callable[[Block], Block]:
        return partial(_rename, self.new)

    def push_filter(self, predicate: Expr) -> Node | None:
        if isinstance(self.new, tuple):
            return None
        old = {new: old for old, new in self.new.items()}
        is_gone = predicate._columns() & (self.new.keys() - old.keys())
        return None if is_gone else self._filtered(predicate._renamed(old))

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        if wanted is None or isinstance(self.new, tuple):
            return super().push_columns(None)
        renames = dict(self.new)
        # Where one column takes the name of another, that one must still move out of the way.
        if not renames.keys() & renames.values() and self._input_has(frozenset(renames)):
            renames = {old: new for old, new in renames.items() if {old, new} & wanted}
        return replace(self, input=self.input.push_columns(wanted | set(renames)), new=renames)


@dataclass(frozen=True, eq=False)
class WithColumns(_Projection):
    expressions: Mapping[str, Expr]  # Each sees the input, and not the others' results.

    def __str__(self) -> str:
        return f"WithColumns({', '.join(f'{k} = {v}' for k, v in self.expressions.items())})"

    def function(self) -> Callable[[Block], Block]:
        return partial(_with_columns, self.expressions)

    def merged(self) -> WithColumns:
        """One node for two that are independent, so that a loop over columns does not nest."""
        before = self.input
        if not isinstance(before, WithColumns) or self.compute or before.compute:
            return self
        used = set(self.expressions).union(*(it._columns() for it in self.expressions.values()))
        if self._sees_batches or before._sees_batches or used & before.expressions.keys():
            return self
        return replace(before, expressions={**before.expressions, **self.expressions})

    @property
    def _sees_batches(self) -> bool:
        return any(it._has_udf() for it in self.expressions.values())

    def schema(self) -> pa.Schema | None:
        return None if self._sees_batches else super().schema()

    def names(self) -> list[str] | None:
        names = self.input.names()
        return None if names is None else list(dict.fromkeys([*names, *self.expressions]))

    def push_filter(self, predicate: Expr) -> Node | None:
        is_blocked = self._sees_batches or predicate._columns() & self.expressions.keys()
        return None if is_blocked else self._filtered(predicate)

    def push_limit(self, rows: int) -> Node | None:
        return None if self._sees_batches else super().push_limit(rows)

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        if wanted is None:
            return super().push_columns(None)
        used = {name: it for name, it in self.expressions.items() if name in wanted}
        needed = (wanted - used.keys()).union(*(it._columns() for it in used.values()))
        narrowed = self.input.push_columns(needed)
        return replace(self, input=narrowed, expressions=used) if used else narrowed


@dataclass(frozen=True, eq=False)
class Filter(Unary):
    predicate: Expr
    compute: Compute | None = None
    wanted: frozenset[str] | None = None  # The others only serve the predicate.

    def __str__(self) -> str:
        return f"Filter({self.predicate})"

    def schema(self) -> pa.Schema | None:
        schema = self.input.schema()
        return None if schema is None else blocks.keep(blocks.empty(schema), self.wanted).schema

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        needed = None if wanted is None else wanted | self.predicate._columns()
        return replace(self, input=self.input.push_columns(needed), wanted=wanted)

    def encoded(self) -> Node:
        return replace(self, input=self.input.encoded())

    def lower(self) -> Flow:
        apply = partial(_unless_blank, partial(_filter, self.predicate, self.wanted))
        return self.input.lower().then(Transform.per_block(str(self), apply, self.compute))


@dataclass(frozen=True, eq=False)
class SameColumns(Unary):
    def schema(self) -> pa.Schema | None:
        return self.input.schema()

    def names(self) -> list[str] | None:
        return self.input.names()


@dataclass(frozen=True, eq=False)
class Limit(SameColumns):
    rows: int

    def __str__(self) -> str:
        return f"Limit({self.rows})"

    def num_rows(self) -> int | None:
        rows = self.input.num_rows()
        return None if rows is None else min(rows, self.rows)

    def size_bytes(self) -> int | None:
        size, rows = self.input.size_bytes(), self.input.num_rows()
        return size * min(rows, self.rows) // rows if size and rows else size

    def push_limit(self, rows: int) -> Node:
        return replace(self, rows=min(rows, self.rows))

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        return replace(self, input=self.input.push_columns(wanted))

    def lower(self) -> Flow:
        return self.input.lower().then(Head(self.rows))


@dataclass(frozen=True, eq=False)
class Sample(SameColumns):
    """No rule passes it, since that could move the bounds of tasks and change what a seed draws."""

    fraction: float
    seeds: Seeds

    def __str__(self) -> str:
        return f"Sample({self.fraction})"

    def lower(self) -> Flow:
        apply = partial(_sample, self.fraction)
        return self.input.lower().then(
            Transform(str(self), apply, prepare=lambda run: self.seeds.draw())
        )


@dataclass(frozen=True, eq=False)
class ShuffleBlocks(SameColumns):
    seeds: Seeds

    def num_rows(self) -> int | None:
        return self.input.num_rows()

    def lower(self) -> Flow:
        before = self.input.lower()

        def choose(run: Run) -> Flow:
            flow = before.resolved(run)
            split = flow.split(run) if callable(flow.split) else flow.split
            if flow.steps or split > 1:
                flow = Flow.of(str(self), run.collect(flow.then(Spread())))
            work = list(flow.work(run))  # Reads are only put in another order, and still stream.
            order = np.random.default_rng(self.seeds.draw()).permutation(len(work))
            return replace(flow, work=lambda run: (work[index] for index in order))

        return Flow.chosen(str(self), choose, (before,))


@dataclass(frozen=True, eq=False)
class Union(Node):
    parts: tuple[Node, ...]

    def schema(self) -> pa.Schema | None:
        first, *others = (part.schema() for part in self.parts)
        return first if first is not None and all(it and it == first for it in others) else None

    def num_rows(self) -> int | None:
        counts = [part.num_rows() for part in self.parts]
        return None if None in counts else sum(count or 0 for count in counts)

    def push_filter(self, predicate: Expr) -> Node:
        return Union(tuple(Filter(part, predicate) for part in self.parts))

    def push_limit(self, rows: int) -> Node:
        return Union(tuple(part.push_limit(rows) or part for part in self.parts))

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        return Union(tuple(part.push_columns(wanted) for part in self.parts))

    def lower(self) -> Flow:
        flows = tuple(part.lower().then(Spread()) for part in self.parts)

        def work(run: Run) -> Iterator[Span]:
            for flow in flows:
                # The keys of two parts may be equal, so they cannot say what has been done.
                with contextlib.closing(run.stream(flow)) as spans:
                    yield from (span._replace(origin=None) for span in spans)

        return Flow("Union", work, flows)


@dataclass(frozen=True, eq=False)
class Count(Unary):
    """Each task gives its number of rows as a note, and stores nothing."""

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        return Count(self.input.push_columns(frozenset()))

    def lower(self) -> Flow:
        return self.input.lower().then(Transform("Count", _count))


def _unless_blank(function: Callable[[Block], Block], block: Block) -> Block:
    return block if blocks.is_blank(block) else function(block)


def _drop(names: frozenset[str], is_checked: bool, block: Block) -> Block:
    blocks.require(() if is_checked else sorted(names), block.column_names)
    return blocks.keep(block, set(block.column_names) - names)


def _rename(new: Mapping[str, str] | tuple[str, ...], block: Block) -> Block:
    old = block.column_names
    if not isinstance(new, tuple):
        blocks.require(new, old)
        new = tuple(new.get(name, name) for name in old)
    if not len(old) == len(new) == len(set(new)):
        raise ValueError(f"Each of the columns {old} needs a name of its own, but got {list(new)}.")
    fields = [field.with_name(name) for field, name in zip(block.schema, new, strict=True)]
    return pa.table(block.columns, schema=pa.schema(fields)) if fields else block


def _with_columns(expressions: Mapping[str, Expr], block: Block) -> Block:
    for name, column in [(name, it._evaluate(block)) for name, it in expressions.items()]:
        block = blocks.with_column(block, name, column)
    return block


def _filter(predicate: Expr, wanted: frozenset[str] | None, block: Block) -> Block:
    mask = predicate._evaluate(block)
    if not (pa.types.is_boolean(mask.type) or pa.types.is_null(mask.type)):
        raise TypeError(f"A filter must be true or false, but {predicate} is a {mask.type}.")
    return blocks.filter(blocks.keep(block, wanted), mask.cast(pa.bool_()))


def _sample(fraction: float, seed: int, inputs: Iterator[Block]) -> Iterator[Block]:
    random = np.random.default_rng([seed, current_task().index])
    for block in inputs:
        yield blocks.filter(block, pa.array(random.random(len(block)) < fraction))


def _count(inputs: Iterator[Block]) -> Iterator[Piece]:
    yield Piece(None, sum(map(len, inputs)))
