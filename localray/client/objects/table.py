"""Keeps control informed of the shared things that this process holds.

An object is private, and control never hears of it, until its ref is pickled. Publishing,
replying and releasing then use different connections, so acknowledgements order them:

1. Bytes that contain a ref leave only after control has confirmed that it was published.
2. A caller holds a call's arguments until the reply, and the worker replies only after control
   has confirmed its own holds.
3. What a result contains is in escrow until the caller holds it, or the attempt has failed.

A small object whose ref is inside a call's arguments travels with it. The callee's *copy* is as
private as the original, and whoever passes it on in another way publishes it.

A blob needs none of this, because only one process announces it, and whoever else reads it goes by
its descriptor while that process still holds it.
"""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

from localray.client import refs
from localray.client.control import ControlClient
from localray.client.refs import Entry, Waits
from localray.core import atomic
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.values import Blob, Failure, Value, contents
from localray.transport.reactor import Finalizer

_WORTH_REPORTING = ("RayTaskError", "TaskTimeoutError")  # If nobody reads them.


class Publishable(Protocol):
    def publication(self) -> int:
        """The highest of the numbers that its refs were published under."""


class ObjectTable:
    waiting: Waits  # Refs reach it through their entry's table. The client sets it.

    def __init__(
        self, control: ControlClient, id_suffix: bytes, notify: Callable[[str], None]
    ) -> None:
        self._id_suffix = id_suffix  # It is part of the id of each object that we make.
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
        self._latest = deque([0], maxlen=1)  # The number of the last change of any kind.
        self._barrier = deque([0], maxlen=1)  # That of the last one for which every call waits.
        self._last_creation = deque([0], maxlen=1)  # Control holds an actor's arguments from then.
        self._unconfirmed_holds: WeakValueDictionary[int, Entry] = WeakValueDictionary()
        self._hindrance = 0  # The hold that last kept a reply back. It spares the next a search.
        self._confirmed = 0
        self._confirming: deque[tuple[int, list[Callable[[], object]]]] = deque()
        control.handle(m.Resolve, lambda news: self._on_resolved(news.id, news.value))
        control.on_failure.append(self._fail_all)

    # From any thread

    def remember(self, entry: Entry) -> None:
        """Its id is about to be used by itself, perhaps in another process."""
        self._known[entry.id] = entry
        if not (entry.borrowed or entry.publication or self._id_suffix in entry.id):  # A copy.
            self.share([entry])
            self.mark_published()

    def share(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.table is not self:
                self.borrow(entry)
            elif not (entry.publication or entry.borrowed):
                self._known[entry.id] = entry
                self._reactor.call_soon(self._publish, entry)
                entry.publication = self._number_change()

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
            self._unconfirmed_holds[self._number_change()] = entry
        elif entry.value is not None:
            # Another process may have published its copy while ours is private. What contains
            # it may travel on, and relies on our hold.
            self.share([entry])
        return entry

    def adopt_copy(self, id: bytes, value: Value) -> Entry:
        return self._known.setdefault(id, Entry(id, self, value))

    def create(self, id: bytes) -> Entry:
        """The entry for a new actor. Creating it is what makes this process its holder."""
        return self._hold_new(id, None)

    def tell_of(self, entry: Entry, request: m.Request[Any]) -> None:
        """Ask control to create something, without waiting. The calls that contain it do wait."""
        self._control.connection.send_soon(request)
        entry.publication = self._number_change()
        self._last_creation.extend(self._latest)

    def tell(self, request: m.Request[Any]) -> None:
        """Ask control, without waiting. Calls and replies that follow do wait until it is done."""
        self._control.connection.send_soon(request)
        self.mark_published()

    def mark_published(self) -> None:
        self._number_change()
        self._barrier.extend(self._latest)  # In one step, so that it never moves back.

    def announce(self, id: bytes, sizes: tuple[int, ...], node: bytes) -> Entry:
        """The entry for a blob that this process is about to write."""
        entry, token = self._new_held_entry(id)
        self._reactor.call_eventually(self._hold_blob, token, m.AddBlob(id, sizes, node))
        return entry

    def hold_for_job(self, entry: Entry) -> None:
        self.share([entry])
        self._reactor.call_soon(self._control.send, m.Hold(entry.id, for_job=True))
        self.mark_published()
        if not self._control.on_reactor():
            self.confirm()

    def mark_read(self, entry: Entry) -> None:
        self._unread.pop(entry.id, None)

    def may_send(self, call: Publishable) -> bool:
        """Whether control knows of all the refs that a call contains, as rule 1 requires."""
        confirmed = self._confirmed
        return self._latest[0] <= confirmed or call.publication() <= confirmed >= self._barrier[0]

    def may_reply(self) -> bool:
        """Whether control knows of all that this worker still holds, as rule 2 requires."""
        confirmed, holds = self._confirmed, self._unconfirmed_holds
        if self._latest[0] <= confirmed:
            return True
        if self._hindrance > confirmed and self._hindrance in holds:
            return False
        for reference in holds.valuerefs():
            if (number := reference.key) > confirmed and reference():
                self._hindrance = number
                return False
            holds.pop(number, None)
        return self._barrier[0] <= confirmed >= self._last_creation[0]

    def confirm(self, request: m.Request[None] | None = None) -> None:
        """Wait until control has handled all that this process has told it."""
        number = self._latest[0]
        self._control.ask(request or m.Sync())
        self._confirmed = max(self._confirmed, number)

    def _number_change(self) -> int:
        atomic.record_next(self._latest, self._numbers)
        return self._latest[0]  # Another thread's number would do too, being later.

    def _new_held_entry(self, id: bytes) -> tuple[Entry, int]:
        token = next(self._numbers)
        entry = Entry(id, self, borrowed=True)
        entry.hold = Finalizer(self._reactor, self._release, id, token)
        return entry, token

    def _hold_new(self, id: bytes, announcement: m.Message | None) -> Entry:
        entry, token = self._new_held_entry(id)
        self._reactor.call_soon(self._hold, id, token, announcement)
        self._known[id] = entry
        return entry

    # From the reactor's thread

    def when_published(self, callback: Callable[[], object]) -> None:
        number = self._latest[0]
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
            entry.publication = self._number_change()

    def claim(self, blob: Blob) -> Entry:
        """Announce a result's blob, which its writer has left to us."""
        blob.is_announced = True
        entry, token = self._new_held_entry(blob.id)
        self._hold_blob(token, m.AddBlob(blob.id, blob.sizes, blob.node))
        self._known[blob.id] = entry
        return entry

    def twin_of(self, entry: Entry) -> Entry:
        """A second stake in the same thing, which outlasts the first. It has no `keeps` yet."""
        twin = Entry(entry.id, self, entry.value)
        self.hold_if_shared(entry, twin)
        return twin

    def hold_if_shared(self, entry: Entry, twin: Entry) -> None:
        if entry.hold is not None and twin.hold is None:
            token = next(self._numbers)
            twin.hold = Finalizer(self._reactor, self._release, twin.id, token)
            twin.borrowed = True
            self._hold(twin.id, token, m.Hold(twin.id))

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

    def watch(self, entry: Entry, watcher: Callable[[Entry], object]) -> None:
        """Call back once the entry has a value, at once if it has one."""
        if entry.value is not None:
            watcher(entry)
            return
        entry.watchers.append(watcher)
        if entry.borrowed:
            self.fetch([entry])

    def tell_watchers(self, entry: Entry) -> None:
        watchers, entry.watchers = entry.watchers, []
        for watcher in watchers[:]:  # A waiter that gives up removes itself.
            watcher(entry)

    def fetch(self, entries: Iterable[Entry], then: Callable[[], object] | None = None) -> None:
        """Ask control for the values of borrowed entries. `then` follows those that are ready."""
        ids, latest = [], self._latest[0]
        for entry in entries:
            if entry.value is None and entry not in self._fetching.setdefault(entry.id, []):
                self._fetching[entry.id].append(entry)
                ids.append(entry.id)
        if self._control.failure:
            self._fail_all(self._control.failure)
        if ids or then:
            # Changes that are still in the queue have their numbers, but come after this request.
            number = self._confirmed if self._reactor.calls else latest
            finish = partial(self._on_fetched, number, then)
            self._control.connection.request(m.Fetch(ids), finish, finish)

    def _on_fetched(self, number: int, then: Callable[[], object] | None, _: None = None) -> None:
        self._confirmed = max(self._confirmed, number)
        if then:
            then()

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
            self._hold(
                entry.id, token, m.Publish(entry.id, entry.value, self._id_suffix in entry.id)
            )

    def _hold(self, id: bytes, token: int, announcement: m.Message | None) -> None:
        if id not in self._holds:
            self._holds[id] = set()
            self._reactor.live_finalizers += 1
            if announcement:
                self._control.send(announcement)
        self._holds[id].add(token)

    def _hold_blob(self, token: int, announcement: m.AddBlob) -> None:
        self._hold(announcement.id, token, None)
        self._control.send_unhurried(announcement)

    def _release(self, id: bytes, token: int) -> None:
        tokens = self._holds.get(id, set())
        if token not in tokens:
            return  # An interrupt came between the finalizer and its hold.
        tokens.remove(token)
        if not tokens:
            del self._holds[id]
            self._reactor.live_finalizers -= 1
            self._control.send_unhurried(m.Release(id))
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


def publication_of(entries: Iterable[Any]) -> int:
    """The number that control must have confirmed before bytes with these inside may leave."""
    return max([entry.publication for entry in entries], default=0)
