"""The sources that read no file: blocks in the object store, and a range of numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

import localray
from localray.data import blocks
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.compute import Compute
from localray.data.flow import Flow, Run, Work, rows_of
from localray.data.flow import Span as Span
from localray.data.plan import Node


@dataclass(frozen=True, eq=False)
class Stored(Node):
    name: str
    spans: tuple[Span, ...]
    files: tuple[str, ...] = ()  # Those that the rows were read from.

    def __str__(self) -> str:
        return self.name

    def schema(self) -> pa.Schema | None:
        return self._schema

    @cached_property
    def _schema(self) -> pa.Schema | None:
        spans = [span for span in self.spans if span.rows][:1] or self.spans
        return next((block.schema for span in spans if (block := span.fetch()).num_columns), None)

    def num_rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def size_bytes(self) -> int:
        return sum(span.nbytes for span in self.spans)

    def num_blocks(self) -> int:
        return len(self.spans)

    def input_files(self) -> list[str]:
        return list(self.files)

    def lower(self) -> Flow:
        return Flow.of(self.name, self.spans)


def store(name: str, tables: list[Block]) -> Stored:
    def span(table: Block) -> Span:
        ref: Any = localray.put(table if table.num_columns else None)
        return Span(ref, 0, len(table), blocks.size_of(table))

    return Stored(name, tuple(map(span, tables)))


def whole_block(span: Span) -> localray.ObjectRef[Block]:
    """The ref of a table with exactly the span's rows."""
    ref: localray.ObjectRef[Block] = localray.remote(num_cpus=0)(rows_of).remote(*span[:3])
    return ref


@dataclass(frozen=True, eq=False)
class Numbers(Node):
    rows: int
    compute: Compute
    parts: int | None  # As the user has asked.
    needed: int | None = None  # The blocks past so many rows are left out.

    def __str__(self) -> str:
        return f"range({self.rows})"

    def schema(self) -> pa.Schema:
        return pa.schema({"id": pa.int64()})

    def num_rows(self) -> int | None:
        return self.rows if self.needed is None else None

    def size_bytes(self) -> int:
        return 8 * self.rows

    def num_blocks(self) -> int | None:
        return self.parts and max(1, min(self.parts, self.rows))

    def push_limit(self, rows: int) -> Node:
        return replace(self, needed=rows if self.needed is None else min(rows, self.needed))

    def lower(self) -> Flow:
        def work(run: Run) -> Iterator[Work]:
            parts = self.parts or max(run.default_num_blocks, math.ceil(8 * self.rows / BLOCK_SIZE))
            end = self.rows if self.needed is None else self.needed
            for start, stop in blocks.divide(self.rows, parts):
                yield Work(partial(_ids, start, min(stop, end)), key=f"{start}:{stop}")
                if stop >= end:
                    return

        return Flow(str(self), work, compute=self.compute)


@dataclass
class Range:
    """`Numbers` as stored experiments hold it."""

    name: str
    compute: Compute
    num_blocks: int | None
    rows: int

    def to_node(self) -> Node:
        return Numbers(self.rows, self.compute, self.num_blocks)


def _ids(start: int, stop: int) -> Iterator[Block]:
    step = BLOCK_SIZE // 8
    for first in range(start, stop, step) or [start]:
        yield pa.table({"id": np.arange(first, min(first + step, stop), dtype=np.int64)})
