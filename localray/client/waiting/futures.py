"""`ref.future()`: a `concurrent.futures.Future` that a thread of ours completes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.client.waiting.reading import Loaded, Reader
from localray.core.background import Background
from localray.exceptions import RayTaskError
from localray.transport.reactor import Reactor

if TYPE_CHECKING:
    from concurrent.futures import Future

_PATIENCE = 1.0  # Seconds that one future may keep the others waiting.


class Futures:
    """Completing a future takes its lock and runs its callbacks, and either can block for good.

    So a thread that is stuck on one future is left to it, and a new thread serves the rest.
    """

    def __init__(self, reactor: Reactor, objects: ObjectTable, reader: Reader) -> None:
        self._reactor = reactor
        self._objects = objects
        self._reader = reader
        self._waiting: dict[Future[Any], tuple[Entry, Callable[[Entry], object]]] = {}
        self._thread = Background("futures")
        self._due: deque[Callable[[], object]] = deque()
        self._submitted = 0  # How many steps were ever due.
        self._is_checking = False

    # From any thread

    def new(self, entry: Entry) -> Future[Any]:
        from localray.core.futures import new_future

        future = new_future()
        future.add_done_callback(self._on_done)
        self._reactor.call_soon(self._watch, future, entry)
        return future

    def close(self) -> None:
        self._thread.close(timeout=1)

    def _on_done(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._reactor.call_soon(self._give_up, future)

    # From the reactor's thread

    def _watch(self, future: Future[Any], entry: Entry) -> None:
        watcher = partial(self._on_resolved, future)
        self._waiting[future] = entry, watcher
        self._objects.watch(entry, watcher)

    def _give_up(self, future: Future[Any]) -> None:
        entry, watcher = self._waiting.get(future, (None, None))
        if entry and watcher and entry.value is None:
            del self._waiting[future]
            entry.watchers.remove(watcher)
            self._submit(future.set_running_or_notify_cancel)

    def _on_resolved(self, future: Future[Any], entry: Entry) -> None:
        assert entry.value is not None
        del self._waiting[future]
        self._reader.when_readable(entry.value, partial(self._submit, self._finish, future, entry))

    def _submit(self, function: Callable[..., object], *args: object) -> None:
        self._due.append(partial(function, *args))
        self._submitted += 1
        self._thread.submit(self._run_next)
        if not self._is_checking:
            self._check(-1)

    def _check(self, started_before: int) -> None:
        waiting = len(self._due)
        started = self._submitted - waiting
        if waiting and started == started_before:
            self._thread.close(timeout=0)
            self._thread = Background("futures")
            for _ in range(waiting):
                self._thread.submit(self._run_next)
        self._is_checking = bool(waiting)
        if waiting:
            self._reactor.call_later(_PATIENCE, self._check, started)

    # From the thread of futures

    def _run_next(self) -> None:
        try:
            step = self._due.popleft()
        except IndexError:
            return  # The thread that replaced this one has taken it.
        step()

    def _finish(self, future: Future[Any], entry: Entry, loaded: Loaded) -> None:
        if future.set_running_or_notify_cancel():
            try:
                value = self._reader.open(entry, *loaded)
            except BaseException as error:
                # To asyncio, a future's StopIteration means that it has returned.
                if isinstance(error, StopIteration) and isinstance(error, RayTaskError):
                    error = error._as_runtime_error()
                future.set_exception(error)
            else:
                future.set_result(value)
