"""Runs the user's sync methods on threads, so that they do not hold up the replica's loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import Any


class Threads:
    """`asyncio.to_thread` with half the overhead, and with threads that never delay an exit.

    There is a thread for each unfinished job, so the callers bound their number.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        self._idle = 0
        self._unfinished: dict[asyncio.Future[Any], Callable[[], object] | None] = {}

    def run(
        self, function: Callable[[], Any], context: Context | None = None
    ) -> asyncio.Future[Any]:
        if self._idle:
            self._idle -= 1
        else:
            threading.Thread(target=self._work, name="localray-serve-sync", daemon=True).start()
        future = self._loop.create_future()
        self._unfinished[future] = None
        self._jobs.put((future, context or copy_context(), function))
        return future

    def after(self, cancelled: asyncio.Future[Any], then: Callable[[], object]) -> None:
        """Call `then` once the thread of a cancelled job is free, as it cannot be stopped."""
        if cancelled in self._unfinished:
            self._unfinished[cancelled] = then
        else:
            then()

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._do(*job)
            del job
        self.close()  # Pass the signal to stop on to the next thread.

    def _do(self, future: asyncio.Future[Any], context: Context, function: Any) -> None:
        result = error = None
        try:
            result = context.run(function)
        except StopIteration as stop:  # A future cannot hold a StopIteration.
            error = RuntimeError("The method raised StopIteration.")
            error.__cause__ = stop
        except BaseException as raised:
            error = raised  # type: ignore[assignment]
        with suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self._finish, future, result, error)

    def _finish(self, future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        self._idle += 1
        if then := self._unfinished.pop(future):
            then()
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
