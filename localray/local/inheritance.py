"""Makes a thread belong to the worker that started it, as it would in a process.

Python has no hook for that, and a plain attribute is the fastest way to the current client. So
both are replaced, for only as long as there are such threads.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from localray.client import current
from localray.core.owners import owner_of


def _owner() -> Any:
    return owner_of(threading.current_thread())


class _PerWorker(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        # Not a property: from Python 3.14 on, hot code reads a module's dict without asking.
        value = super().__getattribute__(name)
        return owner.client_of_thread(value) if name == "client" and (owner := _owner()) else value


class _Start:
    def __init__(self, original: Callable[[threading.Thread], None]) -> None:
        self.original = original

    def __get__(self, thread: threading.Thread | None, cls: type) -> Any:
        return self if thread is None else lambda: self(thread)

    def __call__(self, thread: threading.Thread) -> None:
        if owner := _owner():
            owner.adopt(thread)
        self.original(thread)


def begin() -> None:
    if type(current) is not _PerWorker:
        current.__class__ = _PerWorker
    if not isinstance(threading.Thread.start, _Start):
        threading.Thread.start = _Start(threading.Thread.start)  # type: ignore[method-assign,assignment]


def end() -> None:
    """A thread that is left must not find that there is no client, and start a runtime."""
    if not any(map(owner_of, threading.enumerate())):
        _restore()


def _restore() -> None:
    current.__class__ = ModuleType
    if isinstance(start := threading.Thread.start, _Start):
        threading.Thread.start = start.original  # type: ignore[method-assign,assignment]


os.register_at_fork(after_in_child=_restore)
