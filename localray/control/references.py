"""Counts who holds each shared thing: an object, a blob in a store, or an actor.

A holder is anything hashable: a client, a job, an object that contains the thing, an escrow.
Invariant: a record has at least one holder. So an unknown id means that the thing is lost.

Where order shows, dicts stand in for sets, so that the same events always have the same effects.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from localray.control.records import ClientRecord
from localray.protocol.values import Failure, Value, contents


class _Record:
    __slots__ = ("holders", "value", "creator", "submitter", "watchers", "on_freed")

    def __init__(self, on_freed: Callable[[], object] | None) -> None:
        self.holders: set[Hashable] = set()
        self.value: Value | None = None
        self.creator: ClientRecord | None = None
        self.submitter: ClientRecord | None = None  # While the value is pending.
        self.watchers: list[Callable[[Value], object]] = []
        self.on_freed = on_freed


class ReferenceTable:
    def __init__(self) -> None:
        self._records: dict[bytes, _Record] = {}
        self._holdings: dict[Hashable, dict[bytes, None]] = {}
        self._pending: dict[ClientRecord, dict[bytes, None]] = {}
        self._escrows: dict[ClientRecord, Counter[bytes]] = {}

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
        record.value = value
        self.hold(id, contents(value))
        self._end_pending(id, record)
        watchers, record.watchers = record.watchers, []
        for watcher in watchers:
            watcher(value)

    def watch(self, id: bytes, watcher: Callable[[Value], object]) -> None:
        """Call back with the object's value, at once if there is one."""
        record = self._records.get(id)
        if record is None:
            reason = "It was freed, or it belongs to a runtime that has been shut down."
            watcher(Failure("ObjectLostError", reason, facts={"object": id}))
        elif record.value is None:
            record.watchers.append(watcher)
        else:
            watcher(record.value)

    def creator(self, id: bytes) -> ClientRecord | None:
        """The client that made an object, if that has a value and is not an error."""
        record = self._records.get(id)
        return record.creator if record and not isinstance(record.value, Failure | None) else None

    def submitter(self, id: bytes) -> ClientRecord | None:
        record = self._records.get(id)
        return record.submitter if record else None

    def holders(self, id: bytes) -> set[Hashable]:
        return self._records[id].holders

    def clients_holding(self, id: bytes) -> set[ClientRecord]:
        """The clients that hold it, directly or through the objects that contain it."""
        ids, clients = [id], set()
        for held in ids:
            for holder in self._records[held].holders:
                if isinstance(holder, ClientRecord):
                    clients.add(holder)
                elif isinstance(holder, bytes) and holder not in ids:
                    ids.append(holder)
        return clients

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
        self._let_go([(holder, id) for id in self._holdings.pop(holder, ())])

    def escrow(self, caller: ClientRecord, attempt: bytes, ids: Iterable[bytes]) -> None:
        """Keep what a result contains while the result is on its way to the caller."""
        self._escrows.setdefault(caller, Counter())[attempt] += 1
        self.hold((caller, attempt), ids)

    def settle(self, caller: ClientRecord, attempt: bytes) -> None:
        escrows = self._escrows.get(caller, Counter())
        escrows[attempt] -= 1  # A retry on the same worker may have overtaken this.
        if escrows[attempt] <= 0:
            del escrows[attempt]
            self.release_all((caller, attempt))

    def settle_items(self, caller: ClientRecord, call: bytes, worker: bytes) -> None:
        """Each item of a generator has an escrow, whose key has the item's id in it."""
        escrows = self._escrows.get(caller, Counter())
        for key in [key for key in escrows if key.startswith(call) and key.endswith(worker)]:
            del escrows[key]
            self.release_all((caller, key))

    def forget(self, client: ClientRecord) -> None:
        """A dead process holds nothing, and will never resolve what it left pending."""
        reason = "The process that submitted its task ended before the task did."
        for id in list(self._pending.get(client, ())):
            self.resolve(id, Failure("OwnerDiedError", reason, facts={"object": id}))
        self._pending.pop(client, None)
        for attempt in self._escrows.pop(client, ()):
            self.release_all((client, attempt))
        self.release_all(client)

    def _let_go(self, holds: list[tuple[Hashable, bytes]]) -> None:
        while holds:  # Objects can nest to any depth, which rules out recursion.
            holder, id = holds.pop()
            record = self._records[id]
            record.holders.remove(holder)
            if not record.holders:
                del self._records[id]
                self._end_pending(id, record)
                holds += [(id, inner) for inner in self._holdings.pop(id, ())]
                if record.on_freed:
                    record.on_freed()

    def _end_pending(self, id: bytes, record: _Record) -> None:
        if record.submitter:
            del self._pending[record.submitter][id]
            record.submitter = None

    def check_invariants(self) -> None:
        holds = {(holder, id) for holder, ids in self._holdings.items() for id in ids}
        assert holds == {(h, id) for id, record in self._records.items() for h in record.holders}
        assert all(record.holders for record in self._records.values()), "an unheld record lives"
