"""Shows workers' output and the runtime's notices. The writing has a thread of its own."""

from __future__ import annotations

import logging
import sys
from typing import TextIO

from localray.core.background import Background
from localray.rpc.messages import Output

_CYAN, _PLAIN = "\033[36m", "\033[0m"

logger = logging.getLogger("localray")


class _StderrHandler(logging.Handler):
    """Follows `sys.stderr`, which notebooks and test runners replace."""

    def emit(self, record: logging.LogRecord) -> None:
        _write(sys.stderr, self.format(record) + "\n")


class Console:
    def __init__(self) -> None:
        self._thread = Background("console")
        self._open_line: dict[bool, tuple[str, int]] = {}  # By stream: its source and its width.

    def configure(self, level: int | str, format: str | None) -> None:
        logger.setLevel(level.upper() if isinstance(level, str) else level)
        handler = _StderrHandler()
        handler.setFormatter(logging.Formatter(format or "(localray) %(message)s"))
        others = [other for other in logger.handlers if not isinstance(other, _StderrHandler)]
        logger.handlers, logger.propagate = [*others, handler], False

    def show(self, output: Output) -> None:
        self._thread.submit(self._show, output)

    def notify(self, text: str) -> None:
        self._thread.submit(logger.warning, text)

    def close(self) -> None:
        self._thread.close(timeout=10)

    def _show(self, output: Output) -> None:
        stream = sys.stderr if output.is_stderr else sys.stdout
        prefix = f"({output.source})"
        if _is_terminal(stream):
            prefix = f"{_CYAN}{prefix}{_PLAIN}"
        lines = [f"{prefix} {line}" for line in output.lines]
        lines.append(f"{prefix} {output.unfinished}" if output.unfinished else "")

        source, width = self._open_line.pop(output.is_stderr, (None, 0))
        if output.unfinished:
            self._open_line[output.is_stderr] = (output.source, len(lines[-1]))
        if source == output.source:
            lines[0] = "\r" + lines[0].ljust(width)
        elif source is not None:
            lines.insert(0, "")
        _write(stream, "\n".join(lines))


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
