"""Blocks as other libraries and custom sources see them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

import localray
from localray.data import blocks
from localray.data import columns as column_forms
from localray.data.blocks import Block as Block


@dataclass
class BlockMetadata:
    """What is known of a block. None is unknown."""

    num_rows: int | None = None
    size_bytes: int | None = None
    exec_stats: Any = None
    task_exec_stats: Any = None
    node_id: str | None = None
    input_files: Sequence[str] | None = None


@dataclass(frozen=True)
class RefBundle:
    """Some blocks in the object store, each with its metadata."""

    blocks: tuple[tuple[localray.ObjectRef[Block], BlockMetadata], ...]

    @property
    def block_refs(self) -> list[localray.ObjectRef[Block]]:
        """The ref of each block."""
        return [ref for ref, _ in self.blocks]

    @property
    def metadata(self) -> list[BlockMetadata]:
        """The metadata of each block."""
        return [metadata for _, metadata in self.blocks]

    def num_rows(self) -> int:
        """The rows of all its blocks."""
        return sum(each.num_rows or 0 for each in self.metadata)

    def size_bytes(self) -> int:
        """The bytes of all its blocks."""
        return sum(each.size_bytes or 0 for each in self.metadata)


class BlockAccessor:
    """Reads a block that is an Arrow table or a DataFrame. The blocks it returns are tables."""

    def __init__(self, table: Block) -> None:
        self._table = table

    @staticmethod
    def for_block(block: Any) -> BlockAccessor:
        """The accessor of an Arrow table or a DataFrame."""
        if not (isinstance(block, pa.Table | pa.RecordBatch) or blocks.is_frame(block)):
            raise TypeError(f"A block is an Arrow table or a DataFrame, but got {type(block)}.")
        return BlockAccessor(blocks.from_batch(block))

    @staticmethod
    def batch_to_block(batch: Any, block_type: object = None) -> Block:
        """A batch in any format as an Arrow table."""
        return blocks.from_batch(batch)

    def num_rows(self) -> int:
        """The number of rows."""
        return len(self._table)

    def size_bytes(self) -> int:
        """The size in memory."""
        return blocks.size_of(self._table)

    def schema(self) -> pa.Schema:
        """The pyarrow Schema."""
        return self._table.schema

    def column_names(self) -> list[str]:
        """The names of the columns."""
        return list(self._table.column_names)

    def get_metadata(
        self,
        input_files: Sequence[str] | None = None,
        block_exec_stats: Any = None,
        task_exec_stats: Any = None,
    ) -> BlockMetadata:
        """The numbers of rows and bytes."""
        sizes = self.num_rows(), self.size_bytes()
        return BlockMetadata(*sizes, block_exec_stats, task_exec_stats, input_files=input_files)

    def iter_rows(self, public_row_format: bool = True) -> Iterator[dict[str, Any]]:
        """Each row as a dict."""
        return (row for run in blocks.runs_of_rows(self._table) for row in run)

    def slice(self, start: int, end: int, copy: bool = False) -> Block:
        """The rows from `start` up to `end`."""
        part = self._table.slice(start, max(0, end - start))
        return blocks.compact(part) if copy else part

    def take(self, indices: Sequence[int]) -> Block:
        """The rows at these positions."""
        return blocks.take(self._table, pa.array(indices, pa.int64()))

    def select(self, columns: Sequence[str]) -> Block:
        """These columns."""
        return blocks.select(self._table, columns)

    def drop(self, columns: Sequence[str]) -> Block:
        """The other columns."""
        return blocks.keep(self._table, set(self.column_names()) - set(columns))

    def rename_columns(self, columns_rename: Mapping[str, str]) -> Block:
        """The block with new names for some columns."""
        return self._table.rename_columns(
            [columns_rename.get(it, it) for it in self.column_names()]
        )

    def upsert_column(self, column_name: str, column_data: Any) -> Block:
        """The block with one column added or replaced."""
        column = blocks.column_of(column_name, column_data)
        return blocks.with_column(self._table, column_name, column)

    def to_arrow(self) -> Block:
        """The block as an Arrow table."""
        return self._table

    def to_block(self) -> Block:
        """The block itself."""
        return self._table

    def to_pandas(self) -> Any:
        """The block as a DataFrame."""
        return blocks.to_frame(self._table)

    def to_numpy(self, columns: str | Sequence[str] | None = None) -> Any:
        """One column as an array, or else several or all as a dict of arrays."""
        if isinstance(columns, str):
            return column_forms.to_numpy(self.select([columns]).column(0))
        return blocks.to_batch(self._table if columns is None else self.select(columns), "numpy")

    def to_batch_format(self, batch_format: str | None) -> Any:
        """The block as a batch in that format."""
        blocks.check_format(batch_format)
        return blocks.to_batch(self._table, batch_format)

    def count(self, on: str, ignore_nulls: bool = False) -> int:
        """The number of values in a column."""
        column = self.select([on]).column(0)
        return len(column) - (column.null_count if ignore_nulls else 0)

    def sum(self, on: str, ignore_nulls: bool) -> Any:
        """The sum of a column, or None."""
        return self._reduce("sum", on, ignore_nulls)

    def min(self, on: str, ignore_nulls: bool) -> Any:
        """The least value of a column, or None."""
        return self._reduce("min", on, ignore_nulls)

    def max(self, on: str, ignore_nulls: bool) -> Any:
        """The greatest value of a column, or None."""
        return self._reduce("max", on, ignore_nulls)

    def mean(self, on: str, ignore_nulls: bool) -> Any:
        """The mean of a column, or None."""
        return self._reduce("mean", on, ignore_nulls)

    def sum_of_squared_diffs_from_mean(
        self, on: str, ignore_nulls: bool, mean: float | None = None
    ) -> Any:
        """What a variance is made of, or None."""
        if (own := self.mean(on, ignore_nulls)) is None:
            return None
        squares = self._reduce("variance", on, ignore_nulls)
        shift = 0 if mean is None else float(own) - mean
        return self.count(on, ignore_nulls=True) * (squares + shift**2)

    def _reduce(self, function: str, on: str, ignore_nulls: bool) -> Any:
        import pyarrow.compute as pc

        column = column_forms.plain(self.select([on]).column(0))
        return getattr(pc, function)(column, skip_nulls=ignore_nulls).as_py()
