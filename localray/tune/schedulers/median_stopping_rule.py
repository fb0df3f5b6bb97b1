"""The median stopping rule of Google Vizier (Golovin et al., 2017)."""

from __future__ import annotations

import bisect
import math
import statistics
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from localray.training.checks import check_count, check_number
from localray.tune.schedulers.base import ComparingScheduler, History, Result, TrialControl

if TYPE_CHECKING:
    from localray.tune.trial import Trial


class _Curve:
    """One trial's scores, as running sums: 16 bytes a result."""

    def __init__(self) -> None:
        self.best = -math.inf
        self._times = array("d")
        self._sums = array("d")

    def add(self, time: float, score: float) -> None:
        # A trial that went back to a checkpoint reports some times again.
        kept = bisect.bisect_left(self._times, time)
        del self._times[kept:], self._sums[kept:]
        self._times.append(time)
        self._sums.append(score + (self._sums[-1] if kept else 0))

    def mean_until(self, time: float) -> float | None:
        """None unless the trial has come that far."""
        count = bisect.bisect_right(self._times, time)
        return self._sums[count - 1] / count if count and self._times[-1] >= time else None


class MedianStoppingRule(ComparingScheduler):
    """Stops a trial whose best result is worse than the median of the others' running means.

    The means start at `grace_period`, and at least `min_samples_required` other trials must have
    come as far. While too few have, a trial gives way to a waiting one every `min_time_slice`,
    if that is set. Without `hard_stop`, the losers are paused, and finish after all the others.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("grace_period", grace_period, at_least=0)
        check_count("min_samples_required", min_samples_required, at_least=0)
        check_number("min_time_slice", min_time_slice, at_least=0)
        self._grace_period = grace_period
        self._min_samples = max(min_samples_required, 1)
        self._time_slice = min_time_slice
        self._hard_stop = hard_stop
        self.needs_population = min_time_slice > 0
        self._curves: defaultdict[str, _Curve] = defaultdict(_Curve)
        self._gave_way_at: dict[str, float] = {}
        self._set_aside: set[str] = set()
        self._reprieved: set[str] = set()

    def on_trial_result(self, tune_controller: TrialControl, trial: Trial, result: Result) -> str:
        point = self._read(result)
        if point is None:
            return self.CONTINUE
        time, score = point
        self._record(trial, time, score)
        if time < self._grace_period or trial.trial_id in self._reprieved:
            return self.CONTINUE
        behind = self._is_behind(trial, time)
        if behind is None:
            return self._share_time(tune_controller, trial, time)
        if not behind:
            return self.CONTINUE
        if self._hard_stop:
            return self.STOP
        self._set_aside.add(trial.trial_id)
        return self.PAUSE

    def _is_behind(self, trial: Trial, time: float) -> bool | None:
        """None if too few others have come that far."""
        own = self._curves[trial.trial_id]
        others = (curve.mean_until(time) for curve in self._curves.values() if curve is not own)
        means = [mean for mean in others if mean is not None]
        return own.best < statistics.median(means) if len(means) >= self._min_samples else None

    def _record(self, trial: Trial, time: float, score: float) -> None:
        curve = self._curves[trial.trial_id]
        curve.best = max(curve.best, score)
        if time >= self._grace_period:
            curve.add(time, score)

    def _share_time(self, control: TrialControl, trial: Trial, time: float) -> str:
        due = time - self._gave_way_at.get(trial.trial_id, 0) >= self._time_slice > 0
        if not due or self._next_in_turn(control) is None:
            return self.CONTINUE
        self._gave_way_at[trial.trial_id] = time
        return self.PAUSE

    def on_trial_complete(
        self, tune_controller: TrialControl, trial: Trial, result: Result
    ) -> None:
        if point := self._peek(result):
            self._record(trial, *point)

    def choose_trial_to_run(self, tune_controller: TrialControl) -> Trial | None:
        while trial := self._next_in_turn(tune_controller):
            # One that gave way is judged first, by the results that it was waiting for.
            time = self._gave_way_at.get(trial.trial_id)
            if time is None or not self._hard_stop or not self._is_behind(trial, time):
                return trial
            tune_controller.stop_trial(trial)
        return None

    def _next_in_turn(self, control: TrialControl) -> Trial | None:
        waiting = (
            trial
            for trial in control.get_live_trials()
            if trial.status != "RUNNING" and trial.trial_id not in self._set_aside
        )
        return min(waiting, key=lambda t: self._gave_way_at.get(t.trial_id, -1), default=None)

    def on_stall(self, tune_controller: TrialControl) -> None:
        self._reprieved |= self._set_aside
        self._set_aside.clear()

    def resume(
        self, tune_controller: TrialControl, trials: Sequence[Trial], history: History
    ) -> None:
        for trial in trials:
            for point in self._curve(history(trial)):
                self._record(trial, *point)
