"""CSV files, in pieces that end where a record does.

One task reads a small file. The consumer reads a large one, since only a pass from its start can
tell where the records end, and tasks parse the pieces.
"""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.csv

from localray.data import blocks, dialects
from localray.data.blocks import BLOCK_SIZE, Block
from localray.data.files import File
from localray.data.sources import Read

_logger = logging.getLogger("localray.data")

_COMPRESSED = (".bz2", ".gz", ".lz4", ".zst")
_EXPANSION = 5  # A guess at how much larger such a file's text is.
_SAMPLE = 2**18  # Characters from which the dialect is found.
_NUMERIC = (pa.null(), pa.int64(), pa.float64())
_NAME_THE_TYPE = (
    "Name its type, with convert_options=pyarrow.csv.ConvertOptions(column_types={NAME: 'string'})."
)
_OPTIONS = {
    "read_options": pa.csv.ReadOptions,
    "parse_options": pa.csv.ParseOptions,
    "convert_options": pa.csv.ConvertOptions,
}


class Csv:
    def __init__(self, stream_options: dict[str, Any], options: dict[str, Any]) -> None:
        for name, value in options.items():
            if name not in _OPTIONS:
                raise TypeError(
                    f"read_csv() has no option {name!r}. The format is set with pyarrow.csv's "
                    f"{', '.join(_OPTIONS)}, as in parse_options=ParseOptions(delimiter=';')."
                )
            if not isinstance(value, _OPTIONS[name] | None):
                kind = _OPTIONS[name].__name__
                raise TypeError(f"{name} must be a pyarrow.csv.{kind}, but got {value!r}.")
        self._stream_options = stream_options
        self._read, self._parse, self._convert = (copy.copy(options.get(n)) for n in _OPTIONS)

    def pieces(self, file: File) -> int:
        is_compressed = file.path.endswith(_COMPRESSED) or self._stream_options.get("compression")
        return max(1, math.ceil(file.size * (_EXPANSION if is_compressed else 1) / BLOCK_SIZE))

    def reads(self, file: File) -> Iterator[Read]:
        return iter([partial(self._whole, file)]) if self.pieces(file) == 1 else self._cut(file)

    def finish(self, block: Block) -> Block:
        return block

    def _whole(self, file: File) -> Block:
        return blocks.concatenate(read() for read in self._cut(file))

    def _cut(self, file: File) -> Iterator[Read]:
        encoding = self._read.encoding if self._read else "utf-8"
        with _blaming(file.path), file.open(**self._stream_options) as raw:
            buffered = io.BufferedReader(raw)
            stream = io.TextIOWrapper(
                buffered, dialects.find_encoding(buffered.peek(16), encoding), newline=""
            )
            parser, text = self._begin(file.path, stream)
            pieces = parser.pieces(text, stream)
            head = next(pieces, b"")
            first = parser.parse(head)
            yield partial(_identity, parser.tidy(first))
            rest = None
            for piece in pieces:
                rest = rest or parser.after(head, first)
                yield partial(rest.parse_more, piece)

    def _begin(self, path: str, stream: TextIO) -> tuple[_Parser, str]:
        """How to parse the file, and its first text from the header on."""
        read = copy.copy(self._read) or pa.csv.ReadOptions()
        parse = copy.copy(self._parse) or pa.csv.ParseOptions()
        convert = copy.copy(self._convert) or pa.csv.ConvertOptions()
        is_told = read.skip_rows or read.column_names or read.autogenerate_column_names
        deque(islice(stream, read.skip_rows), maxlen=0)
        text = stream.read(_SAMPLE) + stream.readline()
        dialect = dialects.find_dialect(
            text,
            self._parse.delimiter if self._parse else None,
            parse.quote_char or "",
            has_header=not is_told,
        )
        if dialect.title:
            _logger.warning("Skipping the title above the header of %s: %r", path, dialect.title)
        if not self._convert:
            convert.decimal_point = dialects.find_decimal_point(dialect)
        read.encoding, read.skip_rows = "utf8", 0
        parse.delimiter, parse.newlines_in_values = dialect.delimiter, True
        above = sum(map(len, islice(io.StringIO(text, newline=""), dialect.preamble)))
        return _Parser(path, read, parse, convert), text[above:] + _more(stream)


@dataclass
class _Parser:
    path: str
    read: Any
    parsing: Any
    convert: Any
    schema: pa.Schema | None = None  # That of the file's first piece.

    def pieces(self, text: str, stream: TextIO) -> Iterator[bytes]:
        """Each ends with the first line after a block's worth that does not end within quotes."""
        quoted = self._quoted()

        def unclosed(text: str) -> str | None:
            last = deque(quoted.finditer(text), maxlen=1)
            return last[0][0] if last and last[0]["open"] is not None else None

        while text:
            parts = [text]
            value = is_open = unclosed(text)
            while is_open:
                if not (line := stream.readline()):
                    raise ValueError(f"the quote that begins {value!r:.40} is never closed.")
                parts.append(line)
                is_open = unclosed(self.parsing.quote_char + line)
            yield "".join(parts).encode()
            text = _more(stream)

    def parse(self, data: bytes) -> Block:
        if self.parsing.ignore_empty_lines:
            data = self._without_blank_rows(data)
        if not data or data.isspace():
            return pa.table({})
        if not data.endswith((b"\n", b"\r")):
            data += b"\n"
        read = copy.copy(self.read)
        read.block_size = len(data)  # So that no row is too long. The pieces run in parallel.
        return pa.csv.read_csv(pa.BufferReader(data), read, self.parsing, self.convert)

    def tidy(self, block: Block) -> Block:
        """Drop the columns without a name or a value, which delimiters at line ends make."""
        kept = [
            index
            for index, (name, column) in enumerate(zip(block.column_names, block, strict=True))
            if name.strip() or column.null_count < len(column)
        ]
        block = block.select(kept)
        for name in block.column_names:
            if block.column_names.count(name) > 1:
                raise ValueError(
                    f"it has several columns named {name!r}. Pass read_options="
                    "pyarrow.csv.ReadOptions(skip_rows=1) if its header has two rows, and add "
                    "column_names=[...] to name them yourself."
                )
        return block

    def after(self, head: bytes, first: Block) -> _Parser:
        """The parser of the later pieces, which have no header. `first` was made from `head`."""
        header = first.column_names
        if self.convert.include_columns:  # Then those are not all that the file has.
            header = replace(self, convert=pa.csv.ConvertOptions()).parse(head).column_names
        read, convert = copy.copy(self.read), copy.copy(self.convert)
        read.column_names, read.autogenerate_column_names = header, False
        read.skip_rows_after_names = 0
        # Other types stay open, so that a column of whole numbers can go on with fractions.
        fixed = {f.name: f.type for f in first.schema if f.type not in (pa.null(), pa.int64())}
        convert.column_types = {**fixed, **convert.column_types}
        return _Parser(self.path, read, self.parsing, convert, first.schema)

    def parse_more(self, data: bytes) -> Block:
        assert self.schema is not None
        with _blaming(self.path):
            block = self.parse(data)
            for before, now in zip(self.schema, block.schema, strict=False):
                if before.type == pa.int64() and now.type not in _NUMERIC:
                    raise ValueError(
                        f"the column {now.name!r} begins with numbers, and goes on with "
                        f"{now.type} values. {_NAME_THE_TYPE}"
                    )
            return self.tidy(block)

    def _quoted(self) -> re.Pattern[str]:
        """Matches a quoted value. Only a quote at the start of a field begins one."""
        if not self.parsing.quote_char:
            return re.compile("(?!)")
        quote, delimiter = re.escape(self.parsing.quote_char), re.escape(self.parsing.delimiter)
        escape = re.escape(self.parsing.escape_char or "")
        plain = f"[^{quote}{escape}]*"
        escaped = f"{quote}{quote}|{escape}." if escape else quote * 2
        begin = rf"{quote}(?<![^{delimiter}\r\n]{quote})"
        return re.compile(rf"{begin}{plain}(?:(?:{escaped}){plain})*(?:{quote}|(?P<open>\Z))", re.S)

    def _without_blank_rows(self, data: bytes) -> bytes:
        """Spreadsheets save them as a line of delimiters."""
        filler = rf"[{re.escape(self.parsing.delimiter)} \t]+(?![^\r\n])"
        # A search for one literal character first is many times faster than for a class.
        ends = ("\n" if b"\n" in data else "\r").encode()
        if not re.search(ends + filler.encode(), data) and not re.match(filler.encode(), data):
            return data
        pattern = rf"({self._quoted().pattern})|(?<![^\r\n]){filler}"
        return re.sub(pattern.encode(), rb"\1", data, flags=re.S)


def _more(stream: TextIO) -> str:
    return stream.read(BLOCK_SIZE) + stream.readline()


def _identity(block: Block) -> Block:
    return block


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path} cannot be read as CSV: {error}. Name its encoding, as in "
            "read_options=pyarrow.csv.ReadOptions(encoding='cp1252') for a file from Windows."
        ) from None
    except ValueError as error:
        remedy = ""
        if "columns, got" in str(error):
            remedy = (
                "\nEvery row must have as many fields as the header. To skip those that do not, "
                "pass parse_options=pyarrow.csv.ParseOptions(invalid_row_handler=lambda _: 'skip')."
            )
        elif "conversion error" in str(error):
            remedy = f"\n{_NAME_THE_TYPE}"
        raise ValueError(f"{path} cannot be read as CSV: {error}{remedy}") from None
