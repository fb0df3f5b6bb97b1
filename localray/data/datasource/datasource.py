"""Sources of rows that users write."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from localray.data import blocks


class ReadTask:
    """A part of a `Datasource`. `read_fn` runs in a task, and returns or yields tables.

    `metadata`, a `BlockMetadata`, and `schema` have no effect: the rows tell what they hold.
    """

    def __init__(
        self,
        read_fn: Callable[[], Iterable[Any]],
        metadata: Any,
        schema: Any = None,
        per_task_row_limit: int | None = None,
    ) -> None:
        self.read_fn = read_fn
        self.metadata = metadata
        self.schema = schema
        self.per_task_row_limit = per_task_row_limit

    def __call__(self) -> Iterator[Any]:
        result = self.read_fn()
        is_single = isinstance(result, pa.Table | Mapping) or blocks.is_frame(result)
        left = self.per_task_row_limit
        for block in [result] if is_single else result:
            if left is None:
                yield block
                continue
            table = blocks.from_batch(block).slice(0, left)
            yield table
            if not (left := left - len(table)):
                return


class Datasource:
    """The base of a source for `read_datasource`. Override `get_read_tasks`."""

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        """About `parallelism` tasks, which together give every row once."""
        raise NotImplementedError(f"{type(self).__name__} must override get_read_tasks().")

    def estimate_inmemory_data_size(self) -> int | None:
        """In bytes, or None if that is not known."""
        return None

    def get_name(self) -> str:
        """The name in plans and statistics."""
        return type(self).__name__.removesuffix("Datasource")

    @property
    def supports_distributed_reads(self) -> bool:
        """If false, the tasks run on the node that consumes the Dataset."""
        return True
