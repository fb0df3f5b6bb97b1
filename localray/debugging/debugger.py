"""pdb in a worker, with the driver's terminal for its own. The other side is `terminal.py`."""

from __future__ import annotations

import io
import os
import pdb
import threading
from types import FrameType
from typing import Any

from localray.client import current
from localray.client.client import Client
from localray.core.text import printable
from localray.protocol.messages import Prompt

_WORKER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "worker", "")


def stop_in(frame: FrameType, *, header: str | None = None) -> None:
    client = current.client
    debugger = _Debugger(client) if client and client.context.is_worker else pdb.Pdb()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(frame)


class _Line(io.TextIOBase):
    """Both streams. Output waits for the next prompt, so that it is shown in the right turn."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._unsent: list[str] = []
        context, call = client.context, client.context.current_call()
        name = context.name_of(call) if call else "a worker"
        self._title = printable(f"{name} (pid={os.getpid()}, ip={context.node.ip})")
        self.is_dead = False

    def write(self, text: str) -> int:
        self._unsent.append(text)
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        line = self._client.control.ask(self._prompt(is_last=False))
        self.is_dead = line is None
        return "continue\n" if line is None else line

    def hang_up(self) -> None:
        if not self.is_dead:
            self._client.control.ask(self._prompt(is_last=True))

    def _prompt(self, *, is_last: bool) -> Prompt:
        text, self._unsent = printable("".join(self._unsent)), []
        return Prompt(self._client.context.id, threading.get_ident(), self._title, text, is_last)


class _Debugger(pdb.Pdb):
    def __init__(self, client: Client) -> None:
        self._line = _Line(client)
        stream: Any = self._line
        # SIGINT is how a task is cancelled.
        super().__init__(stdin=stream, stdout=stream, nosigint=True, readrc=False)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if frame and frame.f_code.co_filename.startswith(_WORKER):
            self.clear_all_breaks()  # Stepped out of the call. The next may be anyone's.
            self.set_continue()
        else:
            super().interaction(frame, traceback)

    def set_continue(self) -> None:
        self._line.hang_up()
        super().set_continue()

    def set_quit(self) -> None:
        self._line.hang_up()
        super().set_quit()
