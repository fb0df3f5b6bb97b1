"""The queue, the pool and the joblib backend, beside Ray's and beside what they stand in for."""

import multiprocessing
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines import ROOT
from benchmarks.workload import Meter, Ray, Reference, check, workload

PROCESSES = 2


@workload("`Queue`: a `put` and a `get`", "items/s", skip={"pool", "dask"})
def queue_items(ray: Ray, meter: Meter) -> float:
    queue, count = import_module(f"{ray.__name__}.util.queue").Queue(), meter.scaled(100)
    check(queue.empty(), True)
    while meter.wants_more():
        with meter.lap(count):
            for i in range(count):
                queue.put(i)
            results = [queue.get() for _ in range(count)]
        check(results, list(range(count)))
    queue.shutdown()
    return meter.rate


def new_pool(ray: Ray) -> Any:
    """The engine's own kind of pool."""
    if ray.__name__ == "benchmarks.adapters.pool":
        return multiprocessing.Pool(PROCESSES)
    return import_module(f"{ray.__name__}.util.multiprocessing").Pool(PROCESSES)


def square(number: int) -> int:
    return number * number


def negate(array: NDArray[np.int64]) -> NDArray[np.int64]:
    return -array


def map_rate(
    ray: Ray,
    meter: Meter,
    function: Callable[[Any], Any],
    items: list[Any],
    work: float,
    chunksize: int | None = None,
) -> float:
    expected = list(map(function, items))
    with new_pool(ray) as pool:
        pool.map(function, items)  # Starts the processes, and has them import this module.
        while meter.wants_more():
            with meter.lap(work):
                results = pool.map(function, items, chunksize)
            check(np.array_equal(results, expected), True)
            del results
    return meter.rate


POOLS: dict[str, Any] = {"skip": {"dask"}, "cpus": PROCESSES}


@workload("`Pool.map` over 100,000 numbers", "items/s", **POOLS)
def pool_small_items(ray: Ray, meter: Meter) -> float:
    items = list(range(meter.scaled(100_000)))
    return map_rate(ray, meter, square, items, len(items))


@workload("`Pool.map` over 2,000 numbers, `chunksize=1`", "items/s", **POOLS)
def pool_single_items(ray: Ray, meter: Meter) -> float:
    items = list(range(meter.scaled(2_000)))
    return map_rate(ray, meter, square, items, len(items), chunksize=1)


@workload("`Pool.map` from and to 16 arrays of 10 MB", "GB/s", **POOLS)
def pool_large_arrays(ray: Ray, meter: Meter) -> float:
    arrays = [np.full(meter.scaled(10_000_000 // 8), i, dtype=np.int64) for i in range(16)]
    return map_rate(ray, meter, negate, arrays, sum(array.nbytes for array in arrays) / 1e9)


def search_rate(backend: str, meter: Meter) -> float:
    """Both backends keep their workers, so a first search that starts them is not timed."""
    import joblib
    from sklearn.datasets import make_classification
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    data = make_classification(max(meter.scaled(5000), 50), n_features=40, random_state=0)
    grid = {"max_depth": [2, 3, 4, 5], "min_samples_leaf": [1, 5, 25]}
    tree = DecisionTreeClassifier(max_features="sqrt", random_state=0)

    def scores(n_jobs: int) -> list[float]:
        search = GridSearchCV(tree, grid, cv=5, n_jobs=n_jobs, refit=False).fit(*data)
        return list(search.cv_results_["mean_test_score"])

    expected = scores(1)
    with joblib.parallel_config(backend=backend):
        scores(PROCESSES)
        while meter.wants_more():
            with meter.lap(5 * len(expected)):
                results = scores(PROCESSES)
            check(results, expected)
    return meter.rate


def loky_search(meter: Meter) -> float:
    """In a process of its own, since loky's workers last as long as their parent."""
    source = f"import {__name__} as m; print(m.search_rate('loky', m.Meter({meter.scale})))"
    return float(subprocess.check_output([sys.executable, "-c", source], cwd=ROOT))


@workload(
    "scikit-learn's grid search through joblib",
    "fits/s",
    reference=Reference("loky", loky_search),
    skip={"pool", "dask"},
    cpus=PROCESSES,
)
def joblib_search(ray: Ray, meter: Meter) -> float:
    import_module(f"{ray.__name__}.util.joblib").register_ray()
    return search_rate("ray", meter)
