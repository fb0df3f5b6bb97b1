"""What Serve's decorators need to know of methods, and what they leave on them."""

import inspect
from collections.abc import Callable
from typing import Any

from localray.core import hints


def takes_instance(function: Callable[..., Any]) -> bool:
    """Whether the first argument of a call is the instance or the class, and not an item."""
    return next(iter(hints.signature(function).parameters), None) in ("self", "cls")


def batch_concurrency(target: Any) -> int:
    """How many requests at once fill the batches of a class or a function. 0 if it has none."""
    members = inspect.getmembers(target) if inspect.isclass(target) else [("", target)]
    counts = (getattr(member, "_serve_concurrency", None) for _, member in members)
    return max((count for count in counts if type(count) is int), default=0)
