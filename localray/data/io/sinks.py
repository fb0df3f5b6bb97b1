"""The destinations behind `write_parquet` and the other methods that write files."""

from __future__ import annotations

import contextlib
import io
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from localray.core.optional import require
from localray.data import blocks, columns
from localray.data.block import BlockAccessor
from localray.data.blocks import Block
from localray.data.checks import check_optional_count
from localray.data.datasource.datasink import TaskContext
from localray.data.datasource.file_datasink import RowBasedFileDatasink, _FileDatasink
from localray.data.io import partitions
from localray.data.io.paths import Path
from localray.data.task import FileTypes, note_types

Options = dict[str, Any]
Encode = Callable[..., None]  # It takes a block, an open file, and the user's options.

_ROWS_AT_ONCE = 2**14  # Rows as Python objects are many times the size of their block.
_DICTIONARY_SAMPLE = 8192  # Rows.
_WIDE_NUMBERS = (pa.int32(), pa.int64(), pa.uint32(), pa.uint64(), pa.float32(), pa.float64())
_EXTENSIONS = {"brotli": "br", "bz2": "bz2", "gzip": "gz", "lz4": "lz4", "zstd": "zst"}


@dataclass(frozen=True)
class FileSizes:
    least: int | None = None
    most: int | None = None
    least_bytes: int | None = None

    @classmethod
    def of(
        cls,
        least: int | None,
        exactly: int | None,
        most: int | None = None,
        least_bytes: int | None = None,
    ) -> FileSizes:
        check_optional_count("min_rows_per_file", least)
        check_optional_count("num_rows_per_file", exactly)
        check_optional_count("max_rows_per_file", most)
        check_optional_count("min_bytes_per_file", least_bytes)
        if exactly and least:
            raise ValueError("Give either num_rows_per_file or min_rows_per_file, not both.")
        if least_bytes and (least or exactly or most):
            raise ValueError("min_bytes_per_file cannot be combined with a number of rows.")
        if most and (least or exactly or 0) > most:
            raise ValueError(
                f"A file cannot have at least {least or exactly} rows and at most {most}."
            )
        return cls(least or exactly, exactly or most, least_bytes)

    @property
    def multiple(self) -> int:
        """With both bounds, only a multiple of the lower one is sure to divide into files."""
        return self.least if self.least and self.most else 1

    @property
    def per_file(self) -> int | None:
        return self.most and self.most - self.most % self.multiple


class TableFiles(_FileDatasink):
    def __init__(
        self,
        path: Path,
        file_format: str,
        encode: Encode,
        *,
        sizes: FileSizes,
        options: Options,
        options_fn: Callable[[], Options] | None = None,
        partition_cols: Sequence[str] | None = None,
        open_stream_args: Options | None,
        **others: Any,
    ) -> None:
        if isinstance(partition_cols, str):
            raise TypeError(f"partition_cols must be a list of names, but got {partition_cols!r}.")
        self._name = f"write_{file_format}"
        # A reader tells by the name that a file is compressed.
        if codec := _EXTENSIONS.get((open_stream_args or {}).get("compression", "")):
            file_format = f"{file_format}.{codec}"
        super().__init__(path, file_format=file_format, open_stream_args=open_stream_args, **others)
        self.sizes = sizes
        self.partition_cols = list(dict.fromkeys(partition_cols or ()))
        self._encode = encode
        self._options = options
        self._options_fn = options_fn
        self._files = 0  # Of this task.

    def get_name(self) -> str:
        return self._name

    @property
    def min_rows_per_write(self) -> int | None:
        return self.sizes.least

    @property
    def min_bytes_per_write(self) -> int | None:
        return self.sizes.least_bytes

    def write_block(self, block: BlockAccessor, block_index: int, ctx: TaskContext) -> None:
        table = block.to_arrow()
        groups = [("", 0, len(table))]
        if self.partition_cols:
            table, groups = partitions.grouped(table, self.partition_cols)
            table = table.drop_columns(self.partition_cols)
        for directory, start, stop in groups:
            step = self.sizes.per_file or stop - start
            for first in range(start, stop, step):
                self._write_file(table.slice(first, min(step, stop - first)), directory, ctx)

    def _write_file(self, table: Block, directory: str, ctx: TaskContext) -> None:
        name = self.filename_provider.get_filename_for_block(
            table, ctx.kwargs["write_uuid"], ctx.task_idx, self._files
        )
        self._files += 1
        options = {**self._options, **(self._options_fn() if self._options_fn else {})}
        with self.open_output_stream(posixpath.join(self.path, directory, name)) as file:
            self._encode(table, file, **options)
        if self._encode is encode_parquet and options.get("schema") is None:
            typed = pa.schema(it for it in table.schema if not columns.is_pickled(it.type))
            note_types(FileTypes(self.path, name, typed, is_written=True))


class ImageFiles(RowBasedFileDatasink):
    def __init__(self, path: Path, column: str, file_format: str, **others: Any) -> None:
        known = require("PIL.Image", "write_images()", "pillow").registered_extensions()
        self._format = known.get(f".{file_format.lower()}", file_format.upper())
        if self._format not in known.values():
            raise ValueError(f"Pillow has no file_format {file_format!r}. Try 'png' or 'jpeg'.")
        super().__init__(path, file_format=file_format, **others)
        self._column = column

    def get_name(self) -> str:
        return "write_images"

    def write_row_to_file(self, row: dict[str, Any], file: pa.NativeFile) -> None:
        from PIL import Image

        blocks.require([self._column], list(row))
        encoded = io.BytesIO()  # Some formats need to seek.
        Image.fromarray(np.asarray(row[self._column])).save(encoded, format=self._format)
        file.write(encoded.getvalue())


def encode_parquet(block: Block, file: pa.NativeFile, **options: Any) -> None:
    import pyarrow.parquet

    schema = options.pop("schema", None)
    block = _storable(block)
    if schema is not None:
        kept = pa.schema(field for field in schema if field.name in block.column_names)
        block = block.select(kept.names).cast(kept)
    if not options.keys() & {"use_dictionary", "column_encoding", "use_byte_stream_split"}:
        options["use_dictionary"] = _worth_a_dictionary(block)
    pyarrow.parquet.write_table(block, file, **options)


def _worth_a_dictionary(block: Block) -> list[str] | bool:
    """Arrow would hash every distinct number until its dictionary overflows, in each row group."""
    if any(kind.num_fields or hasattr(kind, "storage_type") for kind in block.schema.types):
        return True  # A list would have to name the leaves of nested columns.
    sample = block.slice(0, _DICTIONARY_SAMPLE)
    return [
        name
        for name, column in zip(sample.column_names, sample.columns, strict=True)
        if column.type not in _WIDE_NUMBERS or len(column.unique()) < 0.9 * _DICTIONARY_SAMPLE
    ]


def encode_csv(block: Block, file: pa.NativeFile, **options: Any) -> None:
    import pyarrow.csv

    block = _storable(block)
    plain = pa.table(list(map(_for_csv, block.column_names, block.columns)), block.column_names)
    write_options = options.pop("write_options", None)
    if not isinstance(write_options, pyarrow.csv.WriteOptions):
        write_options = pyarrow.csv.WriteOptions(**(write_options or {}), **options)
    pyarrow.csv.write_csv(plain, file, write_options)


def _for_csv(name: str, column: Any) -> Any:
    column = columns.plain(column)
    with contextlib.suppress(pa.ArrowException):
        if not getattr(column.type, "storage_type", column.type).num_fields:
            if isinstance(column.type, pa.BaseExtensionType):  # Such as UUIDs.
                texts = [None if it is None else str(it) for it in column.to_pylist()]
                return pa.array(texts, pa.large_string())
            return column.cast(pa.large_string()) if "binary" in str(column.type) else column
    raise ValueError(
        f"The column {name!r} holds {column.type}, which CSV has no form for. Drop it, or use "
        "write_json() or write_parquet()."
    )


def portable_csv_options(options: Options) -> Options:
    """pyarrow's `WriteOptions` cannot be pickled, so its settings travel as a dict."""
    if (given := options.get("write_options")) is None:
        return options
    names = [name for name in dir(given) if not name.startswith("_") and name != "validate"]
    return {**options, "write_options": {name: getattr(given, name) for name in names}}


def encode_json(block: Block, file: pa.NativeFile, **options: Any) -> None:
    """Without options, pandas is left out, because it rounds numbers."""
    if options:
        is_records = options.setdefault("orient", "records") == "records"
        file.write(blocks.to_frame(block).to_json(**{"lines": is_records, **options}).encode())
        return
    encoder = msgspec.json.Encoder(enc_hook=_as_builtin, decimal_format="number")
    block = pa.table(list(map(_as_milliseconds, block.columns)), block.column_names)
    for start in range(0, len(block), _ROWS_AT_ONCE):
        file.write(encoder.encode_lines(blocks.to_rows(block.slice(start, _ROWS_AT_ONCE))))


def encode_numpy(block: Block, file: pa.NativeFile, *, column: str) -> None:
    np.save(file, columns.to_numpy(blocks.select(block, [column])[0]))


def _storable(block: Block) -> Block:
    """Pickles stay out of files. Arrays of several shapes, and tuples, become lists."""
    for index, (name, column) in enumerate(zip(block.column_names, block.columns, strict=True)):
        if not columns.is_pickled(column.type):
            # Parquet's writer fails on views within other types.
            inner = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            if columns.without_views(inner) != inner:
                block = block.set_column(index, name, columns.plain(column))
            continue
        values = columns.to_values(column)
        try:
            block = block.set_column(index, name, pa.array(list(map(_as_lists, values))))
        except (pa.ArrowException, OverflowError, TypeError) as error:
            kinds = sorted({type(value).__name__ for value in values if value is not None})
            raise ValueError(
                f"The column {name!r} holds values of {' and '.join(kinds)} that fit no one type "
                f"of a file ({error}). Convert them in a step, or drop the column."
            ) from None
    return block


def _as_lists(value: Any) -> Any:
    """Arrow takes an array of one dimension, and keeps its dtype."""
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return [_as_lists(row) for row in value]
    return value


def _as_milliseconds(column: Any) -> Any:
    """Times since 1970, and durations, are numbers in the JSON of pandas, and so of Ray."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(pa.timestamp("ms"), safe=False).cast(pa.int64())
    if pa.types.is_duration(column.type):
        return column.cast(pa.duration("ms"), safe=False).cast(pa.int64())
    return column


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise ValueError(f"JSON has no form for {value!r:.80}. Convert it in a step, or drop it.")
