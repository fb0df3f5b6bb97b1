"""The base of schedulers, which decide whether and when each trial goes on."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from localray.training.checks import check_metric, check_mode
from localray.training.scores import as_float
from localray.tune.objective import Objective, read_number
from localray.tune.saving import Rebuildable

if TYPE_CHECKING:
    from localray.tune.trial import Trial

Result = dict[str, Any]
History = Callable[["Trial"], Iterable[Result]]  # A trial's stored results, flattened.


class TrialControl(Protocol):
    """All that a scheduler may do to an experiment."""

    def get_trials(self) -> Sequence[Trial]: ...

    def get_live_trials(self) -> Iterable[Trial]:
        """The pending, running and paused trials, oldest first."""

    def pause_trial(self, trial: Trial, should_checkpoint: bool = True) -> None: ...

    def stop_trial(self, trial: Trial) -> None: ...

    def save_trial(self, trial: Trial) -> None:
        """Have a class trainable save a checkpoint before its next step."""

    def clone_trial(self, trial: Trial, source: Trial, config: dict[str, Any]) -> None:
        """Pause `trial`, to continue with `config` from a copy of `source`'s last checkpoint."""


class TrialScheduler(Rebuildable):
    """Subclass this, or FIFOScheduler, with the hooks that you need.

    A scheduler is saved as it was before the experiment began. On a restore it is given the stored
    results again, through `resume`, and its decisions about them are ignored.
    """

    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    STOP = "STOP"
    NOOP = "NOOP"  # The scheduler has already acted on the trial.

    needs_population = False  # Whether all trials must exist before there is room to run them.

    _metric: str | None = None
    _mode: str | None = None
    _supports_buffered_results = True

    def __init__(self) -> None:
        pass

    @property
    def metric(self) -> str | None:
        """The name of the result by which it compares trials."""
        return self._metric

    @property
    def supports_buffered_results(self) -> bool:
        """Whether it could hear results late. It has no effect, because none is held back."""
        return self._supports_buffered_results

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Take the experiment's metric and mode. False if one that it was given wins over them."""
        has_own = (self._metric and metric) or (self._mode and mode)
        self._metric = self._metric or metric
        self._mode = self._mode or mode
        return not has_own

    def prepare(self, metric: str | None, mode: str | None) -> None:
        """Called once before the experiment, to refuse settings that cannot work."""
        self.set_search_properties(metric, mode)

    def on_trial_add(self, tune_controller: TrialControl, trial: Trial) -> None:
        """The trial has been created, and has not run yet."""

    def on_trial_result(self, tune_controller: TrialControl, trial: Trial, result: Result) -> str:
        """Decide: CONTINUE, PAUSE, STOP or NOOP."""
        return self.CONTINUE

    def on_trial_complete(
        self, tune_controller: TrialControl, trial: Trial, result: Result
    ) -> None:
        """The trial ended by itself, or met a stop condition."""

    def on_trial_error(self, tune_controller: TrialControl, trial: Trial) -> None:
        """The trial failed, and has no retry left."""

    def on_trial_remove(self, tune_controller: TrialControl, trial: Trial) -> None:
        """The trial was stopped by the scheduler."""

    def choose_trial_to_run(self, tune_controller: TrialControl) -> Trial | None:
        """A pending or paused trial to start, now that there is room."""
        paused = []
        for trial in tune_controller.get_live_trials():
            if trial.status == "PENDING":
                return trial
            if trial.status == "PAUSED":
                paused.append(trial)
        # Choose the trial with the fewest iterations, so that paused trials take turns.
        return min(paused, key=lambda t: t.last_result.get("training_iteration", 0), default=None)

    def on_stall(self, tune_controller: TrialControl) -> None:
        """No trial is running and no new one will come, so stop holding trials back for one."""

    def resume(
        self, tune_controller: TrialControl, trials: Sequence[Trial], history: History
    ) -> None:
        """Catch up with a restored experiment."""
        replay = _ReplayControl(trials)
        for trial in trials:
            self.on_trial_add(replay, trial)
        for trial in trials:
            last: Result = {}
            for last in history(trial):
                self.on_trial_result(replay, trial, last)
            if trial.status == "TERMINATED":
                self.on_trial_complete(replay, trial, last)
            elif trial.status == "ERROR":
                self.on_trial_error(replay, trial)

    def save(self, checkpoint_path: str) -> None:
        """Pickle the scheduler's attributes to this file. Tune itself has no need of that."""
        import cloudpickle

        Path(checkpoint_path).write_bytes(cloudpickle.dumps(vars(self)))

    def restore(self, checkpoint_path: str) -> None:
        """Load the file that `save` wrote."""
        vars(self).update(pickle.loads(Path(checkpoint_path).read_bytes()))

    def debug_string(self) -> str:
        """A description of the scheduler, for people."""
        return f"Using {type(self).__name__}."


class FIFOScheduler(TrialScheduler):
    """Runs every trial to its end, in order of creation."""

    def resume(
        self, tune_controller: TrialControl, trials: Sequence[Trial], history: History
    ) -> None:
        if type(self) is not FIFOScheduler:  # FIFO keeps no state, but a subclass may.
            super().resume(tune_controller, trials, history)


class _ReplayControl:
    """Stands in for the controller during a replay, and ignores the scheduler's commands.

    The earlier run has already carried them out.
    """

    def __init__(self, trials: Sequence[Trial]) -> None:
        self._trials = trials

    def get_trials(self) -> Sequence[Trial]:
        return self._trials

    def get_live_trials(self) -> Iterable[Trial]:
        return [trial for trial in self._trials if not trial.is_finished()]

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    pause_trial = stop_trial = save_trial = clone_trial = _ignore


class ComparingScheduler(FIFOScheduler):
    """A scheduler that compares trials by a metric at equal values of `time_attr`."""

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        check_metric(metric)
        check_mode(mode)
        if not isinstance(time_attr, str):
            raise TypeError(f"time_attr must name a reported value, but got {time_attr!r}.")
        self._time_attr = time_attr
        self._metric = metric
        self._mode = mode
        self._known_objective: Objective | None = None

    @property
    def _objective(self) -> Objective:
        if self._known_objective is None:
            self._known_objective = Objective(self._metric, self._mode, type(self).__name__)
        return self._known_objective

    def prepare(self, metric: str | None, mode: str | None) -> None:
        super().prepare(metric, mode)
        self._metric = self._objective.metric

    def _read(self, result: Result) -> tuple[float, float] | None:
        """The time and score of a new result. Unlike `_peek`, this says if either is missing."""
        self._objective.score(result)
        name = type(self).__name__
        if self._time_attr in result:
            read_number(result, self._time_attr, f"{name}, as its time_attr,")
        else:
            warnings.warn(
                f"A result lacks {self._time_attr!r}, the time_attr of {name}, which stops no "
                "trial over such results.",
                stacklevel=1,
            )
        return self._peek(result)

    def _peek(self, result: Mapping[str, Any] | None) -> tuple[float, float] | None:
        score = self._objective.peek(result)
        time = as_float(result.get(self._time_attr)) if result else None
        return None if score is None or time is None else (time, score)

    def _curve(self, results: Iterable[Result]) -> Iterable[tuple[float, float]]:
        return filter(None, map(self._peek, results))
