"""What a pool's methods return."""

from __future__ import annotations

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing import TimeoutError
from typing import Any, Generic, NamedTuple, TypeVar

from localray.core import locks
from localray.util.pools.job_pool import JobPool
from localray.util.pools.waiters import Waiters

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
        self._is_ready = not count
        self._waiters = Waiters()
        if not count:
            self._value = combine([])

    def ready(self) -> bool:
        return self._is_ready

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("The result is not ready. Call wait() first.")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        if not self._is_ready:
            self._waiters.wait_for(self.ready, _deadline(timeout))

    def get(self, timeout: float | None = None) -> R:
        """The value, or the function's error, or else `multiprocessing.TimeoutError`."""
        self.wait(timeout)
        if not self._is_ready:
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
        self._is_ready = True
        self._waiters.wake()


class _Failure(NamedTuple):
    error: BaseException


class IMapIterator(Generic[R]):
    """The results of `imap` or `imap_unordered`. After an error it goes on to the next chunk."""

    def __init__(self) -> None:
        # Readers take no lock and change nothing else, so Ctrl-C cannot leave the iterator stuck.
        self._items: deque[R | _Failure] = deque()
        self._is_complete = False  # No more items will come.
        self._waiters = Waiters()

    def __iter__(self) -> IMapIterator[R]:
        return self

    def next(self, timeout: float | None = None) -> R:
        """The next result, or else `multiprocessing.TimeoutError`."""
        deadline = _deadline(timeout)
        while True:
            was_complete = self._is_complete
            try:
                item = self._items.popleft()
                break
            except IndexError:
                pass
            if was_complete:
                raise StopIteration
            if not self._waiters.wait_for(lambda: self._items or self._is_complete, deadline):
                raise TimeoutError(f"No result was ready in {timeout} s.")
        if not isinstance(item, _Failure):
            return item
        if isinstance(item.error, StopIteration):  # Even from pickling, it would pass for the end.
            raise RuntimeError("A chunk failed with StopIteration.") from item.error
        raise item.error

    __next__ = next


class IMapInlet:
    """Where the pool's threads hand in an `IMapIterator`'s chunks, until it is dropped."""

    def __init__(self, iterator: IMapIterator[Any], *, in_order: bool) -> None:
        self._iterator = weakref.ref(iterator)
        self._in_order = in_order
        self._lock = locks.plain()
        self._early: dict[int, list[Any]] = {}  # Chunks that have finished before their turn.
        self._passed_on = 0
        self._total: int | None = None

    def receive(self, index: int, chunk: Any, error: BaseException | None) -> None:
        with self._lock:
            turn = index if self._in_order else self._passed_on
            self._early[turn] = chunk if error is None else [_Failure(error)]
            self._pass_on()

    def expect(self, total: int) -> None:
        with self._lock:
            self._total = total
            self._pass_on()

    def _pass_on(self) -> None:
        if (iterator := self._iterator()) is None:
            self._early.clear()
            return
        while self._passed_on in self._early:
            iterator._items.extend(self._early.pop(self._passed_on))
            self._passed_on += 1
        iterator._is_complete = self._passed_on == self._total
        if iterator._items or iterator._is_complete:
            iterator._waiters.wake()


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
