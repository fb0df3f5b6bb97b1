"""The private names of Ray Data that the AWS SDK for pandas imports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from localray.data import blocks
from localray.data.blocks import Block
from localray.data.datasource import FileBasedDatasource, Partitioning, PartitionStyle
from localray.data.io import options
from localray.data.io.paths import Paths
from localray.data.parquet import Parquet


class DelegatingBlockBuilder:
    """Joins blocks into one."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []

    def add_block(self, block: Any) -> None:
        """Adds an Arrow table or a DataFrame."""
        self._blocks.append(blocks.from_batch(block))

    def build(self) -> Block:
        """All rows that were added."""
        return blocks.concatenate(self._blocks)


class ParquetDatasource(FileBasedDatasource):
    """What `read_parquet` reads, as a source."""

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        dataset_kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> None:
        super().__init__(paths, **{"partitioning": Partitioning(PartitionStyle.HIVE), **others})
        self._chosen = list(columns) if columns else None
        self._reader_options = options.parquet_reader(dataset_kwargs)

    def _format(self) -> Parquet:
        return Parquet(self._schema, reader_options=self._reader_options)
