"""The base of a user's reader for a kind of file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from localray.data import blocks
from localray.data.blocks import Block
from localray.data.datasource.datasource import Datasource
from localray.data.datasource.partitioning import Partitioning, PathPartitionFilter
from localray.data.datasource.shuffling import FileShuffleConfig
from localray.data.io.format import Format, Part, Request
from localray.data.io.paths import File, Paths, find


class FileBasedDatasource(Datasource):
    """A source that reads files with the options of `read_csv`. Override `_read_stream(f, path)`.

    That method gets each open file, and yields Arrow tables or DataFrames.
    """

    _FILE_EXTENSIONS: ClassVar[list[str] | None] = None
    _chosen: list[str] | None = None

    def __init__(
        self,
        paths: Paths,
        *,
        filesystem: Any = None,
        schema: Any = None,
        open_stream_args: dict[str, Any] | None = None,
        partition_filter: PathPartitionFilter | None = None,
        partitioning: Partitioning | None = None,
        ignore_missing_paths: bool = False,
        shuffle: str | FileShuffleConfig | None = None,
        include_paths: bool = False,
        file_extensions: Sequence[str] | None = None,
    ) -> None:
        self._schema = schema
        self._open_stream_args = open_stream_args or {}
        self._partition_filter = partition_filter
        self._partitioning = partitioning
        self._shuffle = shuffle
        self._include_paths = include_paths
        self._files = find(paths, filesystem, file_extensions, ignore_missing_paths)
        self._filesystem = self._files[0].system

    def estimate_inmemory_data_size(self) -> int | None:
        """The size of the files."""
        return sum(file.size for file in self._files)

    def _format(self) -> Format:
        return _UsersFormat(self)

    def _open_input_source(self, filesystem: Any, path: str, **open_args: Any) -> pa.NativeFile:
        return File(filesystem, path, 0).open(**open_args)

    def _read_stream(self, f: pa.NativeFile, path: str) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} must override _read_stream(f, path).")


class _UsersFormat(Format):
    """Lets the scan of the built-in readers do the rest."""

    is_built_in = False

    def __init__(self, source: FileBasedDatasource) -> None:
        self.name = source.get_name()
        self._stream_options = source._open_stream_args
        # Each task gets a copy, which need not list every file.
        self._source = object.__new__(type(source))
        vars(self._source).update(vars(source), _files=[])

    def names(self, file: File) -> list[str]:
        return list(next(self.read(Part(file, 0), Request()), pa.table({})).column_names)

    def read(self, part: Part, request: Request) -> Iterator[Block]:
        file = part.file
        with self._source._open_input_source(file.system, file.path, **self._stream_options) as f:
            yield from map(blocks.from_batch, self._source._read_stream(f, file.path))
