"""Checks of arguments, whose errors name the argument and its value."""

from __future__ import annotations

import numbers
from typing import Any

from localray.training.errors import ArgumentError


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be a {kind.__name__}, but got {value!r}.")


def check_mode(mode: object, name: str = "mode") -> None:
    if mode not in (None, "min", "max"):
        raise ValueError(f"{name} must be 'min' or 'max', but got {mode!r}.")


def check_metric(metric: object) -> None:
    if metric is not None and not isinstance(metric, str):
        raise ArgumentError(f"metric must be the name of a reported value, but got {metric!r}.")


def check_number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
) -> None:
    is_real = isinstance(value, numbers.Real)
    if not is_real or value != value:  # NaN. Not every int makes a float, for math.isnan.
        raise ArgumentError(f"{name} must be a number, but got {value!r}.")
    if at_least is not None and value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, but got {value!r}.")
    if at_most is not None and value > at_most:
        raise ValueError(f"{name} must be at most {at_most}, but got {value!r}.")
    if above is not None and value <= above:
        raise ValueError(f"{name} must be greater than {above}, but got {value!r}.")


def check_count(name: str, value: Any, *, at_least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{name} must be an integer, but got {value!r}.")
    check_number(name, value, at_least=at_least)
