"""Threads for work that must stay off the reactor."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import ParamSpec

P = ParamSpec("P")


class Background:
    """Runs calls in order on one thread, which starts with the first. One thread submits."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"localray-{name}", daemon=True)

    def submit(self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        call = partial(function, *args, **kwargs)
        if self._thread.ident is None:
            try:
                self._thread.start()
            except RuntimeError:  # At the process limit. Better to block than to fail.
                _attempt(call)
                return
        self._calls.put(call)

    def close(self, timeout: float) -> None:
        """Let the thread finish what it was given, and wait for that."""
        self._calls.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self) -> None:
        while call := self._calls.get():
            _attempt(call)
            del call


def _attempt(call: Callable[[], object]) -> None:
    try:
        call()
    except Exception:
        # Nobody awaits the call, and those behind it must run. This hook needs no import.
        sys.__excepthook__(*sys.exc_info())
