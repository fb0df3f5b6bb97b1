"""SIGUSR1, by which a scheduler such as Slurm gives notice that the job will soon be ended."""

from __future__ import annotations

import signal
import threading
import time
from typing import Any

_PATIENCE = 30.0  # Seconds for which the program's own handler may be kept waiting.


class Notice:
    """Inside it the signal is only noted, so that whoever trains can save its state first.

    The program's own handler is called on the way out, or by `pass_on_if_overdue`. A signal that
    the program ignores stays ignored, and only the main thread can hear one.
    """

    def __init__(self) -> None:
        self._given_at: float | None = None
        self._previous: Any = None
        self._is_owed = False

    @property
    def is_given(self) -> bool:
        return self._given_at is not None

    @property
    def is_overdue(self) -> bool:
        return self._given_at is not None and time.monotonic() - self._given_at > _PATIENCE

    def pass_on_if_overdue(self) -> None:
        if self.is_overdue:
            self._pass_on()

    def __enter__(self) -> Notice:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGUSR1) not in (None, signal.SIG_IGN):
            self._previous = signal.signal(signal.SIGUSR1, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGUSR1, self._previous)
        self._pass_on()

    def _on_signal(self, *_: object) -> None:
        self._given_at, self._is_owed = self._given_at or time.monotonic(), True

    def _pass_on(self) -> None:
        is_owed, self._is_owed = self._is_owed, False
        if is_owed and callable(self._previous):
            self._previous(signal.SIGUSR1, None)
