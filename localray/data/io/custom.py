"""The node that reads a `Datasource`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from localray.data import blocks
from localray.data.blocks import Block
from localray.data.compute import Compute
from localray.data.datasource.datasource import Datasource, ReadTask
from localray.data.flow import Flow, Run, Spread, Work
from localray.data.io.generated import Tensors
from localray.data.plan import Node


@dataclass(frozen=True, eq=False)
class Custom(Node):
    source: Datasource
    compute: Compute
    blocks: int | None  # As the user has asked.
    limit: int | None = None

    def __str__(self) -> str:
        return self.source.get_name()

    def likely_schema(self) -> pa.Schema | None:
        return self.source.schema() if isinstance(self.source, Tensors) else None

    def size_bytes(self) -> int | None:
        return self.source.estimate_inmemory_data_size()

    def push_limit(self, rows: int) -> Node:
        return replace(self, limit=rows if self.limit is None else min(rows, self.limit))

    def lower(self) -> Flow:
        planned: list[ReadTask] = []

        def tasks(run: Run) -> list[ReadTask]:
            if not planned:
                planned.extend(self._tasks(run))
            return planned

        def work(run: Run) -> Iterator[Work]:
            return (Work(partial(_read, task, self.limit)) for task in tasks(run))

        def split(run: Run) -> int:
            return math.ceil((self.blocks or run.default_num_blocks) / max(1, len(tasks(run))))

        flow = Flow(str(self), work, compute=self.compute, split=split)
        return flow.then(Spread()) if self.blocks else flow

    def _tasks(self, run: Run) -> list[ReadTask]:
        # A source that was written for an earlier Ray takes fewer arguments.
        taken = inspect.signature(self.source.get_read_tasks).parameters
        offered = {"per_task_row_limit": self.limit, "data_context": run.context}
        arguments: dict[str, Any] = {
            name: value for name, value in offered.items() if name in taken
        }
        return self.source.get_read_tasks(self.blocks or run.default_num_blocks, **arguments)


def _read(task: ReadTask, limit: int | None) -> Iterator[Block]:
    rows = 0
    for block in map(blocks.from_batch, task()):
        yield block
        if limit is not None and (rows := rows + len(block)) >= limit:
            return
