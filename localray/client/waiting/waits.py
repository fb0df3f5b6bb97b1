"""`get` and `wait`, which block the calling thread."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty
from threading import get_ident
from typing import Any

from localray.client import errors
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.client.routes.shortcut import Shortcut
from localray.client.waiting.lending import CpuLender
from localray.client.waiting.local_copies import LocalCopies
from localray.client.waiting.reading import Reader
from localray.core.clock import now
from localray.core.wake_queue import WakeQueue
from localray.exceptions import GetTimeoutError, RayError
from localray.protocol.messages import Call
from localray.protocol.values import Failure, Packed

_FETCH_GRACE = 0.25  # An object that is ready on another node gets this long, whatever the timeout.
_CONTROL_GRACE = 0.5  # Control gets this long to say that a borrowed object is ready.

# Who waits, for which entries, how many of them it can do without, how long, and on which thread.
_Wait = tuple[Call | None, Sequence[Entry], int, float | None, int]


class _Waiter:
    """Wakes its thread once enough entries are resolved. It may be told twice of one."""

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
    """Wakes its thread once all entries are resolved, or one fails.

    It keeps a position in a list, since a set of millions of entries would cost too much.
    """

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
        self._objects = objects
        self._reader = reader
        self._lender = lender
        self._shortcut = shortcut
        self._context = context
        self._copies = LocalCopies(control.reactor, objects, reader, context.node.id)
        self._has_node = context.node.host == context.access.host

    def get_one(self, entry: Entry, timeout: float | None) -> Any:
        deadline = None if timeout is None else _fetch_deadline(timeout)
        if entry.value is None and timeout != 0:
            self._shortcut.take_reply(entry, True)
        if entry.value is None:
            wakeups: WakeQueue[object] = WakeQueue()
            self._sleep((entry,), wakeups.put, wakeups, timeout)
        return self._reader.open(entry, entry.value, None, deadline)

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
                    self._reader.open(entry, entry.value, None, deadline)
        values: list[Any] = [entry.value for entry in entries]
        if set(map(type, values)) != {bytes}:
            return self._open_all(entries, values, deadline)
        try:
            return list(map(pickle.loads, values))
        except RayError:
            raise
        except Exception as error:
            raise errors.unreadable(error) from None

    def _open_all(
        self, entries: Sequence[Entry], values: list[Any], deadline: float | None
    ) -> list[Any]:
        is_complete = None not in values  # If it is not, nothing is worth fetching.
        blocks, open = self._reader.load(values, deadline) if is_complete else {}, self._reader.open
        return [open(entry, entry.value, blocks, deadline) for entry in entries]

    def wait(
        self,
        entries: Sequence[Entry],
        needed: int,
        timeout: float | None,
        fetch_local: bool = False,
    ) -> list[int]:
        """The positions of the first `needed` entries that are ready, or of fewer in the end."""
        if not (fetch_local and self._has_node):
            return self._wait(entries, needed, timeout)
        deadline = None if timeout is None else now() + timeout
        if not self._control.is_distributed:
            ready = self._wait(entries, needed, timeout)
            # A call can reach a worker before the news that there are other nodes does.
            if not any(self._copies.is_elsewhere(entries[index]) for index in ready):
                return ready
            timeout = _time_left(deadline)
        awaited = self._stand_ins(entries)
        while True:  # An entry that has just resolved may have a blob to fetch.
            ready = self._wait(awaited, needed, timeout)
            previous, awaited = awaited, self._stand_ins(entries)
            ready = [index for index in ready if awaited[index] is previous[index]]
            timeout = _time_left(deadline)
            if len(ready) == needed or timeout == 0:
                return ready

    def _stand_ins(self, entries: Sequence[Entry]) -> list[Entry]:
        stand_in = self._copies.stand_in
        return [stand_in(entry) if type(entry.value) is Packed else entry for entry in entries]

    def _wait(self, entries: Sequence[Entry], needed: int, timeout: float | None) -> list[int]:
        ready = _first_ready(entries, needed)
        if len(ready) == needed:
            return ready
        pending = {entry for entry in entries if entry.value is None}
        if (missing := needed - len(entries) + len(pending)) > 0:
            waiter = _Waiter(pending, missing)
            self._sleep(tuple(pending), waiter, waiter.wakeups, timeout)
        return _first_ready(entries, needed)

    def pause(self, seconds: float) -> None:
        """Sleep as if waiting for an object, so that a worker lends its CPUs meanwhile."""
        self.wait([Entry(b"", self._objects)], 1, seconds)

    def until_ready(self, entry: Entry) -> None:
        wakeups: WakeQueue[object] = WakeQueue()
        self._sleep((entry,), wakeups.put, wakeups, None)

    def _fetch_borrowed(self, entries: list[Entry], timeout: float | None) -> float | None:
        """Let the objects that are ready count as ready. Returns what is left of the timeout."""

        def start(finish: Callable[[None], object]) -> None:
            self._objects.fetch(entries, partial(finish, None))

        started = now()
        with suppress(GetTimeoutError):
            limit = None if timeout is None else started + max(timeout, _CONTROL_GRACE)
            self._control.block(start, limit)
        return timeout and max(0, timeout - (now() - started))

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
                timeout = self._fetch_borrowed(borrowed, timeout)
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


def _time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - now())


def _fetch_deadline(timeout: float) -> float:
    return now() + timeout + _FETCH_GRACE
