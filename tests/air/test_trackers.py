"""Logging to MLflow, with a local store, and to W&B, offline.

Both libraries are slow to import and keep threads and processes, so each test is one script.
"""

import importlib.util
import json
import struct

import pytest

from tests.support import start_driver

ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}

# The driver dies in the second trial, and is restored. The third trial fails.
EXPERIMENT = """
import json, os, pathlib, tempfile
import numpy
import localray as ray
from localray import tune

HERE = pathlib.Path(__file__).parent
os.chdir(HERE)
ray.init(num_cpus=1)

def train(config):
    for step in range(2 if tune.get_checkpoint() else 1, 3):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "weights").write_text(str(step))
            metrics = {"loss": config["x"] / step, "top@1": {"a": numpy.float32(1)}, "secret": 7}
            tune.report({**metrics, "thing": object}, checkpoint=tune.Checkpoint(folder))
    assert config["x"] != 3

class Crash(tune.Callback):
    def on_step_begin(self, trials, **info):
        if len(trials) > 1 and trials[1].checkpoint and not (HERE / "crashed").exists():
            (HERE / "crashed").touch()
            raise KeyError("the driver dies")

def tuner(trainable, name, values, callbacks=()):
    return tune.Tuner(
        trainable,
        param_space={"x": tune.grid_search(values), "net": {"depth": 2, "password": "p"}},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(name, HERE, callbacks=list(callbacks), verbose=0),
    )

def run_with(logger):
    try:
        tuner(train, "exp", [1, 2, 3], [logger, Crash()]).fit()
    except KeyError:
        return tune.Tuner.restore(str(HERE / "exp"), train).fit()
"""

MLFLOW = """
import mlflow
from localray.air.integrations.mlflow import MLflowLoggerCallback, setup_mlflow

URI = f"sqlite:///{HERE}/mlflow.db"
run_with(MLflowLoggerCallback(URI, tags={"team": "a'b"}, save_artifact=True))

def inside(config):
    exists = config["x"] != 3
    tracker = setup_mlflow(
        config, URI, experiment_name="inside" if exists else "absent",
        run_name=f"run {config['x']}", create_experiment_if_not_exists=exists,
    )
    tracker.log_metric("own", config["x"])
    tune.report({"loss": 0})

errors = tuner(inside, "second", [1, 2, 3]).fit().errors
client = mlflow.MlflowClient(URI)

def runs(name):
    found = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    return [
        {
            **run.data.to_dictionary(),
            "name": run.info.run_name,
            "status": run.info.status,
            "loss": [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")],
            "files": [file.path for file in client.list_artifacts(run.info.run_id)],
        }
        for run in sorted(found, key=lambda run: run.data.params["x"])
    ]

(HERE / "seen.json").write_text(json.dumps([runs("exp"), runs("inside"), str(errors[0])]))
"""

WANDB = """
from localray.air.integrations.wandb import WandbLoggerCallback, setup_wandb

(HERE / "key").write_bytes(b"\\xef\\xbb\\xbf" + b"k" * 40 + b"\\r\\n")
run_with(
    WandbLoggerCallback(
        "proj", api_key_file="key", excludes=["secret", "net/password"], upload_checkpoints=True,
        tags=["mine"],
    )
)
assert os.environ["WANDB_API_KEY"] == "k" * 40

def inside(config):
    setup_wandb(config, project="proj").log({"own": config["x"]})
    assert config["x"] == 1

tuner(inside, "second", [1, 2]).fit()
"""


def run_script(tmp_path, library, script):
    if not importlib.util.find_spec(library):
        pytest.skip(f"could not import {library!r}")
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    with start_driver(tmp_path, EXPERIMENT + script, env={**ENVIRONMENT, **homes}) as driver:
        try:
            output = driver.communicate()  # It can outlast `run_driver` on a busy machine.
        finally:
            driver.kill()
    assert driver.returncode == 0, "\n".join(output)


def test_mlflow_has_one_whole_run_for_each_trial(tmp_path):
    run_script(tmp_path, "mlflow", MLFLOW)

    logged, inside, error = json.loads((tmp_path / "seen.json").read_text())

    assert [run["status"] for run in logged] == ["FINISHED", "FINISHED", "FAILED"]
    assert [sorted(run["loss"]) for run in logged] == [[[1, x], [2, x / 2]] for x in (1, 2, 3)]
    first = logged[0]
    assert first["params"] == {"x": "1", "net/depth": "2", "net/password": "p"}
    assert (first["tags"]["team"], first["tags"]["trial_name"]) == ("a'b", first["name"])
    assert first["metrics"]["top_1/a"] == 1
    assert "result.json" in first["files"]
    assert [(run["name"], run["status"], run["metrics"]) for run in inside] == [
        (f"run {x}", "FINISHED", {"own": x}) for x in (1, 2)
    ]
    assert "'absent' does not exist" in error


def records(trial_directory):
    """What W&B has written for a trial's runs, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(trial_directory.glob("wandb/offline-run-*/*.wandb")):
        data, position, pieces = path.read_bytes(), 7, b""
        # It is LevelDB's log: blocks of 32 KiB, which hold pieces of records.
        while position + 7 <= len(data):
            if (room := -position % 2**15) in range(1, 7):
                position += room
                continue
            _, length, kind = struct.unpack_from("<IHB", data, position)
            pieces += data[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (1, 4):  # A whole record, or the last piece of one.
                yield Record.FromString(pieces)
                pieces = b""


def of_kind(trial_directory, kind):
    return [getattr(record, kind) for record in records(trial_directory) if record.HasField(kind)]


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_has_a_run_for_each_trial(tmp_path):
    run_script(tmp_path, "wandb", WANDB)

    first, restored, failed = (next(tmp_path.glob(f"exp/*_x={x}*")) for x in (1, 2, 3))
    run = of_kind(first, "run")[0]
    config = values(run.config.update)
    history = [values(row.item) for row in of_kind(first, "history")]
    assert (run.project, run.run_group, list(run.tags)) == ("proj", "exp", ["mine"])
    assert first.name.startswith(run.display_name) and run.display_name.endswith(run.run_id)
    assert (config["x"], config["net"]) == (1, {"depth": 2})
    assert [(row["loss"], row["top@1/a"]) for row in history] == [(1, 1), (0.5, 1)]
    assert not history[0].keys() & {"secret", "thing", "done", "pid"}
    assert [a.manifest.contents[0].path for a in of_kind(first, "artifact")] == ["weights"] * 2
    assert len({run.run_id for run in of_kind(restored, "run")}) == 1
    assert [of_kind(trial, "exit")[-1].exit_code for trial in (first, restored, failed)] == [
        0,
        0,
        1,
    ]

    inside = [next(tmp_path.glob(f"second/*_x={x}*")) for x in (1, 2)]
    assert [values(of_kind(trial, "history")[0].item)["own"] for trial in inside] == [1, 2]
    assert [of_kind(trial, "exit")[0].exit_code for trial in inside] == [0, 1]
    assert of_kind(inside[0], "run")[0].run_group == "second"
