"""The client of this process. Only the public API, and unpickling a ref, look it up."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from localray.client import refs
from localray.client.refs import Entry, Table
from localray.core import locks

if TYPE_CHECKING:
    from localray.client.client import Client

client: Client | None = None
neighbours: dict[Table | None, Client] = {}  # In `local_mode`, all the clients in this process.
forked = False  # This process is the forked child of one that had a client.
changing = locks.reentrant()  # Held by init() and shutdown().

# In `local_mode` the attribute `client` depends on the thread, which the bare global does not.
_this_module = sys.modules[__name__]


def client_of(entry: Entry) -> Client:
    """The client that the entry belongs to. Raises if that one can no longer be used."""
    owner: Client | None = _this_module.client
    if (owner and owner.objects is entry.table) or (owner := neighbours.get(entry.table)):
        return owner
    raise refs.stale(entry, is_forked=forked)


class _Tables(refs.Tables):
    def current(self) -> Table | None:
        owner: Client | None = _this_module.client
        return owner.objects if owner else None

    def of(self, entry: Entry) -> Table:
        return client_of(entry).objects


def _after_fork() -> None:
    global client, forked, changing
    changing = locks.reentrant()
    neighbours.clear()
    if client:
        client.abandon()
        client, forked = None, True


refs.tables = _Tables()
os.register_at_fork(after_in_child=_after_fork)
