"""Tells the daemon, inside stdout and stderr themselves, whose output follows, and `ps` too."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from localray.core import system
from localray.core.clock import now
from localray.protocol.wire import CALL_SOURCE, SOURCE_MARK

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

    from localray.client.context import Context

IDLE = "IDLE"

_MARK_INTERVAL = 0.01
_NEWLINE = ord("\n")


class Label:
    """The name of what a worker runs."""

    name = ""
    context: Context | None = None  # It knows which call a thread belongs to.

    def set(self, name: str) -> None:
        self.name = name

    def set_title(self, name: str) -> None:
        """Show `ps` another name than that of the output."""


class PipeLabel(Label):
    """Python's own output is always marked first. Native output cannot be seen coming, so a new
    name is marked at once too, unless names change so fast that the marks would cost real time.
    A call is marked only when it prints, so one that does not pays nothing.
    """

    def __init__(self) -> None:
        self._command_line = system.command_line()
        self._title_for = lru_cache(256)(partial(_title, len(self._command_line)))
        self.set_title(IDLE)
        self._marked = ""
        self._marked_at = 0.0
        self._marked_calls = [b"", b""]  # In each pipe.
        # User code may redirect the originals. And if the daemon dies, a `print` just before our
        # own end must not become the task's error, which would not be retried.
        self._pipes: tuple[int, ...] = (system.hold_pipe(1), system.hold_pipe(2))
        os.register_at_fork(before=self.mark, after_in_child=self._let_go)
        sys.stdout = sys.__stdout__ = self._open(1)  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = self._open(2)  # type: ignore[misc]

    def set(self, name: str) -> None:
        self.name = name
        self._command_line[:] = self._title_for(name)
        if now() > self._marked_at + _MARK_INTERVAL:
            self.mark()

    def set_title(self, name: str) -> None:
        self._command_line[:] = self._title_for(name)

    def mark(self) -> None:
        if self._marked != self.name:
            self._marked, self._marked_at = self.name, now()
            self._marked_calls = [b"", b""]
            line = SOURCE_MARK + " ".join(self.name.split())[:200].encode(errors="replace") + b"\n"
            for pipe in self._pipes:
                os.write(pipe, line)

    def mark_call(self, stream: int) -> None:
        call = self.context.current_call() if self.context else None
        id = call.id if call else b""
        if id != self._marked_calls[stream] and self._pipes:
            self._marked_calls[stream] = id
            os.write(self._pipes[stream], SOURCE_MARK + CALL_SOURCE + id.hex().encode() + b"\n")

    def _let_go(self) -> None:
        """A child that outlives us would otherwise wait for ever on a pipe that nobody reads."""
        pipes, self._pipes = self._pipes, ()
        for pipe in pipes:
            with suppress(OSError):  # User code may have closed it.
                os.close(pipe)

    def _open(self, fd: int) -> io.TextIOWrapper:
        raw = _MarkedFile(fd, "w", closefd=False)
        raw.label, raw.stream = self, fd - 1
        return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def _title(size: int, name: str) -> bytes:
    """The last byte stays zero, or the kernel would show the environment that follows it."""
    return f"ray::{name}".encode(errors="replace")[: max(0, size - 1)].ljust(size, b"\0")


class _MarkedFile(io.FileIO):
    label: PipeLabel
    stream: int
    _is_in_line = False  # A mark would break the line, so it stays with the call that began it.

    def write(self, data: ReadableBuffer, /) -> int:
        self.label.mark()
        rest = whole = memoryview(data).cast("B")
        if whole:
            if not self._is_in_line:
                self.label.mark_call(self.stream)
            self._is_in_line = whole[-1] != _NEWLINE
        while rest:
            rest = rest[super().write(rest) or 0 :]
        return len(whole)
