"""Keeps work that belongs to one runtime from starting another.

A call starts a runtime if there is none. A library cannot avoid that by looking first, because
another thread may call `shutdown()` between the look and the call.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Thread(threading.local):
    refusal: Callable[[], Exception] | None = None


_thread = _Thread()


@contextmanager
def forbidden(refusal: Callable[[], Exception]) -> Iterator[None]:
    """A call of this thread that would start a runtime raises instead. Do not yield inside."""
    before = _thread.refusal
    try:
        _thread.refusal = refusal
        yield
    finally:
        _thread.refusal = before


def check_allowed() -> None:
    if _thread.refusal:
        raise _thread.refusal()
