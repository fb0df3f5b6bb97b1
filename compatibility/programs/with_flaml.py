"""FLAML's own searchers drive Tune, in `tune.run` and in `AutoML`."""

import ray
from flaml import AutoML, tune
from sklearn.datasets import load_iris


def distance(config):
    return {"loss": (config["x"] - 3) ** 2 + config["n"]}


ray.init(num_cpus=2, include_dashboard=False)
space = {"x": tune.uniform(0, 10), "n": tune.lograndint(1, 8)}
analysis = tune.run(
    distance, space, {"n": 1}, metric="loss", mode="min", num_samples=4, use_ray=True, verbose=0
)
assert len(analysis.trials) == 4
assert analysis.best_result["loss"] == distance(analysis.best_config)["loss"]

features, labels = load_iris(return_X_y=True)
automl = AutoML(estimator_list=["rf"], max_iter=3, n_jobs=1, n_concurrent_trials=2, use_ray=True)
automl.fit(features, labels, task="classification", verbose=0)
assert automl.score(features, labels) > 0.9
