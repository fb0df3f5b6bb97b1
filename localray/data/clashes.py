"""Finds the columns whose types differ among files, which no single task can see. No I/O."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from localray.core.text import without_credentials
from localray.data.io import schemas
from localray.data.task import FileTypes

_MOST_COLUMNS = 10_000


class Clashes:
    def __init__(self) -> None:
        # The first file that has each column, or None once that has been reported.
        self._first: dict[tuple[str, str, bool], tuple[str, pa.Field] | None] = {}

    def add(self, file: FileTypes) -> Iterator[str]:
        """The warnings. Rows that are read may widen, but other tools expect one schema."""
        for field in file.schema:
            key = file.files, field.name, file.is_written
            if key not in self._first:
                is_known = file.is_written or field.type != pa.null()
                if is_known and len(self._first) < _MOST_COLUMNS:
                    self._first[key] = file.path, field
            elif (first := self._first[key]) and _clash(first[1], field, file.is_written):
                self._first[key] = None
                yield _warning(*first, file, field)


def _clash(one: pa.Field, other: pa.Field, is_written: bool) -> bool:
    if is_written:
        # Parquet has one form for small and large text or lists.
        forms = {str(schemas.stored_type(it.type)).replace("large_", "") for it in (one, other)}
        return len(forms) > 1
    try:
        schemas.widened(pa.schema([one]), pa.schema([other]))
    except ValueError:
        return True
    return False


def _warning(path: str, first: pa.Field, file: FileTypes, field: pa.Field) -> str:
    if file.is_written:
        return (
            f"The column {field.name!r} holds {first.type} in some files that are written to "
            f"{file.files}, and {field.type} in others, which other tools may refuse. To give all "
            "one type, pass schema=pyarrow.schema(...)."
        )
    return without_credentials(
        f"The column {field.name!r} holds {first.type} in {path}, but {field.type} in {file.path}, "
        "and values of the two never match. Give it one type, with column_types in the "
        "convert_options of CSV, explicit_schema in the parse_options of JSON, or a step."
    )
