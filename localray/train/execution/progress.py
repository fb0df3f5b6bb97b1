"""One line that says how training goes: redrawn in a terminal, and now and then in a log."""

from __future__ import annotations

import datetime
import sys
import time
from typing import Any

from localray.core.text import harmless, redrawable_width
from localray.tune import codec
from localray.tune.nested import flatten
from localray.tune.storage.runs import RunRecord

_REDRAW, _LOG_PERIOD = 0.2, 30.0  # Seconds.
_METRICS_SHOWN = 6


class Progress:
    def __init__(self, name: str, record: RunRecord, is_shown: bool, redraws: bool) -> None:
        self.reports = 0  # Of each gang's fastest rank, added up.
        self._name, self._record = harmless(name), record
        self._is_shown = is_shown and sys.stderr is not None
        self._redraws = self._is_shown and redraws and sys.stderr.isatty()
        self._started = self._shown_at = time.monotonic()
        self._logged = 0

    def say(self, text: str) -> None:
        if self._is_shown:
            self.erase()
            print(f"{self._name}: {harmless(text)}", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._redraws:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def update(self) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_REDRAW if self._redraws else _LOG_PERIOD):
            return
        self._shown_at = now
        if self._redraws:
            # The cursor waits at the start of the line, so that a worker's output takes its place.
            line = f"{self._name}: {self.status()}"[: redrawable_width(sys.stderr)]
            print(f"\r{line}\033[K\r", end="", file=sys.stderr, flush=True)
        elif self.reports != self._logged:
            self._logged = self.reports
            self.say(self.status())

    def status(self) -> str:
        elapsed = datetime.timedelta(seconds=round(time.monotonic() - self._started))
        metrics = flatten(codec.decode(self._record.metrics or {}, unpickle=False))
        shown = [f"{key}={_short(value)}" for key, value in list(metrics.items())[:_METRICS_SHOWN]]
        reports = f"{self.reports:,} report{'s' * (self.reports != 1)} in {elapsed}"
        return harmless(", ".join([reports, *shown]))


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else f"{value!s:.20}"
