"""Reads a reported metric as a number that can be compared."""

from __future__ import annotations

import math
from typing import Any

from localray.training.nested import flatten

_TEXT = (str, bytes)


def as_float(value: Any) -> float | None:
    """The value of a number, or of a NumPy or torch scalar. None for anything else."""
    if value is None or isinstance(value, _TEXT):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def score(metrics: dict[str, Any], metric: str) -> float | None:
    """The metric as a number, or None if it is missing, NaN or not a number at all."""
    number = as_float(metrics[metric] if metric in metrics else flatten(metrics).get(metric))
    return None if number is None or math.isnan(number) else number
