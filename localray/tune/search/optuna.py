"""Model-based search with Optuna."""

from __future__ import annotations

import json
import math
import random
import warnings
from pathlib import Path
from typing import Any

from localray.core.optional import require
from localray.training import codec
from localray.tune.objective import Objective
from localray.tune.search.basic_variant import check_points
from localray.tune.search.flat import Params
from localray.tune.search.optuna_spaces import Declared, OptunaSpace, as_space
from localray.tune.search.samplers import seed_from
from localray.tune.search.searcher import NotReadyError, Result, Searcher
from localray.tune.search.space import Config, variables

__all__ = ["OptunaSearch"]

_TRIAL_ID = "tune_trial_id"


def _optuna() -> Any:
    return require("optuna", "OptunaSearch", extra="tune")


class OptunaSearch(Searcher):
    """Suggests configs from an Optuna study, with its TPE sampler unless `sampler` is given.

    It searches the experiment's `param_space`, or else `space`: a dict of domains or Optuna
    distributions, or a function that calls `trial.suggest_*`. `metric` and `mode` may be lists.
    `points_to_evaluate` are tried first, unless `evaluated_rewards` already has their results.
    """

    _dispensable = ("sampler", "storage")
    _searched: OptunaSpace | None = None

    def __init__(
        self,
        space: Any = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        points_to_evaluate: list[Config] | None = None,
        sampler: Any = None,
        study_name: str | None = None,
        storage: Any = None,
        seed: int | None = None,
        evaluated_rewards: list[Any] | None = None,
    ) -> None:
        super().__init__(metric, mode)
        if not isinstance(sampler, _optuna().samplers.BaseSampler | None):
            raise TypeError(f"sampler must be an Optuna sampler, but got {sampler!r}.")
        if sampler is not None and seed is not None:
            warnings.warn("seed has no effect on a sampler of yours: seed that.", stacklevel=2)
        self._space = space  # As it was given, because FLAML reads it.
        self._searched = None if space is None else as_space(space)
        self._has_own_space = space is not None
        self._sampler = sampler
        self._study_name = study_name or "optuna"
        self._storage = storage
        self._seed = seed_from(seed)
        self._first_points = check_points(points_to_evaluate)
        self._objectives: list[Objective] = []
        self._ot_study: Any = None  # Scripts written for Ray reach for this name.
        self._asked = 0
        self._running: dict[str, tuple[int, Params]] = {}  # Optuna's number for each trial.
        self._in_storage: dict[str, Any] = {}  # The trials that an earlier run left there.
        # Points with known "values", as a "config" or as "params". The study hears them later,
        # because the space may not be known yet.
        self._unheard: list[dict[str, Any]] = []
        if evaluated_rewards is not None:
            if len(evaluated_rewards) != len(self._first_points):
                raise ValueError(
                    f"evaluated_rewards has {len(evaluated_rewards)} values, but "
                    f"points_to_evaluate has {len(self._first_points)} points."
                )
            for point, reward in zip(self._first_points, evaluated_rewards, strict=True):
                self.add_evaluated_point(point, reward)
            self._first_points = []

    @staticmethod
    def convert_search_space(spec: Config) -> dict[str, Any]:
        """Optuna's distribution for each domain, by flattened name. Constants are left out."""
        return Declared(spec).distributions()

    @property
    def _ot_trials(self) -> dict[str, Any]:
        """FLAML looks here for the ids of the running trials."""
        return self._running

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        if not self._has_own_space and next(variables(config), None):
            self._space, self._searched = config, Declared(config)
        self._open_study()
        return not self._has_own_space

    def _open_study(self) -> tuple[Any, OptunaSpace]:
        if self._space is None:
            raise NotReadyError.for_lack_of_space(self)
        space = self._searched = self._searched or as_space(self._space)
        if self._ot_study is None:
            self._ot_study = self._create_study()
            for point in self._first_points:
                space.params_of(point)  # To refuse a bad one now.
        while self._unheard:
            self._hear(self._unheard.pop(0), space)
        return self._ot_study, space

    def _create_study(self) -> Any:
        metrics = self._metric if isinstance(self._metric, list) else [self._metric]
        modes = self._mode if isinstance(self._mode, list) else [self._mode] * len(metrics)
        self._objectives = [
            self._new_objective(metric, mode) for metric, mode in zip(metrics, modes, strict=True)
        ]
        study = _optuna().create_study(
            storage=self._storage,
            sampler=self._sampler,
            study_name=self._study_name,
            directions=["maximize" if mode == "max" else "minimize" for mode in modes],
            load_if_exists=True,
        )
        self._in_storage = {t.user_attrs.get(_TRIAL_ID): t for t in study.get_trials(False)}
        return study

    def _hear(self, point: dict[str, Any], space: OptunaSpace) -> None:
        params = point["params"] if "params" in point else space.params_of(point["config"])
        self._ot_study.enqueue_trial(params)
        trial = self._ot_study.ask()
        space.suggest(trial)
        missing = sorted(trial.params.keys() - params.keys())
        self._tell(trial.number, None if missing else point["values"])
        if missing:
            raise ValueError(f"The evaluated point {params} has no value for {missing[0]!r}.")

    def _tell(self, number: int, values: list[float] | None) -> None:
        states = _optuna().trial.TrialState
        failed = values is None or any(map(math.isnan, values))
        state = states.FAIL if failed else states.COMPLETE
        self._ot_study.tell(number, None if failed else values, state, skip_if_finished=True)

    def suggest(self, trial_id: str) -> Config | str | None:
        study, space = self._open_study()
        if self._asked < len(self._first_points):
            study.enqueue_trial(space.params_of(self._first_points[self._asked]))
        if self._sampler is None:
            # A seed for each trial, so that a restored search does not draw its first ones again.
            seed = random.Random(f"{self._seed}/{self._asked}").getrandbits(32)
            study.sampler = _optuna().samplers.TPESampler(seed=seed)
        return self._ask(trial_id)

    def _ask(self, trial_id: str) -> Config:
        study, space = self._open_study()
        trial = study.ask()
        trial.set_user_attr(_TRIAL_ID, trial_id)
        config = space.suggest(trial)
        self._running[trial_id] = trial.number, trial.params
        self._asked += 1
        return config

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        for objective in self._objectives:
            objective.score(result)

    def on_trial_complete(
        self, trial_id: str, result: Result | None = None, error: bool = False
    ) -> None:
        if trial_id not in self._running:
            return
        number, _ = self._running.pop(trial_id)
        values = []
        for objective in self._objectives:
            score = None if error else objective.peek(result)
            if score is None:
                self._tell(number, None)
                return
            values.append(score if objective.mode == "max" else -score)
        self._tell(number, values)

    def add_evaluated_point(
        self,
        parameters: Config,
        value: float | list[float],
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        """A point that failed or was pruned has no final value to learn from."""
        values = value if isinstance(value, list | tuple) else [value]
        known = None if error or pruned else [float(number) for number in values]
        self._unheard.append({"config": parameters, "values": known})

    def get_state(self) -> dict[str, Any]:
        """The points whose results it knows."""
        heard = [] if self._ot_study is None else self._ot_study.get_trials(deepcopy=False)
        done = [{"params": t.params, "values": t.values} for t in heard if t.values is not None]
        return {"points": done + self._unheard}

    def set_state(self, state: dict[str, Any]) -> None:
        self._unheard = list(state["points"])

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_text(json.dumps(codec.encode(self.get_state())))

    def restore(self, checkpoint_path: str) -> None:
        self.set_state(codec.decode(json.loads(Path(checkpoint_path).read_text())))

    def _head_start(self) -> Any:
        # A storage of the user's remembers by itself.
        return {"seed": self._seed, **self.get_state()} if self._storage is None else None

    def _take_head_start(self, data: Any) -> None:
        self._seed = data["seed"]
        self.set_state(data)

    def _snapshot(self) -> Any:
        return None

    def _memo(self, trial_id: str) -> Any:
        return codec.encode(self._running[trial_id][1])

    def _adopt(self, trial_id: str, config: Config, memo: Any) -> bool:
        study, _ = self._open_study()
        if self._sampler is not None:
            self._sampler.reseed_rng()  # Or it would draw its first points again.
        if stored := self._in_storage.get(trial_id):
            self._running[trial_id] = stored.number, stored.params
            self._asked += 1
        else:
            study.enqueue_trial(codec.decode(memo))
            self._ask(trial_id)
        return True
