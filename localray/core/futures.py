"""Futures that stay usable when Ctrl-C lands in one of their methods."""

import threading
from concurrent.futures import Future
from typing import Any

from localray.core import atomic


class _Condition(atomic.Acquiring, threading.Condition):  # type: ignore[misc]
    """The standard one enters and exits through Python code, where Ctrl-C leaves it locked."""

    __slots__ = ("__exit__",)

    def __init__(self) -> None:
        threading.Condition.__init__(self)
        self.__exit__ = self._lock.__exit__  # type: ignore[method-assign]


def new_future() -> Future[Any]:
    future: Future[Any] = Future()
    future._condition = _Condition()
    return future
