"""Destinations that are directories of files."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from localray.core.text import without_credentials
from localray.data import blocks as tables
from localray.data.block import BlockAccessor
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.checks import check_optional_count
from localray.data.datasource.datasink import Datasink, SaveMode, TaskContext
from localray.data.datasource.filename_provider import FilenameProvider
from localray.data.io.paths import Locator, Path, compression_of
from localray.data.io.staging import Attempt

_FILE_SIZE = 16 * BLOCK_SIZE  # A task that has more rows than this in memory begins another file.


class _FileDatasink(Datasink[None]):
    """What `open_output_stream` opens appears at its path only when the whole write has ended."""

    # Each task sets these, in a copy of its own.
    _attempt: Attempt | None = None
    _keeps_blocks = False

    def __init__(
        self,
        path: Path,
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        open_stream_args: dict[str, Any] | None = None,
        filename_provider: FilenameProvider | None = None,
        dataset_uuid: str | None = None,
        file_format: str | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
    ) -> None:
        if mode not in list(SaveMode) or mode == SaveMode.UPSERT:
            raise ValueError(
                f"mode must be 'append', 'overwrite', 'ignore' or 'error', but got {mode!r}."
            )
        if not isinstance(filename_provider, FilenameProvider | None):
            raise TypeError(f"filename_provider must be a FilenameProvider: {filename_provider!r}.")
        if path == "" or str(path).startswith(("http://", "https://")):
            raise ValueError(
                "path must be a directory on a disk or in a bucket, but got "
                f"{without_credentials(str(path))!r}."
            )
        self.filesystem, self.path = Locator(filesystem).locate(path)
        self.try_create_dir = try_create_dir
        self.open_stream_args = open_stream_args or {}
        self.filename_provider = filename_provider or FilenameProvider(dataset_uuid, file_format)
        self.dataset_uuid = dataset_uuid
        self.file_format = file_format
        self.mode = SaveMode(mode)
        self._is_local = str(path).startswith("local://")

    def open_output_stream(self, path: str) -> pa.NativeFile:
        """Opens a file of this write. Its name's extension, such as `.gz`, compresses it."""
        options = {"compression": compression_of(path), **self.open_stream_args}
        target = self._attempt.stage(path) if self._attempt else path
        return self.filesystem.open_output_stream(target, **options)

    def write(self, blocks: Iterable[Block], ctx: TaskContext) -> None:
        """Passes the task's rows to `write_block`."""
        for index, block in enumerate(self._bundles(blocks)):
            self.write_block(BlockAccessor.for_block(block), index, ctx)

    def write_block(self, block: BlockAccessor, block_index: int, ctx: TaskContext) -> None:
        """Writes the files of one block."""
        raise NotImplementedError

    @property
    def supports_distributed_writes(self) -> bool:
        """A path that begins with `local://` is on the driver's node."""
        return not self._is_local

    def _bundles(self, blocks: Iterable[Block]) -> Iterator[Block]:
        is_sized = self._keeps_blocks or self.min_rows_per_write or self.min_bytes_per_write
        held: list[Block] = []
        size = 0
        for block in filter(len, blocks):
            if size >= _FILE_SIZE and not is_sized:
                yield tables.concatenate(held)
                held, size = [], 0
            held.append(block)
            size += tables.size_of(block)
        if held:
            yield tables.concatenate(held)


class RowBasedFileDatasink(_FileDatasink):
    """Writes a file for each row. Override `write_row_to_file`."""

    def write_row_to_file(self, row: dict[str, Any], file: pa.NativeFile) -> None:
        """Writes one row to an open file."""
        raise NotImplementedError(f"{type(self).__name__} must override write_row_to_file().")

    def write_block(self, block: BlockAccessor, block_index: int, ctx: TaskContext) -> None:
        """Writes the files of one block."""
        for index, row in enumerate(tables.to_rows(block.to_arrow())):
            name = self.filename_provider.get_filename_for_row(
                row, ctx.kwargs["write_uuid"], ctx.task_idx, block_index, index
            )
            with self.open_output_stream(posixpath.join(self.path, name)) as file:
                self.write_row_to_file(row, file)


class BlockBasedFileDatasink(_FileDatasink):
    """Writes a file for each block. Override `write_block_to_file`."""

    def __init__(
        self, path: Path, *, min_rows_per_file: int | None = None, **file_datasink_kwargs: Any
    ) -> None:
        check_optional_count("min_rows_per_file", min_rows_per_file)
        super().__init__(path, **file_datasink_kwargs)
        self._min_rows_per_file = min_rows_per_file

    def write_block_to_file(self, block: BlockAccessor, file: pa.NativeFile) -> None:
        """Writes one block to an open file."""
        raise NotImplementedError(f"{type(self).__name__} must override write_block_to_file().")

    def write_block(self, block: BlockAccessor, block_index: int, ctx: TaskContext) -> None:
        """Writes the file of one block."""
        name = self.filename_provider.get_filename_for_block(
            block.to_arrow(), ctx.kwargs["write_uuid"], ctx.task_idx, block_index
        )
        with self.open_output_stream(posixpath.join(self.path, name)) as file:
            self.write_block_to_file(block, file)

    @property
    def min_rows_per_write(self) -> int | None:
        """Each file but the last has at least so many rows."""
        return self._min_rows_per_file
