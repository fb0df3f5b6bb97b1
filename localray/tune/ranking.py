"""Which trial is best. The results, the console and the report page all ask here."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from localray.training.nested import lookup
from localray.training.scores import as_float, score
from localray.tune.storage.reading import read_results
from localray.tune.trial import Trial

SCOPES = ("last", "all", "avg", "last-5-avg", "last-10-avg")


def last_reported(trial: Trial, metric: str) -> Any:
    """A metric's latest value, though later results may have come without it. None if none."""
    summary = trial.metric_analysis.get(metric)
    return summary["last"] if summary else lookup(trial.last_result, metric)


@dataclass(frozen=True)
class Ranking:
    """`scope` says which of a trial's values counts. Of equals, the earlier trial is best."""

    metric: str
    mode: str
    scope: str = "last"
    only_finite: bool = True

    def best(self, trials: Iterable[Trial]) -> Trial | None:
        merits = {trial: merit for trial in trials if (merit := self.merit(trial)) is not None}
        return max(merits, key=merits.__getitem__, default=None)

    def merit(self, trial: Trial) -> float | None:
        """Higher is better. None if the trial has no value that counts."""
        value = self._value(trial)
        if value is None or (self.only_finite and not math.isfinite(value)):
            return None
        if math.isnan(value):
            return -math.inf
        return value if self.mode == "max" else -value

    def _value(self, trial: Trial) -> float | None:
        if self.scope == "last":
            return as_float(last_reported(trial, self.metric))
        if not (summary := trial.metric_analysis.get(self.metric)):
            return None
        if self.scope == "all" or self.scope in summary:
            return summary[self.mode if self.scope == "all" else self.scope]
        scores = (score(row, self.metric) for row in read_results(trial))
        recent = [value for value in scores if value is not None][-int(self.scope.split("-")[1]) :]
        return sum(recent) / len(recent) if recent else None
