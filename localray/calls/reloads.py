"""Tells a driver that has reloaded an edited module that its workers still have the old one."""

from __future__ import annotations

import sys
from types import ModuleType

from localray.client import current
from localray.client.client import Client
from localray.client.context import Scope


def report(client: Client) -> None:
    """Call when a function is first called in a scope. From then on, reloads are watched."""
    if client.context.is_worker:
        return
    if _watch not in sys.meta_path:
        sys.meta_path.insert(0, _watch)
    if names := client.serializer.modules.take_outdated():
        notice = (
            f"This process has reloaded {', '.join(names)}, but workers that had imported it go on "
            "running the old code. Call localray.util.renew_workers() after a reload."
        )
        client.reactor.call_soon(client.console.notify, notice)


class _Watch:
    """An import finder that only looks on. It is given a `target` by importlib.reload alone."""

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> None:
        client = current.client if target else None
        if client and target and client.serializer.modules.note_reload(target):
            # The notice waits for the next call, since the program may be about to renew its
            # workers. An equal scope that is a new object makes that call take the slow path.
            client.context.scope = Scope(*client.context.scope)


_watch = _Watch()
