"""Tells a method from a function for a decorator, which sees it before its class exists."""

from collections.abc import Callable
from typing import Any

from localray.core import hints


def takes_instance(function: Callable[..., Any]) -> bool:
    """Whether the first argument of a call is the instance or the class, and not an item."""
    return next(iter(hints.signature(function).parameters), None) in ("self", "cls")
