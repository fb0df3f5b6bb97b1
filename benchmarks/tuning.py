"""The Tune programs. Each has an interpreter to itself, and Tune's default settings.

The trainables are local functions, so that they travel by value, as those of a script do.
"""

import json
import tempfile
import time
from importlib import import_module
from types import ModuleType
from typing import Any

from benchmarks.workload import check

MARKER = "benchmark figures: "  # Tells the last line from all that Tune prints.


def trivial(tune: ModuleType, reports: int) -> Any:
    def trainable(config: dict[str, int]) -> None:
        for _ in range(reports):
            tune.report({"double": 2 * config["x"]})

    return trainable


def scikit_learn(tune: ModuleType, reports: int) -> Any:
    def trainable(config: dict[str, int]) -> None:
        from sklearn.datasets import load_iris
        from sklearn.linear_model import LogisticRegression

        flowers, species = load_iris(return_X_y=True)
        model = LogisticRegression(C=1 + config["x"], max_iter=1000).fit(flowers, species)
        check(model.score(flowers, species) > 0.9, True)
        tune.report({"double": 2 * config["x"]})

    return trainable


def main(api: str, init_options: dict[str, Any], program: str, trials: int, reports: int) -> None:
    ray, tune = import_module(api), import_module(f"{api}.tune")
    import psutil

    times: list[float] = []  # Of the first result.
    memory: dict[int, int] = {}  # The driver's, after a tenth of the results and after all.
    count = 0

    def note_result() -> None:
        nonlocal count
        count += 1
        if count == 1:
            times.append(time.perf_counter())
        if count in (max(trials * reports // 10, 1), trials * reports):
            memory[count] = psutil.Process().memory_info().rss

    class Watcher(tune.Callback):  # type: ignore[name-defined]
        def on_trial_result(self, *args: Any, **info: Any) -> None:
            note_result()

    with tempfile.TemporaryDirectory() as storage:
        before_init = time.perf_counter()
        ray.init(**init_options)
        try:
            before_fit = time.perf_counter()
            results = tune.Tuner(
                globals()[program](tune, reports),
                param_space={"x": tune.grid_search(list(range(trials)))},
                run_config=tune.RunConfig(storage_path=storage, callbacks=[Watcher()]),
            ).fit()
            seconds = time.perf_counter() - before_fit
            last = [(r.metrics["double"], r.metrics["training_iteration"]) for r in results]
        finally:
            ray.shutdown()
    check(sorted(last), [(2 * x, reports) for x in range(trials)])
    check(count, trials * reports)
    figures = {
        "seconds": seconds,
        "first_result_seconds": times[0] - before_init,
        "growth_bytes": memory[max(memory)] - memory[min(memory)],
    }
    print(f"\n{MARKER}{json.dumps(figures)}")
