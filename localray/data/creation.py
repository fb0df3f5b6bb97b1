"""The functions that make a Dataset."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import localray
from localray.data import blocks, exchange, execution, files, planning, sources
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.checks import check_count, check_optional_count, outside, refuse
from localray.data.compute import Compute
from localray.data.csv import Csv
from localray.data.dataset import Dataset
from localray.data.files import FileReader, Path
from localray.data.parquet import Parquet

_REMOTE_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type"),
    *("label_selector", "max_calls", "runtime_env"),
)


def range(
    n: int,
    *,
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """The numbers from 0 up to `n`, in the column "id"."""
    check_count("n", n, at_least=0)
    compute = Compute.of(None, None, concurrency, {})
    num_blocks = _num_blocks(parallelism, override_num_blocks)
    return Dataset(sources.Range(f"range({n})", compute, num_blocks, int(n)))


def from_items(
    items: Sequence[Any], *, parallelism: int = -1, override_num_blocks: int | None = None
) -> Dataset:
    """A row for each item. One that is not a dict goes in the column "item"."""
    if isinstance(items, str | bytes | Mapping) or blocks.is_frame(items):
        raise TypeError(f"items must be a list of rows, but got a {type(items).__name__}.")
    num_blocks = _num_blocks(parallelism, override_num_blocks)
    table = blocks.from_rows([i if isinstance(i, Mapping) else {"item": i} for i in items])
    num_blocks = num_blocks or max(
        planning.default_num_blocks(execution.capacity()), math.ceil(table.nbytes / BLOCK_SIZE)
    )
    return Dataset(sources.store("from_items", _divided(table, num_blocks)))


def from_pandas(dfs: Any, override_num_blocks: int | None = None) -> Dataset:
    """A block for each DataFrame, without its index."""
    check_optional_count("override_num_blocks", override_num_blocks)
    frames = dfs if isinstance(dfs, list) else [dfs]
    for frame in frames:
        if not blocks.is_frame(frame):
            raise TypeError(
                f"dfs must be a pandas DataFrame or a list of them, but got {type(frame).__name__}."
            )
    tables = list(map(blocks.from_frame, frames))
    if override_num_blocks:
        tables = _divided(blocks.concatenate(tables), override_num_blocks)
    return Dataset(sources.store("from_pandas", tables))


def from_pandas_refs(dfs: localray.ObjectRef[Any] | list[localray.ObjectRef[Any]]) -> Dataset:
    """As `from_pandas`, for DataFrames that are in the object store."""
    refs = dfs if isinstance(dfs, list) else [dfs]
    if not all(isinstance(ref, localray.ObjectRef) for ref in refs):
        raise TypeError("dfs must be an ObjectRef or a list of them. For values, use from_pandas.")
    return Dataset(exchange.store_frames(refs))


def read_csv(
    paths: Path | Sequence[Path],
    *,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: dict[str, Any] | None = None,
    partition_filter: None = None,
    partitioning: str | None = "hive",
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: None = None,
    file_extensions: Sequence[str] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    fallback_strategy: None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The rows of CSV files, or of directories of them.

    `options` are a task's, such as `num_cpus`, and pyarrow.csv's `read_options`, `parse_options`
    and `convert_options`.
    """
    refuse(
        "read_csv",
        partition_filter=partition_filter,
        shuffle=shuffle,
        fallback_strategy=fallback_strategy,
    )
    compute = _take_compute(options, concurrency, ray_remote_args)
    reader = FileReader(
        "read_csv",
        compute,
        _num_blocks(parallelism, override_num_blocks),
        Csv(arrow_open_stream_args or {}, options),
        _is_hive(partitioning),
        include_paths,
        files.find(paths, filesystem, file_extensions, ignore_missing_paths),
    )
    return Dataset(reader)


def read_parquet(
    paths: Path | Sequence[Path],
    *,
    filesystem: Any = None,
    columns: Sequence[str] | None = None,
    parallelism: int = -1,
    partitioning: str | None = "hive",
    include_paths: bool = False,
    file_extensions: Sequence[str] | None = ("parquet",),
    ignore_missing_paths: bool = False,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The rows of Parquet files, or of directories of them.

    `options` are a task's, such as `num_cpus`, and `filter`, an expression of pyarrow.compute.
    """
    compute = _take_compute(options, concurrency, ray_remote_args)
    condition = options.pop("filter", None)
    refuse("read_parquet", **options)
    if columns is not None:
        if isinstance(columns, str) or not len(columns):
            raise ValueError(f"columns must be a list of one or more names, but got {columns!r}.")
        columns = list(dict.fromkeys([*columns, "path"] if include_paths else columns))
    reader = FileReader(
        "read_parquet",
        compute,
        _num_blocks(parallelism, override_num_blocks),
        Parquet(columns, condition),
        _is_hive(partitioning),
        include_paths,
        files.find(paths, filesystem, file_extensions, ignore_missing_paths),
    )
    return Dataset(reader)


def _take_compute(
    options: dict[str, Any], concurrency: int | None, remote_options: dict[str, Any] | None
) -> Compute:
    """Removes a task's options from `options`."""
    taken = {name: options.pop(name) for name in _REMOTE_OPTIONS if name in options}
    given = {name: value for name, value in taken.items() if value is not None}
    return Compute.of(None, None, concurrency, {**(remote_options or {}), **given})


def _num_blocks(parallelism: int, override: int | None) -> int | None:
    """`parallelism` is the older name."""
    check_optional_count("override_num_blocks", override)
    if parallelism == -1:
        return override
    check_count("parallelism", parallelism)
    return override or parallelism


def _is_hive(partitioning: object) -> bool:
    if partitioning not in ("hive", None):
        raise ValueError(outside("A partitioning other than 'hive' or None"))
    return partitioning is not None


def _divided(table: Block, parts: int) -> list[Block]:
    return [table.slice(start, stop - start) for start, stop in blocks.divide(len(table), parts)]
