"""Files with a row on each line: plain text and JSON."""

from __future__ import annotations

import codecs
import contextlib
import copy
import json
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from localray.data import blocks, columns
from localray.data.blocks import Block
from localray.data.io import lines
from localray.data.io.format import Format, InTasks, Part, Request
from localray.data.io.paths import File
from localray.data.task import skip, warn_once

_EXACT_FLOATS = 2**53
_SPACE = re.compile(r"\s*")


class Text(Format):
    name = "text"

    def __init__(self, stream_options: dict[str, Any], encoding: str, drop_empty: bool) -> None:
        codecs.lookup(encoding)  # It raises for a name that Python does not know.
        self._stream_options = stream_options
        self._encoding = encoding
        self._drop_empty = drop_empty

    def names(self, file: File) -> list[str]:
        return ["text"]

    def schema(self, found: Sequence[File], *, is_thorough: bool = False) -> pa.Schema:
        return pa.schema({"text": pa.string()})

    def divide(self, file: File, request: Request, in_tasks: InTasks) -> Iterable[Part]:
        parts = lines.divide(file, self._encoding, self._stream_options)
        return parts or super().divide(file, request, in_tasks)

    def read(self, part: Part, request: Request) -> Iterator[Block]:
        is_limited = request.limit is not None
        try:
            for text in lines.chunks(
                part, self._encoding, self._stream_options, is_limited=is_limited
            ):
                rows = text.splitlines()
                kept = list(filter(str.strip, rows)) if self._drop_empty else rows
                yield pa.table({"text": pa.array(kept, pa.string())})
        except UnicodeError as error:
            raise ValueError(
                f"{error}. Name its encoding, as in encoding='cp1252' for a file from Windows."
            ) from None


class Json(Format):
    """A file holds an object on each line, an array of objects, or objects that span lines."""

    name = "JSON"

    def __init__(
        self, stream_options: dict[str, Any], is_lines: bool, options: dict[str, Any]
    ) -> None:
        import pyarrow.json

        kinds = {
            "read_options": pyarrow.json.ReadOptions,
            "parse_options": pyarrow.json.ParseOptions,
        }
        for name, value in options.items():
            if name not in kinds or not isinstance(value, kinds[name] | None):
                raise TypeError(
                    f"read_json() cannot take {name}={value!r}. The format is set with "
                    "pyarrow.json's ReadOptions as read_options and ParseOptions as parse_options."
                )
        self._stream_options = stream_options
        self._is_lines = is_lines
        self._parse = copy.copy(options.get("parse_options")) or pyarrow.json.ParseOptions()

    def names(self, file: File) -> list[str]:
        with contextlib.closing(self._blocks(Part(file, 0), Request(limit=1))) as found:
            return list(next(found, pa.table({})).column_names)

    def divide(self, file: File, request: Request, in_tasks: InTasks) -> Iterable[Part]:
        whole = super().divide(file, request, in_tasks)
        if not (parts := lines.divide(file, "utf-8", self._stream_options)):
            return whole
        with lines.opened(file, "utf-8", self._stream_options) as stream:
            return parts if self._has_lines(lines.more(stream, 2**16)) else whole

    def read(self, part: Part, request: Request) -> Iterator[Block]:
        try:
            yield from self._blocks(part, request)
        except UnicodeError as error:
            raise ValueError(f"{error}. JSON has no other encoding, so save it as UTF-8.") from None

    def _blocks(self, part: Part, request: Request) -> Generator[Block, None, None]:
        path = part.file.shown_path
        is_limited = request.limit is not None
        chunks = lines.chunks(part, "utf-8", self._stream_options, is_limited=is_limited)
        text = next(chunks, "")
        if not part.bounds and not self._has_lines(text):
            text += "".join(chunks)
            is_array = text.lstrip().startswith("[")
            block = None if is_array else self._by_arrow(text)
            yield self._by_python(list(_documents(text)), path) if block is None else block
            return
        line = None if part.bounds and part.bounds[0] else 1
        while text:
            block = self._by_arrow(text)
            if block is None:
                good = list(_good_lines(text, path, line))
                block = self._by_arrow("\n".join(source for source, _ in good))
                if block is None:
                    block = self._by_python([value for _, value in good], path)
            yield block
            line = line and line + text.count("\n")
            text = next(chunks, "")

    def _has_lines(self, text: str) -> bool:
        """Whether the first line is an object. Or else the second, since the first may be bad."""
        first = [line.strip() for line in re.split(r"[\r\n]+", text.lstrip(), maxsplit=2)[:2]]
        if self._is_lines or not first[0]:
            return True
        is_object = [line.startswith("{") and line.endswith("}") for line in first]
        return is_object[0] or (any(is_object) and not first[0].startswith("["))

    def _by_arrow(self, text: str) -> Block | None:
        """None if Arrow cannot read the text, or would change a value."""
        import pyarrow.json

        if not (data := text.encode()).strip():
            return pa.table({})
        read = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        try:
            block = pyarrow.json.read_json(pa.BufferReader(data), read, self._parse)
        except pa.ArrowInvalid as error:
            if self._parse.explicit_schema is not None and _is_type_error(error):
                raise
            return None
        if self._parse.explicit_schema is not None:
            return block
        if any(map(_may_be_rounded, block.columns)) and re.search(
            r"[\s:,\[]-?\d{16,}[\s,}\]]", text
        ):
            return None
        dates = [field.name for field in block.schema if pa.types.is_timestamp(field.type)]
        if self._is_lines and dates:  # In this mode, Ray leaves them as text.
            parse = pyarrow.json.ParseOptions(pa.schema(dict.fromkeys(dates, pa.string())))
            again = pyarrow.json.read_json(pa.BufferReader(data), read, parse)
            return again.select(block.column_names)
        return block

    def _by_python(self, values: list[Any], path: str) -> Block:
        if self._parse.explicit_schema is not None:
            typed = self._by_arrow("\n".join(map(json.dumps, values)))
            if typed is not None:
                return typed
        block = blocks.from_rows([v if isinstance(v, dict) else {"item": v} for v in values])
        for name, column in zip(block.column_names, block.columns, strict=True):
            if not columns.is_native(column):
                warn_once(
                    f"{path}: No one type holds the values of the column {name!r}. They are kept "
                    "as Python objects, which is slow. Convert them in a step."
                )
        return block


def _documents(text: str) -> Iterator[Any]:
    """The values that follow one another in the text. An array gives its items."""
    decoder, position = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decoder.raw_decode(text, space.end())
        yield from value if isinstance(value, list) else [value]


def _good_lines(text: str, path: str, first: int | None) -> Iterator[tuple[str, Any]]:
    """Each line that is JSON, with its value. `first` is the first line's number, if known."""
    for index, line in enumerate(re.split(r"\r\n?|\n", text)):
        try:
            if line.strip():
                yield line, json.loads(line)
        except json.JSONDecodeError as error:
            which = f"line {first + index}" if first else "a line"
            problem = ValueError(
                f"{which} is not JSON ({error.msg}, at column {error.colno}): {line!r:.100}. To "
                "skip such lines, set DataContext.max_bad_rows."
            )
            skip("row", path, problem, line)


def _is_type_error(error: Exception) -> bool:
    return bool(re.search("changed from|unexpected field|convert", str(error)))


def _may_be_rounded(column: Any) -> bool:
    """Arrow makes a float of an integer that is too large, or that stands beside a fraction."""
    if pa.types.is_struct(column.type):
        return any(map(_may_be_rounded, column.flatten()))
    if pa.types.is_list(column.type):
        return _may_be_rounded(pc.list_flatten(column))
    return column.type == pa.float64() and (pc.max(pc.abs(column)).as_py() or 0) >= _EXACT_FLOATS
