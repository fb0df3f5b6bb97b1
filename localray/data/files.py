"""The classes that the first release's stored Datasets name for their files."""

from __future__ import annotations

from typing import Any

from localray.data.compute import Compute
from localray.data.datasource.partitioning import Partitioning, PartitionStyle
from localray.data.io.paths import File
from localray.data.io.scan import Scan
from localray.data.parquet import Parquet

__all__ = ["File", "FileReader"]


class FileReader:
    """Only unpickling makes one."""

    name: str
    compute: Compute
    num_blocks: int | None
    format: Any
    partitioned: bool
    include_paths: bool
    files: list[File]

    def to_node(self) -> Scan:
        is_parquet = isinstance(self.format, Parquet)
        options = vars(self.format) if is_parquet else {}
        return Scan(
            self.name,
            Parquet() if is_parquet else self.format,
            tuple(self.files),
            self.compute,
            self.num_blocks,
            Partitioning(PartitionStyle.HIVE) if self.partitioned else None,
            self.include_paths,
            chosen=options.get("columns"),
            condition=options.get("filter"),
        )
