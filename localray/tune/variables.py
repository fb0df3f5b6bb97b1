"""The environment variables that adjust Tune. Each is read when it is needed."""

from __future__ import annotations

import math
import os
from typing import TypeVar

T = TypeVar("T")


def is_on(name: str, default: bool = False) -> bool:
    return bool(count(name, int(default)))


def seconds(name: str, default: T) -> float | T:
    """A variable that is unset, empty or "auto" has its default."""
    text = os.environ.get(name, "").strip()
    if text in ("", "auto"):
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number that is not negative, but is {text!r}.")
    return value


def count(name: str, default: int) -> int:
    value = seconds(name, default)
    if value != int(value):
        raise ValueError(f"{name} must be a whole number, but is {os.environ[name]!r}.")
    return int(value)
