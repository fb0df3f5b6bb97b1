"""Works out from its first lines how a CSV file was saved.

A well-formed file with commas reads as pyarrow reads it. Of any other, what is evident is taken,
and what is ambiguous is an error that names the option which settles it.
"""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_SAMPLE = 200  # Rows.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # It begins like that of UTF-16.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive. Save or unpack it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1\x15": "a Parquet file. Use read_parquet(), or file_extensions=['csv']",
    b"\x1f\x8b": "compressed. Give it the extension .gz",
}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\1*(?:\r|\n)')
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*")
_DECIMAL_POINT = re.compile(r"\s*[-+]?\d*\.\d+\s*")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")


class _Row(NamedTuple):
    line: int  # The number of lines before it.
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    preamble: int  # Lines above the table.
    title: str  # What the first of those says, if any says anything.
    cells: list[str]  # A sample of the values.


def find_encoding(head: bytes, declared: str) -> str:
    """A byte-order mark outranks what the user has declared."""
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise ValueError(f"it is {what}.")
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    if b"\0" in head[:16] and codecs.lookup(declared).name == "utf-8":
        raise ValueError(
            "it has zero bytes, so it is binary, or UTF-16 without a byte-order mark. For that, "
            "pass read_options=pyarrow.csv.ReadOptions(encoding='utf-16-le')."
        )
    return declared


def find_dialect(text: str, delimiter: str | None, quote: str, *, has_header: bool) -> Dialect:
    """`delimiter` is the user's choice, if there is one."""
    start = 0
    if hint := _EXCEL_HINT.match(text):
        delimiter, start = delimiter or hint[1], 1
    tables = {each: _rows(text, each, quote, start) for each in delimiter or _DELIMITERS}
    delimiter = max(tables, key=lambda each: _regularity(tables[each]))
    rows = tables[delimiter]
    header = _find_header(rows) if has_header and rows else 0
    return Dialect(
        delimiter,
        preamble=rows[header].line if rows else start,
        title=delimiter.join(rows[0].cells).strip(delimiter) if header else "",
        cells=[cell for row in rows[header + has_header :] for cell in row.cells],
    )


def find_decimal_point(dialect: Dialect) -> str:
    """Spreadsheets separate with semicolons where the comma is taken for decimals."""
    commas = list(filter(_DECIMAL_COMMA.fullmatch, dialect.cells))
    if dialect.delimiter != ";" or not commas:
        return "."
    points = list(filter(_DECIMAL_POINT.fullmatch, dialect.cells))
    if not points and not all(map(_THOUSANDS.fullmatch, commas)):
        return ","
    raise ValueError(
        f"the comma in {commas[0]!r} may or may not be a decimal point. Say which it is, with "
        "convert_options=pyarrow.csv.ConvertOptions(decimal_point=',') or '.'."
    )


def _rows(text: str, delimiter: str, quote: str, start: int) -> list[_Row]:
    """The first that are not blank."""
    reader = csv.reader(
        islice(io.StringIO(text, newline=""), start, None),
        delimiter=delimiter,
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
    )
    rows: list[_Row] = []
    line = start
    try:
        for cells in reader:
            if (row := _Row(line, cells)).filled:
                rows.append(row)
            if len(rows) == _SAMPLE:
                break
            line = start + reader.line_num
    except csv.Error:  # A huge field, or the wrong delimiter. The rows so far must do.
        pass
    return rows


def _width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it. The later rows win a tie."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0] if rows else (1, 0)


def _regularity(rows: list[_Row]) -> tuple[float, int]:
    """Higher for a delimiter that makes more of the rows equally wide, and then wider."""
    width, count = _width(rows)
    is_table = width > 1 and count >= min(2, len(rows))
    return (count / len(rows), width) if is_table else (0, 1)


def _find_header(rows: list[_Row]) -> int:
    """Its index. A title is narrower than the table, or padded to its width with empty cells."""
    width = _width(rows)[0]

    def is_title(row: _Row) -> bool:
        return len(row.cells) < width or (row.filled == 1 and bool(row.cells[0].strip()))

    index = next((index for index, row in enumerate(rows) if not is_title(row)), 0)
    if width == 1 or index == 0:
        return 0
    above, header, below = rows[:index], rows[index], rows[index + 1 :]
    is_set_off = header.line > above[-1].line + 1
    has_numbers = any(_NUMBER.fullmatch(cell) for row in below for cell in row.cells)
    could_be_data = any(map(_NUMBER.fullmatch, header.cells))
    looks_like_title = all(row.filled == 1 for row in above) and (
        has_numbers or " " in above[0].cells[0] or len(above[0].cells) == width
    )
    if len(header.cells) == width and not could_be_data and (is_set_off or looks_like_title):
        return index
    if len(rows[0].cells) == width and could_be_data and not is_set_off:
        return 0  # A header that names only its first column.
    raise ValueError(
        f"line {rows[0].line + 1} has {rows[0].filled} name(s), but line {header.line + 1} has "
        f"{len(header.cells)} fields, so it is unclear which is the header. To skip a title, pass "
        f"read_options=pyarrow.csv.ReadOptions(skip_rows={header.line}). To name the delimiter, "
        "pass parse_options=pyarrow.csv.ParseOptions(delimiter=...)."
    )
