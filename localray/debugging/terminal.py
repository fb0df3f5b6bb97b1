"""Lends the driver's terminal to the debuggers of workers, one at a time.

A debugger keeps its turn from one prompt to the next, unless its step takes long: it may be
waiting for a task that has stopped at a breakpoint too.
"""

from __future__ import annotations

import os
import select
import sys
import threading
from functools import partial

from localray.client.client import Client
from localray.core.background import Background
from localray.protocol.messages import AwaitExit, FlushOutput, Prompt
from localray.protocol.peer import ignore

_TURN = 1.0  # Seconds that a step may take before others get the terminal.
_GLANCE = 0.05  # Seconds between looks at whether a prompt still has a reader.
_FLUSH_TIMEOUT = 1.0


class Terminal:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._thread = Background("terminal")
        self._changed = threading.Condition()
        self._waiting: dict[tuple[bytes, int], Prompt] = {}  # By debugger, oldest first.
        self._holder: tuple[bytes, int] | None = None
        self._alive: set[bytes] = set()  # Of the workers that have prompted.
        client.after_close.insert(0, partial(self._thread.close, 2 * _TURN))

    def on_prompt(self, prompt: Prompt) -> None:
        """On the reactor's thread."""
        if (worker := prompt.worker) not in self._alive:
            self._alive.add(worker)
            on_exit = partial(self._on_exit, worker)
            self._client.control.connection.request(AwaitExit(worker), on_exit, ignore)
        with self._changed:
            self._waiting[worker, prompt.session] = prompt
            self._changed.notify()
        self._thread.submit(self._serve_one)

    def _on_exit(self, worker: bytes, _: None) -> None:
        self._alive.discard(worker)

    def _serve_one(self) -> None:
        with self._changed:
            if not self._waiting or self._client.control.failure:
                return
            self._changed.wait_for(lambda: self._holder in (None, *self._waiting), _TURN)
            key = self._holder if self._holder in self._waiting else next(iter(self._waiting))
            assert key
            prompt = self._waiting.pop(key)
        line = None
        try:
            line = self._converse(key, prompt)
        finally:
            self._client.reactor.call_soon(self._client.control.reply, prompt, line)

    def _converse(self, key: tuple[bytes, int], prompt: Prompt) -> str | None:
        is_new, self._holder = key != self._holder, None
        if prompt.is_last:
            _show(prompt.text)
            return None
        if prompt.worker not in self._alive:
            return None
        if (fd := _keyboard()) is None:
            place = prompt.text.rpartition("\n")[0]
            self._notify(
                f"{prompt.title} goes on past a breakpoint, since the driver has no terminal to "
                f"debug it on. Run it in the foreground of one, and pytest with -s.\n{place}"
            )
            return None
        # What the task printed on its way here comes first.
        self._client.control.ask_briefly(FlushOutput(self._client.context.job_id), _FLUSH_TIMEOUT)
        _show(f"\nDebugging {prompt.title}\n" * is_new + prompt.text)
        while not select.select([fd], [], [], _GLANCE)[0]:
            if (
                self._client.control.failure
                or prompt.worker not in self._alive
                or key in self._waiting
            ):
                _show(f"\n{prompt.title} was ended or interrupted.\n")
                return None
        self._holder = key
        return os.read(fd, 2**16).decode(errors="replace")  # A terminal gives one line at a time.

    def _notify(self, text: str) -> None:
        self._client.reactor.call_soon(self._client.console.notify, text)


def _keyboard() -> int | None:
    try:
        if not os.isatty(fd := sys.stdin.fileno()):
            return None
    except (AttributeError, OSError, ValueError):
        return None  # It is missing, closed or captured.
    try:
        return fd if os.tcgetpgrp(fd) == os.getpgrp() else None  # Reading would stop us.
    except OSError:
        return fd  # It is not our controlling terminal, so it has no say in that.


def _show(text: str) -> None:
    if text:
        print(text, end="", flush=True)
