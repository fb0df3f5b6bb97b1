"""Parquet files, in runs of row groups."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.files import File
from localray.data.sources import Read

_EXPANSION = 4  # A guess at how much larger a file's data are in memory.


@dataclass(frozen=True)
class Parquet:
    columns: list[str] | None
    filter: Any  # An expression of pyarrow.compute.

    def pieces(self, file: File) -> int:
        return max(1, math.ceil(file.size * _EXPANSION / BLOCK_SIZE))

    def reads(self, file: File) -> Iterator[Read]:
        if self.pieces(file) == 1:
            yield partial(self._read, file, None)
            return
        with _opened(file) as parquet:
            metadata = parquet.metadata
        groups: list[int] = []
        size = 0
        for index in range(metadata.num_row_groups):
            groups.append(index)
            size += metadata.row_group(index).total_byte_size
            if size >= BLOCK_SIZE // 2 or index == metadata.num_row_groups - 1:
                yield partial(self._read, file, groups)
                groups, size = [], 0

    def finish(self, block: Block) -> Block:
        if self.filter is not None:
            block = block.filter(self.filter)
        for name in self.columns or ():
            if name not in block.column_names:
                raise ValueError(f"There is no column {name!r} in the Parquet file.")
        return block if self.columns is None else block.select(self.columns)

    def _read(self, file: File, groups: list[int] | None) -> Block:
        with _opened(file) as parquet:
            wanted = None
            if self.columns and self.filter is None:
                # If one is not in the file, it may come from the path. Else `finish` says so.
                wanted = [name for name in self.columns if name in parquet.schema_arrow.names]
            if groups is None:
                block = parquet.read(wanted or None)
            else:
                block = parquet.read_row_groups(groups, wanted or None)
        return block.replace_schema_metadata()


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    import pyarrow.parquet

    with file.open(seekable=True) as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{file.path} cannot be read as Parquet: {error}") from None
