"""A block is an Arrow table. User code sees it as rows, or as a batch in one of three formats."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from localray.data import columns

Block: TypeAlias = pa.Table
Row = dict[str, Any]

BLOCK_SIZE = 16 * 2**20  # Bytes that a source aims for.

_FORMATS = ("default", "numpy", "pandas", "pyarrow", None)
# The key, in a field's metadata, of a pandas dtype that its Arrow type does not imply.
_DTYPE = b"localray.dtype"


def check_format(batch_format: object) -> None:
    if batch_format not in _FORMATS:
        raise ValueError(f"batch_format must be one of {_FORMATS}, but got {batch_format!r}.")


def from_rows(rows: Sequence[Mapping[str, Any]]) -> Block:
    """A row that lacks a key has None there."""
    names = dict.fromkeys(name for row in rows for name in row)
    return _table({name: columns.from_values([row.get(name) for row in rows]) for name in names})


def to_rows(block: Block) -> list[Row]:
    names = block.column_names
    values = zip(*map(columns.to_values, block.columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in values]


def from_batch(batch: object) -> Block:
    if isinstance(batch, pa.Table | pa.RecordBatch):
        return pa.table(batch)
    if is_frame(batch):
        return from_frame(batch)
    if not isinstance(batch, Mapping):
        raise ValueError(
            "A function for map_batches() must return or yield a dict of columns, a pandas "
            f"DataFrame or a pyarrow Table, but gave a {type(batch).__name__}. For one column, "
            "return {'name': values}."
        )
    return _table({name: _column(name, values) for name, values in batch.items()})


def to_batch(block: Block, batch_format: str | None, *, writable: bool = False) -> Any:
    if batch_format in ("pyarrow", None):
        return block
    if batch_format == "pandas":
        return to_frame(block)
    arrays = map(columns.to_numpy, block.columns)
    return {
        name: array.copy() if writable and not array.flags.writeable else array
        for name, array in zip(block.column_names, arrays, strict=True)
    }


def is_frame(value: object) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def from_frame(frame: Any) -> Block:
    """The index is left out."""
    if not frame.columns.is_unique:
        raise ValueError(f"Column names must differ, but a DataFrame has {list(frame.columns)}.")
    block = _table({name: columns.from_series(series) for name, series in frame.items()})
    fields = [
        field.with_metadata({_DTYPE: dtype.name})
        if dtype.name.startswith(("Int", "UInt", "Float", "boolean"))
        else field
        for field, dtype in zip(block.schema, frame.dtypes, strict=True)
    ]
    return pa.table(block.columns, schema=pa.schema(fields))


def to_frame(block: Block) -> Any:
    import pandas as pd

    def convert(field: pa.Field, column: pa.ChunkedArray) -> Any:
        if not columns.is_native(column):
            return columns.objects(columns.to_values(column))
        if name := (field.metadata or {}).get(_DTYPE):
            dtype = pd.api.types.pandas_dtype(name.decode())
            if pa.from_numpy_dtype(dtype.numpy_dtype) == field.type:  # It may have been widened.
                return dtype.__from_arrow__(column)
        return column.to_pandas()

    pairs = zip(block.schema, block.columns, strict=True)
    return pd.DataFrame({field.name: convert(field, column) for field, column in pairs}, copy=True)


def concatenate(blocks: Iterable[Block]) -> Block:
    """Blocks that were made apart may differ in their columns and types. No value is lost."""
    parts = list(blocks)
    parts = [part for part in parts if part.num_rows] or parts[:1] or [pa.table({})]
    if all(part.schema == parts[0].schema for part in parts[1:]):
        return pa.concat_tables(parts)
    names = dict.fromkeys(name for part in parts for name in part.column_names)
    return pa.table({name: _joined(name, parts) for name in names})


def divide(count: int, parts: int) -> Iterable[tuple[int, int]]:
    """The bounds of about equal runs of rows. None is empty, unless it is the only one."""
    parts = max(1, min(parts, count))
    return pairwise(count * index // parts for index in range(parts + 1))


def compact(block: Block) -> Block:
    """A slice is pickled with all of the table that it was cut from, so copy it out first."""
    if block.get_total_buffer_size() <= 1.25 * block.nbytes:
        return block
    copies = [
        pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)
        for column in block.columns
    ]
    return pa.table(copies, schema=block.schema)


def _joined(name: str, parts: list[Block]) -> pa.ChunkedArray:
    pieces = [
        part.select([name]) if name in part.column_names else pa.table({name: pa.nulls(len(part))})
        for part in parts
    ]
    if all(columns.is_native(piece[0]) for piece in pieces):
        try:
            return pa.concat_tables(pieces, promote_options="permissive")[0]
        except pa.ArrowException:
            pass
    elif len({str(piece[0].type) for piece in pieces}) == 1:
        return pa.concat_tables(pieces)[0]
    return columns.pickled([value for piece in pieces for value in columns.to_values(piece[0])])


def _column(name: str, values: Any) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].Series):
        return columns.from_series(values)
    if isinstance(values, list | tuple | range):
        return columns.from_values(values)
    if hasattr(values, "__array__") and (array := np.asarray(values)).ndim:
        # Arrow would share the memory, which the function may fill again for its next batch.
        return columns.from_values(array.copy() if array.flags.writeable else array)
    raise ValueError(
        f"The column {name!r} of a batch must be a list or an array with a value for each row, "
        f"but is a {type(values).__name__}. For a batch of one row, put the value in a list."
    )


def _table(arrays: dict[str, pa.Array]) -> Block:
    if not all(isinstance(name, str) for name in arrays):
        raise ValueError(f"Column names must be strings, but got {list(arrays)}.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of a batch must be equally long, but have {lengths} rows.")
    return pa.table(arrays)
