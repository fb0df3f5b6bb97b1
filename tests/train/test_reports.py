"""Metrics, checkpoints and where they are stored."""

import atexit
import os
import sys
import threading

import numpy as np
import pytest

import localray as ray
from localray import air, train, tune
from localray.train.messages import CHUNK
from localray.util import state
from tests.support import run_driver
from tests.train.support import Recorder, content, first_epoch, rank, report, report_epoch

ASYNC, NO_UPLOAD = train.CheckpointUploadMode.ASYNC, train.CheckpointUploadMode.NO_UPLOAD


def test_every_report_of_every_rank_is_kept_and_none_waits_for_a_rank(runtime, fit, gate):
    def loop():
        if rank() == 1:
            gate.wait_for_arrivals()
        metrics = {"nested": {}}
        for step in range(3000):
            metrics["nested"]["value"] = step + rank()  # A report is a copy.
            train.report(metrics)
        gate.arrive()

    result = fit(loop, callbacks=[recorder := Recorder()])

    assert (result.metrics, result.checkpoint) == ({"nested": {"value": 2999}}, None)
    assert list(result.metrics_dataframe["nested/value"]) == list(range(3000))
    means = result.rank_metrics_dataframe.groupby("report").mean()["nested/value"]
    assert list(means) == [step + 0.5 for step in range(3000)]
    assert recorder.rounds[7] == [{"nested": {"value": 7}}, {"nested": {"value": 8}}]
    assert len(recorder.rounds) == 3000


def test_workers_have_their_environment_and_run_their_exit_hooks(runtime, fit, tmp_path):
    def loop():
        atexit.register((tmp_path / f"{os.environ['WORD']}-{rank()}").touch)

    fit(loop, worker_runtime_env={"env_vars": {"WORD": "bye"}})

    assert sorted(path.name for path in tmp_path.glob("bye-*")) == ["bye-0", "bye-1"]
    assert not state.list_tasks(filters=[("name", "=", "TrainWorker.__ray_terminate__")])


def test_metrics_of_any_kind_survive(fit):
    metrics = {"inf": float("inf"), "np": np.float32(0.5), 3: (1, None), "$": "é\n"}

    result = fit(
        lambda: train.report({**metrics, "array": np.ones(2), "lock": threading.Lock()}), 0
    )

    stored = train.Result.from_path(result.path).metrics
    assert list(stored.pop("array")) == [1, 1]
    assert "lock" in repr(stored.pop("lock"))
    assert stored == metrics


def test_tunes_and_airs_spellings_work_in_a_worker(fit):
    def loop():
        tune.report({"size": air.session.get_world_size()})
        air.session.report({"name": air.session.get_experiment_name()})

    fit(loop, 0, callbacks=[recorder := Recorder()])

    assert recorder.rounds == [[{"size": 1}], [{"name": "run"}]]
    assert air.ScalingConfig is train.ScalingConfig


def test_trains_names_work_in_a_trial_and_its_experiment_restores(runtime, tmp_path):
    def trial(config):
        report({"rank": rank(), "modules": [n for n in sys.modules if "train.exec" in n]}, {"a": 1})

    config = train.RunConfig("exp", tmp_path, failure_config=train.FailureConfig(2), verbose=0)
    tune.Tuner(trial, run_config=config).fit()

    (result,) = tune.Tuner.restore(tmp_path / "exp", trial).fit()
    assert (result.metrics["rank"], result.metrics["modules"]) == (0, [])
    assert content(result.checkpoint) == {"a": 1}


def test_where_ranks_write_one_file_the_lowest_ranks_stays(runtime, fit):
    def loop():
        report({"rank": rank()}, {"model": rank()})
        report({"rank": rank()}, {"model": rank()} if rank() == 1 else None)
        return content(train.get_all_reported_checkpoints()[-1].checkpoint)

    result = fit(loop)

    assert [(content(each), metrics) for each, metrics in result.best_checkpoints] == [
        ({"model": 0}, {"rank": 0}),
        ({"model": 1}, {"rank": 1}),
    ]
    assert result.return_value == {"model": 1}


def test_every_rank_gets_the_checkpoint_of_its_latest_report(runtime, fit):
    def loop():
        for epoch in range(20):
            report_epoch(epoch)
            assert first_epoch() == epoch + 1

    assert fit(loop).metrics == {"epoch": 19}


def test_a_score_that_is_never_reported_is_pointed_out(fit, said):
    def loop(epochs=2):
        for epoch in range(epochs):
            report_epoch(epoch)

    result = fit(loop, 0, num_to_keep=1, checkpoint_score_attribute="los")

    assert content(result.checkpoint) == {"epoch": 1}
    assert said.texts == [
        said.having("'los', so it counts as the worst. Its metrics are ['epoch']")
    ]


def test_a_forked_child_is_told_that_it_cannot_report(runtime, fit):
    def loop():
        if not (child := os.fork()):
            try:
                train.report({})
            except RuntimeError as error:
                os._exit(7 * ("cannot talk to the trainer" in str(error)))
            os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    result = fit(loop, 1)

    assert (result.return_value, result.metrics) == (7, None)
    assert result.metrics_dataframe.empty and result.rank_metrics_dataframe.empty


def test_a_name_that_is_used_again_is_one_checkpoint(fit):
    def loop():
        for epoch in range(3):
            report({"epoch": epoch}, {"epoch": epoch}, checkpoint_dir_name="latest")
            assert content(train.get_checkpoint()) == {"epoch": epoch}

    ((checkpoint, metrics),) = fit(loop, 0, num_to_keep=1).best_checkpoints

    assert content(checkpoint) == metrics == {"epoch": 2}


def test_training_goes_on_during_an_upload_in_the_background(fit, tmp_path):
    trained_on = threading.Event()

    def upload(checkpoint, name):
        assert trained_on.wait(30)
        return train.Checkpoint(checkpoint.to_directory(tmp_path / "elsewhere" / name))

    def loop():
        for epoch, function in enumerate([upload, None]):
            (directory := tmp_path / f"local-{epoch}").mkdir()
            (directory / "epoch").write_text(str(epoch))
            options = {"checkpoint_upload_mode": ASYNC, "checkpoint_upload_fn": function}
            train.report({}, train.Checkpoint(directory), **options)
        assert train.get_all_reported_checkpoints(timeout_s=0) == []
        trained_on.set()

    result = fit(loop, 0)

    assert [content(each) for each, _ in result.best_checkpoints] == [{"epoch": 0}, {"epoch": 1}]
    assert not list(tmp_path.glob("local-*"))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_failed_upload_in_the_background_fails_the_run(fit, tmp_path, num_workers):
    def loop():
        train.report({}, train.Checkpoint(tmp_path / "absent"), checkpoint_upload_mode=ASYNC)

    if num_workers:
        ray.init("local", num_cpus=1)
    with pytest.raises(train.WorkerGroupError, match="absent is none"):
        fit(loop, num_workers)


def test_a_checkpoint_that_is_not_uploaded_is_never_deleted(fit, tmp_path):
    def loop():
        for epoch in range(first_epoch(), 2):
            (directory := tmp_path / f"own-{epoch}").mkdir()
            (directory / "epoch").write_text(str(epoch))
            train.report({}, train.Checkpoint(directory), checkpoint_upload_mode=NO_UPLOAD)

    fit(loop, 0, num_to_keep=1)

    assert fit(loop, 0).checkpoint.path == str(tmp_path / "own-1")
    assert content(train.Checkpoint(tmp_path / "own-0")) == {"epoch": 0}


def test_a_function_can_go_on_after_a_report_that_was_refused(fit, tmp_path):
    def loop():
        for error, arguments in [
            (TypeError, [0.5]),
            (TypeError, [{}, str(tmp_path)]),
            (FileNotFoundError, [{}, train.Checkpoint(tmp_path / "absent")]),
            (ValueError, [{}, train.Checkpoint(tmp_path)]),
            (ValueError, [{}, train.Checkpoint(tmp_path / "run")]),
            (ValueError, [{}, train.Checkpoint(tmp_path), "../up"]),
            (ValueError, [{}, train.Checkpoint(tmp_path), "run.json"]),
        ]:
            with pytest.raises(error):
                train.report(*arguments)
        report_epoch(0)

    assert [content(each) for each, _ in fit(loop, 0).best_checkpoints] == [{"epoch": 0}]
    assert not list(tmp_path.glob("run/.partial*"))


def sharded_with_one_crash():
    start = first_epoch()
    for epoch in range(start, 3):
        report({"epoch": epoch, "start": start}, {"epoch": epoch, f"rank/{rank()}": epoch})
        if not start and rank() == 1:
            os._exit(1)


def test_a_run_in_an_object_store_survives_a_crash(server, runtime, fit):
    uri = f"s3://bucket/runs{server.query}"

    result = fit(sharded_with_one_crash, storage_path=uri, max_failures=1, num_to_keep=1)

    stored = train.Result.from_path(result.path)
    assert stored.metrics == {"epoch": 2, "start": 1}
    assert content(stored.checkpoint) == {"epoch": 2, "rank/0": 2, "rank/1": 2}
    assert list(stored.metrics_dataframe["epoch"])[-2:] == [1, 2]
    assert len({key.split("/")[2] for key in server.keys("runs") if "checkpoint_" in key}) == 1


def test_checkpoints_travel_through_the_driver_to_storage_that_only_it_sees(runtime, fit, tmp_path):
    def loop():
        if not (start := train.get_checkpoint()):
            (directory := tmp_path / f"large-{rank()}").mkdir()
            (directory / f"weights-{rank()}").write_bytes(bytes([rank()]) * (CHUNK + rank()))
            (directory / "empty").touch()
            train.report({}, train.Checkpoint(directory))
            os._exit(1)
        return {name: os.path.getsize(f"{start.path}/{name}") for name in os.listdir(start.path)}

    result = fit(loop, storage_path=f"memory://{tmp_path.name}", max_failures=1)

    assert result.return_value == {"weights-0": CHUNK, "weights-1": CHUNK + 1, "empty": 0}
    result._location.remove()


def test_progress_is_one_line_in_a_terminal(tmp_path):
    pexpect = pytest.importorskip("pexpect")
    (tmp_path / "driver.py").write_text(
        f"""
import os, time
from localray import train
from localray.train.data_parallel_trainer import DataParallelTrainer

def loop():
    train.report({{"loss": 0.123456, "odd\\033[2J": 1}})
    while not os.path.exists("seen"):
        time.sleep(0.02)

DataParallelTrainer(loop, run_config=train.RunConfig("demo", {str(tmp_path)!r})).fit()
"""
    )
    with pexpect.spawn(sys.executable, ["driver.py"], cwd=tmp_path, timeout=60) as terminal:
        terminal.expect_exact("demo: training on 1 worker.")
        terminal.expect(rb"\rdemo: 1 report in [0-9:]+, loss=0.1235, odd\\x1b\[2J=1\x1b\[K\r")
        (tmp_path / "seen").touch()
        terminal.expect_exact("demo: finished after 1 report")
        terminal.expect(pexpect.EOF)


def test_one_worker_runs_in_the_callers_thread_with_no_runtime(fit, capsys):
    def loop(config):
        config["threads"].append(threading.current_thread())
        report_epoch(first_epoch())
        1 / len(config["threads"][1:])

    config = {"threads": []}
    with pytest.raises(ZeroDivisionError):
        fit(loop, 0, train_loop_config=config, verbose=0)
    result = fit(loop, 0, train_loop_config=config, verbose=0)

    assert config["threads"] == [threading.current_thread()] * 2
    assert result.metrics == {"epoch": 1}
    assert not ray.is_initialized() and train.get_checkpoint() is None
    assert capsys.readouterr().err == ""


def test_a_gang_trains_in_local_mode(fit):
    ray.init(local_mode=True, num_cpus=2)

    result = fit(lambda: report({}, {f"rank-{rank()}": os.getpid()}))

    assert content(result.checkpoint) == {"rank-0": os.getpid(), "rank-1": os.getpid()}


def test_a_script_that_imports_ray_trains_under_the_alias(tmp_path):
    from localray.core.real_ray import ALIAS_DIRECTORY

    source = """
        import ray.train.collective, ray.train.torch
        from ray.air.config import ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        from ray.tune.integration.ray_train import TuneReportCallback

        def loop():
            ray.train.report({"size": ray.train.get_context().get_world_size()})

        print(DataParallelTrainer(loop, scaling_config=ScalingConfig(num_workers=1)).fit().metrics)
    """
    env = {"PYTHONPATH": ALIAS_DIRECTORY, "HOME": str(tmp_path)}

    assert run_driver(tmp_path, source, env=env)[0] == "{'size': 1}\n"
    assert len(list(tmp_path.glob("ray_results/ray_train_run-*/run.json"))) == 1
