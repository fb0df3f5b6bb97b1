"""Looks at code whose annotations may name what exists only for type checkers.

Since Python 3.14 an annotation is evaluated when it is first read, and so that read may raise.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def of(owner: Any) -> dict[str, Any]:
    """Those of a function or a class. If one cannot be evaluated, all are given as text."""
    try:
        annotations: dict[str, Any] = owner.__annotations__
    except Exception:
        if sys.version_info >= (3, 14):
            from annotationlib import Format, get_annotations

            return get_annotations(owner, format=Format.STRING)
        raise
    return annotations
