"""Checks of options. Each error names the option."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

from localray.core.text import suggestion

T = TypeVar("T")


class OptionTypeError(TypeError, ValueError):
    """Ray checks these options with pydantic, so programs expect a ValueError."""


def number(name: str, value: Any, least: float = 0, *, above: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise OptionTypeError(f"{name} must be a number, but got {value!r}.")
    amount = float(value)
    if not math.isfinite(amount) or amount < least or (above and amount == least):
        bound = f"above {least}" if above else f"at least {least}"
        raise ValueError(f"{name} must be {bound} and finite, but got {value!r}.")


def positive(name: str, value: Any) -> None:
    number(name, value, above=True)


def whole(name: str, value: Any, least: int = 0, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise OptionTypeError(f"{name} must be an int, but got {value!r}.")
    if not least <= value <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, but got {value}.")


def kind(name: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        raise OptionTypeError(f"{name} must be a {expected.__name__}, but got {value!r}.")


def name(what: str, value: Any) -> None:
    kind(what, value, str)
    if not value or not value.isprintable():
        raise ValueError(f"{what} must be printable and not empty, but got {value!r}.")


def keys(name: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in given:
        if key not in known:
            raise ValueError(f"{key!r} in {name} is not allowed. {suggestion(str(key), known)}")


def one_of(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in (known := list(choices)):
        listed = ", ".join(repr(getattr(choice, "value", choice)) for choice in known)
        raise ValueError(f"{name} must be one of {listed}, but got {value!r}.")


def route_prefix(value: Any) -> None:
    if value is None:
        return
    name("route_prefix", value)
    if not value.startswith("/"):
        raise ValueError(f"Invalid route_prefix {value!r}, must start with a forward slash ('/').")
    if value != "/" and value.endswith("/"):
        raise ValueError(f"Invalid route_prefix {value!r}, may not end with a trailing '/'.")
    if "{" in value or "}" in value:
        raise ValueError(f"Invalid route_prefix {value!r}, may not contain wildcards.")


def coerce(name: str, value: Any, cls: type[T]) -> T:
    """An instance of a dataclass, from one or from a dict of its fields."""
    if isinstance(value, cls):
        return value
    if not isinstance(value, Mapping):
        raise OptionTypeError(f"{name} must be a dict or a {cls.__name__}, but got {value!r}.")
    keys(name, value, (field.name for field in dataclasses.fields(cls)))  # type: ignore[arg-type]
    return cls(**value)
