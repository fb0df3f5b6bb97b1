"""The methods of a Dataset that write its rows, or hand them to another library."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import localray
from localray.core.optional import require
from localray.data import blocks, exchange
from localray.data.block import BlockMetadata, RefBundle
from localray.data.checks import refuse
from localray.data.compute import Compute
from localray.data.datasource import Datasink, FilenameProvider, SaveMode
from localray.data.io import options, sinks, writing
from localray.data.io.paths import Path
from localray.data.io.sinks import FileSizes, Options
from localray.data.io.sql import Statement
from localray.data.methods.results import ResultMethods
from localray.data.sources import whole_block
from localray.util.portability import note_unportable


class WriteMethods(ResultMethods):
    def write_parquet(
        self,
        path: Path,
        *,
        partition_cols: list[str] | None = None,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Options | None = None,
        filename_provider: FilenameProvider | None = None,
        arrow_parquet_args_fn: Callable[[], Options] | None = None,
        min_rows_per_file: int | None = None,
        max_rows_per_file: int | None = None,
        min_bytes_per_file: int | None = None,
        ray_remote_args: Options | None = None,
        concurrency: int | None = None,
        num_rows_per_file: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        resume: bool = False,
        **arrow_parquet_args: Any,
    ) -> None:
        """Writes Parquet files into the directory `path`, where all appear once all are whole.

        `partition_cols` become directories such as `year=2024`. `mode` says what to do if `path`
        exists. With `resume`, a write that was stopped keeps its finished files when it is run
        again. The other arguments are those of `pyarrow.parquet.write_table`.
        """
        flavor = arrow_parquet_args.pop("partitioning_flavor", "hive")
        refuse(
            "write_parquet",
            catalog=arrow_parquet_args.pop("catalog", None),
            partitioning_flavor=flavor != "hive",
        )
        sink = sinks.TableFiles(
            path,
            "parquet",
            sinks.encode_parquet,
            sizes=FileSizes.of(
                min_rows_per_file, num_rows_per_file, max_rows_per_file, min_bytes_per_file
            ),
            options=arrow_parquet_args,
            options_fn=arrow_parquet_args_fn,
            partition_cols=partition_cols,
            filesystem=filesystem,
            try_create_dir=try_create_dir,
            open_stream_args=arrow_open_stream_args,
            filename_provider=filename_provider,
            mode=mode,
        )
        self._write(sink, ray_remote_args, concurrency, resume)

    def write_csv(
        self,
        path: Path,
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Options | None = None,
        filename_provider: FilenameProvider | None = None,
        arrow_csv_args_fn: Callable[[], Options] | None = None,
        min_rows_per_file: int | None = None,
        ray_remote_args: Options | None = None,
        concurrency: int | None = None,
        num_rows_per_file: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        resume: bool = False,
        **arrow_csv_args: Any,
    ) -> None:
        """Writes CSV files, as `write_parquet` does. `write_options` are pyarrow.csv's."""
        sink = sinks.TableFiles(
            path,
            "csv",
            sinks.encode_csv,
            sizes=FileSizes.of(min_rows_per_file, num_rows_per_file),
            options=sinks.portable_csv_options(arrow_csv_args),
            options_fn=arrow_csv_args_fn,
            filesystem=filesystem,
            try_create_dir=try_create_dir,
            open_stream_args=arrow_open_stream_args,
            filename_provider=filename_provider,
            mode=mode,
        )
        self._write(sink, ray_remote_args, concurrency, resume)

    def write_json(
        self,
        path: Path,
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Options | None = None,
        filename_provider: FilenameProvider | None = None,
        pandas_json_args_fn: Callable[[], Options] | None = None,
        min_rows_per_file: int | None = None,
        ray_remote_args: Options | None = None,
        concurrency: int | None = None,
        num_rows_per_file: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        resume: bool = False,
        **pandas_json_args: Any,
    ) -> None:
        """Writes files with a JSON object on each line, as `write_parquet` does.

        Times are milliseconds since 1970. The other arguments are those of `DataFrame.to_json`,
        such as `date_format="iso"`.
        """
        sink = sinks.TableFiles(
            path,
            "json",
            sinks.encode_json,
            sizes=FileSizes.of(min_rows_per_file, num_rows_per_file),
            options=pandas_json_args,
            options_fn=pandas_json_args_fn,
            filesystem=filesystem,
            try_create_dir=try_create_dir,
            open_stream_args=arrow_open_stream_args,
            filename_provider=filename_provider,
            mode=mode,
        )
        self._write(sink, ray_remote_args, concurrency, resume)

    def write_numpy(
        self,
        path: Path,
        *,
        column: str,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Options | None = None,
        filename_provider: FilenameProvider | None = None,
        min_rows_per_file: int | None = None,
        ray_remote_args: Options | None = None,
        concurrency: int | None = None,
        num_rows_per_file: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        resume: bool = False,
    ) -> None:
        """Writes one column as .npy files, as `write_parquet` does."""
        sink = sinks.TableFiles(
            path,
            "npy",
            sinks.encode_numpy,
            sizes=FileSizes.of(min_rows_per_file, num_rows_per_file),
            options={"column": column},
            filesystem=filesystem,
            try_create_dir=try_create_dir,
            open_stream_args=arrow_open_stream_args,
            filename_provider=filename_provider,
            mode=mode,
        )
        self._write(sink, ray_remote_args, concurrency, resume)

    def write_images(
        self,
        path: Path,
        column: str,
        file_format: str = "png",
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Options | None = None,
        filename_provider: FilenameProvider | None = None,
        ray_remote_args: Options | None = None,
        concurrency: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        resume: bool = False,
    ) -> None:
        """Writes an image file for each array in a column, as `write_parquet` does."""
        sink = sinks.ImageFiles(
            path,
            column,
            file_format,
            filesystem=filesystem,
            try_create_dir=try_create_dir,
            open_stream_args=arrow_open_stream_args,
            filename_provider=filename_provider,
            mode=mode,
        )
        self._write(sink, ray_remote_args, concurrency, resume)

    def write_sql(
        self,
        sql: str,
        connection_factory: Callable[[], Any],
        ray_remote_args: Options | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Runs a statement such as `INSERT INTO t VALUES (?, ?)` with the values of each row.

        Each task opens a DB-API connection with `connection_factory`, and commits once.
        """
        self._write(Statement(sql, connection_factory), ray_remote_args, concurrency)

    def write_datasink(
        self,
        datasink: Datasink[Any],
        *,
        ray_remote_args: Options | None = None,
        concurrency: int | None = None,
        resume: bool = False,
    ) -> None:
        """Writes the rows to a `Datasink` of your own. `resume` is for one that writes files."""
        if not isinstance(datasink, Datasink):
            raise TypeError(f"datasink must be an instance of a Datasink, but got {datasink!r}.")
        self._write(datasink, ray_remote_args, concurrency, resume)

    def to_pandas(self, limit: int | None = None) -> Any:
        """All rows as one DataFrame. More than `limit` are an error."""
        return blocks.to_frame(blocks.concatenate(self._all(limit)))

    def to_pandas_refs(self) -> list[localray.ObjectRef[Any]]:
        """The ref of a DataFrame for each block."""
        return exchange.refs_of(self._spans(keeps_all=True), blocks.to_frame)

    def to_arrow_refs(self) -> list[localray.ObjectRef[Any]]:
        """The ref of an Arrow table for each block."""
        return list(map(whole_block, self._spans(keeps_all=True)))

    def to_numpy_refs(self, *, column: str | None = None) -> list[localray.ObjectRef[Any]]:
        """For each block, the ref of a dict of arrays, or of the array of one `column`."""
        return exchange.refs_of(
            self._spans(keeps_all=True), partial(exchange.block_to_arrays, column)
        )

    def iter_internal_ref_bundles(self) -> Iterator[RefBundle]:
        """The ref of each block: an Arrow table, or straight after `from_pandas` a DataFrame."""
        if not isinstance(self._node, exchange.StoredFrames):
            yield from super().iter_internal_ref_bundles()
            return
        for span in self._node.spans:
            (ref,) = exchange.refs_of([span], blocks.to_frame)
            yield RefBundle(((ref, BlockMetadata(span.rows, span.nbytes)),))

    def to_modin(self) -> Any:
        """A Modin DataFrame with a partition for each block."""
        partitions = require("modin.distributed.dataframe.pandas", "to_modin()")
        return partitions.from_partitions(self.to_pandas_refs(), axis=0)

    def to_dask(self, meta: Any = None, verify_meta: bool = True) -> Any:
        """A Dask DataFrame with a partition for each block, which stays in the object store."""
        dask = require("dask", "to_dask()", "'dask[dataframe]'")
        frames = require("dask.dataframe", "to_dask()", "'dask[dataframe]'")
        # Each ref is wrapped, so that no scheduler replaces it with its value.
        parts = [dask.delayed(partial(localray.get, ref))() for ref in self.to_pandas_refs()]
        return frames.from_delayed(parts, meta=meta, verify_meta=verify_meta)

    def _write(
        self,
        sink: Datasink[Any],
        remote_options: Options | None,
        concurrency: int | None,
        resume: bool = False,
    ) -> None:
        if resume:
            note_unportable("Ray lacks resume=True in a write. Write all of it again.")
        compute = Compute.of(None, None, concurrency, dict(remote_options or {}))
        if not sink.supports_distributed_writes:
            compute = options.on_this_node(compute)
        writing.write(self._spans, self._node, sink, compute, resume=resume)
