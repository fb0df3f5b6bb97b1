"""`get`, `wait`, futures and `await`. These run on calling threads."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from queue import Empty
from threading import get_ident
from typing import TYPE_CHECKING, Any

from localray.client import errors
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.client.routes.shortcut import Shortcut
from localray.client.waiting.lending import CpuLender
from localray.client.waiting.reading import Reader
from localray.core.background import Background
from localray.core.clock import now
from localray.core.wake_queue import WakeQueue
from localray.exceptions import RayError
from localray.protocol.messages import Call
from localray.protocol.values import Failure

if TYPE_CHECKING:
    from concurrent.futures import Future


_FETCH_GRACE = 0.25  # An object that is ready on another node gets this long, whatever the timeout.

# Who waits, for which entries, how many of them it can do without, how long, and on which thread.
_Wait = tuple[Call | None, Sequence[Entry], int, float | None, int]


class _Waiter:
    """Rings once enough of its entries are resolved. Telling it twice of one does no harm."""

    __slots__ = ("pending", "slack", "wakeups")

    def __init__(self, pending: set[Entry], needed: int) -> None:
        self.pending = pending
        self.slack = len(pending) - needed
        self.wakeups: WakeQueue[object] = WakeQueue()

    def __call__(self, entry: Entry) -> None:
        self.pending.discard(entry)
        if len(self.pending) <= self.slack:
            self.wakeups.put(None)


class _AllWaiter:
    """Rings once all its entries are resolved, or one fails. Millions cost too much as a set."""

    __slots__ = ("entries", "resolved", "wakeups")

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.resolved = 0  # At least this many, from the first on. A race only repeats a look.
        self.wakeups: WakeQueue[object] = WakeQueue()

    def __call__(self, entry: Entry) -> None:
        entries, count = self.entries, self.resolved
        while count < len(entries) and entries[count].value is not None:
            count += 1
        self.resolved = count
        if count == len(entries) or type(entry.value) is Failure:
            self.wakeups.put(None)


class Waiting:
    def __init__(
        self,
        control: ControlClient,
        objects: ObjectTable,
        reader: Reader,
        lender: CpuLender,
        shortcut: Shortcut,
        context: Context,
    ) -> None:
        self.in_progress: dict[object, _Wait] = {}  # For `explain`.
        self._control = control
        self._reactor = control.reactor
        self._objects = objects
        self._reader = reader
        self._lender = lender
        self._shortcut = shortcut
        self._context = context
        self._callbacks = Background("futures")

    def get_one(self, entry: Entry, timeout: float | None) -> Any:
        deadline = None if timeout is None else _fetch_deadline(timeout)
        if entry.value is None and timeout != 0:
            self._shortcut.take_reply(entry)
        if entry.value is None:
            wakeups: WakeQueue[object] = WakeQueue()
            self._sleep((entry,), wakeups.put, wakeups, timeout)
        return self._reader.open(entry, deadline)

    def get_all(self, entries: Sequence[Entry], timeout: float | None) -> list[Any]:
        """As in Ray, a failure is raised without waiting for the other values."""
        deadline = None if timeout is None else _fetch_deadline(timeout)
        if pending := [entry for entry in entries if entry.value is None]:
            waiter = _AllWaiter(pending)
            failed = (entry for entry in entries if type(entry.value) is Failure)
            if not any(failed):
                self._sleep(pending, waiter, waiter.wakeups, timeout)
            for entry in entries if waiter.resolved < len(pending) else ():
                if type(entry.value) is Failure:
                    self._reader.open(entry)
        values: list[Any] = [entry.value for entry in entries]
        if set(map(type, values)) != {bytes}:
            return [self._reader.open(entry, deadline) for entry in entries]
        try:
            return list(map(pickle.loads, values))
        except RayError:
            raise
        except Exception as error:
            raise errors.unreadable(error) from None

    def wait(self, entries: Sequence[Entry], needed: int, timeout: float | None) -> list[int]:
        """The positions of the first `needed` entries that are ready, or of fewer in the end."""
        ready = _first_ready(entries, needed)
        if len(ready) == needed:
            return ready
        pending = {entry for entry in entries if entry.value is None}
        if (missing := needed - len(entries) + len(pending)) > 0:
            waiter = _Waiter(pending, missing)
            self._sleep(tuple(pending), waiter, waiter.wakeups, timeout)
        return _first_ready(entries, needed)

    def future(self, entry: Entry) -> Future[Any]:
        from concurrent.futures import Future

        future: Future[Any] = Future()

        def complete() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._reader.open(entry))
                except RayError as error:
                    future.set_exception(error)

        self._when_resolved(entry, partial(self._callbacks.submit, complete))
        return future

    async def get_async(self, entry: Entry) -> Any:
        if entry.value is None:
            await self.until_ready_async(entry)
        return self._reader.open(entry)

    def pause(self, seconds: float) -> None:
        """Sleep as if waiting for an object, so that a worker lends its CPUs meanwhile."""
        self.wait([Entry(b"", self._objects)], 1, seconds)

    def until_ready(self, entry: Entry) -> None:
        wakeups: WakeQueue[object] = WakeQueue()
        self._sleep((entry,), wakeups.put, wakeups, None)

    async def until_ready_async(self, entry: Entry) -> None:
        import asyncio

        loop, resolved = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(resolved.set)
            except RuntimeError:
                return  # The loop has been closed.

        self._when_resolved(entry, wake)
        lends = self._context.actor is None and self._lender.lend(resolved)  # Actors keep running.
        try:
            self.in_progress[resolved] = self._context.current_call(), (entry,), 0, None, 0
            await resolved.wait()
        finally:
            self.in_progress.pop(resolved, None)
            if lends:
                self._lender.take_back(resolved)

    def close(self) -> None:
        self._callbacks.close(timeout=1)

    def _when_resolved(self, entry: Entry, callback: Callable[[], object]) -> None:
        """The callback runs on the reactor's thread."""

        def watch() -> None:
            if entry.value is not None:
                callback()
                return
            entry.watchers.append(lambda _: callback())
            if entry.borrowed:
                self._objects.fetch([entry])

        self._reactor.call_soon(watch)

    def _sleep(
        self,
        entries: Sequence[Entry],
        watcher: Callable[[Entry], object],
        wakeups: WakeQueue[object],
        timeout: float | None,
    ) -> None:
        self._control.check_can_block()
        lends = False
        try:
            for entry in entries:
                entry.watchers.append(watcher)
                if entry.value is not None:
                    watcher(entry)
            if borrowed := [entry for entry in entries if entry.borrowed]:
                # Ready objects count as ready, however short the timeout.
                started = now()
                self._control.block(lambda done: self._objects.fetch(borrowed, partial(done, None)))
                timeout = timeout and max(0, timeout - (now() - started))
            if self._context.is_worker and timeout != 0 and wakeups.empty():
                lends = self._lender.lend(wakeups)
            call, slack = self._context.current_call(), getattr(watcher, "slack", 0)
            self.in_progress[wakeups] = call, entries, slack, timeout, get_ident()
            wakeups.get(timeout)
        except Empty:
            return
        finally:
            self.in_progress.pop(wakeups, None)
            if lends:
                self._lender.take_back(wakeups)
            for entry in entries:
                if entry.value is None and watcher in (watchers := entry.watchers):
                    watchers.remove(watcher)


def _first_ready(entries: Sequence[Entry], most: int) -> list[int]:
    return list(islice((i for i, entry in enumerate(entries) if entry.value is not None), most))


def _fetch_deadline(timeout: float) -> float:
    return now() + timeout + _FETCH_GRACE
