"""Counts who holds each shared thing: an object, a blob in a store, or an actor.

A holder is anything hashable: a client, a job, an object that contains the thing, an escrow.
Invariant: a record has at least one holder. So an unknown id means that the thing is lost.

Where order shows, dicts stand in for sets, so that the same events always have the same effects.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from localray.control.recent import Recent
from localray.control.records import ClientRecord
from localray.control.shared_values import Kept, SharedValues, size_of
from localray.core.ids import TASK_ID_SIZE
from localray.protocol.values import Failure, Value, contents

Watcher = Callable[[Value], object]

_FREED = "It was freed, or it belongs to a runtime that has been shut down."

# Nothing says when an actor is past an abandoned attempt. If it asks for an escrow for one that is
# forgotten, the objects in that result are kept until the caller ends.
ABANDONED_KEPT = 20_000


class _Record:
    __slots__ = ("holders", "value", "is_error", "creator", "submitter", "watchers", "on_freed")

    def __init__(self, on_freed: Callable[[], object] | None) -> None:
        self.holders: set[Hashable] = set()
        self.value: Kept | None = None
        self.is_error = False
        self.creator: ClientRecord | None = None
        self.submitter: ClientRecord | None = None  # While the value is pending.
        self.watchers: dict[Hashable, list[Watcher]] = {}  # By their owners.
        self.on_freed = on_freed


class ReferenceTable:
    def __init__(self, values: SharedValues | None = None) -> None:
        self._values = values or SharedValues()
        self._records: dict[bytes, _Record] = {}
        self._holdings: dict[Hashable, dict[bytes, None]] = {}
        self._watched: dict[Hashable, set[bytes]] = {}
        self._pending: dict[ClientRecord, dict[bytes, None]] = {}
        # By caller, and then by call. An attempt's key begins with the id of its call.
        self._escrows: dict[ClientRecord, dict[bytes, Counter[bytes]]] = {}
        self._abandoned: Recent[tuple[bytes, bytes, int], bool] = Recent(ABANDONED_KEPT)

    def __len__(self) -> int:
        return len(self._records)

    def add(
        self, id: bytes, holder: Hashable, on_freed: Callable[[], object] | None = None
    ) -> None:
        self._records.setdefault(id, _Record(on_freed))
        self.hold(holder, (id,))

    def publish(
        self, client: ClientRecord, id: bytes, value: Value | None, is_creator: bool = True
    ) -> None:
        self.add(id, client)
        if is_creator:
            self._records[id].creator = client
        if value is not None:
            self.resolve(id, value)
        else:
            self._records[id].submitter = client
            self._pending.setdefault(client, {})[id] = None

    def resolve(self, id: bytes, value: Value) -> None:
        record = self._records.get(id)
        if record is None or record.value is not None:
            return
        record.value, record.is_error = self._values.keep(value), type(value) is Failure
        self.hold(id, contents(value))
        self._end_pending(id, record)
        if record.watchers:
            self._tell_watchers(id, record, value)

    def watch(self, id: bytes, watcher: Watcher, owner: Hashable = None) -> None:
        """Call back with the object's value or its loss, unless `release_all(owner)` is first."""
        record = self._records.get(id)
        if record is None:
            watcher(_freed(id))
        elif record.value is None:
            record.watchers.setdefault(owner, []).append(watcher)
            self._watched.setdefault(owner, set()).add(id)
        else:
            watcher(self._values.read(id, record.value))

    def creator(self, id: bytes) -> ClientRecord | None:
        """The client that made an object, if that has a value and is not an error."""
        record = self._records.get(id)
        is_readable = record and record.value is not None and not record.is_error
        return record.creator if record and is_readable else None

    def submitter(self, id: bytes) -> ClientRecord | None:
        record = self._records.get(id)
        return record.submitter if record else None

    def holders(self, id: bytes) -> set[Hashable]:
        return self._records[id].holders

    def clients_holding(self, id: bytes) -> set[ClientRecord]:
        """The clients that hold it, directly or through the objects that contain it."""
        ids, seen, clients = [id], {id}, set()
        for held in ids:
            for holder in self._records[held].holders:
                if isinstance(holder, ClientRecord):
                    clients.add(holder)
                elif isinstance(holder, bytes) and holder not in seen:
                    seen.add(holder)
                    ids.append(holder)
        return clients

    def sizes_within(self, id: bytes) -> dict[bytes, int]:
        """The bytes that control keeps for an object, and for each thing that is inside it."""
        unvisited, sizes = [id], {}
        while unvisited:
            if (id := unvisited.pop()) not in sizes and (record := self._records.get(id)):
                sizes[id] = size_of(record.value)
                unvisited += self._holdings.get(id, ())
        return sizes

    def hold(self, holder: Hashable, ids: Iterable[bytes]) -> None:
        for id in ids:
            if record := self._records.get(id):
                record.holders.add(holder)
                self._holdings.setdefault(holder, {})[id] = None

    def release(self, holder: Hashable, id: bytes) -> None:
        held = self._holdings.get(holder, {})
        if id in held:
            del held[id]
            if not held:
                del self._holdings[holder]
            self._let_go([(holder, id)])

    def release_all(self, holder: Hashable) -> None:
        for id in self._watched.pop(holder, ()):
            del self._records[id].watchers[holder]
        self._let_go([(holder, id) for id in self._holdings.pop(holder, ())])

    def escrow(self, caller: ClientRecord, attempt: bytes, ids: Iterable[bytes]) -> None:
        """Keep what a result contains while the result is on its way to the caller."""
        calls = self._escrows.setdefault(caller, {})
        calls.setdefault(attempt[:TASK_ID_SIZE], Counter())[attempt] += 1
        self.hold((caller, attempt), ids)

    def settle(self, caller: ClientRecord, attempt: bytes) -> None:
        attempts = self._escrows.get(caller, {}).get(attempt[:TASK_ID_SIZE])
        if attempts and attempt in attempts:
            attempts[attempt] -= 1  # A retry on the same worker may have overtaken this.
            if not attempts[attempt]:
                self._end_escrow(caller, attempt)

    def settle_items(self, caller: ClientRecord, call: bytes, worker: bytes) -> None:
        """Each item of a generator has an escrow, whose key has the item's id in it."""
        for attempt in list(self._escrows.get(caller, {}).get(call, ())):
            if worker and attempt.endswith(worker):  # An attempt can be lost before it has one.
                self._end_escrow(caller, attempt)

    def abandon(self, call: bytes, worker: bytes, attempt: int) -> None:
        """See the message `Abandon`."""
        self._abandoned.add((call, worker, attempt), True, size=0, owner=worker)

    def is_abandoned(self, call: bytes, worker: bytes, attempt: int) -> bool:
        """`call` may also be the id of an item that it has yielded."""
        return bool(self._abandoned.get((call[:TASK_ID_SIZE], worker, attempt)))

    def forget_abandoned(self, worker: bytes) -> None:
        self._abandoned.forget(worker)

    def forget(self, client: ClientRecord) -> None:
        """A dead process holds nothing, and will never resolve what it left pending."""
        reason = "The process that submitted its task ended before the task did."
        for id in list(self._pending.get(client, ())):
            self.resolve(id, Failure("OwnerDiedError", reason, facts={"object": id}))
        self._pending.pop(client, None)
        for attempts in self._escrows.pop(client, {}).values():
            for attempt in attempts:
                self.release_all((client, attempt))
        self.release_all(client)

    def _end_escrow(self, caller: ClientRecord, attempt: bytes) -> None:
        calls, call = self._escrows[caller], attempt[:TASK_ID_SIZE]
        del calls[call][attempt]
        if not calls[call]:
            del calls[call]
        self.release_all((caller, attempt))

    def _let_go(self, holds: list[tuple[Hashable, bytes]]) -> None:
        while holds:  # Objects can nest to any depth, which rules out recursion.
            holder, id = holds.pop()
            record = self._records[id]
            record.holders.remove(holder)
            if not record.holders:
                del self._records[id]
                self._end_pending(id, record)
                holds += [(id, inner) for inner in self._holdings.pop(id, ())]
                if record.value is not None:
                    self._values.drop(record.value)
                if record.watchers:
                    self._tell_watchers(id, record, _freed(id))
                if record.on_freed:
                    record.on_freed()

    def _end_pending(self, id: bytes, record: _Record) -> None:
        if record.submitter:
            del self._pending[record.submitter][id]
            record.submitter = None

    def _tell_watchers(self, id: bytes, record: _Record, value: Value) -> None:
        by_owner, record.watchers = record.watchers, {}
        for owner in by_owner:
            self._watched[owner].remove(id)
            if not self._watched[owner]:
                del self._watched[owner]
        for watchers in by_owner.values():
            for watcher in watchers:
                watcher(value)

    def check_invariants(self) -> None:
        records = self._records.items()
        holds = {(holder, id) for holder, ids in self._holdings.items() for id in ids}
        assert holds == {(holder, id) for id, record in records for holder in record.holders}
        assert all(record.holders for record in self._records.values()), "an unheld record lives"
        watches = {(owner, id) for owner, ids in self._watched.items() for id in ids}
        assert watches == {(owner, id) for id, record in records for owner in record.watchers}


def _freed(id: bytes) -> Failure:
    return Failure("ObjectLostError", _FREED, facts={"object": id})
