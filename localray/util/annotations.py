"""Decorators with which libraries mark how stable their own functions and classes are."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, overload

__all__ = ["Deprecated", "DeveloperAPI", "PublicAPI", "RayDeprecationWarning"]

T = TypeVar("T")


class RayDeprecationWarning(DeprecationWarning):
    """What a function or class marked `Deprecated(warning=True)` gives when it is called."""


@overload
def PublicAPI(target: T, /) -> T: ...
@overload
def PublicAPI(*, stability: str = ..., api_group: str = ...) -> Callable[[T], T]: ...
def PublicAPI(target: Any = None, /, *, stability: str = "stable", api_group: str = "") -> Any:
    """Mark as meant for users. The docstring says so if `stability` is "alpha" or "beta".

    `api_group` has no effect.
    """
    if stability not in ("stable", "beta", "alpha"):
        raise ValueError(f"stability must be 'stable', 'beta' or 'alpha', but got {stability!r}.")
    note = "" if stability == "stable" else f"**PublicAPI ({stability}):** This may still change."
    return _apply(lambda marked: _document(marked, note), target)


@overload
def DeveloperAPI(target: T, /) -> T: ...
@overload
def DeveloperAPI(**kwargs: Any) -> Callable[[T], T]: ...
def DeveloperAPI(target: Any = None, /, **kwargs: Any) -> Any:
    """Mark, in the docstring, as meant for the authors of libraries. Keywords have no effect."""
    note = "**DeveloperAPI:** This may change in any release."
    return _apply(lambda marked: _document(marked, note), target)


@overload
def Deprecated(target: T, /) -> T: ...
@overload
def Deprecated(*, message: str = ..., warning: bool = ...) -> Callable[[T], T]: ...
def Deprecated(target: Any = None, /, *, message: str = "", warning: bool = False) -> Any:
    """Mark, in the docstring, as due for removal. With `warning`, each call warns too."""

    def mark(marked: Any) -> Any:
        text = f"This API is deprecated and may be removed in a future release. {message}".strip()
        _document(marked, f"**DEPRECATED:** {text}")
        if not warning:
            return marked
        if not isinstance(marked, type):
            return _warning_first(marked, text)
        marked.__init__ = _warning_first(marked.__init__, text)  # type: ignore[misc]
        return marked

    return _apply(mark, target)


def _apply(decorator: Callable[[Any], Any], target: object) -> Any:
    return decorator if target is None else decorator(target)


def _document(target: T, note: str) -> T:
    if note:
        target.__doc__ = f"{inspect.cleandoc(target.__doc__ or '')}\n\n{note}".lstrip()
    return target


def _warning_first(function: Callable[..., Any], text: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        warnings.warn(text, RayDeprecationWarning, stacklevel=2)
        return function(*args, **kwargs)

    return call
