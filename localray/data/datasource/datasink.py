"""Destinations of rows that users write."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import pyarrow as pa

WriteReturnType = TypeVar("WriteReturnType")


class SaveMode(str, enum.Enum):
    """What a write does if its directory exists.

    APPEND adds files, OVERWRITE replaces what is there, IGNORE writes nothing, and ERROR and
    CREATE raise. No writer here takes UPSERT.
    """

    CREATE = "create"
    APPEND = "append"
    OVERWRITE = "overwrite"
    IGNORE = "ignore"
    ERROR = "error"
    UPSERT = "upsert"


@dataclass
class TaskContext:
    """Tells `Datasink.write` which task it is in. A retry has the same `task_idx`."""

    task_idx: int
    op_name: str
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class WriteResult(Generic[WriteReturnType]):
    """The totals of a write, and what each call of `Datasink.write` has returned, in order."""

    num_rows: int
    size_bytes: int
    write_returns: list[WriteReturnType]


class Datasink(Generic[WriteReturnType]):
    """The base of a destination for `Dataset.write_datasink`. Override `write`."""

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        """Called on the driver before any `write`."""

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> WriteReturnType:
        """Called in each task, and again with the same rows if that task's worker is lost."""
        raise NotImplementedError(f"{type(self).__name__} must override write(blocks, ctx).")

    def on_write_complete(self, write_result: WriteResult[WriteReturnType]) -> None:
        """Called on the driver after the last `write`. This is the place to commit."""

    def on_write_failed(self, error: Exception) -> None:
        """Called on the driver if a task or `on_write_complete` has raised."""

    def get_name(self) -> str:
        """The name in plans and statistics."""
        return type(self).__name__.lstrip("_").removesuffix("Datasink")

    @property
    def supports_distributed_writes(self) -> bool:
        """If false, the tasks run on the driver's node."""
        return True

    @property
    def min_rows_per_write(self) -> int | None:
        """Each `write` but the last gets at least so many rows."""
        return None

    @property
    def min_bytes_per_write(self) -> int | None:
        """Each `write` but the last gets at least so many bytes."""
        return None
