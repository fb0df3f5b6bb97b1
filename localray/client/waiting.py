"""`get`, `wait`, futures and `await`. These run on calling threads."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from queue import Empty
from threading import get_ident
from typing import TYPE_CHECKING, Any

from localray.client import errors, shortcut
from localray.client.refs import Entry
from localray.core.background import Background
from localray.core.clock import now
from localray.core.resources import CPU, amount_of
from localray.core.wake_queue import WakeQueue
from localray.exceptions import GetTimeoutError, ObjectLostError, RayError
from localray.protocol.messages import Blocked, Call, Recover, Whereabouts
from localray.protocol.values import Blob, Failure, Value

if TYPE_CHECKING:
    from concurrent.futures import Future

    from localray.client.client import Client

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
    def __init__(self, client: Client) -> None:
        self.in_progress: dict[object, _Wait] = {}  # For `explain`.
        self._client = client
        self._context = client.context
        self._callbacks = Background("futures")

    def get_one(self, entry: Entry, timeout: float | None) -> Any:
        deadline = None if timeout is None else _fetch_deadline(timeout)
        if entry.value is None and timeout != 0:
            shortcut.take_reply(self._client, entry)
        if entry.value is None:
            wakeups: WakeQueue[object] = WakeQueue()
            self._sleep((entry,), wakeups.put, wakeups, timeout)
        return self.open(entry, deadline)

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
                    self.open(entry)
        values: list[Any] = [entry.value for entry in entries]
        if set(map(type, values)) != {bytes}:
            return [self.open(entry, deadline) for entry in entries]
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

    def open(self, entry: Entry, deadline: float | None = None) -> Any:
        """Return the entry's value, or raise its error."""
        value = entry.value
        if value is None:
            raise GetTimeoutError("Get timed out: some object(s) not ready.")
        if isinstance(value, Failure):
            self._client.objects.mark_read(entry)
            raise errors.build(value, self._client.serializer.unpack)
        try:
            return (
                pickle.loads(value)
                if type(value) is bytes
                else self._client.serializer.unpack(value, deadline)
            )
        except ObjectLostError as error:
            error.object_ref_hex = entry.id.hex()
            raise
        except RayError:
            raise
        except Exception as error:
            raise errors.unreadable(error) from None

    def recover(self, blob: Blob, deadline: float | None) -> Value | None:
        """Wait for what replaces a lost blob. None if there is a copy after all."""
        client, waiter = self._client, object()

        def start(finish: Callable[[Any], object]) -> None:
            client.control.request(Recover(blob.id), finish, lambda: finish(client.failure))

        lends = self._lend(waiter)
        try:
            found: Whereabouts = client.block(start, deadline)
        finally:
            if lends:
                self._take_back(waiter)
        return found.replacement

    def future(self, entry: Entry) -> Future[Any]:
        from concurrent.futures import Future

        future: Future[Any] = Future()

        def complete() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.open(entry))
                except RayError as error:
                    future.set_exception(error)

        self._when_resolved(entry, partial(self._callbacks.submit, complete))
        return future

    async def get_async(self, entry: Entry) -> Any:
        if entry.value is None:
            await self.until_ready_async(entry)
        return self.open(entry)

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
        lends = self._context.actor is None and self._lend(resolved)  # Actors keep running.
        try:
            self.in_progress[resolved] = self._context.current_call(), (entry,), 0, None, 0
            await resolved.wait()
        finally:
            self.in_progress.pop(resolved, None)
            if lends:
                self._take_back(resolved)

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
                self._client.objects.fetch([entry])

        self._client.reactor.call_soon(watch)

    def _sleep(
        self,
        entries: Sequence[Entry],
        watcher: Callable[[Entry], object],
        wakeups: WakeQueue[object],
        timeout: float | None,
    ) -> None:
        client = self._client
        client.check_can_block()
        lends = False
        try:
            for entry in entries:
                entry.watchers.append(watcher)
                if entry.value is not None:
                    watcher(entry)
            if borrowed := [entry for entry in entries if entry.borrowed]:
                # Ready objects count as ready, however short the timeout.
                started = now()
                client.block(lambda done: client.objects.fetch(borrowed, partial(done, None)))
                timeout = timeout and max(0, timeout - (now() - started))
            if self._context.is_worker and timeout != 0 and wakeups.empty():
                lends = self._lend(wakeups)
            call, slack = self._context.current_call(), getattr(watcher, "slack", 0)
            self.in_progress[wakeups] = call, entries, slack, timeout, get_ident()
            wakeups.get(timeout)
        except Empty:
            return
        finally:
            self.in_progress.pop(wakeups, None)
            if lends:
                self._take_back(wakeups)
            for entry in entries:
                if entry.value is None and watcher in (watchers := entry.watchers):
                    watchers.remove(watcher)

    def _lend(self, waiter: object) -> bool:
        """Let others use this worker's CPUs while it waits. They may be what it waits for."""
        context = self._context
        if not context.lease:
            return False
        context.has_blocked = True
        if context.actor and not amount_of(CPU, context.needs.resources):
            return False
        self._client.reactor.call_soon(self._set_blocked, context.lease, waiter, True)
        return True

    def _take_back(self, waiter: object) -> None:
        self._client.reactor.call_soon(self._set_blocked, self._context.lease, waiter, False)

    def _set_blocked(self, lease: int, waiter: object, blocked: bool) -> None:
        waiters = self._context.blocked_threads
        if lease == self._context.lease and blocked != (waiter in waiters):
            waiters ^= {waiter}
            if len(waiters) == blocked:  # The first to block, or the last to wake.
                # After the task queues have asked for workers, so that children get these CPUs.
                send = partial(self._client.control.send, Blocked(lease, blocked))
                self._client.reactor.before_sleep(send)


def _first_ready(entries: Sequence[Entry], most: int) -> list[int]:
    return list(islice((i for i, entry in enumerate(entries) if entry.value is not None), most))


def _fetch_deadline(timeout: float) -> float:
    return now() + timeout + _FETCH_GRACE
