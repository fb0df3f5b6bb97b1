"""Search algorithms, which choose the config of each trial."""

from localray.tune.search.basic_variant import BasicVariantGenerator
from localray.tune.search.sample import grid_search
from localray.tune.search.searcher import Searcher
from localray.tune.search.source import SearchAlgorithm
from localray.tune.search.wrappers import ConcurrencyLimiter, Repeater

__all__ = [
    "BasicVariantGenerator",
    "ConcurrencyLimiter",
    "Repeater",
    "SearchAlgorithm",
    "Searcher",
    "grid_search",
]
