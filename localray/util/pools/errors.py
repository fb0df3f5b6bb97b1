"""Errors as the standard library's pools raise them: the very class, and a remote traceback."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from localray.exceptions import RayTaskError

R = TypeVar("R")


class _WrappedExit(Exception):
    """Carries an exception that the runtime would take for an order to stop."""


def call_user_code(function: Callable[..., R], /, *args: Any) -> R:
    """Call user code in a worker, so that `sys.exit()` fails the call and the worker lives."""
    try:
        return function(*args)
    except (SystemExit, KeyboardInterrupt) as error:
        raise _WrappedExit(error) from error


def original(error: RayTaskError) -> BaseException:
    """What the user's code raised, unless that would end the caller's loop in silence."""
    from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

    cause: BaseException = error.cause.args[0] if type(error.cause) is _WrappedExit else error.cause
    traceback = RemoteTraceback(f'\n"""\n{error}\n"""')
    object.__setattr__(cause, "__cause__", traceback)  # Its class may be a frozen dataclass.
    if not isinstance(cause, StopIteration | StopAsyncIteration):
        return cause
    replacement = RuntimeError(f"The function raised {type(cause).__name__}.")
    replacement.__cause__ = cause
    return replacement
