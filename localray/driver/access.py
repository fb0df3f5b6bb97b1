"""How the public API gets its client. Workers use this too, so it does not import `init` early."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from localray.client import current
from localray.core import auto_start
from localray.exceptions import RaySystemError

if TYPE_CHECKING:
    from localray.client.client import Client


def connected() -> Client:
    """The current client, after `init()` if need be."""
    if current.client is None and current.forked:
        raise RuntimeError(
            "This process was forked from one that uses localray, and cannot share its connection. "
            "Do this in the parent, or call init() here for a connection of its own."
        )
    if current.client is None and sys.is_finalizing():  # Starting a thread would hang.
        raise RuntimeError("localray has shut down, since Python is exiting. Do this earlier.")
    if current.client is None:
        from localray.driver.session import init

        auto_start.check_allowed()
        init(ignore_reinit_error=True)
    return running()


def running() -> Client:
    if client := current.client:
        return client
    raise RaySystemError("localray has not been started yet. Start it with init().")
