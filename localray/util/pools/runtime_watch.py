"""Tells a library that the runtime in which it began its work has ended."""

from __future__ import annotations

from localray.exceptions import RaySystemError
from localray.util import engine


class _ShutDown(RaySystemError, ValueError):
    """It is a ValueError too, as the use of a closed pool or of a stale ref is."""


class RuntimeWatch:
    """Starts the runtime if there is none. Each check raises RaySystemError once it has ended."""

    def __init__(self) -> None:
        if not engine.is_initialized():
            engine.init(ignore_reinit_error=True)
        self._token = engine.put(None)  # A later runtime refuses it.
        self._node = engine.get_runtime_context().get_node_id()

    @property
    def is_connected(self) -> bool:
        """Whether this process is still in that runtime, and not in a later one or in none."""
        if not engine.is_initialized():
            return False
        try:
            engine.wait([self._token], timeout=0, fetch_local=False)
        except ValueError:
            return False
        return True

    def check_connected(self) -> None:
        """Call it before a `.remote()`, which would start a new runtime. It asks nobody."""
        if not self.is_connected:
            raise _ShutDown("shutdown() was called while this was unfinished.")

    def check_alive(self) -> None:
        """Ask control, which also shows whether control or this process's node has died."""
        self.check_connected()
        if not any(node["Alive"] and node["NodeID"] == self._node for node in engine.nodes()):
            raise RaySystemError(
                "The node of this process has died. Call shutdown(), then init() again."
            )
