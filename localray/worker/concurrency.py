"""Where the calls of a concurrent actor run: each group on threads, or on an event loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any


class ThreadGroup:
    """Starts a thread only when all others are busy, so a huge limit costs nothing."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._threads = 0
        self._unfinished = 0
        self._lock = threading.Lock()
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._unfinished += 1
            needed = min(self._unfinished, self._limit)
        self._jobs.put(job)
        if self._threads < needed:
            name = f"{self._name}-{self._threads}"
            try:
                threading.Thread(target=self._work, name=name, daemon=True).start()
            except RuntimeError:
                if not self._threads:
                    raise
                return  # At the system's limit. The threads that we have will get to it.
            self._threads += 1

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            with self._lock:
                self._unfinished -= 1


class LoopGroup:
    def __init__(self, name: str, limit: int) -> None:
        import asyncio

        self.loop = asyncio.new_event_loop()
        self._slots = asyncio.Semaphore(limit)
        self._tasks: set[asyncio.Task[None]] = set()  # A loop refers to its tasks only weakly.
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, jobs: list[Callable[[], Coroutine[Any, Any, None]]]) -> None:
        self.loop.call_soon_threadsafe(self._start, jobs)

    def call(self, function: Callable[[], Any]) -> Any:
        """Run a function on the loop, and wait for its result, or its coroutine's."""
        import asyncio

        async def run() -> tuple[Any, BaseException | None]:
            try:
                result = function()
                return await result if asyncio.iscoroutine(result) else result, None
            except BaseException as error:  # SystemExit would end the loop.
                return None, error

        result, error = asyncio.run_coroutine_threadsafe(run(), self.loop).result()
        if error is not None:
            raise error
        return result

    def _run(self) -> None:
        import asyncio

        asyncio.set_event_loop(self.loop)
        while True:
            try:
                self.loop.run_forever()
            except SystemExit:
                continue  # From a task of the user's. The actor's calls must go on.

    def _start(self, jobs: list[Callable[[], Coroutine[Any, Any, None]]]) -> None:
        for job in jobs:
            task = self.loop.create_task(self._in_slot(job))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _in_slot(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async with self._slots:
            await job()
