"""Where the calls of a concurrent actor run: each group on threads, or on an event loop."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

LoopJob = Callable[[], Coroutine[Any, Any, None]]  # Once started, it lets no cancel escape.
OnCrash = Callable[[BaseException], object]  # Gets what a job has raised.


class ThreadGroup:
    """Starts a thread only when all others are busy, so a huge limit costs nothing."""

    def __init__(self, name: str, limit: int, on_crash: OnCrash) -> None:
        self._name = name
        self._limit = limit
        self._on_crash = on_crash
        self._threads = 0
        self._unfinished = 0
        self._lock = threading.Lock()
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def submit(self, job: Callable[[], object]) -> None:
        """Raises RuntimeError if there is no thread and the system allows none."""
        if self._threads <= self._unfinished and self._threads < self._limit:
            name = f"{self._name}-{self._threads}"
            try:
                threading.Thread(target=self._work, name=name, daemon=True).start()
                self._threads += 1
            except RuntimeError:
                if not self._threads:  # Otherwise those that we have will get to it.
                    raise
        with self._lock:
            self._unfinished += 1
        self._jobs.put(job)

    def is_idle(self) -> bool:
        return not self._unfinished

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        try:
            while job := self._jobs.get():
                job()
                del job
                with self._lock:
                    self._unfinished -= 1
        except Exception as error:
            self._on_crash(error)
        finally:
            self.close()  # Tells the next thread.


class LoopGroup:
    def __init__(self, name: str, limit: int, on_crash: OnCrash, library: str) -> None:
        from concurrent.futures import Future

        self._ended: Future[Any] = Future()
        self.loop: asyncio.AbstractEventLoop = import_module(library).new_event_loop()
        self._limit = limit
        self._on_crash = on_crash
        self._waiting: deque[LoopJob] = deque()
        self._tasks: dict[asyncio.Task[None], LoopJob] = {}  # A loop refers to tasks only weakly.
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, jobs: list[LoopJob]) -> None:
        self.loop.call_soon_threadsafe(self._start, jobs)

    def is_idle(self) -> bool:
        """It asks the loop, which has then taken up all that was submitted before."""
        return bool(self.call(lambda: not (self._tasks or self._waiting)))

    def current_task(self) -> asyncio.Task[Any] | None:
        """The task of this loop that the caller runs in, if it does."""
        import asyncio

        is_on_loop = threading.current_thread() is self._thread
        return asyncio.current_task(self.loop) if is_on_loop else None

    def call(self, function: Callable[[], Any]) -> Any:
        """Run a function on the loop, and wait for its result, or its coroutine's."""
        import asyncio
        from concurrent.futures import FIRST_COMPLETED, wait

        async def run() -> tuple[Any, BaseException | None]:
            try:
                result = function()
                return await result if asyncio.iscoroutine(result) else result, None
            except BaseException as error:  # SystemExit would end the loop.
                return None, error

        coroutine = run()
        try:
            outcome = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
            wait((outcome, self._ended), return_when=FIRST_COMPLETED)
        finally:
            if self.loop.is_closed():
                coroutine.close()
        result, error = outcome.result(timeout=0)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._is_closed = True
        self.loop.set_exception_handler(lambda *_: None)  # What fails now fails because of this.
        with suppress(RuntimeError):  # It has seen that already.
            self.loop.call_soon_threadsafe(self.loop.stop)

    def _run(self) -> None:
        import asyncio

        asyncio.set_event_loop(self.loop)
        try:
            while not self._is_closed:
                self._turn()
            while tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.call_soon(self.loop.stop)
                self._turn()
        finally:
            self.loop.close()
            self._ended.set_result(None)

    def _turn(self) -> None:
        with suppress(SystemExit):  # From a task of the user's. The actor's calls must go on.
            self.loop.run_forever()

    def _start(self, jobs: Iterable[LoopJob] = ()) -> None:
        tasks, waiting = self._tasks, self._waiting
        waiting += jobs
        while waiting and len(tasks) < self._limit and not self._is_closed:
            job = waiting.popleft()
            tasks[task := self.loop.create_task(job())] = job
            task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        job = self._tasks.pop(task)
        if task.cancelled():  # User code has cancelled all of the loop's tasks before this began.
            self._start([job])
        elif error := task.exception():
            self._on_crash(error)
        if self._waiting:
            self._start()
