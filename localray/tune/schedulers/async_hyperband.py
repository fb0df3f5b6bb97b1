"""Asynchronous successive halving (Li et al., 2020), in the variant that stops trials."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from localray.training.checks import check_count, check_number
from localray.tune.schedulers.base import ComparingScheduler, History, Result, TrialControl

if TYPE_CHECKING:
    from localray.tune.trial import Trial


class _Rung:
    """The scores with which trials reached one milestone."""

    def __init__(self, milestone: float) -> None:
        self.milestone = milestone
        self.scores: list[float] = []  # Ascending.

    def admit(self, score: float, keep: float) -> bool:
        """Record a score, and say whether it is in the best fraction `keep` of those before it."""
        passed = score > -math.inf and (not self.scores or score >= self._quantile(1 - keep))
        bisect.insort(self.scores, score)
        return passed

    def _quantile(self, fraction: float) -> float:
        position = fraction * (len(self.scores) - 1)
        below, above = self.scores[math.floor(position)], self.scores[math.ceil(position)]
        if below == above or math.isinf(below):
            return below
        return below + (above - below) * (position % 1)


class _Bracket:
    def __init__(self, first: float, max_t: float, factor: float) -> None:
        milestones = (first * factor**k for k in itertools.count())
        self.rungs = [_Rung(t) for t in itertools.takewhile(lambda t: t <= max_t, milestones)]
        self.size = 0
        # Each bracket gets the same budget, so those that stop trials sooner start more.
        count = max(len(self.rungs), 1)
        self.share = factor ** (count - 1) / count


class AsyncHyperBandScheduler(ComparingScheduler):
    """Stops a trial at a milestone unless it is in the best 1/`reduction_factor` so far there.

    The milestones are `grace_period` times the powers of `reduction_factor`. Each further
    bracket skips one more of the early ones. No trial ever waits for another.
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("grace_period", grace_period, above=0)
        check_number("max_t", max_t, above=0)
        check_number("reduction_factor", reduction_factor, above=1)
        check_count("brackets", brackets, at_least=1)
        if not grace_period <= max_t < math.inf:
            raise ValueError(
                f"max_t must be finite and at least grace_period={grace_period}, but got {max_t}."
            )
        self._max_t = max_t
        self._keep = 1 / reduction_factor
        self._stop_last_trials = stop_last_trials
        self._brackets = [
            _Bracket(grace_period * reduction_factor**skipped, max_t, reduction_factor)
            for skipped in range(brackets)
        ]
        self._ahead: dict[str, list[_Rung]] = {}  # The rungs that each live trial has yet to reach.

    def on_trial_add(self, tune_controller: TrialControl, trial: Trial) -> None:
        bracket = min(self._brackets, key=lambda bracket: bracket.size / bracket.share)
        bracket.size += 1
        self._ahead[trial.trial_id] = list(bracket.rungs)

    def on_trial_result(self, tune_controller: TrialControl, trial: Trial, result: Result) -> str:
        point = self._read(result)
        if point is None:
            return self.CONTINUE
        passed = self._climb(trial, *point)
        finished = self._stop_last_trials and point[0] >= self._max_t
        return self.CONTINUE if passed and not finished else self.STOP

    def _climb(self, trial: Trial, time: float, score: float) -> bool:
        """A trial that jumps several milestones is compared at the last: the others are unfair."""
        ahead = self._ahead.get(trial.trial_id, [])
        reached = None
        while ahead and ahead[0].milestone <= time:
            reached = ahead.pop(0)
        return reached is None or reached.admit(score, self._keep)

    def on_trial_complete(
        self, tune_controller: TrialControl, trial: Trial, result: Result
    ) -> None:
        if point := self._peek(result):
            self._climb(trial, *point)
        self.on_trial_remove(tune_controller, trial)

    def on_trial_error(self, tune_controller: TrialControl, trial: Trial) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TrialControl, trial: Trial) -> None:
        self._ahead.pop(trial.trial_id, None)

    def resume(
        self, tune_controller: TrialControl, trials: Sequence[Trial], history: History
    ) -> None:
        for trial in trials:
            self.on_trial_add(tune_controller, trial)
            for point in self._curve(history(trial)):
                self._climb(trial, *point)


ASHAScheduler = AsyncHyperBandScheduler
