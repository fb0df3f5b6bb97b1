"""The environment variables that adjust Tune. Each is read when it is needed.

A value that makes no sense is no reason to lose a run, so it gets a warning and the default.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def is_on(name: str, default: bool = False) -> bool:
    return bool(_read(name, default, "0 or 1", lambda value: value in (0, 1)))


def seconds(name: str, default: T) -> float | T:
    return _read(name, default, "a number that is not negative", lambda value: value < math.inf)


def count(name: str, default: int) -> int:
    return int(_read(name, default, "a whole number that is not negative", float.is_integer))


def _read(name: str, default: T, expected: str, is_valid: Callable[[float], bool]) -> float | T:
    """A variable that is unset, empty or "auto" has its default."""
    text = os.environ.get(name, "").strip()
    if text in ("", "auto"):
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if value >= 0 and is_valid(value):
        return value
    warnings.warn(f"{name} is ignored, as it must be {expected} but is {text!r}.", stacklevel=1)
    return default
