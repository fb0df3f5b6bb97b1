"""A block is an Arrow table. User code sees it as rows, or as a batch in one of three formats."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from localray.data import columns, task

Block: TypeAlias = pa.Table
Row = dict[str, Any]

BLOCK_SIZE = 16 * 2**20  # Bytes that a source aims for.
EMPTY: Block = pa.Table.from_arrays([], [])

_MOST_ROWS, _RUN_BYTES = 2048, 2**21  # Of the rows that exist as dicts at one time.
_SMALL_CHUNK = 2**18
_INDEX_LEFT_OUT = (
    "A DataFrame has an index {}, which is left out. To keep it, give it a name of its own with "
    "rename_axis(). To drop it without this warning, call reset_index(drop=True)."
)

_FORMATS = ("default", "numpy", "pandas", "pyarrow", None)
# The key, in a field's metadata, of a pandas dtype that its Arrow type does not imply.
_DTYPE = b"localray.dtype"


class MissingColumnError(ValueError, KeyError):
    """Ray raises the one for some steps, and the other for the rest."""

    __str__ = ValueError.__str__


def check_format(batch_format: object) -> None:
    if batch_format not in _FORMATS:
        raise ValueError(f"batch_format must be one of {_FORMATS}, but got {batch_format!r}.")


def from_rows(rows: Sequence[Mapping[str, Any]], was: pa.Schema | None = None) -> Block:
    """A row that lacks a key has None there. `was` is the schema that the rows came from."""
    values = _values_by_name(rows)
    if not values:
        return without_columns(len(rows))
    types = dict(zip(was.names, was.types, strict=True)) if was else {}
    return _table({name: columns.from_values(it, types.get(name)) for name, it in values.items()})


def to_rows(block: Block) -> list[Row]:
    rows: list[Row] = [{} for _ in range(len(block))]
    # Filling them by column is twice as fast as zipping the columns.
    for name, column in zip(block.column_names, block.columns, strict=True):
        for row, value in zip(rows, columns.to_values(column), strict=True):
            row[name] = value
    return rows


def runs_of_rows(block: Block) -> Iterator[list[Row]]:
    """Rows are many times the size of their block, so only a few are made at a time."""
    count = max(1, min(_MOST_ROWS, len(block) * _RUN_BYTES // max(1, size_of(block))))
    return (to_rows(part(block, start, start + count)) for start in range(0, len(block), count))


def from_batch(batch: object, given: Block | None = None) -> Block:
    """`given` is the block whose batch a function has turned into this one."""
    if isinstance(batch, pa.Table):
        return batch
    if isinstance(batch, pa.RecordBatch):
        return pa.table(batch)
    if is_frame(batch):
        return from_frame(batch, given)
    if not isinstance(batch, Mapping):
        raise ValueError(
            "A function for map_batches() must return or yield a dict of columns, a pandas "
            f"DataFrame or a pyarrow Table, but gave a {type(batch).__name__}. For one column, "
            "return {'name': values}."
        )
    originals = _columns_of(given)
    return _table({name: column_of(name, it, originals.get(name)) for name, it in batch.items()})


def column_of(name: str, values: Any, original: pa.ChunkedArray | None = None) -> pa.Array:
    """`original` is the column that the values may have come from."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    was = None if original is None else original.type
    if "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].Series):
        array = columns.from_series(values, was)
        if values.dtype.kind != "f" or not isinstance(values.dtype, np.dtype):
            return array  # Only NumPy's floats stand in for something that pandas lacks.
        if pa.types.is_floating(array.type) and not (original and columns.has_nan(original)):
            array = pa.array(array.to_numpy(), from_pandas=True)  # NaN is how pandas marks a gap.
    elif isinstance(values, list | tuple | range):
        return columns.from_values(values, was)
    elif hasattr(values, "__array__") and (values := np.asanyarray(values)).ndim:
        # Arrow would share the memory, which the function may fill again for its next batch.
        array = columns.from_values(values.copy() if values.flags.writeable else values, was)
        if values.dtype == object:
            return array
    else:
        raise ValueError(
            f"The column {name!r} of a batch must be a list or an array with a value for each "
            "row, but is a single value. For a batch of one row, put the value in a list."
        )
    return array if original is None else columns.restored(array, original)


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


def from_frame(frame: Any, given: Block | None = None) -> Block:
    """An index that holds data becomes columns."""
    if not frame.columns.is_unique:
        raise ValueError(f"Column names must differ, but a DataFrame has {list(frame.columns)}.")
    frame = _with_index_as_columns(frame, is_result=given is not None)
    originals = _columns_of(given)
    block = _table({name: column_of(name, it, originals.get(name)) for name, it in frame.items()})
    fields = [
        field.with_metadata({_DTYPE: dtype.name})
        if dtype.name.startswith(("Int", "UInt", "Float", "boolean"))
        else field
        for field, dtype in zip(block.schema, frame.dtypes, strict=True)
    ]
    return pa.table(block.columns, schema=pa.schema(fields))


def report_range_index(schema: pa.Schema) -> None:
    """pandas stores an index of evenly spaced numbers as a note in the schema, with no column."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("name") not in (None, *schema.names):
            task.warn_once(
                f"pandas has stored the index {index['name']!r} as a range and not as a column, so "
                "it is left out. To keep it, call reset_index() before saving or converting."
            )


def to_frame(block: Block) -> Any:
    import pandas as pd

    def convert(field: pa.Field, column: pa.ChunkedArray) -> Any:
        if not columns.is_native(column):
            return columns.objects(columns.to_values(column))
        if name := (field.metadata or {}).get(_DTYPE):
            dtype = pd.api.types.pandas_dtype(name.decode())
            if pa.from_numpy_dtype(dtype.numpy_dtype) == field.type:  # It may have been widened.
                return dtype.__from_arrow__(column)
        if not pa.types.is_dictionary(field.type):
            column = columns.plain(column)
        elif columns.without_views(field.type.value_type) != field.type.value_type:
            return columns.plain(column).dictionary_encode().to_pandas()
        if columns.fits_numpy(column) or isinstance(field.type, pa.BaseExtensionType):
            return column.to_pandas()
        if pa.types.is_integer(field.type):
            dtype = pd.Int64Dtype() if pa.types.is_int64(field.type) else pd.UInt64Dtype()
            return dtype.__from_arrow__(column)
        return columns.to_numpy(column)

    pairs = zip(block.schema, block.columns, strict=True)
    converted = {field.name: convert(field, column) for field, column in pairs}
    return pd.DataFrame(converted, pd.RangeIndex(len(block)), copy=True)


def concatenate(blocks: Iterable[Block]) -> Block:
    """Blocks that were made apart may differ in their columns and types. No value is lost."""
    parts = list(blocks)
    parts = [each for each in parts if each.num_rows] or [max(parts, key=_width, default=EMPTY)]
    if len(parts) == 1:
        return parts[0]
    if not any(map(_width, parts)):
        return without_columns(sum(map(len, parts)))
    schema = parts[0].schema
    if all(each.schema == schema for each in parts[1:]):
        return pa.concat_tables(parts)
    names = dict.fromkeys(name for each in parts for name in each.column_names)
    return pa.table({name: _joined(name, parts) for name in names})


def consolidated(block: Block) -> Block:
    """Every chunk costs time in each later step, so many small ones are worth a copy."""
    if _width(block) and block.column(0).num_chunks > 1 + size_of(block) // _SMALL_CHUNK:
        with contextlib.suppress(pa.ArrowException):
            return block.combine_chunks()
    return block


def empty(schema: pa.Schema) -> Block:
    return pa.Table.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def without_columns(rows: int) -> Block:
    return pa.table([pa.nulls(rows)], names=[""]).select([])


def size_of(block: Block) -> int:
    try:
        return int(block.nbytes)
    except pa.ArrowTypeError:  # An older pyarrow cannot measure views.
        return int(block.get_total_buffer_size())


def weight_of(row: Row) -> int:
    """The bytes of its texts and arrays, which are what makes a row large."""
    return sum(
        value.nbytes if isinstance(value, np.ndarray) else len(value)
        for value in row.values()
        if isinstance(value, bytes | str | np.ndarray)
    )


def part(block: Block, start: int, stop: int | None = None) -> Block:
    """As `block[start:stop]`, which invents rows past the end of a block that has no columns."""
    return block.slice(start, (len(block) if stop is None else min(stop, len(block))) - start)


def take(block: Block, indices: Any) -> Block:
    if not _width(block):
        return without_columns(len(indices))
    return _selected(block, lambda table: table.take(indices))


def filter(block: Block, mask: Any) -> Block:
    """The rows where the mask is true, and not null."""
    if not _width(block):
        return without_columns(len(pa.chunked_array([pa.nulls(len(block))]).filter(mask)))
    return _selected(block, lambda table: table.filter(mask))


def keep(block: Block, names: Collection[str] | None) -> Block:
    """Those of the columns that the block has, in its own order. None is all."""
    if names is None:
        return block
    return block.select([name for name in block.column_names if name in names])


def select(block: Block, names: Sequence[str]) -> Block:
    if is_blank(block):
        return block
    require(names, block.column_names)
    return block.select(list(names))


def require(names: Iterable[str], available: Collection[str]) -> None:
    for name in names:
        if name not in available:
            # A reader leaves out the columns that are not used, so it knows better what there is.
            describe = task.current_task().describe_input
            about = f". {describe()}" if describe else f" among {list(available)}."
            raise MissingColumnError(f"There is no column {name!r}{about}")


def with_column(block: Block, name: str, column: pa.Array | pa.ChunkedArray) -> Block:
    """It takes the place of a column with that name, or else comes last."""
    if name in block.column_names:
        return block.set_column(block.column_names.index(name), name, column)
    return block.append_column(name, column)


def is_blank(block: Block) -> bool:
    """User code that got no rows leaves a block that does not even say what columns it lacks."""
    return not (block.num_columns or block.num_rows)


def divide(count: int, parts: int) -> Iterable[tuple[int, int]]:
    """The bounds of about equal runs of rows. None is empty, unless it is the only one."""
    parts = max(1, min(parts, count))
    return itertools.pairwise(count * index // parts for index in range(parts + 1))


def compact(block: Block) -> Block:
    """A slice is pickled with all of the table that it was cut from, so copy it out first."""
    if block.get_total_buffer_size() <= 1.25 * block.nbytes:
        return block
    copies = [
        pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)
        for column in block.columns
    ]
    return pa.table(copies, schema=block.schema)


def _values_by_name(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    # Plain dicts of one length most likely have the same keys, and then need no search for others.
    if set(map(type, rows)) == {dict} and len(set(map(len, rows))) == 1:
        with contextlib.suppress(KeyError):
            return {name: list(map(itemgetter(name), rows)) for name in rows[0]}
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names}


def _width(block: Block) -> int:
    return int(block.num_columns)


def _columns_of(block: Block | None) -> dict[str, pa.ChunkedArray]:
    return {} if block is None else dict(zip(block.column_names, block.columns, strict=True))


def _selected(block: Block, choose: Callable[[Block], Block]) -> Block:
    try:
        return choose(block)
    except pa.ArrowNotImplementedError:  # Arrow cannot choose among the rows of a view.
        schema = pa.schema(it.with_type(columns.without_views(it.type)) for it in block.schema)
        return choose(block.cast(schema)).cast(block.schema)


def _with_index_as_columns(frame: Any, *, is_result: bool) -> Any:
    index, kept = frame.index, {}
    for level, name in enumerate(index.names):
        values = index.get_level_values(level)
        if name is None and (values.dtype.kind in "iu" or not len(values)):
            # In a function's result, these are the positions that the rows had in its batch.
            is_counting = type(values).__name__ == "RangeIndex" or np.array_equal(
                values, range(len(values))
            )
            if not (is_result or is_counting):
                task.warn_once(_INDEX_LEFT_OUT.format("of integers that has no name"))
            continue
        name = ("index" if index.nlevels == 1 else f"level_{level}") if name is None else str(name)
        if name not in frame.columns and name not in kept:
            kept[name] = values
        elif name in kept or not values.equals(type(values)(frame[name])):
            task.warn_once(_INDEX_LEFT_OUT.format(f"that is named like the column {name!r}"))
    if kept:
        frame = frame.reset_index(drop=True)
        for position, (name, values) in enumerate(kept.items()):
            frame.insert(position, name, values)
    return frame


def _joined(name: str, parts: list[Block]) -> pa.ChunkedArray:
    pieces = [
        each[name] if name in each.column_names else pa.chunked_array([pa.nulls(len(each))])
        for each in parts
    ]
    if len({str(piece.type) for piece in pieces}) == 1:
        return pa.concat_tables([pa.table({name: piece}) for piece in pieces])[0]
    if all(map(columns.is_native, pieces)):
        for form in pieces, map(columns.plain, pieces):
            with contextlib.suppress(pa.ArrowException):
                tables = [pa.table({name: piece}) for piece in form]
                return pa.concat_tables(tables, promote_options="permissive")[0]
    values = [value for piece in pieces for value in columns.to_values(piece)]
    are_integers = all(pa.types.is_integer(it.type) or it.type == pa.null() for it in pieces)
    return columns.from_values(values) if are_integers else columns.pickled(values)


def _table(arrays: dict[str, pa.Array]) -> Block:
    if not all(isinstance(name, str) for name in arrays):
        raise ValueError(f"Column names must be strings, but got {list(arrays)}.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of a batch must be equally long, but have {lengths} rows.")
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))
