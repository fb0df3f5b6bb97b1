"""Tells a library that the runtime in which it began its work has ended."""

from __future__ import annotations

from contextlib import AbstractContextManager

from localray.core import auto_start
from localray.exceptions import RaySystemError
from localray.util import engine


class _ShutDown(RaySystemError, ValueError):
    """It is a ValueError too, as the use of a closed pool or of a stale ref is."""


def _shut_down() -> _ShutDown:
    return _ShutDown("shutdown() was called while this was unfinished.")


def no_new_runtime() -> AbstractContextManager[None]:
    """After `shutdown()`, a call inside raises as `check_connected` does, and starts no runtime."""
    return auto_start.forbidden(_shut_down)


class RuntimeWatch:
    """Starts the runtime if there is none. Each check raises RaySystemError once it has ended."""

    def __init__(self) -> None:
        if not engine.is_initialized():
            auto_start.check_allowed()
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
        """It asks nobody. On Ray, where `no_new_runtime` does nothing, it is the only guard."""
        if not self.is_connected:
            raise _shut_down()

    def check_alive(self) -> None:
        """Ask control, which also shows whether control or this process's node has died."""
        self.check_connected()
        if not any(node["Alive"] and node["NodeID"] == self._node for node in engine.nodes()):
            raise RaySystemError(
                "The node of this process has died. Call shutdown(), then init() again."
            )
