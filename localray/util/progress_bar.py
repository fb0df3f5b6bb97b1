"""A progress bar over refs. It uses the public API alone."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from localray.core.text import redrawable_width
from localray.util.engine import ObjectRef, wait

R = TypeVar("R")

_TICK = 0.1  # Seconds between updates.
_LOG_INTERVAL = 10
_WIDEST_BAR = 30


def progress(refs: Iterable[ObjectRef[R]], description: str = "") -> list[ObjectRef[R]]:
    """Show a progress bar until all the refs are ready, and return them: `get(progress(refs))`.

    It fetches no value and raises no task's error. Ray has no such function.
    """
    listed = list(refs) if isinstance(refs, Iterable) else None
    if listed is None or not all(isinstance(ref, ObjectRef) for ref in listed):
        raise TypeError(f"progress() takes a list of ObjectRefs, but got {refs!r:.200}.")
    pending = list(dict.fromkeys(listed))
    if not pending:
        return []
    status, started = _Status(str(description), len(pending)), time.monotonic()
    display = _choose_display()
    try:
        display.update(status)
        while pending:
            _, pending = wait(pending, num_returns=len(pending), timeout=_TICK, fetch_local=False)
            status.done, status.seconds = status.total - len(pending), time.monotonic() - started
            display.update(status)
    finally:
        display.close(status)
    return listed


class _Status:
    def __init__(self, description: str, total: int) -> None:
        self.description = description
        self.total = total
        self.done = 0
        self.seconds = 0.0

    def figures(self) -> str:
        text = f"{self.done:,}/{self.total:,} ({self.done * 100 // self.total}%) in "
        text += _clock(self.seconds)
        if 0 < self.done < self.total:
            text += f", {_clock(self.seconds * (self.total - self.done) / self.done)} left"
        return text


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _choose_display() -> _Notebook | _Terminal | _Log:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook(sys.modules["IPython.display"].DisplayHandle())
    return _Terminal() if sys.stderr and sys.stderr.isatty() else _Log()


class _Notebook:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._shown = ""

    def update(self, status: _Status) -> None:
        import html

        text = f"{status.description} {status.figures()}".lstrip()
        if text != self._shown:
            bar = f'<progress value="{status.done}" max="{status.total}"></progress>'
            page = f"<div>{html.escape(status.description)} {bar} {status.figures()}</div>"
            show = self._handle.update if self._shown else self._handle.display
            show({"text/html": page, "text/plain": text}, raw=True)
            self._shown = text

    def close(self, status: _Status) -> None:
        self.update(status)


class _Terminal:
    """The cursor waits at the start of the bar, so that a worker's line takes its place."""

    def update(self, status: _Status, end: str = "\r") -> None:
        columns = redrawable_width(sys.stderr)
        figures = status.figures()
        width = max(0, min(_WIDEST_BAR, columns - len(status.description) - len(figures) - 2))
        full, empty = "█░" if (sys.stderr.encoding or "").lower().startswith("utf") else "#-"
        bar = (full * (width * status.done // status.total)).ljust(width, empty)
        line = " ".join(filter(None, (status.description, bar, figures)))
        print(f"\r{line[-columns:]}\033[K{end}", end="", file=sys.stderr, flush=True)

    def close(self, status: _Status) -> None:
        self.update(status, end="\n")


class _Log:
    """Prints a line now and then if more refs are ready, and one at the end."""

    def __init__(self) -> None:
        self._done, self._seconds = 0, 0.0

    def update(self, status: _Status) -> None:
        is_due = status.seconds >= self._seconds + _LOG_INTERVAL
        if is_due and self._done < status.done < status.total:
            self.close(status)

    def close(self, status: _Status) -> None:
        self._done, self._seconds = status.done, status.seconds
        print(f"{status.description or 'Progress'}: {status.figures()}", file=sys.stderr)
