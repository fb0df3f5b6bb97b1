"""Finds a CSV file's delimiter, header and decimal point, by reading its first rows each way.

A well-formed file with commas reads as pyarrow reads it. Of any other, what is evident is taken,
what is likely is announced, and what is open is an error that names the option which settles it.
The sniffers of Python, CleverCSV and DuckDB cannot do this job, because none says when it is in
doubt: they split `Length, m;Weight, kg` at its commas.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_SAMPLE = 200  # Rows.
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\1*(?:\r|\n)')
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*|\d{4}-\d\d-\d\d.*")
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*")
_DECIMAL_POINT = re.compile(r"\s*[-+]?\d*\.\d+\s*")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")
_NAME_THE_DELIMITER = "parse_options=pyarrow.csv.ParseOptions(delimiter=...)"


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
    cells: list[str]  # A sample of the values.
    doubts: list[str]  # What the user should be told. Each follows the file's name.


def find_dialect(text: str, delimiter: str | None, quote: str, *, has_header: bool) -> Dialect:
    """`delimiter` is the user's choice, if there is one."""
    start = 0
    doubts: list[str] = []
    if hint := _EXCEL_HINT.match(text):
        delimiter, start = delimiter or hint[1], 1
    tried = delimiter or [each for each in _DELIMITERS if each == "," or each in text]
    tables = {each: _rows(text, each, quote, start) for each in tried}
    delimiter = delimiter or _choose_delimiter(tables, doubts, has_header)
    rows = tables[delimiter]
    header = _find_header(rows, doubts) if has_header and rows else 0
    if header:
        title = delimiter.join(rows[0].cells).strip(delimiter)
        doubts.append(f"Skipping the title above the header: {title!r}")
    cells = [cell for row in rows[header + has_header :] for cell in row.cells]
    return Dialect(delimiter, rows[header].line if rows else start, cells, doubts)


def find_decimal_point(dialect: Dialect) -> str:
    """Spreadsheets separate with semicolons where the comma is taken for decimals."""
    commas = list(filter(_DECIMAL_COMMA.fullmatch, dialect.cells * (dialect.delimiter == ";")))
    if not commas:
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
            if "".join(cells).strip():
                rows.append(_Row(line, cells))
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


def _choose_delimiter(tables: dict[str, list[_Row]], doubts: list[str], has_header: bool) -> str:
    scores = {each: _regularity(rows) for each, rows in tables.items()}
    best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
    if others and scores[others[0]][0] == scores[best][0] > 0:
        both = f"rows split evenly at {best!r} and at {others[0]!r}"
        # A comma in each name and number, as in "Length, m;1,5", makes one column more.
        if scores[best][1] - (best == ",") <= scores[others[0]][1]:
            raise ValueError(f"its {both}. Name the delimiter, with {_NAME_THE_DELIMITER}.")
        doubts.append(f"The {both}. Taking {best!r}; to choose, pass {_NAME_THE_DELIMITER}.")
    rows = tables[best]
    is_one_column = best != "," and all(len(row.cells) == 1 for row in tables[","])
    if is_one_column and len(rows[0].cells) == 1:
        index = next(index for index, row in enumerate(rows) if len(row.cells) > 1)
        if not (has_header and _is_evident_header(rows, index)):
            doubts.append(
                f"Reading one column, though rows below its name contain {best!r}. If that line "
                "is a title, pass read_options=pyarrow.csv.ReadOptions(skip_rows=1)."
            )
            return ","
    return best


def _is_evident_header(rows: list[_Row], index: int) -> bool:
    """Whether a row has no number, and follows a blank line or stands above a column of them."""
    header, below = rows[index], rows[index + 1 :]
    if any(map(_NUMBER.fullmatch, header.cells)):
        return False
    columns = zip(*(row.cells for row in below if len(row.cells) == len(header.cells)), strict=True)
    return header.line > rows[index - 1].line + 1 or any(
        any(column) and all(map(_NUMBER.fullmatch, filter(None, column))) for column in columns
    )


def _find_header(rows: list[_Row], doubts: list[str]) -> int:
    """Its index. A title is narrower than the table, or padded to its width with empty cells."""
    width = _width(rows)[0]

    def is_title(row: _Row) -> bool:
        return len(row.cells) < width or (row.filled == 1 and bool(row.cells[0].strip()))

    index = next((index for index, row in enumerate(rows) if not is_title(row)), 0)
    if width == 1 or index == 0:
        return 0
    first, header = rows[0], rows[index]
    could_be_data = any(map(_NUMBER.fullmatch, header.cells))
    if len(header.cells) == width and not could_be_data:
        is_set_off = header.line > rows[index - 1].line + 1
        # A header cannot leave two columns without a name, and a lone name rarely has a space.
        is_no_header = len(first.cells) > 2 or (len(first.cells) == 1 and " " in first.cells[0])
        is_one_cell = all(row.filled == 1 for row in rows[:index])
        if is_set_off or (is_one_cell and (is_no_header or _is_evident_header(rows, index))):
            return index
    skip = f"read_options=pyarrow.csv.ReadOptions(skip_rows={header.line})"
    if len(first.cells) == width:
        if not could_be_data:
            doubts.append(f"The header names only one column. If it is a title, pass {skip}.")
        return 0
    raise ValueError(
        f"line {first.line + 1} has {first.filled} name(s), but line {header.line + 1} has "
        f"{len(header.cells)} fields, so it is unclear which is the header. To skip a title, pass "
        f"{skip}. To name the delimiter, pass {_NAME_THE_DELIMITER}."
    )
