"""The functions that make a Dataset from files, a database or a user's source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from localray.data.checks import refuse
from localray.data.compute import ActorPoolStrategy, Compute, Strategy
from localray.data.csv import Csv
from localray.data.dataset import Dataset
from localray.data.datasource import (
    Datasource,
    FileBasedDatasource,
    FileShuffleConfig,
    Partitioning,
    PartitionStyle,
    PathPartitionFilter,
)
from localray.data.io import options as checked
from localray.data.io.binary import Arrays, Bytes, Images
from localray.data.io.custom import Custom
from localray.data.io.format import Format
from localray.data.io.paths import File, Locator, Paths, find, listed
from localray.data.io.scan import Scan
from localray.data.io.sql import Query
from localray.data.io.text import Json, Text
from localray.data.parquet import Parquet

Shuffle = str | FileShuffleConfig | None

_JSON_EXTENSIONS = tuple(
    f"{kind}{codec}" for codec in ("", ".gz", ".br", ".zst", ".lz4") for kind in ("json", "jsonl")
)
_IMAGE_EXTENSIONS = ("png", "jpg", "jpeg", "tif", "tiff", "bmp", "gif")
# These tune the threads and buffers of pyarrow's scanner, which is not used.
_SCANNER_OPTIONS = ("batch_size", "batch_readahead", "fragment_readahead", "use_threads")


def read_parquet(
    paths: Paths,
    *,
    filesystem: Any = None,
    columns: Sequence[str] | None = None,
    parallelism: int = -1,
    tensor_column_schema: dict[str, tuple[Any, tuple[int, ...]]] | None = None,
    partition_filter: PathPartitionFilter | None = None,
    partitioning: Partitioning | str | None = "hive",
    merge_schema: bool = False,
    shuffle: Shuffle = None,
    include_paths: bool = False,
    file_extensions: Sequence[str] | None = ("parquet",),
    ignore_missing_paths: bool = False,
    skip_paths: Paths | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The rows of Parquet files, directories of them, or patterns such as `logs/*.parquet`.

    The schema comes from up to 16 files, or from all with `merge_schema`. `options` are a task's,
    such as `num_cpus`; `filter`, an expression of pyarrow.compute; `schema`, to which each file is
    converted; and `dataset_kwargs` for `pyarrow.parquet.ParquetFile`.
    """
    compute = checked.take_compute(options, concurrency, ray_remote_args)
    condition, schema = options.pop("filter", None), options.pop("schema", None)
    reader_options = checked.parquet_reader(options.pop("dataset_kwargs", None))
    refuse("read_parquet", **{k: v for k, v in options.items() if k not in _SCANNER_OPTIONS})
    if not isinstance(schema, pa.Schema | None):
        raise TypeError(f"schema must be a pyarrow.Schema, but got {schema!r}.")
    if columns is not None:
        if isinstance(columns, str) or not len(columns):
            raise ValueError(f"columns must be a list of one or more names, but got {columns!r}.")
        columns = list(dict.fromkeys([*columns, "path"] if include_paths else columns))
    locator = Locator(filesystem)
    skipped = {locator.locate(path)[1] for path in listed(skip_paths or [])}
    if skipped:
        paths = [path for path in listed(paths) if locator.locate(path)[1] not in skipped]
    found = find(paths, filesystem, file_extensions, ignore_missing_paths)
    scan = _scan(
        "read_parquet",
        Parquet(schema, merge_schema, tensor_column_schema, reader_options),
        [file for file in found if file.path not in skipped],
        compute,
        checked.num_blocks(parallelism, override_num_blocks),
        partition_filter,
        partitioning,
        include_paths,
        shuffle,
    )
    return Dataset(replace(scan, chosen=columns and list(columns), condition=condition))


def read_csv(
    paths: Paths,
    *,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: dict[str, Any] | None = None,
    partition_filter: PathPartitionFilter | None = None,
    partitioning: Partitioning | str | None = "hive",
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    fallback_strategy: None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The rows of CSV files, directories of them, or patterns such as `logs/*.csv`.

    `options` are a task's, such as `num_cpus`, and pyarrow.csv's `read_options`, `parse_options`
    and `convert_options`.
    """
    options["fallback_strategy"] = fallback_strategy
    compute = checked.take_compute(options, concurrency, ray_remote_args)
    scan = _scan(
        "read_csv",
        Csv(arrow_open_stream_args or {}, options),
        find(paths, filesystem, file_extensions, ignore_missing_paths),
        compute,
        checked.num_blocks(parallelism, override_num_blocks),
        partition_filter,
        partitioning,
        include_paths,
        shuffle,
    )
    return Dataset(scan)


def read_json(
    paths: Paths,
    *,
    lines: bool = False,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: dict[str, Any] | None = None,
    partition_filter: PathPartitionFilter | None = None,
    partitioning: Partitioning | str | None = "hive",
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = _JSON_EXTENSIONS,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """A row for each object in JSON files: one on each line, in an array, or alone.

    With `lines`, each line must be an object, and dates stay text. `options` are a task's, and
    pyarrow.json's `parse_options`.
    """
    compute = checked.take_compute(options, concurrency, ray_remote_args)
    scan = _scan(
        "read_json",
        Json(arrow_open_stream_args or {}, lines, options),
        find(paths, filesystem, file_extensions, ignore_missing_paths),
        compute,
        checked.num_blocks(parallelism, override_num_blocks),
        partition_filter,
        partitioning,
        include_paths,
        shuffle,
    )
    return Dataset(scan)


def read_text(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    drop_empty_lines: bool = True,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: dict[str, Any] | None = None,
    partition_filter: PathPartitionFilter | None = None,
    partitioning: Partitioning | str | None = None,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """A row for each line of text files, in the column "text". `options` are a task's."""
    compute = checked.take_compute(options, concurrency, ray_remote_args, is_all=True)
    scan = _scan(
        "read_text",
        Text(arrow_open_stream_args or {}, encoding, drop_empty_lines),
        find(paths, filesystem, file_extensions, ignore_missing_paths),
        compute,
        checked.num_blocks(parallelism, override_num_blocks),
        partition_filter,
        partitioning,
        include_paths,
        shuffle,
    )
    return Dataset(scan)


def read_binary_files(
    paths: Paths,
    *,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: dict[str, Any] | None = None,
    partition_filter: PathPartitionFilter | None = None,
    partitioning: Partitioning | str | None = None,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """A row for each file, with its content in the column "bytes". `options` are a task's."""
    compute = checked.take_compute(options, concurrency, ray_remote_args, is_all=True)
    scan = _scan(
        "read_binary_files",
        Bytes(arrow_open_stream_args or {}),
        find(paths, filesystem, file_extensions, ignore_missing_paths),
        compute,
        checked.num_blocks(parallelism, override_num_blocks),
        partition_filter,
        partitioning,
        include_paths,
        shuffle,
    )
    return Dataset(scan)


def read_images(
    paths: Paths,
    *,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_file_args: dict[str, Any] | None = None,
    partition_filter: PathPartitionFilter | None = None,
    partitioning: Partitioning | str | None = None,
    size: tuple[int, int] | None = None,
    mode: str | None = None,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = _IMAGE_EXTENSIONS,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """A row for each image file, with an array in the column "image".

    `size` is (height, width), and `mode` one of Pillow's, such as "RGB". `options` are a task's.
    """
    compute = checked.take_compute(options, concurrency, ray_remote_args, is_all=True)
    scan = _scan(
        "read_images",
        Images(arrow_open_file_args or {}, size, mode),
        find(paths, filesystem, file_extensions, ignore_missing_paths),
        compute,
        checked.num_blocks(parallelism, override_num_blocks),
        partition_filter,
        partitioning,
        include_paths,
        shuffle,
    )
    return Dataset(scan)


def read_numpy(
    paths: Paths,
    *,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: dict[str, Any] | None = None,
    partition_filter: PathPartitionFilter | None = None,
    partitioning: Partitioning | str | None = None,
    allow_pickle: bool = False,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = ("npy",),
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The rows of arrays in .npy files, in the column "data".

    `options` are a task's, and those of `numpy.load`. Set `allow_pickle` only for files that you
    trust, since a pickle can run any code.
    """
    compute = checked.take_compute(options, concurrency, ray_remote_args)
    scan = _scan(
        "read_numpy",
        Arrays(arrow_open_stream_args or {}, {**options, "allow_pickle": allow_pickle}),
        find(paths, filesystem, file_extensions, ignore_missing_paths),
        compute,
        checked.num_blocks(parallelism, override_num_blocks),
        partition_filter,
        partitioning,
        include_paths,
        shuffle,
    )
    return Dataset(scan)


def read_sql(
    sql: str,
    connection_factory: Callable[[], Any],
    *,
    sql_params: Any = None,
    shard_keys: list[str] | None = None,
    shard_hash_fn: str = "MD5",
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The rows of a query. `connection_factory` opens a DB-API connection, in each task.

    The connector binds `sql_params`. With `shard_keys`, several tasks each read the rows whose
    keys have some values of `shard_hash_fn`. `options` are a task's.
    """
    compute = checked.take_compute(options, concurrency, ray_remote_args, is_all=True)
    query = Query(sql, connection_factory, sql_params, shard_keys, shard_hash_fn)
    return Dataset(Custom(query, compute, checked.num_blocks(parallelism, override_num_blocks)))


def read_datasource(
    datasource: Datasource,
    *,
    parallelism: int = -1,
    concurrency: int | None = None,
    compute: Strategy | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The rows of a `Datasource` of your own. `options` are a task's."""
    if not isinstance(datasource, Datasource):
        raise TypeError(f"datasource must be an instance of a Datasource, but got {datasource!r}.")
    if isinstance(compute, ActorPoolStrategy):
        refuse("read_datasource", compute=compute)
    concurrency = concurrency or getattr(compute, "size", None)
    # As in Ray, the other options are for an interface that a Datasource no longer has.
    where = checked.take_compute(options, concurrency, ray_remote_args)
    if not datasource.supports_distributed_reads:
        where = checked.on_this_node(where)
    num_blocks = checked.num_blocks(parallelism, override_num_blocks)
    if not isinstance(datasource, FileBasedDatasource):
        return Dataset(Custom(datasource, where, num_blocks))
    scan = _scan(
        datasource.get_name(),
        datasource._format(),
        datasource._files,
        where,
        num_blocks,
        datasource._partition_filter,
        datasource._partitioning,
        datasource._include_paths,
        datasource._shuffle,
    )
    return Dataset(replace(scan, chosen=datasource._chosen))


def _scan(
    name: str,
    format: Format,
    files: list[File],
    compute: Compute,
    num_blocks: int | None,
    partition_filter: PathPartitionFilter | None,
    partitioning: Partitioning | str | None,
    include_paths: bool,
    shuffle: Shuffle,
) -> Scan:
    if partitioning == "hive":
        partitioning = Partitioning(PartitionStyle.HIVE)
    if not isinstance(partitioning, Partitioning | None):
        raise ValueError(f"partitioning must be a Partitioning or None, but got {partitioning!r}.")
    if partition_filter is not None:
        kept = set(partition_filter([file.path for file in files]))
        files = [file for file in files if file.path in kept]
    if not files:
        raise ValueError("No input files are left once partition_filter and skip_paths apply.")
    order = FileShuffleConfig._of(shuffle)
    return Scan(name, format, tuple(files), compute, num_blocks, partitioning, include_paths, order)
