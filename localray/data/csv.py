"""CSV files. Stored Datasets name `Csv` and its attributes.

A column has one type in a whole file, whatever comes late in it. So a file of several chunks is
parsed twice: once to find the types, and once for the rows. Tasks do both side by side, on ranges
of bytes, unless the file is compressed or a range turns out to end within quotes.
"""

from __future__ import annotations

import contextlib
import copy
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from localray.data import dialects
from localray.data.blocks import Block
from localray.data.io import lines
from localray.data.io.format import Format, InTasks, Part, Request
from localray.data.io.paths import File
from localray.data.io.records import Records
from localray.data.task import skip, tolerates, warn_once
from localray.util.portability import note_unportable

_SAMPLE = 2**18  # Characters from which the dialect is found.
_OPTIONS = {
    "read_options": pa.csv.ReadOptions,
    "parse_options": pa.csv.ParseOptions,
    "convert_options": pa.csv.ConvertOptions,
}
# Within each of these, a type holds every value of those before it. Text holds all others.
_WIDENING = (
    (pa.int64(), pa.float64()),
    (pa.date32(), pa.timestamp("s"), pa.timestamp("ns")),
    (pa.timestamp("s", "UTC"), pa.timestamp("ns", "UTC")),
)
# Numbers that are not the same once parsed, as patterns of RE2.
_ZERO_FIRST = r"[-+]?0\d+"
_TOO_PRECISE = r"[-+]?(\d{16,}|[0.]*[1-9](\.?\d){17,})"
_SYNTAX = ("delimiter", "quote_char", "double_quote", "escape_char")
_UNNAMED = "\0"  # With its position, this stands for a second column without a name.


class Csv(Format):
    name = "CSV"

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

    def names(self, file: File) -> list[str]:
        with self._opened(file, Request()) as (parser, _):
            return parser.names

    def divide(self, file: File, request: Request, in_tasks: InTasks) -> Iterable[Part]:
        whole = super().divide(file, request, in_tasks)
        parts = lines.divide(file, self._encoding, self._stream_options)
        if request.limit is not None or len(parts) < 2:
            return whole
        with self._opened(file, request) as (parser, _):
            pass
        schemas = in_tasks(parser.survey_range, parts)
        # The first range begins with a record, and so does each after one that ends with a record.
        if any(schema is None for schema in schemas):
            return whole
        parser = parser.knowing(schemas)
        return [part._replace(detail=parser) for part in parts]

    def read(self, part: Part, request: Request) -> Iterator[Block]:
        if part.bounds:
            with _remedies():
                yield part.detail.rows(part.detail.text_of(part))
            return
        with self._opened(part.file, request) as (parser, chunks):
            first, second = next(chunks, ""), next(chunks, None)
            if second is None:
                yield parser.rows(first)
                return
            parser = parser.knowing(parser.survey(chain([first, second], chunks), request.limit))
        with self._opened(part.file, request) as (_, chunks):
            yield from map(parser.rows, chunks)

    @property
    def _encoding(self) -> str:
        return str(self._read.encoding) if self._read else "utf-8"

    @contextlib.contextmanager
    def _opened(self, file: File, request: Request) -> Iterator[tuple[_Parser, Iterator[str]]]:
        """How to parse the file, and its records below the header."""
        with _remedies(), lines.opened(file, self._encoding, self._stream_options) as stream:
            parser, text = self._begin(file.shown_path, stream)
            yield parser.keeping(request.columns), parser.records.chunks(text, stream)

    def _begin(self, path: str, stream: TextIO) -> tuple[_Parser, str]:
        read = self._read or pa.csv.ReadOptions()
        parse = copy.copy(self._parse) or pa.csv.ParseOptions()
        convert = copy.copy(self._convert) or pa.csv.ConvertOptions()
        skipped = sum(map(len, islice(stream, read.skip_rows)))
        text = lines.more(stream, _SAMPLE)
        has_names = bool(read.column_names or read.autogenerate_column_names)
        dialect = dialects.find_dialect(
            text,
            self._parse.delimiter if self._parse else None,
            parse.quote_char or "",
            has_header=not (read.skip_rows or has_names),
        )
        for doubt in dialect.doubts:
            warn_once(f"{path}: {doubt}")
        if not self._convert:
            convert.decimal_point = dialects.find_decimal_point(dialect)
        if dialect.delimiter != parse.delimiter or dialect.preamble:
            note_unportable(
                "Ray does not work out a CSV file's dialect. Pass parse_options for its "
                "delimiter, and read_options to skip the lines above its header."
            )
        parse.delimiter, parse.newlines_in_values = dialect.delimiter, True
        records = Records(parse)
        text = records.completed(text, stream)
        sample = io.StringIO(text, newline="")
        deque(islice(sample, dialect.preamble), maxlen=0)
        start = sample.tell()
        header = records.completed(sample.readline(), sample)
        if has_names:
            sample.seek(start)
        for _ in range(read.skip_rows_after_names):
            if not (line := sample.readline()):  # The rows to skip go on past the sample.
                skipped += len(records.completed(stream.readline(), stream))
            records.completed(line, sample)
        names = read.column_names or _header(header, parse, read.autogenerate_column_names)
        names = _distinct(names, convert.include_columns)
        parser = _Parser(path, names, skipped + sample.tell(), records, parse, convert)
        return parser, sample.read()


@dataclass(frozen=True)
class _Parser:
    path: str
    names: list[str]
    start: int  # The number of characters above the first row.
    records: Records
    parsing: Any
    convert: Any
    is_surveyed: bool = False

    def keeping(self, columns: frozenset[str] | None) -> _Parser:
        if columns is None:
            return self
        offered = self.convert.include_columns or self.names
        convert = copy.copy(self.convert)
        convert.include_columns = [name for name in offered if name in columns] or offered[:1]
        return replace(self, convert=convert)

    def knowing(self, schemas: Iterable[pa.Schema]) -> _Parser:
        """A parser that gives each column a type which holds its values in all those chunks."""
        seen: dict[str, set[pa.DataType]] = {}
        for field in chain.from_iterable(schemas):
            seen.setdefault(field.name, set()).add(field.type)
        convert = copy.copy(self.convert)
        convert.column_types = {name: _widest(types) for name, types in seen.items()}
        return replace(self, convert=convert, is_surveyed=True)

    def text_of(self, part: Part) -> str:
        return lines.within(part)[self.start if part.bounds and not part.bounds[0] else 0 :]

    def survey_range(self, part: Part) -> pa.Schema | None:
        """None leaves the file to one reader, which also says best what is wrong with it."""
        try:
            text = self.text_of(part)
            if self.start > part.weight // 4 or self.records.unclosed(text):
                return None
            return next(self.survey([text], None))
        except (OSError, ValueError):
            return None

    def survey(self, chunks: Iterable[str], limit: int | None) -> Iterator[pa.Schema]:
        rows = 0
        for text in chunks:
            block = self.parse(text, is_trial=True)
            self._report_losses(text, block.schema)
            yield block.schema
            if limit is not None and (rows := rows + len(block)) >= limit:
                return

    def rows(self, text: str) -> Block:
        block = self.parse(text)
        if not self.is_surveyed:
            self._report_losses(text, block.schema)
        # Delimiters at the ends of lines make columns with neither a name nor a value.
        kept = [
            field.name
            for field in block.schema
            if _shown(field.name).strip() or field.type != pa.null()
        ]
        return block.select(kept).rename_columns(_distinct(list(map(_shown, kept)), None))

    def parse(self, text: str, *, is_trial: bool = False) -> Block:
        """A trial reports no bad row, because the same text will be parsed again."""
        data = text.encode()
        if self.parsing.ignore_empty_lines:
            data = self.records.without_blank_rows(data)
        if not self.names:
            return pa.table({})
        if not data.endswith((b"\n", b"\r")):
            data += b"\n"
        bad_rows: list[Any] = []
        handler = self.parsing.invalid_row_handler
        if is_trial if handler else tolerates("row"):
            handler = partial(_set_aside, bad_rows)
        # A copy of options without a handler would call None, so they are made anew.
        parsing = pa.csv.ParseOptions(
            **{name: getattr(self.parsing, name) for name in _SYNTAX},
            newlines_in_values=True,
            ignore_empty_lines=self.parsing.ignore_empty_lines or not text,
            invalid_row_handler=handler,
        )
        # All is one block for Arrow, so that no row is too long.
        read = pa.csv.ReadOptions(column_names=self.names, block_size=len(data), use_threads=False)
        block = pa.csv.read_csv(pa.BufferReader(data), read, parsing, self.convert)
        for row in () if is_trial else bad_rows:
            widths = f"{row.actual_columns} fields, but the header has {row.expected_columns}"
            skip("row", self.path, ValueError(f"The row has {widths}."), row.text)
        return block

    def _report_losses(self, text: str, schema: pa.Schema) -> None:
        chosen = self.convert.column_types
        numbers = [f for f in schema if f.type in _WIDENING[0] and f.name not in chosen]
        edge = rf'[{re.escape(self.parsing.delimiter)}"\r\n ]'
        anywhere = rf"(^|{edge})({_ZERO_FIRST}|{_TOO_PRECISE})({edge}|$)"
        if not numbers or not pc.match_substring_regex(text, anywhere).as_py():
            return
        as_text = pa.csv.ConvertOptions(
            column_types={field.name: pa.string() for field in numbers},
            include_columns=[field.name for field in numbers],
        )
        block = replace(self, convert=as_text).parse(text, is_trial=True)
        for field, column in zip(numbers, block.columns, strict=True):
            losses = {"leading zeros": _ZERO_FIRST}
            if field.type == pa.float64():
                losses["digits"] = _TOO_PRECISE
            for what, pattern in losses.items():
                if pc.any(pc.match_substring_regex(column, f"^ *{pattern} *$")).as_py():
                    warn_once(
                        f"The CSV column {field.name!r} is read as numbers, and loses {what}. To "
                        "keep it as text, pass convert_options=pyarrow.csv.ConvertOptions("
                        f"column_types={{{field.name!r}: 'string'}})."
                    )


def _header(record: str, parsing: Any, is_numbered: bool) -> list[str]:
    if not record.strip():
        return []
    data = record.rstrip("\r\n").encode() + b"\n"
    read = pa.csv.ReadOptions(
        autogenerate_column_names=is_numbered, block_size=len(data), use_threads=False
    )
    return list(pa.csv.read_csv(pa.BufferReader(data), read, parsing).column_names)


def _distinct(names: list[str], included: list[str] | None) -> list[str]:
    """The names of a header, or with `included` None those of the finished rows."""
    first: dict[str, int] = {}
    for index, name in enumerate(names):
        is_repeated = first.setdefault(name, index) != index
        if is_repeated and (included is None or (name.strip() and name in (included or [name]))):
            raise ValueError(
                f"it has several columns named {name!r}. Pass read_options="
                "pyarrow.csv.ReadOptions(skip_rows=1) if its header has two rows, and add "
                "column_names=[...] to name them yourself."
            )
    return [name if first[name] == i else f"{name}{_UNNAMED}{i}" for i, name in enumerate(names)]


def _shown(name: str) -> str:
    return name.partition(_UNNAMED)[0]


def _widest(types: set[pa.DataType]) -> pa.DataType:
    types = types - {pa.null()} or types
    for order in (tuple(types)[:1], *_WIDENING):
        if types <= set(order):
            return max(types, key=order.index)
    return pa.string()


def _set_aside(bad_rows: list[Any], row: Any) -> str:
    bad_rows.append(row)
    return "skip"


@contextlib.contextmanager
def _remedies() -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{error}. Name its encoding, as in "
            "read_options=pyarrow.csv.ReadOptions(encoding='cp1252') for a file from Windows."
        ) from None
    except pa.ArrowInvalid as error:
        if "columns, got" not in str(error):
            raise
        # Arrow counts the rows of a chunk, so its number would mislead.
        raise ValueError(
            f"{re.sub(r'Row #[0-9]+: ', '', str(error))}\nEvery row must have as many fields as "
            "the header. To skip those that do not, set DataContext.max_bad_rows, or pass "
            "parse_options=pyarrow.csv.ParseOptions(invalid_row_handler=lambda _: 'skip')."
        ) from None
