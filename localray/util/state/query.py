"""Checks a request for rows, and applies it."""

import dataclasses
from collections.abc import Iterable
from itertools import islice
from typing import Any, Generic, TypeVar

from localray.core.text import suggestion
from localray.util.state.common import StateSchema

Row = dict[str, Any]
Filter = tuple[str, str, str | bool | int | float | None]
S = TypeVar("S", bound=StateSchema)


class Query(Generic[S]):
    def __init__(
        self, schema: type[S], filters: Iterable[Filter] | None, limit: int, detail: bool
    ) -> None:
        if isinstance(limit, bool) or not isinstance(limit, int):
            raise TypeError(f"limit must be an int, but got {limit!r}.")
        if limit < 1:
            raise ValueError(f"limit must be at least 1, but got {limit}.")
        self._schema = schema
        self._limit = limit
        self._shown = columns(schema, detail)
        self._filters = [_parse(each, columns(schema, detail=True)) for each in filters or ()]

    def run(self, rows: Iterable[Row]) -> list[S]:
        return [
            self._schema(**{column: row[column] for column in self._shown})
            for row in islice(filter(self._admits, rows), self._limit)
        ]

    def _admits(self, row: Row) -> bool:
        return all(
            _equal(row[column], value) == (predicate == "=")
            for column, predicate, value in self._filters
        )


def columns(schema: type[StateSchema], detail: bool) -> list[str]:
    fields = dataclasses.fields(schema)
    return [field.name for field in fields if detail or field.default is not None]


def _parse(filter: object, known: list[str]) -> Filter:
    if not (isinstance(filter, tuple | list) and len(filter) == 3):
        raise ValueError(
            f"filters must be a list such as [('state', '=', 'ALIVE')], but holds {filter!r}."
        )
    column, predicate, value = filter
    if str(column).lower() not in known:
        raise ValueError(
            f"Cannot filter by {column!r}: there is no such column. "
            + suggestion(str(column), known)
        )
    if predicate not in ("=", "!="):
        raise ValueError(f"Unsupported filter predicate {predicate!r}. Use '=' or '!='.")
    return column.lower(), predicate, value


def _equal(cell: object, value: object) -> bool:
    """As in Ray, case does not matter, and a number or a bool may be given as text."""
    if isinstance(value, str) and isinstance(cell, str | int):
        return str(cell).lower() == value.lower()
    return cell == value
