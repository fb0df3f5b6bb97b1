"""What all methods of a Dataset build on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator
from typing import TYPE_CHECKING

import pyarrow as pa

from localray.data import execution, optimizer
from localray.data.blocks import Block
from localray.data.context import DataContext
from localray.data.flow import Span
from localray.data.plan import Node
from localray.data.sources import Stored
from localray.data.stats import RunStats

if TYPE_CHECKING:
    from typing_extensions import Self


class DatasetBase:
    _node: Node
    _context: DataContext
    _name: str | None = None
    _stats: RunStats | None = None  # Of the latest run.
    _seen_schema: pa.Schema | None = None  # As a run has found it.

    def _derive(self, node: Node) -> Self:
        """A Dataset with the same settings."""
        raise NotImplementedError

    def _spans(
        self,
        node: Node | None = None,
        *,
        keeps_all: bool = False,
        left: threading.Event | None = None,
    ) -> Generator[Span, None, None]:
        """Run this Dataset, or a node that is built on it."""
        flow = optimizer.physical(node or self._node, self._context)
        stats = RunStats(name=self._name or "")
        if node or not isinstance(self._node, Stored):
            self._stats = stats
        return execution.execute(flow, self._context, stats, keeps_all=keeps_all, left=left)

    def _blocks(self, node: Node | None = None) -> Generator[Block, None, None]:
        with contextlib.closing(self._spans(node)) as spans:
            for span in spans:
                yield span.fetch()

    def _stored(self) -> Stored:
        if isinstance(self._node, Stored):
            return self._node
        spans = tuple(self._spans(keeps_all=True))
        return Stored("materialized", spans, tuple(self._node.input_files()))
