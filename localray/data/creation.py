"""The functions that make a Dataset from numbers, or from what is in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import localray
from localray.core.optional import require
from localray.data import blocks, exchange, execution, planning, sources
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.checks import check_count, check_optional_count
from localray.data.compute import Compute
from localray.data.dataset import Dataset, MaterializedDataset
from localray.data.io import generated, options
from localray.data.io.custom import Custom

Refs = localray.ObjectRef[Any] | list[localray.ObjectRef[Any]]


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
    num_blocks = options.num_blocks(parallelism, override_num_blocks)
    return Dataset(sources.Numbers(int(n), compute, num_blocks))


def range_tensor(
    n: int,
    *,
    shape: tuple[int, ...] = (1,),
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """For each number from 0 up to `n`, an array filled with it, in the column "data"."""
    check_count("n", n, at_least=0)
    for length in shape:
        check_count("Each number in shape", length)
    compute = Compute.of(None, None, concurrency, {})
    num_blocks = options.num_blocks(parallelism, override_num_blocks)
    return Dataset(Custom(generated.Tensors(int(n), tuple(shape)), compute, num_blocks))


def from_items(
    items: Sequence[Any], *, parallelism: int = -1, override_num_blocks: int | None = None
) -> MaterializedDataset:
    """A row for each item. One that is not a dict goes in the column "item"."""
    if isinstance(items, str | bytes | Mapping) or blocks.is_frame(items):
        raise TypeError(f"items must be a list of rows, but got a {type(items).__name__}.")
    num_blocks = options.num_blocks(parallelism, override_num_blocks)
    table = blocks.from_rows([i if isinstance(i, Mapping) else {"item": i} for i in items])
    stored = _store("from_items", [table], num_blocks or _default_num_blocks(table))
    return MaterializedDataset(stored)


def from_pandas(dfs: Any, override_num_blocks: int | None = None) -> MaterializedDataset:
    """A block for each DataFrame. An index that holds data becomes columns."""
    stored = _store("from_pandas", _each(exchange.frame_to_block, dfs), override_num_blocks)
    return MaterializedDataset(exchange.StoredFrames.of(stored))


def from_arrow(tables: Any, *, override_num_blocks: int | None = None) -> MaterializedDataset:
    """A block for each Arrow table, or for the bytes of one in Arrow's streaming format."""
    stored = _store("from_arrow", _each(exchange.table_to_block, tables), override_num_blocks)
    return MaterializedDataset(stored)


def from_numpy(ndarrays: Any) -> MaterializedDataset:
    """A block for each array, with a row for each step along its first axis, in "data"."""
    stored = _store("from_numpy", _each(exchange.array_to_block, ndarrays), None)
    return MaterializedDataset(stored)


def from_pandas_refs(dfs: Refs) -> MaterializedDataset:
    """As `from_pandas`, for DataFrames that are in the object store."""
    stored = exchange.store("from_pandas", exchange.frame_to_block, dfs)
    return MaterializedDataset(exchange.StoredFrames.of(stored))


def from_arrow_refs(tables: Refs) -> MaterializedDataset:
    """As `from_arrow`, for tables that are in the object store."""
    return MaterializedDataset(exchange.store("from_arrow", exchange.table_to_block, tables))


def from_numpy_refs(ndarrays: Refs) -> MaterializedDataset:
    """As `from_numpy`, for arrays that are in the object store."""
    return MaterializedDataset(exchange.store("from_numpy", exchange.array_to_block, ndarrays))


def from_torch(dataset: Any, local_read: bool = False) -> Dataset:
    """The items of a PyTorch dataset, in the column "item".

    One task reads them, which with `local_read` runs on this node.
    """
    if not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__iter__"):
        raise TypeError(f"dataset must be a PyTorch dataset, but got {type(dataset).__name__}.")
    compute = Compute.of(None, None, None, {})
    source = generated.OneTask("from_torch", partial(generated.torch_blocks, dataset))
    return Dataset(Custom(source, options.on_this_node(compute) if local_read else compute, None))


def from_huggingface(
    dataset: Any,
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """The rows of a Hugging Face `Dataset`, or of an `IterableDataset`, which one task reads."""
    datasets = require("datasets", "from_huggingface()")
    num_blocks = options.num_blocks(parallelism, override_num_blocks)
    if isinstance(dataset, datasets.IterableDataset):
        source = generated.OneTask(
            "from_huggingface", partial(generated.huggingface_blocks, dataset)
        )
        return Dataset(Custom(source, Compute.of(None, None, concurrency, {}), num_blocks))
    if isinstance(dataset, Mapping):
        raise TypeError(f"Choose one of the splits {list(dataset)}, as in dataset['train'].")
    if not isinstance(dataset, datasets.Dataset):
        raise TypeError(f"dataset must be one of Hugging Face, but got {type(dataset).__name__}.")
    table = dataset.with_format("arrow")[:].replace_schema_metadata()
    stored = _store("from_huggingface", [table], num_blocks or _default_num_blocks(table))
    return MaterializedDataset(stored)


def from_modin(df: Any) -> MaterializedDataset:
    """A block for each partition of rows of a Modin DataFrame that runs on this runtime."""
    partitions = require("modin.distributed.dataframe.pandas", "from_modin()")
    return from_pandas_refs(partitions.unwrap_partitions(df, axis=0))


def from_dask(df: Any) -> MaterializedDataset:
    """A block for each partition of a Dask DataFrame, which is computed in tasks here."""
    require("dask.dataframe", "from_dask()", "'dask[dataframe]'")
    from localray.util.dask import ray_dask_get

    if not hasattr(df, "to_delayed") or not hasattr(df, "columns"):
        raise TypeError(f"df must be a Dask DataFrame, but got {type(df).__name__}.")
    optimized = df.optimize()
    graph, keys = optimized.__dask_graph__(), optimized.__dask_keys__()
    return from_pandas_refs(list(ray_dask_get(graph, keys, ray_persist=True)))


def _each(convert: Any, values: Any) -> list[Block]:
    return list(map(convert, values if isinstance(values, list) else [values]))


def _default_num_blocks(table: Block) -> int:
    fewest = planning.default_num_blocks(execution.capacity())
    return max(fewest, math.ceil(blocks.size_of(table) / BLOCK_SIZE))


def _store(name: str, tables: list[Block], num_blocks: int | None) -> sources.Stored:
    check_optional_count("override_num_blocks", num_blocks)
    if num_blocks:
        whole = blocks.concatenate(tables)
        bounds = blocks.divide(len(whole), num_blocks)
        tables = [whole.slice(start, stop - start) for start, stop in bounds]
    return sources.store(name, tables)
