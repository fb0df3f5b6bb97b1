import math
import os
from pathlib import Path

import pytest

from localray import tune
from localray.training.retention import SavedCheckpoint, surplus
from tests.tune.trainables import content_of, count_up, report_with_checkpoint


def on_disk(result):
    return [(path / "state").read_text() for path in sorted(Path(result.path).glob("checkpoint_*"))]


@pytest.mark.parametrize(
    ("scores", "options", "dropped"),
    [
        ([1, 2, 3], {}, []),
        ([1, 2, 3], {"num_to_keep": 2}, [0]),
        ([3, 1, 2], {"num_to_keep": 2, "checkpoint_score_attribute": "s"}, [1]),
        ([3, 2, 1], {"num_to_keep": 1, "checkpoint_score_attribute": "s"}, [1]),
        ([1, math.nan, 2], {"num_to_keep": 2, "checkpoint_score_attribute": "s"}, [1]),
        (
            [1, 3, 2],
            {"num_to_keep": 2, "checkpoint_score_attribute": "s", "checkpoint_score_order": "min"},
            [1],
        ),
    ],
)
def test_the_worst_checkpoints_are_surplus_but_never_the_latest(scores, options, dropped):
    saved = [SavedCheckpoint(str(index), {"s": score}) for index, score in enumerate(scores)]

    assert [int(each.name) for each in surplus(saved, tune.CheckpointConfig(**options))] == dropped


def test_only_the_best_and_the_latest_stay_on_disk(fit):
    def wavy(config):
        for score in (1, 9, 8, 3, 2):
            report_with_checkpoint({"score": score}, score)

    config = tune.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="score")
    (result,) = fit(wavy, checkpoint_config=config)

    assert on_disk(result) == ["9", "8", "2"]
    assert content_of(result.get_best_checkpoint("score", "max")) == "9"
    assert content_of(result.checkpoint) == "2"


def test_a_killed_trial_is_retried_from_its_last_checkpoint(fit):
    def dies_once(config):
        if tune.get_checkpoint() is None:
            count_up({"steps": 2})
            os._exit(1)
        count_up({"steps": 4})

    (result,) = fit(dies_once, failure_config=tune.FailureConfig(max_failures=1))

    frame = result.metrics_dataframe
    assert result.error is None
    assert list(frame["step"]) == list(frame["training_iteration"]) == [1, 2, 3, 4]
    assert list(frame["start"]) == [0, 0, 2, 2]


def test_retries_end_at_max_failures(fit, gate):
    def hopeless(config):
        raise ValueError(gate.arrive())

    results = fit(hopeless, failure_config=tune.FailureConfig(max_failures=2))

    assert results.errors[0].cause.args == (3,)


def test_a_checkpoint_cut_short_by_death_is_never_seen(fit):
    class DiesSaving(tune.Trainable):
        def step(self):
            return {}

        def save_checkpoint(self, checkpoint_dir):
            Path(checkpoint_dir, "state").write_text(str(self.iteration))
            if self.iteration == 2:
                os._exit(1)

    (result,) = fit(DiesSaving, checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1))

    assert on_disk(result) == [content_of(result.checkpoint)] == ["1"]


def test_the_working_directory_can_be_reported_as_a_checkpoint(fit):
    def in_place(config):
        for step in range(3):
            Path("state").write_text(str(step))
            tune.report({}, checkpoint=tune.Checkpoint.from_directory("."))

    (result,) = fit(in_place)

    assert on_disk(result) == ["0", "1", "2"]
    assert os.listdir(result.checkpoint.path) == ["state"]


def test_a_checkpoint_that_contains_the_experiment_is_refused(fit):
    def greedy(config):
        tune.report({}, checkpoint=tune.Checkpoint.from_directory(".."))

    assert "stored inside it" in str(fit(greedy).errors[0])


def test_metadata_travels_with_a_copy(tmp_path):
    (tmp_path / "a").mkdir()
    checkpoint = tune.Checkpoint.from_directory(tmp_path / "a")
    assert checkpoint.get_metadata() == {}

    checkpoint.set_metadata({"epoch": 1})
    checkpoint.update_metadata({"loss": 2})

    copy = tune.Checkpoint(checkpoint.to_directory(tmp_path / "b"))
    assert copy.get_metadata() == {"epoch": 1, "loss": 2}


def test_an_experiment_at_a_uri_is_stored_and_restored_through_fsspec(fit, tmp_path):
    trap = tmp_path / "trap"
    trap.touch()
    keep_one = tune.CheckpointConfig(num_to_keep=1)
    uri = f"local://{tmp_path}/bucket"
    failed = fit(count_up, {"trap": str(trap)}, storage_path=uri, checkpoint_config=keep_one)
    assert (failed.experiment_path, failed.num_errors) == (f"{uri}/exp", 1)

    trap.unlink()
    (result,) = tune.Tuner.restore(f"{uri}/exp", count_up, resume_errored=True).fit()

    assert list(result.metrics_dataframe["start"]) == [0, 0, 2, 2]
    assert content_of(result.checkpoint) == "4"
    assert len(list(tmp_path.glob("bucket/exp/*/checkpoint_*"))) == 1
    assert not list(tmp_path.glob("bucket/exp/journal-*"))


def test_a_retry_clears_the_checkpoint_that_a_crash_left_half_written(runtime, tmp_path):
    class CrashesOnce(tune.Trainable):
        def step(self):
            return {"done": True}

        def save_checkpoint(self, directory):
            Path(directory, "state").write_text("saved")
            if not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                os._exit(1)

    config = tune.RunConfig(
        storage_path=str(tmp_path), failure_config=tune.FailureConfig(max_failures=1)
    )
    (result,) = tune.Tuner(CrashesOnce, run_config=config).fit()

    assert (tmp_path / "crashed").exists()
    assert on_disk(result) == ["saved"]
    assert not list(Path(result.path).glob(".partial-*"))
