"""The callbacks for XGBoost, LightGBM and Lightning, with the real libraries in real trials.

The libraries are slow to import, so the trials of a test share one process, and only that process
imports them.
"""

import importlib
import importlib.util
import os
import sys

import pytest

from localray import tune


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"could not import {missing and missing[0]!r}")


@pytest.fixture
def run_each(fit):
    """Runs `train(**options)` as a trial for each named set of options."""

    def run_each(train, **cases):
        def trainable(config):
            train(**cases[config["case"]])

        space = {"case": tune.grid_search(list(cases))}
        results = fit(trainable, space, reuse_actors=True, max_concurrent_trials=1)
        return {result.config["case"]: result for result in results}

    return run_each


def saved_at(result):
    return [metrics["training_iteration"] for _, metrics in result.best_checkpoints]


def data():
    import numpy

    features = numpy.random.default_rng(0).random((60, 2))
    return features, features[:, 0]


@needs("xgboost")
def test_xgboost_reports_each_round_and_saves_its_model(run_each):
    def train(cv=False, stop=None, **options):
        import xgboost

        from localray.tune.integration.xgboost import TuneReportCheckpointCallback

        matrix, callback = xgboost.DMatrix(*data()), TuneReportCheckpointCallback(**options)
        if cv:
            xgboost.cv({"nthread": 1}, matrix, 3, callbacks=[callback])
            return
        settings = {"nthread": 1, "eta": 0 if stop else 0.3}
        evaluation = {"evals": [(matrix, "valid")], "early_stopping_rounds": stop}
        xgboost.train(settings, matrix, 3, callbacks=[callback], verbose_eval=False, **evaluation)
        model = callback.get_model(tune.get_checkpoint(), options.get("filename", "model.ubj"))
        tune.report({"rounds": model.num_boosted_rounds()})

    results = run_each(
        train,
        plain={},
        renamed={"metrics": {"loss": "valid-rmse"}, "frequency": 2, "filename": "m.json"},
        even={"metrics": "valid-rmse", "frequency": 3},
        early={"stop": 1},
        folds={"cv": True, "results_postprocessing_fn": lambda m: {"loss": m["test-rmse"][0]}},
        misspelt={"metrics": ["valid-rsme"]},
    )

    losses = list(results["plain"].metrics_dataframe["valid-rmse"][:4])
    assert losses[0] > losses[1] > losses[2] == losses[3]
    assert list(results["renamed"].metrics_dataframe["loss"][:4]) == losses
    assert [saved_at(results[case]) for case in ("plain", "renamed", "even")] == [[4], [2, 4], [3]]
    assert [results[case].metrics["rounds"] for case in ("plain", "renamed", "early")] == [3, 3, 2]
    assert (results["folds"].error, results["folds"].checkpoint) == (None, None)
    assert 0 < results["folds"].metrics["loss"] < 1
    assert "Did you mean 'valid-rmse'" in str(results["misspelt"].error)


@needs("lightgbm")
def test_lightgbm_reports_each_round_and_saves_its_model(run_each):
    def train(cv=False, load="model.txt", **options):
        import lightgbm

        from localray.tune.integration.lightgbm import TuneReportCheckpointCallback

        dataset, callback = lightgbm.Dataset(*data()), TuneReportCheckpointCallback(**options)
        settings = {"num_threads": 1, "verbose": -1, "min_data_in_leaf": 2}
        if cv:
            lightgbm.cv(settings, dataset, 3, nfold=2, stratified=False, callbacks=[callback])
            return
        lightgbm.train(settings, dataset, 3, [dataset], ["valid"], callbacks=[callback])
        tune.report({"rounds": callback.get_model(tune.get_checkpoint(), load).num_trees()})

    results = run_each(
        train,
        plain={},
        renamed={"metrics": {"loss": "valid-l2"}, "frequency": 2, "checkpoint_at_end": False},
        folds={"cv": True},
        misnamed={"filename": "other.txt"},
    )

    losses = list(results["plain"].metrics_dataframe["valid-l2"][:3])
    assert losses[0] > losses[1] > losses[2]
    assert list(results["renamed"].metrics_dataframe["loss"][:3]) == losses
    assert [saved_at(results[case]) for case in ("plain", "renamed", "folds")] == [[3], [2], [3]]
    assert [results[case].metrics["rounds"] for case in ("plain", "renamed")] == [3, 2]
    assert results["folds"].metrics.keys() >= {"valid-l2-mean", "valid-l2-stdv"}
    assert "but has ['other.txt']" in str(results["misnamed"].error)


@needs("torch", "lightning")
def test_lightning_reports_at_its_hooks_and_resumes_from_the_checkpoint(run_each):
    def train(kind="TuneReportCheckpointCallback", resume=False, **options):
        import lightning
        import torch

        from localray.tune.integration import pytorch_lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))

            def training_step(self, batch):
                self.log("train_loss", self.weight.sum())
                return self.weight.sum()

            def validation_step(self, batch):
                self.log("loss", self.weight.sum(), batch_size=1)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.25)

        def fit(epochs, path=None):
            quiet = (
                "logger",
                "enable_checkpointing",
                "enable_progress_bar",
                "enable_model_summary",
            )
            callback = getattr(pytorch_lightning, kind)(**options)
            trainer = lightning.Trainer(
                max_epochs=epochs,
                accelerator="cpu",
                callbacks=callback,
                **dict.fromkeys(quiet, False),
            )
            batches = torch.utils.data.DataLoader([0.0, 0.0])
            trainer.fit(Model(), batches, batches, ckpt_path=path)

        fit(2)
        if resume:
            fit(3, os.path.join(tune.get_checkpoint().path, "model.ckpt"))

    results = run_each(
        train,
        plain={},
        resumed={"metrics": {"error": "loss"}, "filename": "model.ckpt", "resume": True},
        batches={"kind": "TuneReportCallback", "metrics": "train_loss", "on": ["train_batch_end"]},
        misspelt={"on": "validation_ends"},
    )

    assert list(results["plain"].metrics_dataframe["loss"]) == [0.5, 0]
    assert saved_at(results["plain"]) == [1, 2]
    assert os.listdir(results["plain"].checkpoint.path) == ["checkpoint"]
    assert results["resumed"].metrics["error"] == -0.5
    assert list(results["batches"].metrics_dataframe["train_loss"]) == [1, 0.75, 0.5, 0.25]
    assert results["batches"].checkpoint is None
    assert "Did you mean 'validation_end'" in str(results["misspelt"].error)


@pytest.mark.parametrize(
    ("name", "package"),
    [("xgboost", "xgboost"), ("lightgbm", "lightgbm"), ("pytorch_lightning", "lightning")],
)
def test_a_missing_library_names_the_install_command(name, package, monkeypatch):
    for module in (name, package):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"localray.tune.integration.{name}", raising=False)

    with pytest.raises(ImportError, match=f"pip install {package}$"):
        importlib.import_module(f"localray.tune.integration.{name}")
