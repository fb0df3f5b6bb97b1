"""The pickles within experiments that the first release stored still load, and still work.

A pickle names the module that defines each class in it, and that class's attributes. Tune puts a
repr in place of one that fails to load, so a moved class would otherwise go unnoticed. If a test
here fails, keep the old name importable. Never regenerate the experiments in fixtures/pickles.
"""

import base64
import importlib
import json
import pickle
import pickletools
import shutil
import struct
import sys
from pathlib import Path

import pyarrow
import pytest

import localray
from localray import tune
from localray.exceptions import ActorDiedError, RayTaskError
from localray.tune.experiment import Trial

FIXTURES = Path(__file__).parent / "fixtures" / "pickles"
WRITTEN_IN = "/tmp/localray-fixture"

needs_python_3_11 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="The experiment holds bytecode of Python 3.11."
)


@pytest.fixture(autouse=True)
def user(monkeypatch):
    """The user's module, under the name that it had. Trials find it on the same path."""
    monkeypatch.syspath_prepend(FIXTURES)
    return importlib.import_module("stored_user_code")


@pytest.fixture
def stored(tmp_path):
    return copy_of("by-reference", tmp_path)


@pytest.fixture
def results(stored, user):
    return tune.Tuner.restore(stored, user.Summer).get_results()


@pytest.fixture
def held(results):
    """What each Holder holds. One that has not loaded stays, and fails the test that uses it."""
    return {name: getattr(it, "value", it) for name, it in results[0].config["held"].items()}


def copy_of(name, tmp_path):
    """A copy of the experiment whose pickles find their input files where those are now."""

    def relocate(record):
        if record.get("$") == "object":
            content = relocated(base64.b64decode(record["pickle"]))
            record["pickle"] = base64.b64encode(content).decode()
        return record

    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    (snapshot,) = directory.glob("experiment_state-*.json")
    snapshot.write_text(json.dumps(json.loads(snapshot.read_text(), object_hook=relocate)))
    return directory


def relocated(content):
    """Replaces the paths of input files. Frames are optional, and their lengths would be wrong."""
    operations = list(pickletools.genops(content))
    ends = [start for _, _, start in operations[1:]] + [len(content)]
    parts = []
    for (opcode, argument, start), end in zip(operations, ends, strict=True):
        if isinstance(argument, str) and argument.startswith(f"{WRITTEN_IN}/inputs/"):
            path = argument.replace(WRITTEN_IN, str(FIXTURES)).encode()
            parts.append(pickle.BINUNICODE + struct.pack("<I", len(path)) + path)
        elif opcode.name != "FRAME":
            parts.append(content[start:end])
    return b"".join(parts)


def assert_is_like(old, new):
    assert type(old) is type(new)
    assert [name for name in vars(new) if not hasattr(old, name)] == []


def test_each_public_class_is_found_where_it_was_defined(results):
    classes = results[0].config["classes"]

    assert {"localray.tune:Callback", "localray.tune.search:Searcher"} <= classes.keys()
    for path, holder in classes.items():
        module, _, name = path.partition(":")
        assert getattr(holder, "value", None) is getattr(importlib.import_module(module), name), (
            path
        )


def test_the_errors_of_failed_trials_come_back(results, user):
    raised, crashed = results[1].error, results[2].error

    assert isinstance(raised, RayTaskError) and isinstance(raised, user.Diverged)
    assert (type(raised.cause), raised.cause.step) == (user.Diverged, 2)
    assert "raise Diverged(2)" in str(raised)
    assert isinstance(crashed, ActorDiedError)
    assert "exit code 1" in str(crashed)


def test_nested_errors_come_back(held, user):
    for name, new in user.errors().items():
        assert_is_like(held[name], new)
        assert held[name].args == new.args

    cancelled = held["error-with-id"]
    assert isinstance(cancelled.task_id, localray.TaskID)
    assert cancelled.task_id.hex() in str(cancelled)


def test_a_nested_trial_and_its_results_come_back(held):
    trial, (result,) = held["trial"], held["results"]

    assert_is_like(trial, Trial("new"))
    assert (trial.is_finished(), trial.last_result["score"]) == (True, 15)
    assert trial.checkpoint.path == f"{trial.path}/checkpoint_000002"
    assert (result.config, result.checkpoint) == ({"x": 5}, trial.checkpoint)
    assert held["results"].get_best_result("score", "max").metrics["score"] == 15


def test_nested_domains_draw_what_new_ones_do(held, user):
    def draws(domain):
        return repr(domain.sample({"x": 4}, size=5, random_state=1))

    for name, new in user.domains().items():
        assert_is_like(held[name], new)
        assert draws(held[name]) == draws(new), name


def test_nested_stoppers_remember_what_they_have_seen(held, user):
    def verdicts(stopper):
        results = ({"score": 1, "training_iteration": step} for step in range(2, 6))
        return [(stopper("trial", result), stopper.stop_all()) for result in results]

    assert [stop for stop, _ in verdicts(held["iterations"])] == [False, True, True, True]
    for name, new in user.stoppers().items():
        assert_is_like(held[name], new)
        assert name == "iterations" or verdicts(held[name]) == verdicts(new), name


def test_nested_resources_configs_and_checkpoints_come_back(held, user):
    for name, new in user.values().items():
        assert_is_like(held[name], new)
        assert held[name] == new

    assert held["resources"].required_resources == {"CPU": 1, "GPU": 0.5}
    assert isinstance(held["checkpoint"], tune.Checkpoint)
    with held["checkpoint"].as_directory() as directory:
        assert Path(directory, "weights").read_text() == "1 2 3"


def test_nested_schedulers_searchers_loggers_and_reporters_run_an_experiment(held, user, fit):
    for name, new in user.plugins().items():
        argument, _, short_name = name.partition(":")
        old = held[name]
        assert_is_like(*((old[0], new[0]) if argument == "callbacks" else (old, new)))
        space = {} if short_name in ("limiter", "repeater") else {"x": tune.uniform(1, 2)}
        options = {"metric": "score", "mode": "max", "num_samples": 2, argument: old}

        results = fit(user.climb, space, name=short_name, **options)

        assert (results.num_terminated, results.num_errors) == (2, 0), name


def test_datasets_read_their_files_and_run_their_steps(runtime, results):
    config = results[0].config

    assert isinstance(config["parquet"], localray.data.Dataset)
    assert config["parquet"].take_all() == [{"n": 6, "year": "2025"}, {"n": 8, "year": "2025"}]
    assert config["csv"].take(2) == [{"n": 11, "name": "one"}, {"n": 12, "name": "two"}]
    assert [row["n"] for row in config["table"].filter(lambda row: row["n"] > 2).take()] == [4, 6]
    assert config["range"].count() == 3


@pytest.mark.skipif(
    int(pyarrow.__version__.partition(".")[0]) < 27,
    reason="An older pyarrow cannot load the ParseOptions that version 27 has pickled.",
)
def test_a_dataset_keeps_its_csv_options(runtime, tmp_path, user):
    (result,) = tune.Tuner.restore(copy_of("csv-options", tmp_path), user.climb).get_results()

    assert result.config["rows"].take(1) == [{"n;name": "1;one"}]


def test_the_experiment_resumes_with_the_users_own_classes(runtime, stored, user, caplog):
    results = tune.Tuner.restore(stored, user.Summer, resume_errored=True).fit()

    assert [result.config["x"] for result in results] == [1, 2, 3, 4, 5]  # The searcher.
    assert [result.metrics["total"] for result in results] == [36] * 5  # The stopper, the Dataset.
    assert [result.metrics["resumed_at"] for result in results] == [0, 12, 12, 12, 0]
    assert Path(results[4].path, "scheduled").exists()
    assert 0.001 <= results[4].config["rate"] <= 0.1
    assert Path(results[4].path).name == "trial-5"
    assert (stored / "completed").read_text() == "[1, 2, 3, 4, 5]"  # The callback and its state.
    assert "Going on without" not in caplog.text  # Nothing else shows that the reporter is back.


@needs_python_3_11
def test_classes_and_lambdas_of_a_script_come_back(runtime, tmp_path, user, fit):
    stored = copy_of("by-value", tmp_path)

    _, result = tune.Tuner.restore(stored, user.climb).fit()  # The second trial is new.

    assert (result.config["x"], result.config["next"]) == (7, 8)
    assert result.metrics["training_iteration"] == 2
    assert Path(result.path, "scheduled").exists()
    assert Path(result.path, "note").read_text() == str(result.metrics["score"])
    assert result.config["rows"].take_all() == [{"n": 2, "name": "two"}]
    (trained,) = fit(result.config["model"], stop={"training_iteration": 1})
    assert trained.metrics["answer"] == 42


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("checkpoint", "Checkpoint"),
        ("codec", "Unloadable script_class"),
        ("config", "CheckpointConfig"),
        ("errors", "ArgumentError TuneError as_tune_error"),
        ("resources", "PlacementGroupFactory"),
        ("retention", "SavedCheckpoint"),
        ("storage.context", "StorageContext"),
        ("storage.location", "Location"),
        ("trainable.session", "TuneContext get_checkpoint get_context report"),
    ],
)
def test_what_has_moved_still_loads_by_its_old_name(module, names):
    for name in names.split():
        assert pickle.loads(f"clocalray.tune.{module}\n{name}\n.".encode()).__name__ == name
