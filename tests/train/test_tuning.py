"""Trainers inside Tune."""

import os

import pytest

import localray as ray
from localray import train, tune
from localray.train.data_parallel_trainer import DataParallelTrainer
from localray.tune.integration.ray_train import TuneReportCallback
from tests.train.support import content, first_epoch, rank, report_epoch


def endless(config):
    context = train.get_context()
    for epoch in range(start := first_epoch(), 10**6):
        facts = {"size": context.get_world_size(), "start": start, **config["model"]}
        report_epoch(epoch, trial=context.get_trial_id(), **facts)
        if epoch == 0 and rank() == 1:
            train.get_all_reported_checkpoints()
            os._exit(1)


def test_a_tuner_searches_a_trainers_arguments_and_retries_from_its_checkpoints(
    runtime, trainer, tmp_path
):
    config = {"model": {"depth": 1, "width": 2}}
    given = trainer(endless, train_loop_config=config, max_failures=1, stop={"epoch": 2}, verbose=0)
    space = {
        "train_loop_config": {"model": {"depth": 5}},
        "scaling_config": train.ScalingConfig(num_workers=tune.grid_search([1, 2])),
    }

    results = tune.Tuner(given, param_space=space).fit()

    assert results.experiment_path == str(tmp_path / "run") and not results.errors
    keys = ("size", "start", "depth", "width")
    assert [[each.metrics[key] for key in keys] for each in results] == [[1, 0, 5, 2], [2, 1, 5, 2]]
    for result in results:
        assert content(result.checkpoint) == {"epoch": 2}
        assert result.metrics["trial"] == result.metrics["trial_id"]
        assert not [name for name in os.listdir(result.path) if name.startswith(".partial")]
    assert not ray.util.state.list_actors(filters=[("state", "=", "ALIVE")])
    assert not tune.Tuner.restore(tmp_path / "run", given).fit().errors


def test_a_trial_that_calls_fit_reports_through_the_callback(runtime, tmp_path):
    def trial(config):
        run = train.RunConfig("inner", tmp_path, callbacks=[TuneReportCallback()])
        DataParallelTrainer(endless, train_loop_config=config, run_config=run).fit()

    run = tune.RunConfig("outer", tmp_path, stop={"epoch": 2}, verbose=0)

    (result,) = tune.Tuner(trial, param_space={"model": {"depth": 3}}, run_config=run).fit()

    assert (result.error, result.metrics["depth"]) == (None, 3)
    assert content(train.Checkpoint(result.metrics["checkpoint_path"])) == {"epoch": 2}


def test_mistakes_are_named(trainer):
    with pytest.raises(ValueError, match=r"Write \{'train_loop_config': \{'lr': ...\}\}"):
        tune.Tuner(trainer(endless), param_space={"lr": 0.1})
    with pytest.raises(RuntimeError, match="must be used in a Tune session"):
        TuneReportCallback()
