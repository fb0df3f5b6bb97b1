"""Parquet files, in runs of row groups. Stored Datasets name `Parquet`."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from localray.data import blocks, columns
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.io import paths, schemas
from localray.data.io.format import Format, InTasks, Part, Request
from localray.data.io.paths import File

_EXPANSION = 4  # A guess at how much larger a file's data are in memory.
_SAMPLED_FILES = 16
_SMALL_READ = 2**16  # Bytes of a column to fetch at a time, when only the first rows are wanted.


@dataclass(frozen=True)
class Parquet(Format):
    name = "Parquet"
    is_columnar = True

    declared: pa.Schema | None = None
    merge_schema: bool = False
    tensors: dict[str, tuple[Any, tuple[int, ...]]] | None = None
    reader_options: dict[str, Any] = field(default_factory=dict)

    def weight(self, file: File) -> int:
        return file.size * _EXPANSION

    def names(self, file: File) -> list[str]:
        with self._opened(file) as (parquet, _):
            return list(parquet.schema_arrow.names)

    def schema(self, found: Sequence[File], *, is_thorough: bool = False) -> pa.Schema | None:
        if self.declared is not None:
            return self.declared
        if not (self.merge_schema or is_thorough) and len(found) > _SAMPLED_FILES:
            # The sample has both ends, since columns come and go with time.
            found = [found[round(i)] for i in np.linspace(0, len(found) - 1, _SAMPLED_FILES)]
        merged = None
        for schema in paths.each(found[0].system, self._schema_of, found):
            if schema is not None:
                # A file that is corrupt or clashes is reported by the task that reads it.
                with contextlib.suppress(ValueError):
                    merged = schema if merged is None else schemas.widened(merged, schema)
        return merged

    def num_rows(self, file: File) -> int | None:
        with self._opened(file) as (parquet, _):
            return int(parquet.metadata.num_rows)

    def divide(self, file: File, request: Request, in_tasks: InTasks) -> Iterable[Part]:
        with self._opened(file) as (parquet, stream):
            metadata, kept = parquet.metadata, self._groups(parquet, stream, request)
        counts = [metadata.row_group(index).num_rows for index in kept]
        width = _row_width(metadata, kept, request.columns)
        size = min(BLOCK_SIZE / width, sum(counts) / request.fewest_parts)  # In rows.
        parts: list[Part] = []
        groups: list[int] = []
        rows = total = 0
        for index, count in zip(kept, counts, strict=True):
            groups.append(index)
            rows, total = rows + count, total + count
            is_enough = request.limit is not None and total >= request.limit
            if rows + count / 2 >= size or index == kept[-1] or is_enough:
                parts.append(Part(file, int(rows * width), tuple(groups)))
                groups, rows = [], 0
            if is_enough:
                break
        return parts or [Part(file, 0, ())]

    def read(self, part: Part, request: Request) -> Iterator[Block]:
        is_limited = request.limit is not None
        with self._opened(part.file, is_limited=is_limited) as (parquet, stream):
            schema = parquet.schema_arrow
            names = [n for n in schema.names if request.columns is None or n in request.columns]
            groups = self._groups(parquet, stream, request) if part.bounds is None else part.bounds
            rows = sum(parquet.metadata.row_group(index).num_rows for index in groups)
            weight = rows * _row_width(parquet.metadata, groups, request.columns)
            blocks.report_range_index(schema)
            types = _repeated_texts(parquet, groups, names) if request.may_encode else {}
            if types and not self.reader_options:
                options = {**self._options(part.file, is_limited), "metadata": parquet.metadata}
                parquet = type(parquet)(stream, read_dictionary=list(types), **options)
            if not rows:
                yield self._finish(blocks.empty(schema).select(names))
            elif not names:
                yield blocks.without_columns(rows)
            elif weight <= 2 * BLOCK_SIZE and not is_limited:
                yield self._finish(parquet.read_row_groups(groups, names).select(names), types)
            else:
                at_once = math.ceil(rows / math.ceil(max(1, weight) / BLOCK_SIZE))
                at_once = max(1, min(at_once, request.limit or at_once))
                for batch in parquet.iter_batches(at_once, groups, names):
                    yield self._finish(pa.Table.from_batches([batch]).select(names), types)

    @contextlib.contextmanager
    def _opened(self, file: File, *, is_limited: bool = False) -> Iterator[tuple[Any, Any]]:
        import pyarrow.parquet

        with file.open(seekable=True) as stream:
            yield pyarrow.parquet.ParquetFile(stream, **self._options(file, is_limited)), stream

    def _options(self, file: File, is_limited: bool) -> dict[str, Any]:
        return {
            "pre_buffer": not is_limited and file.system.type_name != "local",
            "buffer_size": _SMALL_READ if is_limited else 0,
            **self.reader_options,
        }

    def _schema_of(self, file: File) -> pa.Schema | None:
        try:
            with self._opened(file) as (parquet, _):
                return self._finish(blocks.empty(parquet.schema_arrow)).schema
        except (OSError, ValueError):
            return None

    def _groups(self, parquet: Any, stream: Any, request: Request) -> list[int]:
        """The row groups whose statistics leave room for a matching row."""
        groups = list(range(parquet.num_row_groups))
        if not request.predicates or self.declared is not None or self.reader_options:
            return groups
        # Statistics pass over NaN, so for floats Arrow would drop groups that have a match.
        usable = {f.name for f in parquet.schema_arrow if not pa.types.is_floating(f.type)}
        conditions = [condition for condition, names in request.predicates if names <= usable]
        if not conditions:
            return groups
        import pyarrow.dataset

        fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(stream)
        for condition in conditions:
            with contextlib.suppress(pa.ArrowException):  # The filter itself says what is wrong.
                fragment = fragment.subset(condition)
        return [group.id for group in fragment.row_groups]

    def _finish(self, block: Block, types: dict[str, pa.DataType] | None = None) -> Block:
        for name, kind in (types or {}).items():
            if pa.types.is_dictionary(block[name].type):
                block = blocks.with_column(block, name, block[name].cast(kind))
        for each in block.schema:
            if each.metadata and (tensors := _rays_tensors(each, block[each.name])) is not None:
                block = blocks.with_column(block, each.name, tensors)
        for name, (dtype, shape) in (self.tensors or {}).items():
            if name in block.column_names:
                flat = np.frombuffer(b"".join(block[name].to_pylist()), dtype)
                tensors = flat.reshape(len(block), *shape)
                kind = pa.fixed_shape_tensor(pa.from_numpy_dtype(dtype), shape)
                column = columns.from_values(tensors) if len(block) else pa.chunked_array([], kind)
                block = block.set_column(block.column_names.index(name), name, column)
        return block.replace_schema_metadata()


def _rays_tensors(field: pa.Field, column: pa.ChunkedArray) -> Any:
    """Ray Data stores an array as a flat list, with its shape in the field or beside each value."""
    name = field.metadata.get(b"ARROW:extension:name", b"")
    if name == b"ray.data.arrow_variable_shaped_tensor":
        flat, shapes = map(columns.to_numpy, column.flatten()[:2])
        pairs = zip(flat, shapes, strict=True)
        return columns.pickled([None if it is None else np.reshape(it, size) for it, size in pairs])
    described = field.metadata.get(b"ARROW:extension:metadata", b"")
    if not (name.startswith(b"ray.data.arrow_tensor") and described.startswith(b"[")):
        return None
    kind = pa.fixed_shape_tensor(field.type.value_type, json.loads(described))
    if column.null_count:
        raise ValueError(f"some rows of its column of arrays {field.name!r} are null.")
    chunks = column.cast(kind.storage_type).chunks
    return pa.chunked_array([pa.ExtensionArray.from_storage(kind, it) for it in chunks], kind)


def _repeated_texts(parquet: Any, groups: Sequence[int], names: list[str]) -> dict[str, Any]:
    """The type for each column that is stored as a short dictionary, and is faster read as one."""
    schema = parquet.schema_arrow
    texts = {f.name: f.type for f in schema if f.name in names and f.type in columns.TEXTS}
    if not texts or not groups:
        return {}
    group = parquet.metadata.row_group(groups[0])
    return {
        chunk.path_in_schema: pa.dictionary(pa.int32(), texts[chunk.path_in_schema])
        for chunk in map(group.column, range(group.num_columns))
        if chunk.path_in_schema in texts and chunk.total_uncompressed_size < 2 * chunk.num_values
    }


def _row_width(metadata: Any, groups: Sequence[int], names: frozenset[str] | None) -> float:
    """The bytes of a row in memory, where a value takes about eight however well it is encoded."""
    if not groups:
        return 1
    group = metadata.row_group(groups[0])
    weight = sum(
        max(chunk.total_uncompressed_size, 8 * chunk.num_values)
        for chunk in map(group.column, range(group.num_columns))
        if names is None or chunk.path_in_schema.partition(".")[0] in names
    )
    return float(max(1, weight / max(1, group.num_rows)))
