"""Experiments on a real S3 server, and in file systems that the user gives."""

import contextlib
import gc
import gzip
import sys
import threading
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest

from localray import tune
from localray.filesystems.location import Location
from localray.tune.storage import mirror
from localray.tune.storage.reading import read_experiment
from tests.s3 import BUCKET, REGION, S3Server
from tests.support import wait_until
from tests.tune.trainables import content_of, count_up, report_with_checkpoint

KEEP_ONE = tune.CheckpointConfig(num_to_keep=1)


@pytest.fixture
def uri(server):
    return f"s3://{BUCKET}/runs{server.query}"


@pytest.fixture
def quick_uploads(monkeypatch):
    monkeypatch.setattr(mirror, "_PERIOD", 0.05)
    monkeypatch.setattr(mirror, "_LAST_PAUSE", 0.01)


def refusal(respond, status, code):
    respond(status, [("Content-Type", "application/xml")])
    return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]


class Outage:
    """While it is on, the server refuses every write, with an error that pyarrow does not retry."""

    def __init__(self, server):
        self.is_on, self.refused, self._moto = False, [], server.moto
        server.intercept = self

    def __call__(self, request, respond):
        if not self.is_on or request["REQUEST_METHOD"] in ("GET", "HEAD"):
            return self._moto(request, respond)
        self.refused.append(request["PATH_INFO"])
        return refusal(respond, "409 Conflict", "OperationAborted")


def stored_step(path):
    trials = read_experiment(path).trials
    return trials and trials[0].last_result.get("step")


# Where it goes


def test_the_endpoint_in_a_uri_is_used_under_a_policy_for_one_prefix(server, fit, tmp_path):
    """The names have all that a URI or a pattern gives a meaning to."""
    (trap := tmp_path / "trap").touch()
    asked_default = []

    def default(request, respond):
        asked_default.append(request["PATH_INFO"])
        return refusal(respond, "403 Forbidden", "AccessDenied")

    def only_below_runs(request, respond):
        target = request["PATH_INFO"] + request["QUERY_STRING"]
        if "runs" in target or "delete" in target:
            return other.moto(request, respond)
        return refusal(respond, "403 Forbidden", "AccessDenied")

    with contextlib.closing(S3Server()) as other:
        server.intercept, other.intercept = default, only_below_runs
        failed = fit(
            count_up,
            {"trap": str(trap)},
            name="layers[64, 64] 5%",
            storage_path=f"s3://{BUCKET}/runs/{other.query}",
            checkpoint_config=KEEP_ONE,
            trial_dirname_creator=lambda trial: "why?x=*#1",
        )
        trap.unlink()
        (result,) = tune.Tuner.restore(failed.experiment_path, count_up, resume_errored=True).fit()

        assert failed.experiment_path == f"s3://{BUCKET}/runs/layers[64, 64] 5%{other.query}"
        assert list(result.metrics_dataframe["start"]) == [0, 0, 2, 2]
        assert content_of(tune.Result.from_path(result.path).checkpoint) == "4"
        keys = other.keys("runs/")
    assert not asked_default
    assert len([key for key in keys if key.endswith("/state")]) == 1
    assert "runs/layers[64, 64] 5%/why?x=*#1/result.json" in keys
    assert not [key for key in keys if "journal" in key or ".lock" in key]


@pytest.mark.parametrize("kind", ["s3", "subtree", "fsspec"])
def test_an_experiment_is_stored_and_restored_in_a_storage_filesystem(server, fit, tmp_path, kind):
    (trap := tmp_path / "trap").touch()
    root = f"{tmp_path}/runs" if kind == "fsspec" else f"{BUCKET}/runs"
    filesystem = {
        "s3": pyarrow.fs.S3FileSystem(endpoint_override=server.url, region=REGION),
        "subtree": pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()),
        "fsspec": pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fsspec.filesystem("file"))),
    }[kind]
    where = {"name": "e[1]", "storage_path": root, "storage_filesystem": filesystem}
    failed = fit(count_up, {"trap": str(trap)}, checkpoint_config=KEEP_ONE, **where)
    trap.unlink()
    path = failed.experiment_path
    assert (path, failed.filesystem) == (f"{root}/e[1]", filesystem)
    assert tune.Tuner.can_restore(path, filesystem)

    tune.Tuner.restore(path, count_up, resume_errored=True, storage_filesystem=filesystem).fit()

    (trial,) = tune.ExperimentAnalysis(path, storage_filesystem=filesystem).trials
    result = tune.Result.from_path(trial.path, filesystem)
    assert list(result.metrics_dataframe["start"]) == [0, 0, 2, 2]
    assert content_of(tune.Checkpoint(result.checkpoint.path, result.filesystem)) == "4"
    assert sum("checkpoint" in name for name in Location(trial.path, filesystem).names()) == 1


def test_brackets_are_no_pattern_to_fsspec_either(tmp_path):
    root = Location.of(tmp_path, fsspec.filesystem("memory"))
    for name in ("a[1]/inner/file", "a1/file"):
        (root / name).write(b"data")

    (root / "a[1]").remove()

    assert root.file_names() == ["a1/file"]


def test_a_local_filesystem_is_the_plain_disk(runtime, tmp_path):
    where = {"storage_path": tmp_path, "storage_filesystem": pyarrow.fs.LocalFileSystem()}

    (trial,) = tune.run(count_up, verbose=0, **where).trials

    assert trial.local_path == trial.path


def test_checkpoints_come_back_as_they_were_even_if_empty(uri, fit, tmp_path):
    packed = gzip.compress(b"weights")
    (tmp_path / "empty").mkdir()
    (tmp_path / "full/inner").mkdir(parents=True)
    (tmp_path / "full/inner/model.gz").write_bytes(packed)

    def train(config):
        for name in ("empty", "full"):
            tune.report({}, checkpoint=tune.Checkpoint.from_directory(tmp_path / name))

    ((empty, _), (full, _)) = fit(train, storage_path=uri)[0].best_checkpoints
    full.update_metadata({"epoch": 1})

    assert Path(empty.to_directory(tmp_path / "a")).is_dir()
    assert Path(full.to_directory(tmp_path / "b"), "inner/model.gz").read_bytes() == packed
    assert (empty.get_metadata(), full.get_metadata()) == ({}, {"epoch": 1})


def test_a_missing_bucket_is_an_error_before_any_trial(server, fit, gate):
    with pytest.raises(OSError, match="nowhere"):
        fit(lambda config: gate.arrive(), storage_path=f"s3://nowhere/runs{server.query}")

    assert not gate.arrivals()


def test_an_endpoint_is_never_ignored(uri, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.fs", None)

    with pytest.raises(ImportError, match="pip install pyarrow"):
        tune.Tuner.can_restore(uri)
    with pytest.raises(ValueError, match="endpoint_override"):
        tune.Tuner.can_restore(uri.replace("s3:", "memory:"))


def test_a_local_path_needs_neither_pyarrow_nor_fsspec(fit, monkeypatch):
    for name in ("pyarrow", "pyarrow.fs", "fsspec", "fsspec.core"):
        monkeypatch.setitem(sys.modules, name, None)

    assert content_of(fit(count_up)[0].checkpoint) == "4"


# When it is uploaded


def test_trials_go_on_while_an_upload_hangs(server, uri, fit, quick_uploads):
    is_held, may_go_on = threading.Event(), threading.Event()

    def hold_results(request, respond):
        if request["PATH_INFO"].endswith("result.json") and request["REQUEST_METHOD"] != "GET":
            is_held.set()
            may_go_on.wait()
        return server.moto(request, respond)

    class Watches(tune.Callback):
        def on_trial_result(self, result, **info):
            if result["step"] == 1:
                wait_until(is_held.is_set, "an upload is under way")
            if result["step"] == 20:
                may_go_on.set()

    def train(config):
        for step in range(21):
            tune.report({"step": step})

    server.intercept = hold_results
    try:
        (result,) = fit(train, storage_path=uri, callbacks=[Watches()])
    finally:
        may_go_on.set()

    assert list(result.metrics_dataframe["step"]) == list(range(21))


def test_an_experiment_outlives_an_outage_and_catches_up(server, uri, fit, quick_uploads, caplog):
    outage, path = Outage(server), (Location.of(uri) / "exp").path

    def has_refused(name):
        return any(key.endswith(name) for key in outage.refused)

    def end_outage():
        wait_until(lambda: has_refused("/state"), "a checkpoint has been refused")
        wait_until(lambda: "Cannot upload" in caplog.text, "the driver has been refused")
        outage.is_on = False

    class Watches(tune.Callback):
        def on_trial_result(self, result, **info):
            if result["step"] == 1:
                outage.is_on = True
            if result["step"] == 3:  # No snapshot has been due, so this comes from the journal.
                wait_until(lambda: stored_step(path) == 2, "the upload has caught up")

    repair = threading.Thread(target=end_outage)
    repair.start()
    (result,) = fit(count_up, storage_path=uri, callbacks=[Watches()])
    repair.join()

    assert result.error is None
    assert [content_of(each) for each, _ in result.best_checkpoints] == ["1", "2", "3", "4"]
    assert "work again" in caplog.text


def test_nothing_is_lost_if_the_last_upload_fails(server, uri, fit, monkeypatch, gate):
    monkeypatch.setattr(mirror, "_LAST_TRIES", 0)
    outage, path = Outage(server), (Location.of(uri) / "exp").path

    class CutsOff(tune.Callback):
        def on_trial_complete(self, **info):
            outage.is_on = True

    def train(config):
        report_with_checkpoint({"step": gate.arrive()}, "kept")

    options = {"name": "exp", "storage_path": uri, "verbose": 0}
    message = r"last upload .* Nothing is lost.* /\S+localray-tune"
    with pytest.raises(tune.TuneError, match=message):
        tune.run(train, callbacks=[CutsOff()], **options)
    outage.is_on = False
    (result,) = tune.Tuner.restore(path, train).fit()

    assert (stored_step(path), len(gate.arrivals())) == (1, 1)
    assert (len(result.metrics_dataframe), content_of(result.checkpoint)) == (1, "kept")
    assert not server.keys("runs/exp/journal")


def test_a_last_upload_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_STALL", 0)
    monkeypatch.setattr(mirror, "_PERIOD", 0.01)
    may_go_on = threading.Event()
    monkeypatch.setattr(Location, "upload_file", lambda *_: may_go_on.wait())
    uploads = mirror.Mirror(str(tmp_path), Location("memory://runs"), records=(), private=())
    uploads.start()
    (tmp_path / "file").touch()

    with pytest.raises(TimeoutError, match="no file has been uploaded"):
        uploads.finish()

    uploads.stop()
    may_go_on.set()


def test_population_based_training_copies_remote_checkpoints(uri, fit):
    scheduler = tune.schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={"x": [1, 9]},
        synch=True,
    )
    space = {"x": tune.grid_search([1, 9]), "steps": 2}

    results = fit(
        count_up, space, storage_path=uri, scheduler=scheduler, metric="score", mode="max"
    )

    assert [content_of(each) for each, _ in results[0].best_checkpoints][:3] == ["1", "1", "2"]


def test_the_remote_experiment_is_whole_after_every_write(server, uri, fit, monkeypatch):
    monkeypatch.setattr(mirror, "_PERIOD", 0)
    monkeypatch.setattr("localray.tune.storage.writing._PERIOD", 0)
    monkeypatch.setattr("localray.tune.storage.writing._TIME_SHARE", 0)
    path, seen, faults = (Location.of(uri) / "exp").path, set(), []

    def checking(change):
        def checked(location, *arguments):
            change(location, *arguments)
            try:
                for trial in read_experiment(path).trials if tune.Tuner.can_restore(path) else ():
                    if step := trial.last_result.get("step"):
                        seen.add(step)
                        assert content_of(trial.checkpoint) == str(step)
                        assert len(tune.Result.from_path(trial.path).metrics_dataframe) >= step
            except Exception as fault:
                faults.append(fault)

        return checked

    class Waits(tune.Callback):
        def on_trial_result(self, result, **info):
            wait_until(lambda: result["step"] - 1 in seen | {0} or faults, "it is uploaded")

    monkeypatch.setattr(Location, "write", checking(Location.write))
    monkeypatch.setattr(Location, "remove", checking(Location.remove))
    fit(count_up, {"steps": 3}, storage_path=uri, checkpoint_config=KEEP_ONE, callbacks=[Waits()])

    assert (faults, seen) == ([], {1, 2, 3})


def test_an_upload_that_fails_halfway_leaves_the_old_object(server, uri):
    (file := Location.of(uri) / "file").write(b"old")

    def refuse_the_data(request, respond):
        if request["REQUEST_METHOD"] == "PUT" and not refused:
            refused.append(request["QUERY_STRING"])
            return refusal(respond, "409 Conflict", "OperationAborted")
        return server.moto(request, respond)

    refused, server.intercept = [], refuse_the_data
    with pytest.raises(OSError, match="OperationAborted"):
        file.write(b"new")
    gc.collect()  # pyarrow closes a stream again when it destroys it.

    assert file.read() == b"old"
