"""How a test waits, where it would otherwise sleep and hope. This works on Ray too."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

from localray.core.clock import now
from localray.experimental.internal_kv import (
    _internal_kv_initialized,
    _internal_kv_list,
    _internal_kv_put,
)

T = TypeVar("T")

PATIENCE = 30.0  # Seconds. Only a failing test waits this long.
_INTERVAL = 0.005
_OPEN, _ARRIVAL = "open", "arrival:"


def wait_until(condition: Callable[[], T | None], what: str = "", timeout: float = PATIENCE) -> T:
    """Return the first true value of `condition()`. `what` says it in words, for the error."""
    if not callable(condition):
        raise TypeError(f"wait_until() takes a function, but got {condition!r}. Add `lambda:`.")
    deadline = now() + timeout
    while not (value := condition()):
        if now() >= deadline:
            what = what or f"{getattr(condition, '__name__', condition)}() is true"
            raise TimeoutError(f"Waited {timeout:g} seconds in vain until {what}.")
        time.sleep(_INTERVAL)
    return value


class Gate:
    """Holds tasks at a chosen line until the test opens it. Pass it to them as an argument.

    The cluster keeps its state, so it takes no resources and survives the death of any node.
    """

    def __init__(self) -> None:
        self._space = "gate-" + os.urandom(16).hex()

    def pass_through(self) -> None:
        """Arrive, then stay until the gate is open."""
        _internal_kv_put(_ARRIVAL + os.urandom(16).hex(), "1", namespace=self._space)
        wait_until(self._is_open, timeout=math.inf)

    def wait_for_arrivals(self, count: int = 1, timeout: float = PATIENCE) -> None:
        """Wait until `pass_through` has been called this often in all. Each retry counts."""
        what = f"the gate has had {count} arrival(s)"
        wait_until(lambda: len(self._keys(_ARRIVAL)) >= count, what, timeout)

    def open(self) -> None:
        """Let all through, now and later."""
        _internal_kv_put(_OPEN, "1", namespace=self._space)

    def _is_open(self) -> bool:
        if not _internal_kv_initialized():  # A look at the keys would start a new runtime.
            raise RuntimeError("shutdown() was called before the gate was opened.")
        return bool(self._keys(_OPEN))

    def _keys(self, prefix: str) -> list[bytes]:
        return _internal_kv_list(prefix, namespace=self._space)
