"""The "explore" half of population-based training."""

from __future__ import annotations

import numbers
import random
from collections.abc import Callable
from typing import Any

from localray.tune.search import space
from localray.tune.search.sample import Categorical, Domain, Function
from localray.tune.search.space import Config, Path


class _BadMutationError(TypeError, ValueError):
    pass


class Mutator:
    """Changes the parameters named in `mutations`, each to a nearby value or a fresh one."""

    def __init__(
        self, mutations: Config, resample_probability: float, factors: tuple[float, ...]
    ) -> None:
        self._domains = dict(_domains(mutations, ()))
        self._resample_probability = resample_probability
        self._factors = factors

    def complete(self, config: Config, rng: random.Random) -> Config:
        """`config`, with a value drawn for each mutable parameter that it lacks."""
        for path, domain in self._domains.items():
            try:
                space.get(config, path)
            except KeyError:
                drawn = _draw(domain, rng)
                for key in reversed(path):
                    drawn = {key: drawn}
                config = space.merge(config, drawn)
        return config

    def mutate(self, config: Config, rng: random.Random) -> Config:
        for path, domain in self._domains.items():
            nearby = None
            if rng.random() >= self._resample_probability:
                nearby = self._nearby(domain, space.get(config, path), rng)
            config = space.replace(config, path, nearby[0] if nearby else _draw(domain, rng))
        return config

    def _nearby(self, domain: Domain, value: Any, rng: random.Random) -> tuple[Any] | None:
        """None if the value has no neighbours."""
        if isinstance(domain, Categorical):
            if value not in domain.categories:
                return None
            index = domain.categories.index(value) + rng.choice((-1, 1))
            return (domain.categories[min(max(index, 0), len(domain) - 1)],)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return None
        scaled = float(value) * rng.choice(self._factors)
        return (round(scaled) if isinstance(value, numbers.Integral) else scaled,)


def _draw(domain: Domain, rng: random.Random) -> Any:
    return domain.sample(random_state=rng.getrandbits(32))


def _domains(mutations: Config, prefix: Path) -> list[tuple[Path, Domain]]:
    found: list[tuple[Path, Domain]] = []
    for key, how in mutations.items():
        path = (*prefix, key)
        if isinstance(how, dict) and not space.is_grid(how):
            found += _domains(how, path)
        elif isinstance(how, list | tuple) and how:
            found.append((path, Categorical(how)))
        elif isinstance(how, Domain) and not isinstance(how, Function):
            found.append((path, how))
        elif callable(how):
            found.append((path, Function(_without_arguments(how))))
        else:
            raise _BadMutationError(
                f"hyperparam_mutations[{space.name_of(path)!r}] must be a list of values, a "
                f"function of no arguments or a domain other than sample_from(), but got {how!r}."
            )
    return found


def _without_arguments(function: Callable[[], Any]) -> Callable[[], Any]:
    """So that it is not handed a config, even if it could take one, as `np.random.rand` can."""
    return lambda: function()
