"""FLAML searches without a runtime. It still builds on Tune's classes, since it can import them."""

import ray
from flaml import AutoML, tune
from sklearn.datasets import load_iris


def distance(config):
    return {"loss": (config["x"] - 3) ** 2 + config["n"] + (config["kind"] == "b")}


space = {"x": tune.uniform(0, 10), "n": tune.lograndint(1, 8), "kind": tune.choice(["a", "b"])}
for searcher in ("BlendSearch", "CFO", "RandomSearch"):
    analysis = tune.run(
        distance, space, {"n": 1}, metric="loss", mode="min", num_samples=20, search_alg=searcher
    )
    losses = [trial.last_result["loss"] for trial in analysis.trials]
    assert distance(analysis.best_config)["loss"] == analysis.best_result["loss"] == min(losses)

features, labels = load_iris(return_X_y=True)
automl = AutoML(estimator_list=["rf", "lgbm"], max_iter=6, n_jobs=1)
automl.fit(features, labels, task="classification", verbose=0)
assert automl.score(features, labels) > 0.9
assert not ray.is_initialized()
