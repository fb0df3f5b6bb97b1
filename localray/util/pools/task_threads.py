"""Threads that each run one task at a time, for libraries that do their own scheduling."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from localray.core import locks
from localray.util import engine
from localray.util.pools.runtime_watch import RuntimeWatch, no_new_runtime

R = TypeVar("R")


class TaskThreads:
    """Its threads wait in `get`, which lends a worker's CPUs, so use in a task cannot deadlock."""

    def __init__(self, size: int, name: str) -> None:
        self._runtime = RuntimeWatch()
        self._threads = ThreadPoolExecutor(size, f"localray-{name}")
        self._lock = locks.plain()
        self._awaited: set[engine.ObjectRef[Any]] = set()
        self._is_stopped = False

    def submit(self, function: Callable[..., R], /, *args: Any) -> Future[R]:
        """Run a function that starts a task and waits for it with `get`."""
        with self._lock:
            if not self._is_stopped:
                return self._threads.submit(self._run, function, *args)
        too_late: Future[R] = Future()
        too_late.cancel()
        return too_late

    def get(self, ref: engine.ObjectRef[R]) -> R:
        """A `get` that `stop` ends, along with the task."""
        with self._lock:
            if self._is_stopped:
                engine.cancel(ref)
            self._awaited.add(ref)
        try:
            return engine.get(ref)
        finally:
            with self._lock:
                self._awaited.discard(ref)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            awaited = list(self._awaited)
        self._threads.shutdown(wait=False, cancel_futures=True)
        for ref in awaited:
            with suppress(ValueError):  # The runtime has been shut down.
                engine.cancel(ref)

    def _run(self, function: Callable[..., R], /, *args: Any) -> R:
        self._runtime.check_connected()
        with no_new_runtime():
            return function(*args)
