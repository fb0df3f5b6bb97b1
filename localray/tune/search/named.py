"""Turns the `search_alg` of a TuneConfig, which may be a name or a Searcher, into an algorithm."""

from __future__ import annotations

from localray.core.text import suggestion
from localray.tune.search.basic_variant import BasicVariantGenerator
from localray.tune.search.searcher import Searcher
from localray.tune.search.source import SearchAlgorithm, SearchGenerator


def as_algorithm(search_alg: SearchAlgorithm | Searcher | str | None) -> SearchAlgorithm:
    match search_alg:
        case SearchAlgorithm():
            return search_alg
        case Searcher():
            return SearchGenerator(search_alg)
        case None | "random" | "variant_generator":
            return BasicVariantGenerator()
        case "optuna":
            from localray.tune.search.optuna import OptunaSearch

            return SearchGenerator(OptunaSearch())
        case str():
            remedy = suggestion(search_alg, ["optuna", "random", "variant_generator"])
            raise ValueError(f"There is no search algorithm named {search_alg!r}. {remedy}")
    raise TypeError(
        f"search_alg must be a Searcher or a BasicVariantGenerator, but got {search_alg!r}."
    )
