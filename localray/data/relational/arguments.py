"""Checks of the arguments that name columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from localray.data import blocks
from localray.data.plan import Node

Columns = str | Sequence[str] | None


def column_names(parameter: str, value: object, *, may_be_empty: bool = False) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if (
        not isinstance(names, list | tuple)
        or not all(isinstance(name, str) for name in names)
        or not (names or may_be_empty)
    ):
        raise ValueError(
            f"{parameter} must be the name of a column or a list of names, but got {value!r}."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"{parameter} must name each column once, but got {value!r}.")
    return tuple(names)


def require(node: Node, names: Iterable[str]) -> None:
    """Raises now if the plan knows that a column is missing. Otherwise the first task will."""
    if available := node.names():
        blocks.require(list(names), available)
