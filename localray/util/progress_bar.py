"""A progress bar over refs. It uses the public API alone."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from typing import TypeVar

from localray.util.engine import ObjectRef, wait
from localray.util.progress_line import ProgressLine, is_notebook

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
    display = _Notebook() if is_notebook() else _Stream()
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


class _Notebook:
    def __init__(self) -> None:
        self._handle = sys.modules["IPython.display"].DisplayHandle()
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


class _Stream:
    """A terminal gets a bar. A log gets a line now and then if more refs are ready."""

    def __init__(self) -> None:
        self._line = ProgressLine(log_period=_LOG_INTERVAL, redraw_period=0)
        self._logged = 0

    def update(self, status: _Status) -> None:
        if self._line.is_due() and (
            self._line.redraws or self._logged < status.done < status.total
        ):
            self._logged = status.done
            self._line.show(self._text(status))

    def close(self, status: _Status) -> None:
        self._line.show(self._text(status), is_last=True)

    def _text(self, status: _Status) -> str:
        figures = status.figures()
        if not self._line.redraws:
            return f"{status.description or 'Progress'}: {figures}"
        columns = self._line.width
        width = max(0, min(_WIDEST_BAR, columns - len(status.description) - len(figures) - 2))
        full, empty = "█░" if (sys.stderr.encoding or "").lower().startswith("utf") else "#-"
        bar = (full * (width * status.done // status.total)).ljust(width, empty)
        return " ".join(filter(None, (status.description, bar, figures)))[-columns:]
