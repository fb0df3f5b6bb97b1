"""Where a Dataset's rows come from: blocks in the object store, or reads that have yet to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

import localray
from localray.data import blocks
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.compute import Compute

Read = Callable[[], Block]  # Called in a task.


class Span(NamedTuple):
    """Some rows of a block in the store. Blocks are split and joined without being copied."""

    ref: localray.ObjectRef[Block]
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def cut(self, start: int, stop: int) -> Span:
        return Span(self.ref, self.start + start, self.start + stop)

    def fetch(self) -> Block:
        return localray.get(self.ref).slice(self.start, self.rows)


@dataclass(frozen=True)
class Stored:
    name: str
    spans: tuple[Span, ...]

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)


class Reader(Protocol):
    """It holds no ref, so it means the same in another runtime."""

    name: str
    compute: Compute
    num_blocks: int | None  # As the user has asked.
    rows: int | None  # If that is known without reading.

    def plan(self, num_blocks: int) -> tuple[Iterator[Read], int]:
        """The reads, and the number of parts to split each result into."""


@dataclass
class Range:
    name: str
    compute: Compute
    num_blocks: int | None
    rows: int | None

    def plan(self, num_blocks: int) -> tuple[Iterator[Read], int]:
        rows = self.rows or 0
        parts = self.num_blocks or max(num_blocks, math.ceil(8 * rows / BLOCK_SIZE))
        return (partial(_ids, *bounds) for bounds in blocks.divide(rows, parts)), 1


def store(name: str, tables: list[Block]) -> Stored:
    return Stored(name, tuple(Span(localray.put(blocks.compact(t)), 0, len(t)) for t in tables))


def _ids(start: int, stop: int) -> Block:
    return pa.table({"id": np.arange(start, stop, dtype=np.int64)})
