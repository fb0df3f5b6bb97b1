"""Makes a search algorithm from its name, and from whatever a TuneConfig's `search_alg` is."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from localray.core import hints
from localray.core.text import suggestion
from localray.tune.search.basic_variant import BasicVariantGenerator
from localray.tune.search.searcher import Searcher
from localray.tune.search.source import SearchAlgorithm, SearchGenerator

# None stands for what only Ray has.
_BY_NAME = {
    "variant_generator": "localray.tune.search.basic_variant.BasicVariantGenerator",
    "random": "localray.tune.search.basic_variant.BasicVariantGenerator",
    "bayesopt": "localray.tune.search.bayesopt.BayesOptSearch",
    "hyperopt": "localray.tune.search.hyperopt.HyperOptSearch",
    "nevergrad": "localray.tune.search.nevergrad.NevergradSearch",
    "optuna": "localray.tune.search.optuna.OptunaSearch",
    **dict.fromkeys(("ax", "bohb", "hebo", "zoopt")),
}


def create_named(
    what: str, name: str, classes: Mapping[str, str | None], arguments: dict[str, Any]
) -> Any:
    """Make the class of this name, with those of `arguments` that it takes."""
    if not isinstance(name, str):
        raise TypeError(f"The name of a {what} must be a string, but got {name!r}.")
    known = [known for known, path in classes.items() if path]
    if name.lower() not in classes:
        remedy = suggestion(name, known)
        raise ValueError(f"There is no {what} named {name!r}. {remedy}")
    if (path := classes[name.lower()]) is None:
        raise ValueError(f"The {what} {name!r} is outside localray. There are: {', '.join(known)}.")
    module, _, class_name = path.rpartition(".")
    kind = getattr(importlib.import_module(module), class_name)
    taken = hints.signature(kind.__init__).parameters
    return kind(**{key: value for key, value in arguments.items() if key in taken})


def create_searcher(search_alg: str, **kwargs: Any) -> Any:
    """Make a searcher by name, such as "optuna". Arguments that it does not take are left out."""
    return create_named("search algorithm", search_alg, _BY_NAME, kwargs)


def as_algorithm(search_alg: SearchAlgorithm | Searcher | str | None) -> SearchAlgorithm:
    match search_alg:
        case SearchAlgorithm():
            return search_alg
        case Searcher():
            return SearchGenerator(search_alg)
        case None:
            return BasicVariantGenerator()
        case str():
            return as_algorithm(create_searcher(search_alg))
    raise TypeError(
        f"search_alg must be a Searcher or a BasicVariantGenerator, but got {search_alg!r}."
    )
