"""Hands out refs in the order that they become ready, at a constant cost for each."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from localray.client.refs import Entry

if TYPE_CHECKING:
    from localray.client.client import Client


class Completions:
    """For one reader. `wait` in a loop would look at every pending entry each time."""

    def __init__(self, client: Client) -> None:
        self.pending: set[Entry] = set()  # Not taken yet.
        self._client = client
        self._resolved: deque[Entry] = deque()  # One may be here twice.
        self._gate = Entry(b"", client)  # What the reader waits for. Any entry resolves it.

    def add(self, entries: Sequence[Entry]) -> None:
        self.pending.update(entries)
        for entry in entries:
            if entry.value is None:
                entry.watchers.append(self._on_resolved)
            if entry.value is not None:
                self._resolved.append(entry)
        if borrowed := [entry for entry in entries if entry.borrowed]:
            self._client.reactor.call_soon(self._client.objects.fetch, borrowed)

    def take(self) -> Entry:
        """Wait for the next of those that are pending."""
        while True:
            while self._resolved:
                if (entry := self._resolved.popleft()) in self.pending:
                    self.pending.remove(entry)
                    return entry
            gate = self._gate = Entry(b"", self._client)
            if not self._resolved:
                self._client.waiting.wait([gate], 1, None)

    def close(self) -> None:
        for entry in self.pending:
            if self._on_resolved in (watchers := entry.watchers):
                watchers.remove(self._on_resolved)

    def _on_resolved(self, entry: Entry) -> None:
        # It notes first and looks for the gate second; the reader does the reverse.
        self._resolved.append(entry)
        gate = self._gate
        gate.value = b""
        self._client.objects.tell_watchers(gate)
