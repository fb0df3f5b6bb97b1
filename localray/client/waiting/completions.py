"""Hands out refs in the order that they become ready, at a constant cost for each."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.client.waiting.waits import Waiting
from localray.transport.reactor import Reactor


class Completions:
    """For one reader. `wait` in a loop would look at every pending entry each time."""

    def __init__(self, reactor: Reactor, objects: ObjectTable, waiting: Waiting) -> None:
        self.pending: set[Entry] = set()  # Not taken yet.
        self._reactor = reactor
        self._objects = objects
        self._waiting = waiting
        self._resolved: deque[Entry] = deque()  # One may be here twice.
        self._gate = Entry(b"", objects)  # What the reader waits for. Any entry resolves it.

    def add(self, entries: Sequence[Entry]) -> None:
        self.pending.update(entries)
        for entry in entries:
            if entry.value is None:
                entry.watchers.append(self._on_resolved)
            if entry.value is not None:
                self._resolved.append(entry)
        if borrowed := [entry for entry in entries if entry.borrowed]:
            self._reactor.call_soon(self._objects.fetch, borrowed)

    def take(self) -> Entry:
        """Wait for the next of those that are pending."""
        while True:
            while self._resolved:
                if (entry := self._resolved.popleft()) in self.pending:
                    self.pending.remove(entry)
                    return entry
            gate = self._gate = Entry(b"", self._objects)
            if not self._resolved:
                self._waiting.wait([gate], 1, None)

    def close(self) -> None:
        for entry in self.pending:
            if self._on_resolved in (watchers := entry.watchers):
                watchers.remove(self._on_resolved)

    def _on_resolved(self, entry: Entry) -> None:
        # Note the entry before reading the gate. The reader sets its gate before it looks for
        # entries, so one of the two always sees the other.
        self._resolved.append(entry)
        gate = self._gate
        gate.value = b""
        self._objects.tell_watchers(gate)
