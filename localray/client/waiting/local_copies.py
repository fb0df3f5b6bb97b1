"""Brings large objects to this node, for `wait(fetch_local=True)`."""

from functools import partial
from weakref import WeakKeyDictionary

from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.client.waiting.reading import Loaded, Reader
from localray.protocol.values import Packed
from localray.transport.reactor import Reactor


class LocalCopies:
    def __init__(self, reactor: Reactor, objects: ObjectTable, reader: Reader, node: bytes) -> None:
        self._reactor = reactor
        self._objects = objects
        self._reader = reader
        self._node = node
        self._arrivals: WeakKeyDictionary[Entry, Entry] = WeakKeyDictionary()

    def is_elsewhere(self, entry: Entry) -> bool:
        value = entry.value
        return type(value) is Packed and value.blob is not None and value.blob.node != self._node

    def stand_in(self, entry: Entry) -> Entry:
        """What to wait for: the entry, or one that resolves when its blob has been fetched."""
        if (value := entry.value) is None or not self.is_elsewhere(entry):
            return entry
        if (arrival := self._arrivals.get(entry)) is None:
            arrival = Entry(entry.id, self._objects)
            done = partial(self._on_arrived, entry, arrival)
            waiter = self._reader.recoveries.new_waiter(blocks_thread=True)
            self._reactor.call_soon(partial(self._reader.when_readable, value, done, waiter=waiter))
            self._arrivals[entry] = arrival  # Only now, or an interrupt could leave it pending.
        return arrival

    def _on_arrived(self, entry: Entry, arrival: Entry, _: Loaded) -> None:
        """An object that cannot be fetched is ready too, since `get` would raise at once."""
        self._objects.resolve(arrival, b"")
