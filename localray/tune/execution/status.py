"""An experiment's row on the dashboard, with a part for each trial."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from localray.training.nested import flatten
from localray.tune.execution.ledger import Ledger
from localray.tune.trial import Trial
from localray.util.publishing import publish_status

_ORDER = (Trial.RUNNING, Trial.ERROR, Trial.PAUSED, Trial.PENDING, Trial.TERMINATED)


class Status:
    def __init__(self, name: str, ledger: Ledger, metric: str | None) -> None:
        self._name, self._ledger, self._metric = name, ledger, metric
        self._state = "RUNNING"
        self._publication = publish_status("Tune experiments", self._describe)

    def close(self) -> None:
        self._state = "STOPPED" if self._ledger.live else "FINISHED"
        self._publication.close()

    def _describe(self) -> list[dict[str, Any]]:
        trials = self._ledger.trials[:]
        counts = Counter(trial.status for trial in trials)
        row = {
            "Experiment": self._name,
            "State": self._state,
            **{status.capitalize(): counts[status] for status in _ORDER},
            "Time": f"{self._ledger.elapsed:,.0f} s",
        }
        return [row | {"Parts": self._describe_trials(trials)}]

    def _describe_trials(self, trials: list[Trial]) -> Iterator[dict[str, Any]]:
        """This is lazy, since only the first are shown."""
        for trial in sorted(trials, key=lambda trial: _ORDER.index(trial.status)):
            result = flatten(dict(trial.last_result))
            parameters = dict(trial.evaluated_params).items()
            yield {
                "Trial": trial.trial_id,
                "State": trial.status,
                "Iterations": result.get("training_iteration", 0),
                **({self._metric: result.get(self._metric)} if self._metric else {}),
                "Parameters": ", ".join(f"{name}={_short(value)}" for name, value in parameters),
                "Pid": result.get("pid"),
            }


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else f"{value!s:.30}"
