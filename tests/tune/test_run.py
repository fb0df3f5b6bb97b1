"""`tune.run`, the older entry point."""

import pytest

import localray as ray
from localray import tune
from tests.tune.trainables import Counter, content_of, count_up


@pytest.fixture
def run(tmp_path):
    return lambda *args, **options: tune.run(*args, storage_path=tmp_path, verbose=0, **options)


def test_run_starts_a_runtime_and_finds_the_best_config(run):
    tune.register_trainable("counting", count_up)

    analysis = run(
        "counting", config={"x": tune.grid_search([1, 3, 2])}, metric="score", mode="max"
    )

    assert ray.is_initialized()
    assert analysis.best_config == {"x": 3}


def test_an_experiment_object_carries_the_settings(runtime, tmp_path):
    experiment = tune.Experiment(
        "named", Counter, stop={"count": 2}, num_samples=2, storage_path=tmp_path
    )

    analysis = tune.run(experiment, verbose=0)

    assert analysis.experiment_path == str(tmp_path / "named")
    assert [trial.last_result["count"] for trial in analysis.trials] == [2, 2]


def test_failed_trials_raise_and_can_be_resumed(runtime, run, tmp_path):
    trap = tmp_path / "trap"
    trap.touch()
    options = {"name": "exp", "config": {"trap": str(trap)}, "resume": "AUTO+ERRORED"}
    with pytest.raises(tune.TuneError, match="Trials did not complete"):
        run(count_up, **options)

    trap.unlink()
    (trial,) = run(count_up, **options).trials

    assert (trial.last_result["start"], trial.last_result["step"]) == (2, 4)


def test_trials_can_start_from_another_experiments_checkpoint(runtime, run):
    first = run(Counter, stop={"training_iteration": 2}, checkpoint_at_end=True)
    checkpoint = first.trials[0].checkpoint
    assert content_of(checkpoint) == "2"

    second = run(Counter, stop={"training_iteration": 3}, restore=checkpoint.path)

    assert second.experiment_path != first.experiment_path
    assert (second.trials[0].last_result["start"], second.trials[0].last_result["count"]) == (2, 3)
