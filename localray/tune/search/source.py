"""Where the controller gets its configs from, one at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from localray.tune.checks import check_count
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

    def prepare(
        self,
        param_space: Config | None,
        num_samples: int = 1,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        """Receive the search space and the goal. Called before any config is asked for."""
        raise NotImplementedError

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


def sample_count(num_samples: int) -> int | None:
    check_count("num_samples", num_samples, at_least=-1)
    return None if num_samples == -1 else int(num_samples)


class SearchGenerator(SearchAlgorithm):
    """Asks a Searcher for `num_samples` configs, and fills in the constants of the space."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher = searcher
        self._space: Config = {}
        self._paths: list[space.Path] = []
        self._suggested = 0
        self._exhausted = False
        self._open: set[str] = set()  # Trials that the searcher believes to be running.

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
        if grids := [space.name_of(path) for path in variables if space.is_grid(variables[path])]:
            raise ValueError(
                f"{name} cannot search the grid_search() of {grids[0]!r}. "
                "Use choice() there, or the default search algorithm."
            )
        accepted = self.searcher.set_search_properties(metric, mode, self._space)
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
            self._exhausted = True
            return None
        self._suggested += 1
        self._open.add(trial_id)
        config = space.resolve(space.merge(self._space, chosen))
        varied = space.varied(config, self._paths) or space.flatten(chosen)
        return Suggestion(config, varied, self.searcher._memo(trial_id))

    def is_finished(self) -> bool:
        total = self.total_samples
        return self._exhausted or (total is not None and self._suggested >= total)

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
                self.on_trial_complete(trial_id, space.flatten(trial.last_result or {}))
        self._suggested = len(trials)
