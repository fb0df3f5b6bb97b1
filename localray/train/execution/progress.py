"""One line that says how training goes: redrawn in a terminal, and now and then in a log."""

from __future__ import annotations

import datetime
import time
from typing import Any

from localray.core.text import harmless
from localray.training import codec
from localray.training.nested import flatten
from localray.training.runs import RunRecord
from localray.util.progress_line import ProgressLine, is_notebook

_REDRAW_PERIOD, _LOG_PERIOD = 0.2, 30.0  # Seconds.
_METRICS_SHOWN = 6


class Progress:
    def __init__(self, name: str, record: RunRecord, is_shown: bool, redraws: bool) -> None:
        self.reports = 0  # It adds up the reports of each gang's fastest rank.
        self._name, self._record = harmless(name), record
        self._is_shown = is_shown
        # In a notebook, what the workers print would be appended to a redrawn line.
        self._line = ProgressLine(
            log_period=_LOG_PERIOD,
            redraw_period=_REDRAW_PERIOD,
            delay=_REDRAW_PERIOD,
            may_redraw=is_shown and redraws and not is_notebook(),
        )
        self._started = time.monotonic()
        self._logged = 0

    def say(self, text: str) -> None:
        if self._is_shown:
            self._line.say(f"{self._name}: {harmless(text)}")

    def erase(self) -> None:
        self._line.erase()

    def update(self) -> None:
        has_news = self._line.redraws or self.reports != self._logged
        if self._is_shown and has_news and self._line.is_due():
            self._logged = self.reports
            self._line.show(f"{self._name}: {self.status()}")

    def status(self) -> str:
        elapsed = datetime.timedelta(seconds=round(time.monotonic() - self._started))
        metrics = flatten(codec.decode(self._record.metrics or {}, unpickle=False))
        shown = [f"{key}={_short(value)}" for key, value in list(metrics.items())[:_METRICS_SHOWN]]
        reports = f"{self.reports:,} report{'s' * (self.reports != 1)} in {elapsed}"
        return harmless(", ".join([reports, *shown]))


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else f"{value!s:.20}"
