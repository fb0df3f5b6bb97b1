"""The three kinds of space that Optuna can search, behind one interface.

`suggest` asks an Optuna trial for a config. `params_of` is its inverse: the parameters that,
enqueued in a study, make `suggest` return a given config.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from localray.tune.errors import require
from localray.tune.search import space
from localray.tune.search.sample import Categorical, Domain, Float, Function, Integer
from localray.tune.search.space import Config, Path

Params = dict[str, Any]


class OptunaSpace(Protocol):
    def suggest(self, trial: Any) -> Config: ...

    def params_of(self, config: Config) -> Params: ...


def as_space(given: Any) -> OptunaSpace:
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
        config: Config = {}
        for name, value in {**trial.params, **(constants or {})}.items():
            config = space.merge(config, _nested(name, value))
        return config

    def params_of(self, config: Config) -> Params:
        return space.flatten(config)


def _nested(name: Any, value: Any) -> Any:
    for key in reversed(name.split("/") if isinstance(name, str) else [name]):
        value = {key: value}
    return value


class Declared:
    """A dict with Tune's domains or Optuna's distributions. A choice may hold further domains."""

    def __init__(self, given: Config) -> None:
        self._space = _with_domains(given)
        space.check(self._space)
        _check_searchable(self._space, ())

    def suggest(self, trial: Any) -> Config:
        return _suggest(trial, self._space, ())  # type: ignore[no-any-return]

    def params_of(self, config: Config) -> Params:
        return _params_of(config, self._space, ())


def _with_domains(given: Config) -> Config:
    """Optuna's distributions become Tune's domains, and their names "a/b" become nested."""
    converted: Config = {}
    for key, value in given.items():
        if type(value).__module__ == "optuna.distributions":
            converted = space.merge(converted, _nested(key, _Distribution(value)))
        elif type(value) is dict and not space.is_grid(value):
            converted[key] = space.merge(converted.get(key), _with_domains(value))
        else:
            converted[key] = value
    return converted


class _Distribution(Domain):
    def __init__(self, distribution: Any) -> None:
        self._given = distribution

    def suggest(self, trial: Any, name: str) -> Any:
        given, kinds = self._given, require("optuna.distributions", "OptunaSearch")
        if isinstance(given, kinds.CategoricalDistribution):
            return trial.suggest_categorical(name, given.choices)
        ask = trial.suggest_int if isinstance(given, kinds.IntDistribution) else trial.suggest_float
        return ask(name, given.low, given.high, step=given.step, log=given.log)


def _check_searchable(node: Any, prefix: Path) -> None:
    for path, domain in space.variables(node, prefix):
        if isinstance(domain, Categorical):
            for category in domain.categories:
                _check_searchable(category, path)
        elif not isinstance(domain, Float | Integer | Function | _Distribution) or (
            isinstance(domain, Float) and domain.gaussian
        ):
            raise ValueError(
                f"Optuna cannot search {space.name_of(path)!r}, which is {domain!r}. "
                "Use a choice or a bounded range there."
            )


def _is_plain(domain: Categorical) -> bool:
    """Whether Optuna can hold the categories themselves. Otherwise it chooses their index."""
    values = domain.categories
    storable = all(value is None or type(value) in (bool, int, float, str) for value in values)
    return storable and len(set(values)) == len(values)  # To Optuna, True is 1.


def _suggest(trial: Any, node: Any, prefix: Path) -> Any:
    for path, domain in list(space.variables(node)):
        if not isinstance(domain, Function):
            node = space.replace(node, path, _suggest_one(trial, domain, (*prefix, *path)))
    return node


def _suggest_one(trial: Any, domain: Any, path: Path) -> Any:
    name = space.name_of(path)
    if isinstance(domain, _Distribution):
        return domain.suggest(trial, name)
    if isinstance(domain, Categorical):
        if _is_plain(domain):
            return trial.suggest_categorical(name, domain.categories)
        index = trial.suggest_categorical(name, range(len(domain)))
        return _suggest(trial, domain.categories[index], (*path, f"[{index}]"))
    # Optuna has no steps on a logarithmic scale, so there the rounding is ours.
    log = domain.scale == "log"
    if isinstance(domain, Integer):
        q = 1 if log else domain.q
        return domain._snap(trial.suggest_int(name, domain.first, domain.last, step=q, log=log))
    step = None if log else domain.q
    return domain._snap(trial.suggest_float(name, domain.lower, domain.upper, step=step, log=log))


def _params_of(config: Any, node: Any, prefix: Path) -> Params:
    params = {}
    for path, domain in space.variables(node):
        name = space.name_of((*prefix, *path))
        try:
            value = space.get(config, path)
        except (LookupError, TypeError):
            if isinstance(config, dict) and name in config:  # Optuna's flat spelling.
                params[name] = config[name]
            continue
        if isinstance(domain, Categorical):
            index = next((i for i, c in enumerate(domain.categories) if _fits(value, c)), None)
            if index is None:
                raise ValueError(f"{value!r} is not among the choices of {name!r}.")
            params[name] = value if _is_plain(domain) else index
            params |= _params_of(value, domain.categories[index], (*prefix, *path, f"[{index}]"))
        elif not isinstance(domain, Function):
            params[name] = value
    return params


def _fits(value: Any, category: Any) -> bool:
    if isinstance(category, Categorical):
        return any(_fits(value, inner) for inner in category.categories)
    if isinstance(category, Float | Integer):
        return isinstance(value, int | float) and category.is_valid(value)
    if isinstance(category, dict) and isinstance(value, dict):
        return value.keys() == category.keys() and all(_fits(value[k], category[k]) for k in value)
    if isinstance(category, list | tuple) and isinstance(value, list | tuple):
        return len(value) == len(category) and all(map(_fits, value, category))
    return value is category or isinstance(category, Function) or (value == category) is True
