"""Shows workers' output and the runtime's notices. The writing has a thread of its own."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable
from typing import TextIO

from localray.client.bars import Bars
from localray.core.background import Background
from localray.core.text import redrawable_width
from localray.protocol.messages import Output

_CYAN, _PLAIN, _ERASE = "\033[36m", "\033[0m", "\033[K"
_MOST_NOTICES = 2**25  # Characters that may wait. Unlike output, notices cannot be slowed.

logger = logging.getLogger("localray")


class StderrHandler(logging.Handler):
    """Follows `sys.stderr`, which notebooks and test runners replace."""

    def emit(self, record: logging.LogRecord) -> None:
        _write(sys.stderr, self.format(record) + "\n")


class Console:
    def __init__(self) -> None:
        self._thread = Background("console")
        self._out, self._err = _ConsoleOutput("stdout"), _ConsoleOutput("stderr")
        # Each count has one writer: the first two the reactor, the others the console's thread.
        self._accepted = self._left_out = self._written = self._admitted_to = 0

    def configure(self, level: int | str, format: str | None) -> None:
        logger.setLevel(level.upper() if isinstance(level, str) else level)
        handler = StderrHandler()
        handler.setFormatter(logging.Formatter(format or "(localray) %(message)s"))
        others = [other for other in logger.handlers if not isinstance(other, StderrHandler)]
        logger.handlers, logger.propagate = [*others, handler], False

    def show(self, output: Output) -> None:
        self._thread.submit(self._show, output)

    def notify(self, text: str) -> None:
        if self._accepted - self._written > _MOST_NOTICES:
            self._left_out += 1
        else:
            self._accepted += len(text)
            self._thread.submit(self._notify, text)

    def when_shown(self, function: Callable[..., object], *args: object) -> None:
        """Call it, on the console's thread, after all that is waiting now."""
        self._thread.submit(function, *args)

    def warn(self, warning: Warning) -> None:
        self._thread.submit(warnings.warn_explicit, warning, None, "localray", 0)

    def close(self) -> None:
        self._thread.close(timeout=10)

    def _show(self, output: Output) -> None:
        stream, other = (self._err, self._out) if output.is_stderr else (self._out, self._err)
        if output.lines:
            other.step_aside()
        stream.show(output)
        other.draw()

    def _notify(self, text: str) -> None:
        self._out.step_aside()
        self._err.step_aside()
        self._written += len(text)
        logger.warning(text)
        if self._written == self._accepted and (count := self._left_out - self._admitted_to):
            self._admitted_to += count
            logger.warning(f"{count:,} notices were left out, as stderr could not keep up.")


class _ConsoleOutput:
    """Lines that stay, and below them one that is redrawn, for progress bars."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bars = Bars()
        self._drawn = ""

    @property
    def _file(self) -> TextIO:
        file: TextIO = getattr(sys, self._name)
        return file

    def show(self, output: Output) -> None:
        had_bar = output.source in self._bars
        if lines := self._bars.take(output):
            is_terminal = _is_terminal(self._file)
            prefix = _prefix(output.source, is_terminal)
            lines = [f"{prefix} {line}" for line in lines]
            if is_terminal:
                lines[0] = ("\r" if self._drawn else "") + _ERASE + lines[0]
            elif self._drawn:
                lines[0] = "\r" + lines[0].ljust(len(self._drawn)) if had_bar else "\n" + lines[0]
            self._drawn = ""
            _write(self._file, "\n".join(lines) + "\n")
        self.draw()

    def draw(self) -> None:
        if not (self._bars or self._drawn):
            return
        is_terminal = _is_terminal(self._file)
        bar = self._bars.line(redrawable_width(self._file) if is_terminal else sys.maxsize)
        line = f"{_prefix(bar[0], is_terminal)} {bar[1]}" if bar else ""
        if line != self._drawn:
            text = _ERASE + line if is_terminal else line.ljust(len(self._drawn))
            _write(self._file, ("\r" if self._drawn else "") + text + ("" if line else "\r"))
            self._drawn = line

    def step_aside(self) -> None:
        """On a terminal, both streams and the notices share the last line."""
        if self._drawn and _is_terminal(self._file):
            self._drawn = ""
            _write(self._file, "\r" + _ERASE)


def _prefix(source: str, is_terminal: bool) -> str:
    return f"{_CYAN}({source}){_PLAIN}" if is_terminal else f"({source})"


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):
        return False


def _write(stream: TextIO, text: str) -> None:
    try:
        try:
            stream.write(text)
        except UnicodeEncodeError as error:
            stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
        stream.flush()
    except (AttributeError, OSError, ValueError):
        return  # The stream is closed or missing, so there is nowhere left to say anything.
