"""Locks that `with` releases wherever a KeyboardInterrupt lands.

Python 3.14 looks for signals just after an `__enter__` that is written in C, before `with` has
taken charge of the lock. On other versions these are the standard locks.
"""

from __future__ import annotations

import sys
import threading
from typing import Any, TypeVar, cast

from localray.core import atomic

L = TypeVar("L")


class _Guard(atomic.Acquiring):
    __slots__ = ("__exit__", "locked")

    def __init__(self, lock: Any) -> None:
        self._lock, self.locked = lock, lock.locked
        self.__exit__ = lock.__exit__  # A Python function could be interrupted as it starts.


def plain() -> threading.Lock:
    return _guarded(threading.Lock())


def reentrant() -> threading.RLock:
    return _guarded(threading.RLock())


def _guarded(lock: L) -> L:
    return cast(L, _Guard(lock)) if sys.version_info[:2] == (3, 14) else lock
