"""Search with the Gaussian processes of the package bayesian-optimization."""

from __future__ import annotations

import itertools
import math
import random
import statistics
import warnings
from collections import Counter, defaultdict
from typing import Any

from localray.core.optional import require
from localray.core.text import suggestion
from localray.training.checks import check_count, check_type
from localray.tune.search import flat
from localray.tune.search.flat import Params
from localray.tune.search.library import LibrarySearcher
from localray.tune.search.sample import Domain, Float, uniform
from localray.tune.search.space import Config, flatten, unflatten
from localray.tune.trainable.runners import DEFAULT_METRIC

__all__ = ["BayesOptSearch"]

_UTILITY = {"kind": "ucb", "kappa": 2.576, "xi": 0.0}
# For each kind of utility, the library's class and the one setting that it takes.
_ACQUISITIONS = {
    "ucb": ("UpperConfidenceBound", "kappa"),
    "ei": ("ExpectedImprovement", "xi"),
    "poi": ("ProbabilityOfImprovement", "xi"),
}


def _bayes_opt() -> Any:
    return require("bayes_opt", "BayesOptSearch", package="bayesian-optimization")


class BayesOptSearch(LibrarySearcher):
    """Suggests `random_search_steps` configs at random, and then from a Gaussian process.

    It searches the ranges of real numbers in `param_space`, or else `space`: a dict of such ranges
    or of (lower, upper) pairs. `points_to_evaluate` are tried first, and the results of `analysis`
    are learnt. `utility_kwargs` has the `kind` ("ucb", "ei" or "poi") and its `kappa` or `xi`.

    With `skip_duplicate` no config runs twice, judged to `repeat_float_precision` decimals, and the
    search ends once the model has proposed one more than `patience` times. `verbose` has no effect.
    """

    def __init__(
        self,
        space: Config | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[Config] | None = None,
        utility_kwargs: dict[str, Any] | None = None,
        random_state: int = 42,
        random_search_steps: int = 10,
        verbose: int = 0,
        patience: int = 5,
        skip_duplicate: bool = True,
        analysis: Any = None,
        repeat_float_precision: int = 5,
    ) -> None:
        _bayes_opt()
        check_count("random_search_steps", random_search_steps, at_least=0)
        check_count("patience", patience, at_least=1)
        check_count("repeat_float_precision", repeat_float_precision, at_least=0)
        self._utility = _checked_utility(utility_kwargs or {})
        self.random_search_trials = random_search_steps
        self.repeat_float_precision = repeat_float_precision
        self._patience = patience
        self._skip_duplicate = skip_duplicate
        self._stuck_at: int | None = None  # The length of the log when it last had to wait.
        own_space = _with_domains(space) if space else None
        super().__init__(own_space, metric, mode, points_to_evaluate, random_state)
        if analysis is not None:
            self.register_analysis(analysis)
            # What it has learnt is stored in place of the analysis.
            args, kwargs = self._arguments
            self._arguments = args, {key: kwargs[key] for key in kwargs if key != "analysis"}

    @staticmethod
    def convert_search_space(spec: Config, join: bool = False) -> dict[str, Any]:
        """The (lower, upper) of each range, by flattened name. `join` keeps the constants too."""
        _check_domains(spec)
        bounds = {name: (domain.lower, domain.upper) for name, domain in flat.dimensions(spec)}
        return {**flatten(spec), **bounds} if join else bounds

    def register_analysis(self, analysis: Any) -> None:
        """Learn from the finished trials of an ExperimentAnalysis."""
        self.add_evaluated_trials(
            analysis, self._metric or analysis.default_metric or DEFAULT_METRIC
        )

    @property
    def optimizer(self) -> Any:
        """A `BayesianOptimization` that knows the results so far. It maximizes."""
        return None if self._space is None else self._optimizer(self._seed % 2**32)

    def _check_space(self, given: Any) -> None:
        _check_domains(given)

    def _bounds(self) -> dict[str, tuple[float, float]]:
        return {name: (domain.lower, domain.upper) for name, domain in self._dimensions().items()}

    def _targets(self) -> dict[tuple[float, ...], float]:
        """The library takes each point once, and only with a finite result."""
        names, losses = self._bounds().keys(), defaultdict(list)
        for params, loss in self._finished():
            if math.isfinite(loss) and names <= params.keys():
                losses[tuple(params[name] for name in names)].append(loss)
        return {point: -statistics.fmean(values) for point, values in losses.items()}

    def _optimizer(self, seed: int) -> Any:
        library, bounds, options = _bayes_opt(), self._bounds(), {}
        if not _is_first_version():
            name, setting = _ACQUISITIONS[self._utility["kind"]]
            acquisition = getattr(library.acquisition, name)
            options["acquisition_function"] = acquisition(self._utility[setting])
        optimizer = library.BayesianOptimization(
            None, bounds, random_state=seed, verbose=0, **options
        )
        for point, target in self._targets().items():
            optimizer.register(dict(zip(bounds, point, strict=True)), target)
        return optimizer

    def _most_promising(self, seed: int) -> Params:
        utility = [_bayes_opt().UtilityFunction(**self._utility)] if _is_first_version() else []
        return {name: float(x) for name, x in self._optimizer(seed).suggest(*utility).items()}

    def _propose(self, seed: int, given: Params | None) -> Params | str | None:
        started = [entry["params"] for entry in self._log if "params" in entry]
        if given is not None or len(started) < self.random_search_trials or not self._targets():
            rng = random.Random(seed)
            drawn = {name: rng.uniform(*bounds) for name, bounds in self._bounds().items()}
            return {**drawn, **(given or {})}
        if not self._skip_duplicate:
            return self._most_promising(seed)
        if self._stuck_at == len(self._log):
            return None
        counts = Counter(map(self._rounded, started))
        for attempt in itertools.count():
            params = self._most_promising(seed + attempt)
            point = self._rounded(params)
            if point not in counts:
                return params
            if point in map(self._rounded, self._running.values()):
                self._stuck_at = len(self._log)  # Only a result can change the model's mind.
                return None
            counts[point] += 1
            if counts[point] > self._patience:
                break
        return self.FINISHED

    def _rounded(self, params: Params) -> frozenset[tuple[str, float]]:
        digits = self.repeat_float_precision
        return frozenset((name, round(value, digits)) for name, value in params.items())


def _is_first_version() -> bool:
    """Version 1 has another interface than the later ones, and Nevergrad insists on it."""
    return hasattr(_bayes_opt(), "UtilityFunction")


def _checked_utility(given: dict[str, Any]) -> dict[str, Any]:
    for name in given.keys() - _UTILITY.keys():
        raise ValueError(f"utility_kwargs has no setting {name!r}. {suggestion(name, _UTILITY)}")
    utility = {**_UTILITY, **given}
    if utility["kind"] not in _ACQUISITIONS:
        raise ValueError(f"kind must be 'ucb', 'ei' or 'poi', but got {utility['kind']!r}.")
    return utility


def _with_domains(given: Config) -> Config:
    check_type("space", given, dict)
    return unflatten(
        {
            name: uniform(*value) if isinstance(value, list | tuple) and len(value) == 2 else value
            for name, value in flatten(given).items()
        }
    )


def _check_domains(given: Config) -> None:
    def can_search(domain: Domain) -> bool:
        return isinstance(domain, Float) and flat.is_bounded_or_choice(domain)

    remedy = "It needs ranges of real numbers. OptunaSearch also takes integers and choices."
    flat.check(given, "BayesOpt", can_search, remedy)
    for name, domain in flat.dimensions(given):
        if domain.scale == "log":
            warnings.warn(
                f"BayesOpt searches {name!r} on a linear scale. For a logarithmic one, search the "
                "exponent.",
                stacklevel=1,
            )
