import math
import shutil
import sys

import pytest

from localray import tune
from tests.tune.trainables import content_of, report_with_checkpoint

CURVES = {"peaks": [1, 9, 2], "steady": [5, 5, 5], "late": [0, 0, 6], "diverges": [3, 3, math.nan]}


@pytest.fixture
def results(fit):
    curves = CURVES

    def follow(config):
        for value in curves[config["curve"]["name"]]:
            report_with_checkpoint({"val": {"acc": value}}, value)

    space = {"curve": {"name": tune.grid_search(list(CURVES))}}
    with pytest.warns(UserWarning, match="NaN for 'val/acc'"):
        return fit(follow, space, metric="val/acc", mode="max")


def name(result):
    return result.config["curve"]["name"]


def test_the_best_result_depends_on_scope_and_mode_and_is_never_nan(results):
    scopes = ("last", "all", "avg", "last-5-avg")

    best = [name(results.get_best_result(scope=scope)) for scope in scopes]

    assert best == ["late", "peaks", "steady", "steady"]
    assert name(results.get_best_result(mode="min")) == "peaks"
    with pytest.raises(RuntimeError, match=r"'accuracy'.*val/acc"):
        results.get_best_result("accuracy")
    with pytest.raises(ValueError, match="'best'"):
        results.get_best_result(mode="best")


def test_frames_have_a_row_for_each_trial_and_flat_columns(results):
    last, best = results.get_dataframe(), results.get_dataframe("val/acc", "max")

    assert list(last["config/curve/name"]) == list(CURVES)
    assert list(last["val/acc"][:3]) == [2, 5, 6]
    assert list(best["val/acc"]) == [9, 5, 6, 3]
    assert list(results[0].metrics_dataframe["val/acc"]) == CURVES["peaks"]


def test_an_analysis_read_from_storage_agrees_with_the_run(results):
    analysis = tune.ExperimentAnalysis(results.experiment_path)

    assert analysis.best_config == {"curve": {"name": "late"}}
    assert analysis.best_result == results.get_best_result().metrics
    assert content_of(analysis.best_checkpoint) == "6"
    assert content_of(analysis.get_best_checkpoint(analysis.trials[0])) == "9"
    ids = [result.metrics["trial_id"] for result in results]
    assert list(analysis.results_df.index) == list(analysis.trial_dataframes) == ids


def test_a_result_is_read_from_a_trials_directory_wherever_that_is(results, tmp_path):
    alone = shutil.copytree(results[0].path, tmp_path / "alone")

    for result in map(tune.Result.from_path, (results[0].path, alone)):
        assert name(result) == "peaks"
        assert content_of(result.checkpoint) == "2"
        assert content_of(result.get_best_checkpoint("val/acc", "max")) == "9"


def test_only_frames_need_pandas_and_they_say_how_to_get_it(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)

    results = fit(lambda config: {"a": 1}, num_samples=2)

    assert results.get_best_result("a", "max").metrics["a"] == 1
    with pytest.raises(ImportError, match="pip install pandas"):
        results.get_dataframe()
