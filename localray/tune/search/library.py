"""What the searchers that wrap HyperOpt, bayesian-optimization and Nevergrad have in common."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

from localray.training import codec
from localray.training.checks import check_metric
from localray.tune.objective import Objective
from localray.tune.search import flat, space
from localray.tune.search.basic_variant import check_points
from localray.tune.search.flat import Params
from localray.tune.search.sample import Categorical
from localray.tune.search.samplers import seed_from
from localray.tune.search.searcher import NotReadyError, Result, Searcher
from localray.tune.search.space import Config


class LibrarySearcher(Searcher):
    """Keeps a log of the points that were started and of their outcomes, for a library to go by.

    The log and a seed are all of its state. So nothing of the library's is stored, and a search
    that is restored, even with another version of the library, goes on where it was.

    A subclass defines `_check_space` and `_propose`. If it takes spaces in its library's own terms,
    it also defines `_is_native`, and `_config_of` and `_params_of` for those.
    """

    def __init__(
        self,
        own_space: Any,
        metric: str | None,
        mode: str | None,
        points_to_evaluate: list[Config] | None,
        seed: Any,
    ) -> None:
        check_metric(metric)
        super().__init__(metric, mode)
        self._space: Any = None
        self._has_own_space = own_space is not None and own_space != {}
        self._first_points = check_points(points_to_evaluate)
        self._seed = seed_from(seed)
        self._objective: Objective | None = None
        # A start is {"id", "params", "given"}, and an end is {"id", "value"}. Points that were
        # evaluated elsewhere have no id, and their end follows their start at once.
        self._log: list[dict[str, Any]] = []
        self._running: dict[str, Params] = {}
        self._suggested = 0
        self._unheard: list[tuple[Config, float]] = []  # They wait until the space is known.
        if self._has_own_space:
            self._set_space(own_space)

    # What a subclass defines

    def _check_space(self, given: Any) -> None:
        """Refuse a space that the library cannot search."""
        raise NotImplementedError

    def _propose(self, seed: int, given: Params | None) -> Params | str | None:
        """The library's next point, or `given` made whole. Else None or FINISHED, as `suggest`."""
        raise NotImplementedError

    def _is_native(self) -> bool:
        return False

    def _config_of(self, params: Params) -> Config:
        def choose(name: str, domain: Any) -> Any:
            return domain.upper if flat.has_one_value(domain) else params[name]

        return space.merge(flat.build(self._space, choose), {})  # type: ignore[no-any-return]

    def _params_of(self, config: Config) -> Params:
        domains, params = self._dimensions(), flat.params_of(config, self._space)
        params = {name: value for name, value in params.items() if name in domains}
        for name, value in params.items():
            if not isinstance(domains[name], Categorical) and not domains[name].is_valid(value):
                raise ValueError(f"{value!r} is outside {name!r}, which is {domains[name]!r}.")
        return params

    # What a subclass may use

    def _dimensions(self) -> dict[str, Any]:
        return {n: d for n, d in flat.dimensions(self._space) if not flat.has_one_value(d)}

    def _loss(self, value: float) -> float:
        """The lower, the better."""
        return -value if self._mode == "max" else value

    def _finished(self) -> Iterator[tuple[Params, float]]:
        """Each point that has given a result, with its loss."""
        started = {}
        for entry in self._log:
            if "params" in entry:
                started[entry["id"]] = entry["params"]
            elif entry["value"] is not None:
                yield started[entry["id"]], self._loss(entry["value"])

    # The searcher

    def _set_space(self, given: Any) -> None:
        self._check_space(given)
        self._space = given

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        if not self._has_own_space and (varying := flat.varying(config)):
            self._set_space(varying)
        for trial_id in list(self._running):  # They belong to an earlier experiment.
            self.on_trial_complete(trial_id, error=True)
        self._get_ready()
        for point in self._first_points:
            self._params_of(point)  # To refuse a bad one now.
        return not self._has_own_space

    def _get_ready(self) -> Objective:
        if self._space is None:
            raise NotReadyError.for_lack_of_space(self)
        if self._objective is None:
            self._objective = self._new_objective(self._metric, self._mode)
        while self._unheard:
            self._hear(*self._unheard.pop(0))
        return self._objective

    def _hear(self, config: Config, value: float) -> None:
        params = self._params_of(config)
        whole = self._propose(0, params)
        assert isinstance(whole, dict)
        if missing := sorted(self._needed(whole) - params.keys()):
            raise ValueError(f"The evaluated point {config} has no value for {missing[0]!r}.")
        self._log += [{"id": None, "params": whole, "given": True}, {"id": None, "value": value}]

    def _needed(self, params: Params) -> set[str]:
        """The names that count in this point. Those within categories not chosen do not."""
        if self._is_native():
            return set(params)
        return set(self._params_of(self._config_of(params)))

    def suggest(self, trial_id: str) -> Config | str | None:
        self._get_ready()
        given = None
        if self._suggested < len(self._first_points):
            given = self._params_of(self._first_points[self._suggested])
        # A seed for each trial, so that a restored search does not draw its first ones again.
        seed = random.Random(f"{self._seed}/{self._suggested}").getrandbits(31)
        params = self._propose(seed, given)
        if not isinstance(params, dict):
            return params
        self._start(trial_id, params)
        return self._config_of(params)

    def _start(self, trial_id: str, params: Params) -> None:
        is_given = self._suggested < len(self._first_points)
        self._log.append({"id": trial_id, "params": params, "given": is_given})
        self._running[trial_id] = params
        self._suggested += 1

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        self._get_ready().score(result)

    def on_trial_complete(
        self, trial_id: str, result: Result | None = None, error: bool = False
    ) -> None:
        if self._running.pop(trial_id, None) is None:
            return
        score = None if error or not result else self._get_ready().score(result)
        self._log.append({"id": trial_id, "value": None if score is None else self._loss(-score)})

    def add_evaluated_point(
        self,
        parameters: Config,
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        """A point that failed or was pruned has no final value to learn from."""
        if not error and not pruned and value == value:
            self._unheard.append((parameters, float(value)))

    # Saving and restoring

    def get_state(self) -> dict[str, Any]:
        """The space, the goal, the seed and the points so far."""
        return {
            "space": self._space,
            "metric": self._metric,
            "mode": self._mode,
            "seed": self._seed,
            "first_points": list(self._first_points),
            "log": list(self._log),
            "running": dict(self._running),
            "suggested": self._suggested,
            "unheard": list(self._unheard),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Go on from `get_state`. A space, metric or mode that this searcher has is kept."""
        if self._space is None and state["space"] is not None:
            self._set_space(state["space"])
        self._metric, self._mode = self._metric or state["metric"], self._mode or state["mode"]
        self._seed, self._suggested = state["seed"], state["suggested"]
        self._first_points, self._unheard = list(state["first_points"]), list(state["unheard"])
        self._log, self._running = list(state["log"]), dict(state["running"])

    def _head_start(self) -> Any:
        return {**self.get_state(), "space": None if self._has_own_space else self._space}

    def _take_head_start(self, data: Any) -> None:
        self.set_state(data)

    def _snapshot(self) -> Any:
        return None

    def _memo(self, trial_id: str) -> Any:
        return codec.encode(self._running[trial_id])

    def _adopt(self, trial_id: str, config: Config, memo: Any) -> bool:
        self._start(trial_id, codec.decode(memo))
        return True
