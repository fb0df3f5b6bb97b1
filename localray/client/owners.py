"""Finds the client that a ref belongs to."""

from localray.client import current, portability, refs
from localray.client.client import Client
from localray.client.refs import Entry, Table


def client_of(entry: Entry) -> Client:
    """Raises if that client can no longer be used."""
    owner = current.client
    if (owner and owner.objects is entry.table) or (owner := current.neighbours.get(entry.table)):
        return owner
    raise refs.stale(entry, is_forked=current.forked)


class _CurrentTables(refs.Tables):
    def current(self) -> Table | None:
        owner = current.client
        return owner.objects if owner else None

    def of(self, entry: Entry) -> Table:
        return client_of(entry).objects

    def note_unportable(self, usage: str) -> None:
        portability.note_indirect(usage)


def connect_refs() -> None:
    """Let refs find their tables through `current`. Call this before a client is used."""
    refs.tables = _CurrentTables()
