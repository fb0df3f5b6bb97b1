"""XGBoost and LightGBM on two ranks.

Each x has one label above the line y = x and one below it, so only a model of all rows finds it.
"""

import importlib
import os
import warnings

import numpy as np
import pandas as pd
import pytest

from localray import data, train
from tests.train.integrations.support import from_ray, needs, on_two_ranks

LIBRARIES = [pytest.param(name, marks=needs(name)) for name in ("xgboost", "lightgbm")]
PARAMS = {
    "xgboost": {"eta": 0.6},
    "lightgbm": {"learning_rate": 0.6, "min_data_in_leaf": 2, "verbose": -1},
}
ROUNDS = 8
X = np.linspace(0, 1, 200)


def trainer_class(library):
    name = {"xgboost": "XGBoostTrainer", "lightgbm": "LightGBMTrainer"}[library]
    return getattr(importlib.import_module(f"localray.train.{library}"), name)


def rounds_of(model):
    return getattr(model, "num_trees", None) or model.num_boosted_rounds


def assert_has_found_the_line(model):
    features = pd.DataFrame({"x": [0.1, 0.9]})
    predict = getattr(model, "inplace_predict", model.predict)
    assert rounds_of(model)() == ROUNDS
    assert predict(features) == pytest.approx([0.1, 0.9], abs=0.05)


def boost(config):
    library, rank = config["library"], train.get_context().get_world_rank()
    boosting, module = importlib.import_module(library), from_ray(library)
    labels = X + (1 if rank else -1)
    checkpoint = train.get_checkpoint()
    model = module.RayTrainReportCallback.get_model(checkpoint) if checkpoint else None
    rounds = ROUNDS - (rounds_of(model)() if checkpoint else 0)
    seen = []

    def fail_in_the_fourth_round(metrics):
        seen.append(metrics)
        if rank == 1 and len(seen) == 4 and not checkpoint:
            raise ArithmeticError("rank 1's own")
        return metrics

    callback = module.RayTrainReportCallback(
        {"loss": "all-rmse" if library == "xgboost" else "all-l2"},
        frequency=3,
        results_postprocessing_fn=fail_in_the_fourth_round,
    )
    features, params = pd.DataFrame({"x": X}), PARAMS[library]
    if library == "xgboost":
        assert boosting.collective.get_rank() == rank
        matrix = boosting.DMatrix(features, labels)
        options = {"evals": [(matrix, "all")], "xgb_model": model, "verbose_eval": False}
        boosting.train(params, matrix, rounds, callbacks=[callback], **options)
    else:
        dataset = boosting.Dataset(features, labels)
        params = params | {"tree_learner": "data", "pre_partition": True}
        params |= module.get_network_params()
        options = {"valid_sets": [dataset], "valid_names": ["all"], "init_model": model}
        boosting.train(params, dataset, rounds, callbacks=[callback], **options)
    return rounds


@needs("xgboost", "lightgbm")
def test_ranks_train_one_model(runtime, tmp_path):
    """The checks share a runtime, whose first gang spends seconds on imports."""
    for library in PARAMS:
        check_resuming_after_a_failure(tmp_path / library / "own", library)
        check_the_first_api(tmp_path / library / "standard", library)
    check_early_stopping_and_the_warning_of_separate_models(tmp_path / "apart")


def check_resuming_after_a_failure(tmp_path, library):
    kind, options = trainer_class(library), on_two_ranks(tmp_path)

    with pytest.raises(train.WorkerGroupError, match="rank 1's own") as raised:
        kind(boost, train_loop_config={"library": library}, **options).fit()
    result = kind(boost, train_loop_config={"library": library}, **options).fit()

    assert list(raised.value.worker_failures) == [1]
    assert result.return_value == ROUNDS - 3
    assert len(os.listdir(result.checkpoint.path)) == 1
    saved = [rounds_of(kind.get_model(checkpoint))() for checkpoint, _ in result.best_checkpoints]
    assert saved == [3, 6, ROUNDS]
    assert result.metrics["loss"] == pytest.approx(1, abs=0.05)
    assert_has_found_the_line(kind.get_model(result.checkpoint))


def check_the_first_api(tmp_path, library):
    """It needs no function, and goes on from a checkpoint."""
    kind = trainer_class(library)
    rows = pd.DataFrame({"x": [*X, *X], "y": [*(X + 1), *(X - 1)]})
    line = data.from_pandas(rows.sample(frac=1, random_state=0))
    settings = {"label_column": "y", "params": PARAMS[library]}
    settings["datasets"] = {"train": line, "valid": line}
    alone = on_two_ranks(tmp_path, "first") | {"scaling_config": train.ScalingConfig(num_workers=0)}
    saving = train.CheckpointConfig(checkpoint_frequency=1)

    first = kind(num_boost_round=2, **settings, **alone).fit()
    result = kind(
        num_boost_round=ROUNDS,
        resume_from_checkpoint=first.checkpoint,
        **settings,
        **on_two_ranks(tmp_path, checkpoint_config=saving),
    ).fit()

    assert len(result.best_checkpoints) == ROUNDS - 2
    assert {name.partition("-")[0] for name in result.metrics} >= {"train", "valid"}
    assert_has_found_the_line(kind.get_model(result.checkpoint))


def check_early_stopping_and_the_warning_of_separate_models(tmp_path):
    def function():
        import lightgbm

        module = from_ray("lightgbm")
        # Rank 0's score gets worse from the first round on, and rank 1's better.
        rows = lightgbm.Dataset(X[:, None], X)
        valid = lightgbm.Dataset(X[:, None], X if train.get_context().get_world_rank() else 1 - X)
        params = PARAMS["lightgbm"] | {"tree_learner": "data", **module.get_network_params()}
        callbacks = [lightgbm.early_stopping(2), module.RayTrainReportCallback()]
        model = lightgbm.train(params, rows, 50, [valid], callbacks=callbacks)
        assert model.best_iteration == 1
        model.free_network()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            params = PARAMS["lightgbm"]
            callbacks = [module.RayTrainReportCallback()]
            lightgbm.train(params, lightgbm.Dataset(X[:, None], X), 2, callbacks=callbacks)
        return [str(each.message) for each in caught if "of its own" in str(each.message)]

    result = trainer_class("lightgbm")(function, **on_two_ranks(tmp_path)).fit()

    (warning,) = result.return_value
    assert "get_network_params()" in warning


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_trainer_with_both_forms_or_neither_is_refused(library):
    kind = trainer_class(library)

    with pytest.raises(TypeError, match="no use for params"):
        kind(boost, params={})
    with pytest.raises(TypeError, match="or else label_column, params and datasets"):
        kind(label_column="y", params={})


@needs("lightgbm")
def test_arrow_columns_become_what_lightgbm_takes():
    from localray.train.lightgbm import get_network_params, normalize_pandas_for_lightgbm

    types = ["int8[pyarrow]", "double[pyarrow]", "bool[pyarrow]", "float32"]
    frame = pd.DataFrame({name: pd.Series([True, None]).astype(name) for name in types})

    normal = normalize_pandas_for_lightgbm(frame)

    assert list(map(str, normal.dtypes)) == ["Int8", "Float64", "boolean", "float32"]
    assert normal.isna().sum().tolist() == [1] * 4
    assert get_network_params() == {}
