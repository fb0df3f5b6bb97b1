"""Search with one of Nevergrad's optimizers."""

from __future__ import annotations

import threading
import warnings
from concurrent.futures import Future
from typing import Any

from localray.core.optional import require
from localray.training import codec
from localray.tune.search import flat
from localray.tune.search.flat import Params
from localray.tune.search.library import LibrarySearcher
from localray.tune.search.sample import Categorical, Domain, Float, Function, Integer
from localray.tune.search.space import Config, flatten, name_of, unflatten, variables

__all__ = ["NevergradSearch"]

_WORST = 1e20  # The loss of a trial that failed. Nevergrad warns of much larger ones.


def _nevergrad() -> Any:
    return require("nevergrad", "NevergradSearch")


class NevergradSearch(LibrarySearcher):
    """Suggests configs from a Nevergrad optimizer, such as `ng.optimizers.OnePlusOne`.

    `optimizer` is made with `optimizer_kwargs`, to search the experiment's `param_space`, or else
    `space`: a dict of Tune's domains, an `ng.p.Dict`, or an `ng.p.Instrumentation` of keywords. An
    optimizer that is made already brings its own space; if that is an array, `space` lists the
    names of its elements. `points_to_evaluate` are tried first.
    """

    def __init__(
        self,
        optimizer: Any = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[Config] | None = None,
    ) -> None:
        library = _nevergrad()
        base = library.optimizers.base
        self._kind, self._options = optimizer, optimizer_kwargs or {}
        self._is_made = isinstance(optimizer, base.Optimizer)
        self._names = None
        if self._is_made:
            _check_made(optimizer, optimizer_kwargs, space)
            self._names, space = space, optimizer.parametrization
        elif not isinstance(optimizer, base.ConfiguredOptimizer) and not (
            isinstance(optimizer, type) and issubclass(optimizer, base.Optimizer)
        ):
            raise ValueError(
                "NevergradSearch needs an optimizer, such as nevergrad.optimizers.OnePlusOne, but "
                f"got {optimizer!r}."
            )
        if not isinstance(points_to_evaluate, list | tuple | None):
            raise ValueError(
                f"points_to_evaluate must be a list of dicts, but got {points_to_evaluate!r}."
            )
        self._forget()
        # Nevergrad's users seed the parametrization.
        seed = getattr(space, "random_state", None)
        super().__init__(space, metric, mode, points_to_evaluate, seed)

    @staticmethod
    def convert_search_space(spec: Config) -> Any:
        """An `ng.p.Dict` of the domains by flattened name. Nevergrad knows no step `q`."""
        _check_domains(spec)
        found = [(path, d) for path, d in variables(spec) if not isinstance(d, Function)]
        return _nevergrad().p.Dict(**{name_of(path): _parameter(d) for path, d in found})

    def _forget(self) -> None:
        """Start again with an optimizer that has yet to hear the log."""
        self._optimizer: Any = None
        self._heard = 0
        self._candidates: dict[str | None, Any] = {}
        self._proposed: Any = None  # The candidate of the log's next start, if it is known.

    def _set_space(self, given: Any) -> None:
        super()._set_space(given)
        self._forget()

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._forget()

    def _check_space(self, given: Any) -> None:
        kinds = _nevergrad().p
        if isinstance(given, dict):
            _check_domains(given)
        elif isinstance(given, kinds.Instrumentation):
            if given.args:
                raise ValueError("An Instrumentation must have only keywords, to name its values.")
        elif not isinstance(given, kinds.Dict) and self._names is None:
            raise ValueError(
                "NevergradSearch's space must be a dict of domains, an ng.p.Dict or an "
                f"ng.p.Instrumentation, but got {given!r}. For an array, pass an optimizer that "
                "is made already, and the names of the elements as `space`."
            )

    def _is_native(self) -> bool:
        return not isinstance(self._space, dict)

    @property
    def _nevergrad_opt(self) -> Any:
        """The optimizer, up to date. Scripts written for Ray reach for this name."""
        if self._optimizer is None:
            self._optimizer = self._new_optimizer()
        for entry in self._log[self._heard :]:
            self._reseed()
            self._heard += 1
            if "params" in entry:
                self._candidates[entry["id"]] = self._candidate_for(entry)
            elif (candidate := self._candidates.pop(entry["id"])) is not None:
                loss = _WORST if entry["value"] is None else self._loss(entry["value"])
                try:
                    self._optimizer.tell(candidate, min(loss, _WORST))
                except _nevergrad().errors.TellNotAskedNotSupportedError:
                    pass  # This optimizer learns only from the points that it has chosen.
        return self._optimizer

    def _reseed(self) -> None:
        """Seed each step by its place in the log, so that a restored optimizer repeats it."""
        self._optimizer.parametrization.random_state.seed([self._seed % 2**32, self._heard])

    def _new_optimizer(self) -> Any:
        if self._is_native():
            parametrization = self._space if self._is_made else self._space.copy()
        else:
            parameters = {name: _parameter(_by_index(d)) for name, d in self._dimensions().items()}
            parametrization = _nevergrad().p.Dict(**parameters)
        parametrization.random_state.seed(self._seed % 2**32)
        return self._kind if self._is_made else self._kind(parametrization, **self._options)

    def _candidate_for(self, start: dict[str, Any]) -> Any:
        """Optimizers keep notes in their candidates, so one that is restored is asked again."""
        candidate, self._proposed = self._proposed, None
        if candidate is not None:
            return candidate
        if not start["given"] and not self._must_wait():
            candidate = _ask(self._optimizer)
            if codec.encode(self._params_in(candidate)) == codec.encode(start["params"]):
                return candidate
        try:
            return self._optimizer.parametrization.spawn_child(self._value_of(start["params"]))
        except ValueError:  # The point belongs to another space, or has a copy of an object.
            return None

    def _must_wait(self) -> bool:
        """An optimizer that works in sequence would hang if it were asked ahead of an outcome."""
        optimizer = self._optimizer
        # One that delegates picks its delegates by `num_workers`.
        may_delegate = any(hasattr(optimizer, name) for name in ("optim", "optims", "optimizers"))
        is_limited = optimizer.no_parallelization or may_delegate
        return is_limited and len(self._candidates) >= optimizer.num_workers

    def _propose(self, seed: int, given: Params | None) -> Params | None:
        optimizer = self._nevergrad_opt
        if given is not None:
            params = {**self._params_in(optimizer.parametrization), **given}
            optimizer.parametrization.spawn_child(self._value_of(params))  # It checks the values.
            return params
        if self._must_wait():
            return None
        self._reseed()
        self._proposed = _ask(optimizer)
        return self._params_in(self._proposed)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        super().on_trial_complete(trial_id, result, error)
        if self._optimizer is not None:
            _ = self._nevergrad_opt  # A user who holds the optimizer expects it to have heard.

    def _params_in(self, candidate: Any) -> Params:
        if self._names is not None:
            return dict(zip(self._names, candidate.value.tolist(), strict=True))
        return dict(candidate.kwargs if self._has_keywords else candidate.value)

    def _value_of(self, params: Params) -> Any:
        if self._names is not None:
            import numpy

            return numpy.array([params[name] for name in self._names], dtype=float)
        return ((), params) if self._has_keywords else params

    @property
    def _has_keywords(self) -> bool:
        return isinstance(self._space, _nevergrad().p.Instrumentation)

    def _config_of(self, params: Params) -> Config:
        return unflatten(params) if self._is_native() else super()._config_of(params)

    def _params_of(self, config: Config) -> Params:
        if not self._is_native():
            return super()._params_of(config)
        values = {**flatten(config), **config}
        return {name: values[name] for name in self._params_in(self._space) if name in values}


def _ask(optimizer: Any) -> Any:
    """Ask from a daemon thread, so that any thread that the optimizer starts is a daemon too.

    Those that wrap SciPy start one that waits for results, and would keep the program from exiting.
    """
    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(optimizer.ask())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer.result()


def _check_made(optimizer: Any, options: Any, names: Any) -> None:
    if options:
        raise ValueError("optimizer_kwargs have no use for an optimizer that is made already.")
    is_array = isinstance(optimizer.parametrization, _nevergrad().p.Array)
    if not is_array and names is not None:
        raise ValueError("This optimizer has a space of its own, so `space` must be None.")
    if is_array and (not isinstance(names, list) or len(names) != optimizer.dimension):
        raise ValueError(
            f"This optimizer searches an array, so `space` must be a list of {optimizer.dimension} "
            f"names, but got {names!r}."
        )


def _check_domains(given: Config) -> None:
    remedy = "Use a choice or a bounded range there."
    flat.check(given, "Nevergrad", flat.is_bounded_or_choice, remedy)


def _by_index(domain: Domain) -> Domain:
    return Categorical(range(len(domain))) if isinstance(domain, Categorical) else domain


def _parameter(domain: Domain) -> Any:
    kinds = _nevergrad().p
    if isinstance(domain, Categorical):
        return kinds.Choice(domain.categories)
    assert isinstance(domain, Float | Integer)
    if flat.has_one_value(domain):
        return domain._snap(domain.upper)
    lower, upper = domain.lower, domain.upper
    if isinstance(domain, Integer):
        lower, upper = domain.first, domain.last
    with warnings.catch_warnings():
        # Nevergrad warns of narrow logarithmic ranges, and advises what Tune's users cannot set.
        warnings.simplefilter("ignore", _nevergrad().errors.NevergradRuntimeWarning)
        parameter = (kinds.Log if domain.scale == "log" else kinds.Scalar)(lower=lower, upper=upper)
    return parameter.set_integer_casting() if isinstance(domain, Integer) else parameter
