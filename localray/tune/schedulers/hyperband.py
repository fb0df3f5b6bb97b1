"""Hyperband (Li et al., 2018): brackets of synchronous successive halving."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from localray.training.checks import check_number
from localray.tune.schedulers.base import (
    ComparingScheduler,
    History,
    Result,
    TrialControl,
)

if TYPE_CHECKING:
    from localray.tune.trial import Trial

_SLACK = 1e-9  # For logarithms and quotients that should be whole numbers.


@dataclass
class _Member:
    trial: Trial
    scores: list[float] = field(default_factory=list)  # One for each milestone reached.
    ended: bool = False


@dataclass
class _Bracket:
    """Its contenders all run to `milestones[rung]` and wait there, and then the best go on."""

    capacity: int
    milestones: list[float]
    contenders: list[_Member] = field(default_factory=list)
    entrants: int = 0
    rung: int = 0
    closed: bool = False  # It takes no more trials.

    def record(self, member: _Member, time: float, score: float) -> None:
        while len(member.scores) < len(self.milestones):
            if time < self.milestones[len(member.scores)]:
                return
            member.scores.append(score)

    def is_waiting(self, member: _Member) -> bool:
        return self.rung < min(len(member.scores), len(self.milestones))

    def halve(self, factor: float) -> list[_Member]:
        """Move up every rung that is complete, and return the trials that lost."""
        losers = []
        while self.closed and self.rung < len(self.milestones):
            if not all(member.ended or self.is_waiting(member) for member in self.contenders):
                break
            # One that has ended takes no place from one that can still use it.
            ranked = [member for member in self.contenders if not member.ended]
            ranked.sort(key=lambda member: member.scores[self.rung], reverse=True)
            self.rung += 1
            keep = max(int(self.entrants / factor**self.rung + _SLACK), 1)
            self.contenders = ranked[:keep]
            losers += ranked[keep:]
        return losers


class HyperBandScheduler(ComparingScheduler):
    """Fills brackets that range from many short trials to a few of the full length `max_t`.

    A trial is paused at each milestone until the rest of its bracket has arrived. Then the best
    1/`reduction_factor` continue from their checkpoints, and the others are stopped.
    """

    _supports_buffered_results = False
    _num_stopped = 0

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("max_t", max_t, above=0)
        check_number("reduction_factor", reduction_factor, above=1)
        if math.isinf(max_t):
            raise ValueError("max_t must be finite.")
        self._max_t = max_t
        self._factor = reduction_factor
        self._stop_last_trials = stop_last_trials
        self._most_halvings = max(int(math.log(max_t, reduction_factor) + _SLACK), 0)
        self._opened = 0
        self._filling: _Bracket | None = None
        self._seats: dict[str, tuple[_Bracket, _Member]] = {}  # Of the live trials.

    def _open_bracket(self) -> _Bracket:
        kinds = self._most_halvings + 1
        halvings = self._most_halvings - self._opened % kinds
        self._opened += 1
        capacity = math.ceil(kinds / (halvings + 1) * self._factor**halvings - _SLACK)
        milestones = [int(self._max_t / self._factor**k + _SLACK) for k in range(halvings, 0, -1)]
        return _Bracket(capacity, [float(milestone) for milestone in milestones])

    def on_trial_add(self, tune_controller: TrialControl, trial: Trial) -> None:
        if self._filling is None or self._filling.closed:
            self._filling = self._open_bracket()
        bracket, member = self._filling, _Member(trial)
        bracket.contenders.append(member)
        bracket.entrants += 1
        bracket.closed = bracket.entrants == bracket.capacity
        self._seats[trial.trial_id] = bracket, member

    def on_trial_result(self, tune_controller: TrialControl, trial: Trial, result: Result) -> str:
        point = self._read(result)
        if point is None:
            return self.CONTINUE
        if self._stop_last_trials and point[0] >= self._max_t:
            return self.STOP
        if trial.trial_id not in self._seats:  # It lost, but failed as it was being stopped.
            return self.STOP
        bracket, member = self._seats[trial.trial_id]
        bracket.record(member, *point)
        if not bracket.is_waiting(member):
            return self.CONTINUE
        if self._halve(tune_controller, bracket, reporting=member):
            return self.STOP
        return self.PAUSE if bracket.is_waiting(member) else self.CONTINUE

    def _halve(
        self, control: TrialControl, bracket: _Bracket, reporting: _Member | None = None
    ) -> bool:
        """Stop the losers but for `reporting`, and say whether that is one of them."""
        losers = bracket.halve(self._factor)
        self._num_stopped += len(losers)
        for loser in losers:
            if loser is not reporting:
                self._seats.pop(loser.trial.trial_id, None)
                control.stop_trial(loser.trial)
        return any(loser is reporting for loser in losers)

    def on_trial_complete(
        self, tune_controller: TrialControl, trial: Trial, result: Result
    ) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_error(self, tune_controller: TrialControl, trial: Trial) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TrialControl, trial: Trial) -> None:
        if seat := self._seats.pop(trial.trial_id, None):
            bracket, member = seat
            member.ended = True
            self._halve(tune_controller, bracket)

    def choose_trial_to_run(self, tune_controller: TrialControl) -> Trial | None:
        for bracket, member in self._seats.values():
            status = member.trial.status
            if status == "PENDING" or (status == "PAUSED" and not bracket.is_waiting(member)):
                return member.trial
        return None

    def on_stall(self, tune_controller: TrialControl) -> None:
        if self._filling is not None:
            self._filling.closed = True
            self._halve(tune_controller, self._filling)

    def state(self) -> dict[str, int]:
        """How many brackets it has opened, and how many trials have lost in them."""
        return {"num_brackets": self._opened, "num_stopped": self._num_stopped}

    def resume(
        self, tune_controller: TrialControl, trials: Sequence[Trial], history: History
    ) -> None:
        brackets: list[_Bracket] = []
        for trial in trials:
            self.on_trial_add(tune_controller, trial)
            bracket, member = self._seats[trial.trial_id]
            if not brackets or brackets[-1] is not bracket:
                brackets.append(bracket)
            for point in self._curve(history(trial)):
                bracket.record(member, *point)
            if trial.is_finished():
                member.ended = True
                del self._seats[trial.trial_id]
        for bracket in brackets:
            self._halve(tune_controller, bracket)
