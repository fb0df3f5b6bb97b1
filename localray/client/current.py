"""The client of this process. Only the public API, and unpickling a ref, look it up.

`init` imports this before it starts the cluster's interpreter, so it must import next to nothing.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from localray.core import locks

if TYPE_CHECKING:
    from localray.client.client import Client
    from localray.client.refs import Table

client: Client | None = None
neighbours: dict[Table | None, Client] = {}  # In `local_mode`, all the clients in this process.
forked = False  # This process is the forked child of one that had a client.
changing = locks.reentrant()  # Held by init() and shutdown().


def _after_fork() -> None:
    global client, forked, changing
    changing = locks.reentrant()
    neighbours.clear()
    if client:
        client.abandon()
        client, forked = None, True


os.register_at_fork(after_in_child=_after_fork)
