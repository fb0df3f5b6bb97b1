"""The three kinds of space that Optuna can search, behind one interface.

`suggest` asks an Optuna trial for a config. `params_of` is its inverse: the parameters that,
enqueued in a study, make `suggest` return a given config.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from localray.core.optional import require
from localray.tune.search import flat, space
from localray.tune.search.flat import Params
from localray.tune.search.sample import Categorical, Domain, Integer
from localray.tune.search.space import Config


class OptunaSpace(Protocol):
    def suggest(self, trial: Any) -> Config: ...

    def params_of(self, config: Config) -> Params: ...


def as_space(given: Any) -> OptunaSpace:
    if isinstance(given, Declared | DefinedByRun):  # Stored pickles may have these.
        return given
    if callable(given):
        return DefinedByRun(given)
    if isinstance(given, dict):
        return Declared(given)
    raise TypeError(f"OptunaSearch's space must be a dict or a function, but got {given!r}.")


class DefinedByRun:
    """A function that calls `trial.suggest_*`, and may return constants."""

    def __init__(self, function: Callable[[Any], Config | None]) -> None:
        self._function = function

    def suggest(self, trial: Any) -> Config:
        constants = self._function(trial)
        if constants is not None and not isinstance(constants, dict):
            raise TypeError(
                "OptunaSearch's space function must return None or a dict of constants, "
                f"but returned {constants!r}. It defines the space; it does not train."
            )
        return space.unflatten({**trial.params, **(constants or {})})

    def params_of(self, config: Config) -> Params:
        return space.flatten(config)


class Declared:
    """A dict with Tune's domains or Optuna's distributions. A choice may hold further domains."""

    def __init__(self, given: Config) -> None:
        self._space = _with_domains(given)
        flat.check(self._space, "Optuna", _can_search, "Use a choice or a bounded range there.")

    def suggest(self, trial: Any) -> Config:
        return flat.build(self._space, partial(_suggest, trial))  # type: ignore[no-any-return]

    def params_of(self, config: Config) -> Params:
        params = flat.params_of(config, self._space)
        for name, domain in flat.dimensions(self._space):
            if name in params and isinstance(domain, Categorical) and _is_plain(domain):
                params[name] = domain.categories[params[name]]
        return params

    def distributions(self) -> dict[str, Any]:
        """Optuna's distribution for each outermost domain, by flattened name."""
        return {
            space.name_of(path): _distribution(domain)
            for path, domain in space.variables(self._space)
            if not domain.is_function()
        }


def _with_domains(given: Config) -> Config:
    """Optuna's distributions become Tune's domains, and their names "a/b" become nested."""
    converted: Config = {}
    for key, value in given.items():
        if type(value).__module__ == "optuna.distributions":
            converted = space.merge(converted, space.nested(key, _Distribution(value)))
        elif type(value) is dict and not space.is_grid(value):
            converted[key] = space.merge(converted.get(key), _with_domains(value))
        else:
            converted[key] = value
    return converted


class _Distribution(Domain):
    def __init__(self, distribution: Any) -> None:
        self._given = distribution

    def suggest(self, trial: Any, name: str) -> Any:
        given, kinds = self._given, require("optuna.distributions", "OptunaSearch", extra="tune")
        if isinstance(given, kinds.CategoricalDistribution):
            return trial.suggest_categorical(name, given.choices)
        ask = trial.suggest_int if isinstance(given, kinds.IntDistribution) else trial.suggest_float
        return ask(name, given.low, given.high, step=given.step, log=given.log)


def _can_search(domain: Domain) -> bool:
    return isinstance(domain, _Distribution) or flat.is_bounded_or_choice(domain)


def _is_plain(domain: Categorical) -> bool:
    """Whether Optuna can hold the categories themselves. Otherwise it chooses their index."""
    values = domain.categories
    storable = all(value is None or type(value) in (bool, int, float, str) for value in values)
    return storable and len(set(values)) == len(values)  # To Optuna, True is 1.


def _suggest(trial: Any, name: str, domain: Any) -> Any:
    if isinstance(domain, _Distribution):
        return domain.suggest(trial, name)
    if not isinstance(domain, Categorical):
        return _Distribution(_distribution(domain)).suggest(trial, name)
    if _is_plain(domain):
        return domain.categories.index(trial.suggest_categorical(name, domain.categories))
    return trial.suggest_categorical(name, range(len(domain)))


def _distribution(domain: Any) -> Any:
    """Optuna has no steps on a logarithmic scale, so there the rounding is left to the caller."""
    kinds = require("optuna.distributions", "OptunaSearch", extra="tune")
    if isinstance(domain, _Distribution):
        return domain._given
    if isinstance(domain, Categorical):
        return kinds.CategoricalDistribution(domain.categories)
    log = domain.scale == "log"
    if isinstance(domain, Integer):
        return kinds.IntDistribution(domain.first, domain.last, log, 1 if log else domain.q)
    return kinds.FloatDistribution(domain.lower, domain.upper, log, None if log else domain.q)
