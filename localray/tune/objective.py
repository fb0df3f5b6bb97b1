"""Turns a result into one number to compare, and says so when it cannot."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

from localray.core.text import suggestion
from localray.training.checks import check_metric, check_mode
from localray.training.scores import as_float
from localray.tune.trainable.runners import DEFAULT_METRIC


def read_number(result: Mapping[str, Any], key: str, owner: str) -> float | None:
    """A number that `owner` needs. None only where the user has allowed results without it."""
    if key not in result:
        if os.environ.get("TUNE_DISABLE_STRICT_METRIC_CHECKING") == "1":
            return None
        reported = [name for name in result if not str(name).startswith("config/")]
        raise ValueError(
            f"{_reporter(result)} returned a result which did not include the specified "
            f"metric {key!r} that {owner} expects. {suggestion(key, map(str, reported))} "
            "To let some results lack it, set TUNE_DISABLE_STRICT_METRIC_CHECKING=1."
        )
    value = result[key]
    number = math.nan if value is None else as_float(value)
    if number is None:
        raise ValueError(
            f"{_reporter(result)} reported {key!r} as {value!r}, but {owner} needs a number."
        )
    return number


def _reporter(result: Mapping[str, Any]) -> str:
    return f"Trial {result['trial_id']}" if "trial_id" in result else "A trial"


class Objective:
    """A metric and its direction. Scores are oriented so that higher is always better."""

    def __init__(self, metric: str | None, mode: str | None, owner: str) -> None:
        check_metric(metric)
        check_mode(mode)
        if mode is None:
            raise ValueError(
                f"{owner} needs a `metric` and a `mode` to compare trials, but has "
                f"metric={metric!r} and mode=None. Pass both to it or to TuneConfig."
            )
        self.metric = metric or DEFAULT_METRIC
        self.mode = mode
        self._owner = owner
        self._warned = False

    def score(self, result: Mapping[str, Any]) -> float | None:
        """Raises if the metric is missing. NaN, as from a diverged model, ranks last."""
        value = read_number(result, self.metric, self._owner)
        if value is not None and math.isnan(value) and not self._warned:
            self._warned = True
            warnings.warn(
                f"{_reporter(result)} reported NaN for {self.metric!r}. "
                f"{self._owner} ranks such results last.",
                stacklevel=2,
            )
        return self.peek(result)

    def peek(self, result: Mapping[str, Any] | None) -> float | None:
        """Like `score`, but silent: None if there is no such metric."""
        if not result or self.metric not in result:
            return None
        value = as_float(result[self.metric])
        if value is None or math.isnan(value):
            return -math.inf
        return value if self.mode == "max" else -value
