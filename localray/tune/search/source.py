"""Where the controller gets its configs from, one at a time."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from localray.core import hints
from localray.training.checks import check_count, check_type
from localray.tune.saving import Rebuildable
from localray.tune.search import space
from localray.tune.search.searcher import Result, Searcher
from localray.tune.search.space import Config

if TYPE_CHECKING:
    from localray.tune.trial import Trial


@dataclass(frozen=True)
class Suggestion:
    config: Config
    varied: dict[str, Any]  # The values that the search chose, by flattened name.
    memo: Any  # JSON that is stored with the trial, and handed back to `resume`.


class SearchAlgorithm(Rebuildable):
    """A sequence of configs. The time to make one does not grow with the number of trials."""

    total_samples: int | None = 0  # None if the search never ends.
    max_concurrent: int | None = None
    experiments: Sequence[Any] = ()  # Those given to `add_configurations`.
    _spec: Mapping[str, Any] = MappingProxyType({})
    _was_ended = False

    @property
    def metric(self) -> Any:
        """The metric that it goes by, if any."""
        return None

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config | None, **spec: Any
    ) -> bool:
        """Hear the experiment's `stop`, `num_samples` and `time_budget_s`, ahead of `prepare`."""
        self._spec = spec
        return True

    def prepare(
        self,
        param_space: Config | None,
        num_samples: int = 1,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        """Receive the search space and the goal. Called before any config is asked for."""
        raise NotImplementedError(
            f"{type(self).__name__} must define prepare() and next_config(), because an experiment "
            "does not call next_trial(). To work on Ray too, subclass Searcher instead."
        )

    def next_config(self, trial_id: str) -> Suggestion | None:
        """The next config, or None if the search must wait for results or has finished."""
        raise NotImplementedError

    def is_finished(self) -> bool:
        """Whether no config is left."""
        raise NotImplementedError

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        """Called with each result of a trial that is still running."""

    def on_trial_complete(
        self, trial_id: str, result: Result | None = None, error: bool = False
    ) -> None:
        """Called when a trial has ended, with its last result."""

    def get_state(self) -> Any:
        """The state that `resume` cannot rebuild from the stored trials, as JSON."""
        return None

    def resume(self, trials: Sequence[Trial], state: Any = None) -> None:
        """After `prepare`, continue from these trials, which are in order of creation."""
        raise NotImplementedError

    # For driving it by hand

    def add_configurations(self, experiments: Any) -> None:
        """Search the space of an Experiment, of a list of them, or of a dict of specs by name."""
        from localray.tune.experiment import Experiment

        if isinstance(experiments, dict):
            experiments = [Experiment.from_json(name, spec) for name, spec in experiments.items()]
        for experiment in experiments if isinstance(experiments, list | tuple) else [experiments]:
            check_type("An experiment", experiment, Experiment)
            self._add_experiment(experiment)
            self.experiments = [*self.experiments, experiment]

    def _add_experiment(self, experiment: Any) -> None:
        if self.experiments:
            raise ValueError(f"{type(self).__name__} searches exactly one Experiment.")
        self.prepare(experiment.config, experiment.num_samples)

    def next_trial(self) -> Trial | None:
        """The next trial of the added experiments, or None if it must wait or has finished."""
        trial_id = os.urandom(4).hex()
        if not self.experiments or (suggestion := self.next_config(trial_id)) is None:
            return None
        experiment, index = self._last_place()
        trial: Trial = experiment.new_trial(trial_id, index, suggestion.config, suggestion.varied)
        trial.search_memo = suggestion.memo
        return trial

    def _last_place(self) -> tuple[Any, int]:
        """The experiment of the latest config, and that config's position in the search."""
        raise NotImplementedError

    def set_finished(self) -> None:
        """End the search early."""
        self._was_ended = True


def sample_count(num_samples: int) -> int | None:
    check_count("num_samples", num_samples, at_least=-1)
    return None if num_samples == -1 else int(num_samples)


def tell_properties(
    searcher: Searcher, metric: Any, mode: Any, config: Config, spec: Mapping[str, Any]
) -> bool:
    """Call `set_search_properties`, which a subclass may have defined without `**spec`."""
    try:
        hints.signature(searcher.set_search_properties).bind(metric, mode, config, **spec)
    except TypeError:
        spec = {}
    return searcher.set_search_properties(metric, mode, config, **spec)


class SearchGenerator(SearchAlgorithm):
    """Asks a Searcher for `num_samples` configs, and fills in the constants of the space."""

    def __init__(self, searcher: Searcher) -> None:
        check_type("searcher", searcher, Searcher)
        self.searcher = searcher
        self._space: Config = {}
        self._paths: list[space.Path] = []
        self._suggested = 0
        self._open: set[str] = set()  # Trials that the searcher believes to be running.

    @property
    def metric(self) -> Any:
        return self.searcher.metric

    def _last_place(self) -> tuple[Any, int]:
        return self.experiments[0], self._suggested - 1

    def prepare(
        self,
        param_space: Config | None,
        num_samples: int = 1,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        self._space = {} if param_space is None else param_space
        space.check(self._space)
        self.total_samples = sample_count(num_samples)
        name = type(self.searcher).__name__
        variables = dict(space.variables(self._space))
        self._paths = list(variables)
        grids = [space.name_of(path) for path in variables if space.is_grid(variables[path])]
        if grids and not self.searcher._walks_grids:
            raise ValueError(
                f"{name} cannot search the grid_search() of {grids[0]!r}. "
                "Use choice() there, or the default search algorithm."
            )
        accepted = tell_properties(self.searcher, metric, mode, self._space, self._spec)
        if not accepted and not all(domain.is_function() for domain in variables.values()):
            raise ValueError(
                f"{name} has a search space of its own, but param_space has domains too: "
                f"{', '.join(map(space.name_of, variables))}. Define the space in one place."
            )

    def next_config(self, trial_id: str) -> Suggestion | None:
        if self.is_finished():
            return None
        chosen = self.searcher.suggest(trial_id)
        if chosen is None:
            return None
        if not isinstance(chosen, dict):
            if chosen != Searcher.FINISHED:
                raise TypeError(
                    f"{type(self.searcher).__name__}.suggest() must return a dict, None or "
                    f"Searcher.FINISHED, but returned {chosen!r}."
                )
            self.set_finished()
            return None
        self._suggested += 1
        self._open.add(trial_id)
        config = space.resolve(space.merge(self._space, chosen))
        varied = space.varied(config, self._paths) or space.flatten(chosen)
        return Suggestion(config, varied, self.searcher._memo(trial_id))

    def is_finished(self) -> bool:
        total = self.total_samples
        return self._was_ended or (total is not None and self._suggested >= total)

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        if trial_id in self._open:
            self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: Result | None = None, error: bool = False
    ) -> None:
        if trial_id in self._open:
            self._open.remove(trial_id)
            self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def get_state(self) -> Any:
        snapshot = self.searcher._snapshot()
        if snapshot is None:
            return None
        return {"searcher": snapshot, "suggested": self._suggested, "open": sorted(self._open)}

    def resume(self, trials: Sequence[Trial], state: Any = None) -> None:
        known = 0
        if state is not None:
            self.searcher._load_snapshot(state["searcher"])
            known, self._open = state["suggested"], set(state["open"])
        for position, trial in enumerate(trials):
            trial_id = trial.trial_id
            if position >= known and self.searcher._adopt(
                trial_id, trial.config, trial.search_memo
            ):
                self._open.add(trial_id)
            if trial.status == "ERROR":
                self.on_trial_complete(trial_id, error=True)
            elif trial.status == "TERMINATED":
                is_silent = not trial.has_reported_at_least_once
                self.on_trial_complete(
                    trial_id, None if is_silent else space.flatten(trial.last_result)
                )
        self._suggested = len(trials)
