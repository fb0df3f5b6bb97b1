"""What a pool's methods return."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from multiprocessing import TimeoutError
from queue import Empty
from typing import Any, Generic, TypeVar

from localray.core import locks
from localray.core.wake_queue import WakeQueue
from localray.util.pools.job_pool import JobPool

R = TypeVar("R")

Callback = Callable[[Any], object]
Report = Callable[[bool, Any], None]  # Whether it succeeded, and the value or the error.
_Outcome = tuple[int, Any, BaseException | None]  # A chunk's index, and its value or its error.


class Callbacks:
    """Runs the callbacks of one pool one at a time, as the standard pool's single thread does."""

    def __init__(self, pool: JobPool) -> None:
        self._pool = pool
        self._lock = locks.plain()

    def caller(self, on_success: Callback | None, on_error: Callback | None) -> Report:
        def report(succeeded: bool, outcome: Any) -> None:
            callback = on_success if succeeded else on_error
            if callback and not self._pool.is_terminated:
                try:
                    with self._lock:
                        callback(outcome)
                except BaseException:  # The thread has other results to deliver.
                    logging.getLogger(__name__).exception("The callback %r failed.", callback)

        return report


class AsyncResult(Generic[R]):
    """The result of `apply_async` or `map_async`. It is ready when all of its work has ended."""

    def __init__(self, count: int, combine: Callable[[list[Any]], R], report: Report) -> None:
        self._parts: list[Any] = [None] * count
        self._combine = combine
        self._report = report
        self._left = count
        self._lock = locks.plain()
        self._error: BaseException | None = None  # The first to arrive.
        self._ready = threading.Event()
        if not count:
            self._value = combine([])
            self._ready.set()

    def ready(self) -> bool:
        return self._ready.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("The result is not ready. Call wait() first.")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._ready.wait(timeout)

    def get(self, timeout: float | None = None) -> R:
        """The value, or the function's error, or else `multiprocessing.TimeoutError`."""
        if not self._ready.wait(timeout):
            raise TimeoutError(f"The result was not ready in {timeout} s.")
        if self._error is not None:
            raise self._error
        return self._value

    def _receive(self, index: int, value: Any, error: BaseException | None) -> None:
        with self._lock:
            self._parts[index] = value
            if self._error is None:
                self._error = error
            self._left -= 1
            if self._left:
                return
        parts, self._parts = self._parts, []
        if self._error is None:
            self._value = self._combine(parts)
            self._report(True, self._value)
        else:
            self._report(False, self._error)
        self._ready.set()


class IMapIterator(Generic[R]):
    """The results of `imap` or `imap_unordered`. After an error it goes on to the next chunk."""

    def __init__(self, *, in_order: bool) -> None:
        self._in_order = in_order
        # Chunks as they finish, and at some point how many there are.
        self._news: WakeQueue[_Outcome | int] = WakeQueue()
        self._lock = threading.Lock()  # Readers hold it to use the fields below.
        self._total: int | None = None
        self._taken = 0
        # Finished chunks, by their turn to be read.
        self._unread: dict[int, tuple[list[R], BaseException | None]] = {}
        self._items: deque[R] = deque()

    def __iter__(self) -> IMapIterator[R]:
        return self

    def next(self, timeout: float | None = None) -> R:
        """The next result, or else `multiprocessing.TimeoutError`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self._lock.acquire(timeout=-1 if timeout is None else max(0, timeout)):
            raise TimeoutError(f"No result was ready in {timeout} s.")
        try:
            if not self._items:
                if not self._wait_for_chunk(deadline):
                    raise TimeoutError(f"No result was ready in {timeout} s.")
                self._items.extend(self._take_chunk())
            return self._items.popleft()
        finally:
            self._lock.release()

    __next__ = next

    def _wait_for_chunk(self, deadline: float | None) -> bool:
        while self._taken not in self._unread:
            if self._taken == self._total:
                raise StopIteration
            try:
                news = self._news.get(None if deadline is None else deadline - time.monotonic())
            except Empty:
                return False
            if isinstance(news, int):
                self._total = news
            else:
                index, value, error = news
                self._unread[index if self._in_order else self._taken] = value, error
        return True

    def _take_chunk(self) -> list[R]:
        chunk, error = self._unread.pop(self._taken)
        self._taken += 1
        if isinstance(error, StopIteration):  # It would pass for the end of the results.
            raise RuntimeError("The function raised StopIteration.") from error
        if error is not None:
            raise error
        return chunk

    def _receive(self, index: int, value: Any, error: BaseException | None) -> None:
        self._news.put((index, value, error))

    def _expect(self, total: int) -> None:
        self._news.put(total)
