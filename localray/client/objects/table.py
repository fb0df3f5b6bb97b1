"""Keeps control informed of the shared things that this process holds.

An object is private, and control never hears of it, until its ref is pickled. Publishing,
replying and releasing then use different connections, so acknowledgements order them:

1. Bytes that contain a ref leave only after control has confirmed that it was published.
2. A caller holds a call's arguments until the reply, and the worker replies only after control
   has confirmed its own holds.
3. What a result contains is in escrow until the caller holds it, or the attempt has failed.
"""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from localray.client import refs
from localray.client.control import ControlClient
from localray.client.refs import Entry, Waits
from localray.core import atomic
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.values import Failure, Value, contents
from localray.transport.reactor import Finalizer

_WORTH_REPORTING = ("RayTaskError", "TaskTimeoutError")  # If nobody reads them.


class ObjectTable:
    waiting: Waits  # Refs reach it through their entry's table. The client sets it.

    def __init__(self, control: ControlClient, notify: Callable[[str], None]) -> None:
        self.notify = notify
        self.on_released: Callable[[bytes], object] = ignore
        self._control = control
        self._reactor = control.reactor
        self._known: WeakValueDictionary[bytes, Entry] = WeakValueDictionary()
        # An id can have two entries for a moment, while the older one is being collected.
        self._holds: dict[bytes, set[int]] = {}
        self._fetching: dict[bytes, list[Entry]] = {}
        self._unread: dict[bytes, Failure] = {}
        # Each change takes a number after it is queued. A Sync confirms all numbers taken before.
        self._numbers = itertools.count(1)
        self._publishes, self._adoptions = deque([0], maxlen=1), deque([0], maxlen=1)
        self._confirmed = 0
        self._confirming: deque[tuple[int, list[Callable[[], object]]]] = deque()
        control.handle(m.Resolve, lambda news: self._on_resolved(news.id, news.value))
        control.on_failure.append(self._fail_all)

    # From any thread

    def remember(self, entry: Entry) -> None:
        self._known[entry.id] = entry

    def share(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.table is not self:
                self.borrow(entry)
            elif entry.hold is None:
                self._known[entry.id] = entry
                self._reactor.call_soon(self._publish, entry)
                self.mark_published()

    def borrow(self, entry: Entry) -> Entry:
        """Our entry for another's, which in `local_mode` a global variable can lead to."""
        if entry.table is self:
            return entry
        owner = refs.tables.of(entry)
        owner.share([entry])
        owner.confirm()
        return self.adopt(entry.id)

    def adopt(self, id: bytes) -> Entry:
        """The entry for an id that has arrived inside something that we hold."""
        entry = self._known.get(id)
        if entry is None:
            entry = self._hold_new(id, m.Hold(id))
            self._number(self._adoptions)
        return entry

    def create(self, id: bytes) -> Entry:
        """The entry for a new actor. Creating it is what makes this process its holder."""
        return self._hold_new(id, None)

    def tell(self, request: m.Request[Any]) -> None:
        """Ask control, without waiting. Calls and replies that follow do wait until it is done."""
        self._control.connection.send_soon(request)
        self.mark_published()

    def mark_published(self) -> None:
        self._number(self._publishes)

    def new_blob(self, size: int) -> Entry:
        id = os.urandom(20)
        entry = self._hold_new(id, m.AddBlob(id, size))
        self.mark_published()
        return entry

    def hold_for_job(self, entry: Entry) -> None:
        self.share([entry])
        self._reactor.call_soon(self._control.send, m.Hold(entry.id, for_job=True))
        self.mark_published()
        if not self._control.on_reactor():
            self.confirm()

    def mark_read(self, entry: Entry) -> None:
        self._unread.pop(entry.id, None)

    def is_published(self) -> bool:
        return self._publishes[0] <= self._confirmed

    def is_confirmed(self) -> bool:
        return self._adoptions[0] <= self._confirmed >= self._publishes[0]

    def confirm(self, request: m.Request[None] | None = None) -> None:
        """Wait until control has handled all that this process has told it."""
        number = max(self._publishes[0], self._adoptions[0])
        self._control.ask(request or m.Sync())
        self._confirmed = max(self._confirmed, number)

    def _number(self, latest: deque[int]) -> None:
        atomic.record_next(latest, self._numbers)

    def _hold_new(self, id: bytes, announcement: m.Message | None) -> Entry:
        token = next(self._numbers)
        entry = Entry(id, self, borrowed=True)
        entry.hold = Finalizer(self._reactor, self._release, id, token)
        self._reactor.call_soon(self._hold, id, token, announcement)
        self._known[id] = entry
        return entry

    # From the reactor's thread

    def when_published(self, callback: Callable[[], object]) -> None:
        number = self._publishes[0]
        if not self._confirming or self._confirming[-1][0] < number:
            self._confirming.append((number, []))
            # Through the queue, since changes that have their number may still be in it.
            self._reactor.call_soon(self._control.request, m.Sync(), self._on_confirmed)
        self._confirming[-1][1].append(callback)

    def _on_confirmed(self, _: None) -> None:
        number, callbacks = self._confirming.popleft()
        self._confirmed = max(self._confirmed, number)
        for callback in callbacks:
            callback()

    def publish_now(self, entries: Iterable[Entry]) -> None:
        """As `share`, but control hears of them before anything else that this turn sends."""
        for entry in entries:
            self._known[entry.id] = entry
            self._publish(entry)
        self.mark_published()

    def resolve(self, entry: Entry, value: Value) -> None:
        if type(value) is not bytes:
            entry.keeps = tuple(map(self.adopt, contents(value)))
            if isinstance(value, Failure) and value.kind in _WORTH_REPORTING and not entry.hold:
                self._unread[entry.id] = value
                self._reactor.live_finalizers += 1
                entry.keeps += (Finalizer(self._reactor, self._report_if_unread, entry.id),)
        entry.value = value
        if entry.hold is not None and not entry.borrowed:
            self._control.send(m.Resolve(entry.id, value))
        if entry.watchers:
            self.tell_watchers(entry)

    def tell_watchers(self, entry: Entry) -> None:
        watchers, entry.watchers = entry.watchers, []
        for watcher in watchers[:]:  # A waiter that gives up removes itself.
            watcher(entry)

    def fetch(self, entries: Iterable[Entry], then: Callable[[], object] | None = None) -> None:
        """Ask control for the values of borrowed entries. `then` follows those that are ready."""
        ids = []
        for entry in entries:
            if entry.value is None and entry not in self._fetching.setdefault(entry.id, []):
                self._fetching[entry.id].append(entry)
                ids.append(entry.id)
        if self._control.failure:
            self._fail_all(self._control.failure)
        if ids or then:
            finish = partial(_call, then)
            self._control.connection.request(m.Fetch(ids), finish, finish)

    def _on_resolved(self, id: bytes, value: Value) -> None:
        for entry in self._fetching.pop(id, ()):
            self.resolve(entry, value)

    def _fail_all(self, failure: Failure) -> None:
        for id in list(self._fetching):
            self._on_resolved(id, failure)

    def _publish(self, entry: Entry) -> None:
        if entry.hold is None:
            self.mark_read(entry)
            token = next(self._numbers)
            entry.hold = Finalizer(self._reactor, self._release, entry.id, token)
            self._hold(entry.id, token, m.Publish(entry.id, entry.value))

    def _hold(self, id: bytes, token: int, announcement: m.Message | None) -> None:
        if id not in self._holds:
            self._holds[id] = set()
            self._reactor.live_finalizers += 1
            if announcement:
                self._control.send(announcement)
        self._holds[id].add(token)

    def _release(self, id: bytes, token: int) -> None:
        tokens = self._holds.get(id, set())
        if token not in tokens:
            return  # An interrupt came between the finalizer and its hold.
        tokens.remove(token)
        if not tokens:
            del self._holds[id]
            self._reactor.live_finalizers -= 1
            self._control.send(m.Release(id))
            self.on_released(id)

    def _report_if_unread(self, id: bytes) -> None:
        self._reactor.live_finalizers -= 1
        failure = self._unread.pop(id, None)
        if failure and os.environ.get("RAY_IGNORE_UNHANDLED_ERRORS") != "1":
            self.notify(
                "Unhandled error (suppress with 'RAY_IGNORE_UNHANDLED_ERRORS=1') in "
                f"{failure.facts['function_name']}, whose ref was dropped unread:\n"
                f"{failure.message}"
            )


def _call(function: Callable[[], object] | None, _: None = None) -> None:
    if function:
        function()
