"""Population-based training (Jaderberg et al., 2017), with truncation selection."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from localray.training.checks import check_number
from localray.training.errors import TuneError
from localray.tune.objective import read_number
from localray.tune.schedulers.base import ComparingScheduler, History, Result, TrialControl
from localray.tune.schedulers.mutation import Mutator
from localray.tune.schedulers.pbt_policy import log_replacement
from localray.tune.search import space
from localray.tune.search.samplers import seed_from
from localray.tune.search.space import Config

if TYPE_CHECKING:
    from localray.tune.trial import Trial


class _NothingToMutateError(ValueError, TuneError):
    pass


class _MissingAttributeError(ValueError, RuntimeError):
    pass


@dataclass(eq=False)
class _Member:
    trial: Trial
    score: float | None = None  # As of `time`. None until it has one under its current config.
    time: float = 0  # When it was last ranked.


class PopulationBasedTraining(ComparingScheduler):
    """Every `perturbation_interval`, replaces the worst trials with mutated copies of the best.

    A trial in the bottom `quantile_fraction` continues from the checkpoint of one in the top,
    with that one's config changed according to `hyperparam_mutations`, and then by
    `custom_explore_fn`. With `synch`, all trials wait for each other before they are ranked.
    Trials take turns when there is no room for all. They must save checkpoints.
    """

    needs_population = True
    _num_checkpoints = _num_perturbations = 0

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: Config | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: tuple[float, float] = (1.2, 0.8),
        custom_explore_fn: Callable[[Config], Config] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("perturbation_interval", perturbation_interval, above=0)
        check_number("burn_in_period", burn_in_period, at_least=0)
        check_number("quantile_fraction", quantile_fraction, at_least=0, at_most=0.5)
        check_number("resample_probability", resample_probability, at_least=0, at_most=1)
        if not hyperparam_mutations and custom_explore_fn is None:
            raise _NothingToMutateError(
                "PopulationBasedTraining needs hyperparam_mutations or custom_explore_fn, "
                "to know what it may change."
            )
        self._interval = perturbation_interval
        self._burn_in = burn_in_period
        self._fraction = quantile_fraction
        self._mutator = Mutator(
            hyperparam_mutations or {}, resample_probability, tuple(perturbation_factors)
        )
        self._custom_explore = custom_explore_fn
        self._log_config = log_config
        self._require_attrs = require_attrs
        self._synch = synch
        self._meeting = self._meeting_after(0)  # The next, if `synch`.
        self._members: dict[str, _Member] = {}  # The live trials.
        self._rng = random.Random(seed_from(None))

    def on_trial_add(self, tune_controller: TrialControl, trial: Trial) -> None:
        self._members[trial.trial_id] = _Member(trial)
        trial.config = self._mutator.complete(trial.config, self._rng)

    def on_trial_result(self, tune_controller: TrialControl, trial: Trial, result: Result) -> str:
        point = self._require(result) if self._require_attrs else self._peek(result)
        member = self._members[trial.trial_id]
        if point is None or point[0] < self._due(member):
            return self.CONTINUE
        member.time, member.score = point
        if self._synch:
            self._num_checkpoints += 1
            return self.PAUSE
        worst, best = self._extremes()
        if member in worst and self._replace(tune_controller, member, best):
            return self.NOOP
        tune_controller.save_trial(trial)  # Whatever its rank now, it may be the best later.
        self._num_checkpoints += 1
        others_wait = any(m.trial.status != "RUNNING" for m in self._members.values())
        # Without a checkpoint, a paused trial would start all over again.
        return self.PAUSE if others_wait and trial.checkpoint is not None else self.CONTINUE

    def _require(self, result: Result) -> tuple[float, float] | None:
        try:
            self._objective.score(result)
            read_number(result, self._time_attr, f"{type(self).__name__}, as its time_attr,")
        except ValueError as error:
            raise _MissingAttributeError(*error.args) from None
        return self._peek(result)

    def _due(self, member: _Member) -> float:
        return self._meeting if self._synch else max(member.time + self._interval, self._burn_in)

    def _extremes(self) -> tuple[list[_Member], list[_Member]]:
        ranked = [member for member in self._members.values() if member.score is not None]
        ranked.sort(key=lambda member: member.score or 0)
        count = min(math.ceil(len(ranked) * self._fraction), len(ranked) // 2)
        return ranked[:count], ranked[len(ranked) - count :]

    def _replace(self, control: TrialControl, member: _Member, best: list[_Member]) -> bool:
        sources = [other for other in best if other.trial.checkpoint is not None]
        if not sources:
            warnings.warn(
                "PopulationBasedTraining cannot copy its best trials, which have no checkpoint. "
                "Pass one to tune.report() at least every perturbation_interval.",
                stacklevel=1,
            )
            return False
        source = self._rng.choice(sources)
        config = self._explore(source.trial.config)
        if self._log_config:
            log_replacement(member.trial, source.trial, config)
        control.clone_trial(member.trial, source.trial, config)
        member.time, member.score = source.time, None
        self._num_perturbations += 1
        return True

    def _explore(self, config: Config) -> Config:
        config = self._mutator.mutate(space.merge(config, {}), self._rng)
        if self._custom_explore is not None:
            config = self._custom_explore(config)
            if not isinstance(config, dict):
                raise TypeError(f"custom_explore_fn must return a config, but returned {config!r}.")
        return config

    def choose_trial_to_run(self, tune_controller: TrialControl) -> Trial | None:
        if self._synch:
            self._meet_if_all_arrived(tune_controller)
        waiting = [
            member
            for member in self._members.values()
            if member.trial.status != "RUNNING" and not self._has_arrived(member)
        ]
        return min(waiting, key=lambda member: member.time).trial if waiting else None

    def _has_arrived(self, member: _Member) -> bool:
        return self._synch and member.time >= self._meeting

    def _meet_if_all_arrived(self, control: TrialControl) -> None:
        members = self._members.values()
        if not members or not all(
            self._has_arrived(member) and member.trial.status != "RUNNING" for member in members
        ):
            return
        worst, best = self._extremes()
        for member in worst:
            self._replace(control, member, best)
        self._meeting = self._meeting_after(max(member.time for member in members))

    def _meeting_after(self, time: float) -> float:
        first = max(self._interval, self._burn_in)
        return first + max(math.floor((time - first) / self._interval) + 1, 0) * self._interval

    def on_trial_complete(
        self, tune_controller: TrialControl, trial: Trial, result: Result
    ) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_error(self, tune_controller: TrialControl, trial: Trial) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TrialControl, trial: Trial) -> None:
        self._members.pop(trial.trial_id, None)

    def last_scores(self, trials: Iterable[Trial]) -> list[float]:
        """The scores by which the unfinished ones were last ranked. Higher is always better."""
        members = (self._members.get(trial.trial_id) for trial in trials)
        return [member.score for member in members if member and member.score is not None]

    def reset_stats(self) -> None:
        """Start the counts of `debug_string` again."""
        self._num_checkpoints = self._num_perturbations = 0

    def debug_string(self) -> str:
        return (
            f"PopulationBasedTraining: {self._num_checkpoints} checkpoints, "
            f"{self._num_perturbations} perturbs"
        )

    def resume(
        self, tune_controller: TrialControl, trials: Sequence[Trial], history: History
    ) -> None:
        for trial in trials:
            member = _Member(trial)
            for time, score in self._curve(history(trial)):
                if self._synch:
                    # To report at all, a trial must have been let through the meetings before.
                    self._meeting = max(self._meeting, self._meeting_after(member.time))
                if self._synch or not member.time < time < self._due(member):
                    member.time, member.score = time, score
            if not trial.is_finished():
                self._members[trial.trial_id] = member
