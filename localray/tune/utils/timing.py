"""Dates for names, and warnings about slow steps."""

from __future__ import annotations

import logging
import time

from localray.training import variables

_logger = logging.getLogger("localray.tune")


def date_str() -> str:
    """The local time, in the form that the names of Tune's directories have."""
    return time.strftime("%Y-%m-%d_%H-%M-%S")


class warn_if_slow:
    """Logs a warning if its `with` block takes over `threshold` seconds, and sets `too_slow`."""

    def __init__(
        self,
        name: str,
        threshold: float | None = None,
        message: str | None = None,
        disable: bool = False,
    ) -> None:
        self.name = name
        self.threshold = threshold or variables.seconds("TUNE_WARN_THRESHOLD_S", 0.5)
        self.message = message or "The `{name}` operation took {duration:.3f} s."
        self.disable = disable
        self.too_slow = False

    def __enter__(self) -> warn_if_slow:
        self._started = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        duration = time.monotonic() - self._started
        self.too_slow = not self.disable and duration > self.threshold
        if self.too_slow:
            _logger.warning("%s", self.message.format(name=self.name, duration=duration))
