"""Trades blocks with other libraries as refs, so that no row passes through the caller."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

import localray
from localray.data import blocks, columns
from localray.data.blocks import Block
from localray.data.compute import OVERDRAWING
from localray.data.flow import Span, rows_of
from localray.data.sources import Stored


class StoredFrames(Stored):
    """Blocks that were DataFrames. Ray keeps them so, and libraries that ask for blocks know it."""

    @classmethod
    def of(cls, stored: Stored) -> StoredFrames:
        return cls(stored.name, stored.spans)


def store(name: str, convert: Callable[[Any], Block], given: Any) -> Stored:
    """`name` is that of the function which takes values where this takes their refs."""
    refs = given if isinstance(given, list) else [given]
    if not all(isinstance(ref, localray.ObjectRef) for ref in refs):
        raise TypeError(
            f"{name}_refs() takes an ObjectRef or a list of them. For values, use {name}."
        )
    task = localray.remote(_to_block).options(num_returns=2, **OVERDRAWING)
    made: list[Any] = [task.remote(convert, ref) for ref in refs]
    sizes = localray.get([size for _, size in made])
    spans = (Span(block, 0, *size) for (block, _), size in zip(made, sizes, strict=True))
    return Stored(f"{name}_refs", tuple(spans))


def refs_of(
    spans: Iterable[Span], convert: Callable[[Block], Any]
) -> list[localray.ObjectRef[Any]]:
    task = localray.remote(_from_block).options(**OVERDRAWING)
    return [task.remote(convert, span.ref, span.start, span.stop) for span in spans]


def frame_to_block(frame: Any) -> Block:
    if not blocks.is_frame(frame):
        raise TypeError(f"Expected a pandas DataFrame, but got {type(frame).__name__}.")
    return blocks.from_frame(frame)


def table_to_block(table: Any) -> Block:
    if isinstance(table, bytes):
        return pa.ipc.open_stream(table).read_all()
    if not isinstance(table, pa.Table | pa.RecordBatch):
        raise TypeError(f"Expected a pyarrow Table, but got {type(table).__name__}.")
    if len(set(names := table.schema.names)) < len(names):
        raise ValueError(f"Column names must differ, but a table has {names}.")
    blocks.report_range_index(table.schema)
    return blocks.from_batch(table)


def array_to_block(array: Any) -> Block:
    if not isinstance(array, np.ndarray) or not array.ndim:
        raise TypeError(f"Expected a NumPy array with an axis of rows, but got {array!r:.80}.")
    return pa.table({"data": columns.from_values(array)})


def block_to_arrays(column: str | None, block: Block) -> Any:
    if column is None:
        return blocks.to_batch(block, "numpy")
    return columns.to_numpy(blocks.select(block, [column])[0])


def _to_block(convert: Callable[[Any], Block], value: Any) -> tuple[Block, tuple[int, int]]:
    block = convert(value)
    return block, (len(block), blocks.size_of(block))


def _from_block(convert: Callable[[Block], Any], block: Block, start: int, stop: int) -> Any:
    return convert(rows_of(block, start, stop))
