"""Search algorithms, which choose the config of each trial."""

from localray.tune.search.basic_variant import BasicVariantGenerator
from localray.tune.search.named import create_searcher
from localray.tune.search.sample import grid_search
from localray.tune.search.searcher import Searcher
from localray.tune.search.source import SearchAlgorithm, SearchGenerator
from localray.tune.search.wrappers import TRIAL_INDEX, ConcurrencyLimiter, Repeater

__all__ = [
    "TRIAL_INDEX",
    "BasicVariantGenerator",
    "ConcurrencyLimiter",
    "Repeater",
    "SearchAlgorithm",
    "SearchGenerator",
    "Searcher",
    "create_searcher",
    "grid_search",
]
