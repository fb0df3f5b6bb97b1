"""The run's directory, which later releases must open. See docs/reference/formats.md."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from localray import train, tune
from localray.train.data_parallel_trainer import DataParallelTrainer
from localray.train.execution.directory import RunDirectory
from localray.train.torch import TorchConfig, TorchTrainer
from tests.train.support import content, first_epoch, report_epoch

VERSION_1 = Path(__file__).with_name("fixtures") / "version-1"


@pytest.fixture
def stored(tmp_path):
    """Two ranks had the losses 3, 1, 2 and 5, and rank 1 raised after the second and the fourth."""
    return Path(shutil.copytree(VERSION_1, tmp_path / "run"))


def one_more_epoch(config):
    report_epoch(first_epoch(), loss=config["losses"][-1] + 1)


def test_a_run_of_version_1_opens(stored):
    result = train.Result.from_path(stored)

    assert result.metrics == {"epoch": 3, "loss": 5, "shape": (2, 3)}
    assert content(result.checkpoint) == {"epoch": 3, "rank-0": 3, "rank-1": 3}
    assert [metrics["loss"] for _, metrics in result.best_checkpoints] == [2, 1]
    assert list(result.metrics_dataframe["loss"]) == [3, 1, 2, 5]
    assert list(result.rank_metrics_dataframe.loc[2, 1]["loss"]) == [5, 6]
    assert isinstance(result.error, train.WorkerGroupError)
    assert isinstance(result.error.worker_failures[1], ZeroDivisionError)


def test_a_run_of_version_1_is_restored_where_it_has_moved_to(stored):
    trainer = DataParallelTrainer.restore(stored, one_more_epoch)
    assert trainer.scaling_config == train.ScalingConfig(num_workers=2)
    assert trainer.run_config.failure_config.max_failures == 1

    trainer.scaling_config = train.ScalingConfig(num_workers=0)
    result = trainer.fit()

    assert (result.metrics, result.error) == ({"epoch": 4, "loss": 6}, None)
    names = [path.name[-1] for path in sorted(stored.glob("checkpoint_*"))]
    assert names == ["1", "2", "4"]


def test_a_new_run_has_the_fields_of_version_1(fit, tmp_path):
    def fields(run):
        record = json.loads((run / "run.json").read_text())
        trainer = json.loads((run / "trainer.json").read_text())
        line = json.loads((run / "metrics" / "000001-000000.jsonl").read_text().splitlines()[0])
        parts = record, record["checkpoints"][0], record["retention"], line, trainer
        return record["version"], *map(sorted, parts), sorted(trainer["arguments"])

    fit(lambda: report_epoch(0), 0)

    assert fields(tmp_path / "run") == fields(VERSION_1)


def test_restore_asks_for_what_was_not_stored(fit, tmp_path):
    run = tmp_path / "run"
    assert not TorchTrainer.can_restore(run)
    with pytest.raises(ValueError, match="Invalid restore path"):
        TorchTrainer.restore(run)
    fit(lambda config: bytes(2 << 20), 0, train_loop_config={"table": bytes(2 << 20)})

    assert TorchTrainer.can_restore(run)
    with pytest.raises(ValueError, match=r"Pass train_loop_config to restore\(\)"):
        TorchTrainer.restore(run)
    restored = TorchTrainer.restore(run, None, {}, torch_config=TorchConfig(timeout_s=5))

    assert (type(restored), restored.backend_config.timeout_s) == (TorchTrainer, 5)
    assert "a bytes that was not stored" in repr(train.Result.from_path(run).return_value)


def test_a_function_is_restored_only_by_the_python_that_stored_it(fit, tmp_path):
    fit(lambda: report_epoch(first_epoch()), 0)
    assert DataParallelTrainer.restore(tmp_path / "run").fit().metrics == {"epoch": 1}

    file = tmp_path / "run" / "trainer.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "python": "3.9"}))

    with pytest.raises(ValueError, match=r"Pass train_loop_per_worker to restore\(\)"):
        DataParallelTrainer.restore(tmp_path / "run")


def test_resume_from_checkpoint_serves_until_the_run_has_one_of_its_own(fit, stored):
    first = train.Result.from_path(stored).checkpoint

    def again():
        return fit(lambda: report_epoch(first_epoch()), 0, name="new", resume_from_checkpoint=first)

    assert [again().metrics, again().metrics] == [{"epoch": 4}, {"epoch": 5}]


def test_a_torn_line_a_draft_and_a_deleted_checkpoint_do_no_harm(fit, stored, said):
    with open(stored / "metrics" / "000002-000000.jsonl", "a") as history:
        history.write('{"attempt":2,"ra')
    shutil.move(stored / "checkpoint_000003", stored / ".partial-checkpoint_000003-1")
    (stored / "checkpoint_000004").mkdir()  # The driver died before it could record this one.
    (stored / "checkpoint_000004" / "stale").write_text("0")

    result = fit(lambda: report_epoch(first_epoch(), loss=0), 0)

    assert list(result.metrics_dataframe["loss"]) == [3, 1, 2, 5, 0]
    assert content(result.checkpoint) == {"epoch": 3}
    assert not list(stored.glob(".partial*"))
    said.having("Going on without checkpoint_000003")


@pytest.mark.parametrize("step", ["_save", "_delete"])
def test_a_run_that_is_stopped_as_it_drops_a_checkpoint_leaves_no_other(
    fit, tmp_path, monkeypatch, step
):
    def loop():
        report_epoch(0)
        with monkeypatch.context() as patch:
            patch.setattr(RunDirectory, step, lambda *_: sys.exit())
            report_epoch(1)

    with pytest.raises(SystemExit):
        fit(loop, 0, num_to_keep=1)
    result = fit(lambda: None, 0, num_to_keep=1)

    assert content(result.checkpoint) == {"epoch": 1}
    assert [path.name for path in tmp_path.glob("run/*checkpoint*")] == ["checkpoint_000001"]
    assert not list(tmp_path.glob("run/.partial*"))


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ('"version":1', '"version":2', "Upgrade localray"),
        ('"status"', "", "is damaged"),
        ('"checkpoint_000001"', '"../elsewhere"', "is damaged"),
    ],
)
def test_a_record_that_cannot_be_used_is_left_alone(fit, stored, old, new, text):
    record = stored / "run.json"
    record.write_text(changed := record.read_text().replace(old, new))

    with pytest.raises(tune.TuneError, match=text):
        train.Result.from_path(stored)
    with pytest.raises(ValueError, match=text):
        fit(lambda: None, 0)

    assert record.read_text() == changed
