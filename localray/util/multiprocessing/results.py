"""What a pool's methods return."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from multiprocessing import TimeoutError
from queue import Empty
from typing import Any, Generic, TypeVar

from localray.core import locks
from localray.core.wake_queue import WakeQueue
from localray.util.pools.job_pool import JobPool

R = TypeVar("R")

Callback = Callable[[Any], object]
Report = Callable[[bool, Any], None]  # Whether it succeeded, and the value or the error.


class Callbacks:
    """Runs the callbacks of one pool one at a time, as the standard pool's single thread does."""

    def __init__(self, pool: JobPool) -> None:
        self._pool = pool
        self._lock = locks.plain()

    def caller(self, on_success: Callback | None, on_error: Callback | None) -> Report:
        def report(succeeded: bool, outcome: Any) -> None:
            callback = on_success if succeeded else on_error
            if callback and not self._pool.is_terminated:
                with self._lock:
                    callback(outcome)

        return report


class AsyncResult(Generic[R]):
    """The result of `apply_async` or `map_async`. It is ready when all of its work has ended."""

    def __init__(
        self, parts: list[Future[Any]], combine: Callable[[list[Any]], R], report: Report
    ) -> None:
        self._parts = parts
        self._combine = combine
        self._report = report
        self._left = len(parts)
        self._lock = locks.plain()
        self._error: BaseException | None = None  # The first.
        self._ready = threading.Event()
        if not parts:
            self._value = combine([])
            self._ready.set()
        for part in parts:
            part.add_done_callback(self._on_part)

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

    def _on_part(self, part: Future[Any]) -> None:
        with self._lock:
            if self._error is None:
                self._error = part.exception()
            self._left -= 1
            if self._left:
                return
        parts, self._parts = self._parts, []  # Each refers to this result, which is a cycle.
        try:
            if self._error is None:
                self._value = self._combine([part.result() for part in parts])
                self._report(True, self._value)
            else:
                self._report(False, self._error)
        finally:
            self._ready.set()


class IMapIterator(Generic[R]):
    """The results of `imap` or `imap_unordered`. After an error it goes on to the next chunk."""

    def __init__(self, *, in_order: bool) -> None:
        self._in_order = in_order
        self._expected = 0
        # Chunks in the order that they are to be read, and at some point how many there are.
        self._news: WakeQueue[Future[list[R]] | int] = WakeQueue()
        self._lock = threading.Lock()  # For what follows, which is the readers'.
        self._total: int | None = None
        self._taken = 0
        self._head: Future[list[R]] | None = None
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
                if not (chunk := self._next_chunk(deadline)):
                    raise TimeoutError(f"No result was ready in {timeout} s.")
                self._items.extend(chunk.result())
            return self._items.popleft()
        finally:
            self._lock.release()

    __next__ = next

    def _next_chunk(self, deadline: float | None) -> Future[list[R]] | None:
        def left() -> float | None:
            return None if deadline is None else max(0, deadline - time.monotonic())

        try:
            while self._head is None:
                if self._taken == self._total:
                    raise StopIteration
                news = self._news.get(timeout=left())
                if isinstance(news, int):
                    self._total = news
                else:
                    self._head = news
            error = self._head.exception(left())
        except (Empty, FutureTimeout):
            return None
        chunk, self._head = self._head, None
        self._taken += 1
        if isinstance(error, StopIteration):  # It would pass for the end of the results.
            raise RuntimeError("The function raised StopIteration.") from error
        return chunk

    def _expect(self, chunk: Future[list[R]]) -> None:
        self._expected += 1
        if self._in_order:
            self._news.put(chunk)
        else:
            chunk.add_done_callback(self._news.put)

    def _expect_no_more(self) -> None:
        self._news.put(self._expected)
