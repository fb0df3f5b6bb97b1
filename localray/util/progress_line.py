"""One line of progress on stderr, which is redrawn on a screen and repeated in a log."""

from __future__ import annotations

import sys
import time

from localray.core.text import redrawable_width

_NOTEBOOK_WIDTH = 119
_ERASE = "\033[K"


def is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class ProgressLine:
    """Ask `is_due` as often as you like, and call `show` when it says so.

    A log gets a line every `log_period` seconds. A screen gets its first after `delay`, and then
    one every `redraw_period`.

    In a terminal the cursor waits at the start of the line, so that what a worker prints takes its
    place. `keeps_line` leaves the cursor at the end instead, for a line that is shown while the
    user's own code runs, whose prints would overwrite only a part of it.
    """

    def __init__(
        self,
        *,
        log_period: float,
        redraw_period: float,
        delay: float = 0.0,
        may_redraw: bool = True,
        keeps_line: bool = False,
    ) -> None:
        self._in_notebook = is_notebook()
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.redraws = may_redraw and (is_terminal or self._in_notebook)
        self.was_shown = False
        self._rest = "" if keeps_line or self._in_notebook else "\r"
        self._period = redraw_period if self.redraws else log_period
        self._due = time.monotonic() + (delay if self.redraws else log_period)
        self._drawn = 0  # The length of what is on the screen.

    @property
    def width(self) -> int:
        """How much of a redrawn line is shown."""
        return _NOTEBOOK_WIDTH if self._in_notebook else redrawable_width(sys.stderr)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def show(self, text: str, *, is_last: bool = False) -> None:
        """The last line stays on the screen."""
        self._due, self.was_shown = time.monotonic() + self._period, True
        if self.redraws:
            self._draw(text[: self.width], "\n" if is_last else self._rest)
        else:
            _write(f"{text}\n")

    def say(self, text: str) -> None:
        """Print a whole line that stays, in place of the line of progress."""
        self.erase()
        _write(f"{text}\n")

    def erase(self) -> None:
        if self.redraws:
            self._draw("", "\r" if self._in_notebook else "")

    def _draw(self, text: str, end: str) -> None:
        # A notebook understands no escape code that erases, so there spaces cover the old text.
        _write(f"\r{text.ljust(self._drawn) if self._in_notebook else text + _ERASE}{end}")
        self._drawn = len(text)


def _write(text: str) -> None:
    if sys.stderr is not None:
        print(text, end="", file=sys.stderr, flush=True)
