"""Stoppers, which end a trial or the whole experiment when a condition is met."""

from __future__ import annotations

import datetime
import heapq
import math
import statistics
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from localray.core.text import suggestion
from localray.training.checks import check_count, check_mode, check_number
from localray.training.errors import ArgumentError
from localray.training.nested import flatten
from localray.training.scores import as_float
from localray.tune.objective import Objective, read_number
from localray.tune.saving import Rebuildable

if TYPE_CHECKING:
    from localray.tune.trial import Trial

__all__ = [
    "CombinedStopper",
    "ExperimentPlateauStopper",
    "FunctionStopper",
    "MaximumIterationStopper",
    "NoopStopper",
    "Stopper",
    "TimeoutStopper",
    "TrialPlateauStopper",
]

Result = dict[str, Any]
History = Callable[["Trial"], Iterable[Result]]


class Stopper(Rebuildable):
    """Subclass this with `__call__` and `stop_all`.

    A stopper is saved as it was before the experiment began, and on a restore it is called with
    the stored results again.
    """

    def __call__(self, trial_id: str, result: Result) -> bool:
        """Whether the trial that reported `result` should stop."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__().")

    def stop_all(self) -> bool:
        """Whether the experiment should stop."""
        return False

    def get_state(self) -> Any:
        """JSON for whatever the results do not tell."""
        return None

    def resume(self, trials: Sequence[Trial], history: History, state: Any = None) -> None:
        """Catch up with a restored experiment. `state` is what `get_state` returned."""
        for trial in trials:
            for result in history(trial):
                self(trial.trial_id, result)


class _Forgetful(Stopper):
    """Has nothing to learn from earlier results."""

    def resume(self, trials: Sequence[Trial], history: History, state: Any = None) -> None:
        pass


class NoopStopper(_Forgetful):
    """Stops nothing."""

    def __call__(self, trial_id: str, result: Result) -> bool:
        return False


class FunctionStopper(_Forgetful):
    """Stops a trial when `function(trial_id, result)` is true."""

    def __init__(self, function: Callable[[str, Result], bool]) -> None:
        if not callable(function):
            raise TypeError(f"FunctionStopper needs a function, but got {function!r}.")
        self._function = function

    @classmethod
    def is_valid_function(cls, fn: object) -> bool:
        """Whether it is a callable to wrap. One with `stop_all` is refused, as a failed Stopper."""
        if not callable(fn) or isinstance(fn, Stopper):
            return False
        if hasattr(fn, "stop_all"):
            raise ValueError(f"{fn!r} has stop_all(), so make it an instance of tune.Stopper.")
        return True

    def __call__(self, trial_id: str, result: Result) -> bool:
        return bool(self._function(trial_id, result))


class ThresholdStopper(_Forgetful):
    """`stop={"name": limit}`: stops a trial when any of the values reaches its limit."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        self._limits = flatten(limits)
        for name, limit in self._limits.items():
            check_number(f"stop[{name!r}]", limit)

    def __call__(self, trial_id: str, result: Result) -> bool:
        for name, limit in self._limits.items():
            value = as_float(result.get(name))
            if value is not None and value >= limit:
                return True
        if absent := [name for name in self._limits if name not in result]:
            # Not an error: a trial may report it later. Python shows each warning once.
            warnings.warn(f"The stop condition {absent[0]!r} is not in a result.", stacklevel=1)
        return False


class _Tally:
    """Counts a trial's results. Those that it repeats after a retry or a restore count once."""

    def __init__(self) -> None:
        self.count = 0
        self._iteration = 0.0

    def add(self, result: Result) -> int:
        """Returns how many earlier results no longer count, because the trial has gone back."""
        iteration = as_float(result.get("training_iteration")) or 0.0
        undone = 0
        if result.get("iterations_since_restore") == 1 and iteration <= self._iteration:
            undone = int(min(self._iteration - iteration + 1, self.count))
        self.count += 1 - undone
        self._iteration = iteration
        return undone


class MaximumIterationStopper(Stopper):
    """Stops each trial at its `max_iter`th result."""

    def __init__(self, max_iter: int) -> None:
        check_number("max_iter", max_iter, at_least=1)
        self._max_iter = max_iter
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)

    def __call__(self, trial_id: str, result: Result) -> bool:
        tally = self._tallies[trial_id]
        tally.add(result)
        return tally.count >= self._max_iter


class TimeoutStopper(Stopper):
    """Stops the experiment after `timeout` seconds of running, restores included."""

    def __init__(self, timeout: float | datetime.timedelta) -> None:
        if isinstance(timeout, datetime.timedelta):
            timeout = timeout.total_seconds()
        check_number("timeout", timeout, at_least=0)
        self._timeout = timeout
        self._spent_before = 0.0
        self._started: float | None = None  # When it was first asked.

    def __call__(self, trial_id: str, result: Result) -> bool:
        return False

    def stop_all(self) -> bool:
        if self._started is None:
            self._started = time.monotonic()
        return self.get_state() >= self._timeout

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the time that was left, however long it lies in a file."""
        return {**vars(self), "_spent_before": TimeoutStopper.get_state(self), "_started": None}

    def get_state(self) -> float:
        running = 0.0 if self._started is None else time.monotonic() - self._started
        return self._spent_before + running

    def resume(self, trials: Sequence[Trial], history: History, state: Any = None) -> None:
        self._spent_before = state or 0.0


def _is_flat(values: Sequence[float], std: float) -> bool:
    if not all(map(math.isfinite, values)):
        return False
    mean = statistics.fmean(values)
    return math.dist(values, [mean] * len(values)) / math.sqrt(len(values)) <= std


class TrialPlateauStopper(Stopper):
    """Stops a trial whose last `num_results` values have a standard deviation within `std`.

    It spares a trial with fewer than `grace_period` results, and one that is still worse than
    `metric_threshold` in the direction `mode`.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        check_number("std", std, at_least=0)
        check_count("num_results", num_results, at_least=1)
        check_count("grace_period", grace_period, at_least=0)
        check_mode(mode)
        if metric_threshold is not None and mode is None:
            raise ValueError("metric_threshold needs a mode, 'min' or 'max'.")
        self._metric = metric
        self._std = std
        self._num_results = num_results
        self._grace_period = grace_period
        self._threshold = metric_threshold
        self._sign = -1 if mode == "min" else 1
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._recent: dict[str, deque[float]] = {}

    def __call__(self, trial_id: str, result: Result) -> bool:
        if self._metric not in result:
            remedy = suggestion(self._metric, map(str, result))
            message = f"The stopper's metric {self._metric!r} is not in a result. {remedy}"
            warnings.warn(message, stacklevel=1)
            return False
        value = read_number(result, self._metric, type(self).__name__)
        if value is None:
            return False
        tally = self._tallies[trial_id]
        recent = self._recent.setdefault(trial_id, deque(maxlen=self._num_results))
        for _ in range(min(tally.add(result), len(recent))):
            recent.pop()
        recent.append(value)
        if tally.count < self._grace_period or len(recent) < self._num_results:
            return False
        if self._threshold is not None and self._sign * value < self._sign * self._threshold:
            return False
        return _is_flat(recent, self._std)


class ExperimentPlateauStopper(Stopper):
    """Stops the experiment once the `top` best values have a standard deviation within `std`.

    That must have held for `patience` results in a row.
    """

    def __init__(
        self, metric: str, std: float = 0.001, top: int = 10, mode: str = "min", patience: int = 0
    ) -> None:
        check_number("std", std, above=0)
        check_count("top", top, at_least=2)
        check_count("patience", patience, at_least=0)
        self._objective = Objective(metric, mode, type(self).__name__)
        self._std = std
        self._top = top
        self._patience = patience
        self._best: list[float] = []  # A heap, the worst first.
        self._flat_for = 0

    def __call__(self, trial_id: str, result: Result) -> bool:
        score = self._objective.score(result)
        if score is not None:
            push = heapq.heappush if len(self._best) < self._top else heapq.heappushpop
            push(self._best, score)
            self._flat_for = self._flat_for + 1 if self.has_plateaued() else 0
        return self.stop_all()

    def has_plateaued(self) -> bool:
        """Whether the best values are that close now, whatever the `patience`."""
        return len(self._best) == self._top and _is_flat(self._best, self._std)

    def stop_all(self) -> bool:
        return self._flat_for >= max(self._patience, 1)

    def get_state(self) -> int:
        return self._flat_for

    def resume(self, trials: Sequence[Trial], history: History, state: Any = None) -> None:
        super().resume(trials, history)
        # The replay goes trial by trial, which is not the order in which the results came.
        self._flat_for = (state or 0) if self.has_plateaued() else 0


class CombinedStopper(Stopper):
    """Stops when any of `stoppers` would."""

    def __init__(self, *stoppers: Stopper) -> None:
        for stopper in stoppers:
            if not isinstance(stopper, Stopper):
                raise TypeError(f"CombinedStopper combines Stoppers, but got {stopper!r}.")
        self._stoppers = stoppers

    def __call__(self, trial_id: str, result: Result) -> bool:
        verdicts = [stopper(trial_id, result) for stopper in self._stoppers]  # All must hear it.
        return any(verdicts)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self._stoppers)

    def get_state(self) -> list[Any]:
        return [stopper.get_state() for stopper in self._stoppers]

    def resume(self, trials: Sequence[Trial], history: History, state: Any = None) -> None:
        states = state or [None] * len(self._stoppers)
        for stopper, own in zip(self._stoppers, states, strict=True):
            stopper.resume(trials, history, own)


def as_stopper(stop: Any) -> Stopper:
    if stop is None:
        return NoopStopper()
    if isinstance(stop, Stopper):
        return stop
    if isinstance(stop, Mapping):
        return ThresholdStopper(stop)
    if isinstance(stop, list | tuple):
        return CombinedStopper(*map(as_stopper, stop))
    if callable(stop) and not isinstance(stop, type):
        return FunctionStopper(stop)
    raise ArgumentError(
        f"stop must be a dict, a function of (trial_id, result) or a Stopper, but got {stop!r}."
    )
