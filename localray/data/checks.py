"""Checks of arguments, and the words for what only Ray has."""

from __future__ import annotations

from numbers import Integral


def outside(what: str) -> str:
    return (
        f"{what} is outside localray, which has most of Ray Data (docs/data.md). To run "
        "this program on Ray itself, set LOCALRAY_ENGINE=ray (docs/ray.md)."
    )


def refuse(function: str, **options: object) -> None:
    """Raise for the first of Ray's own options that is not at its default."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(outside(f"The option {name} of {function}()"))


def check_count(name: str, value: object, *, at_least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, but got {value!r}.")
    if int(value) < at_least:
        raise ValueError(f"{name} must be at least {at_least}, but got {value}.")


def check_optional_count(name: str, value: object, *, at_least: int = 1) -> None:
    if value is not None:
        check_count(name, value, at_least=at_least)
