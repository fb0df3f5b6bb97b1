"""The stored format.

fixtures/version-1 was written by the first release, and killed in mid-run. Every release must
restore it as it is: never regenerate it, and add a new one beside it for a new version.
"""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from localray import tune
from localray.training import codec
from localray.tune.storage.reading import read_experiment
from tests.tune.trainables import content_of, count_up

FIXTURE = Path(__file__).parent / "fixtures" / "version-1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "exp")


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def snapshot_of(directory):
    (path,) = directory.glob("experiment_state-*.json")
    return path


def journal_of(directory):
    (path,) = directory.glob("journal-*")
    return path


def test_an_experiment_of_version_1_is_restored(runtime, stored):
    before = read_experiment(stored).trials
    assert [trial.status for trial in before] == ["TERMINATED", "ERROR", "RUNNING"]
    assert "trapped" in str(before[1].error)

    results = tune.Tuner.restore(stored, count_up).fit()

    assert (results.num_terminated, results.num_errors) == (4, 1)
    assert [result.config for result in results][:3] == [trial.config for trial in before]
    assert results[0].config["shape"] == (2, math.inf)
    assert results[2].metrics["start"] == 2
    assert content_of(results[0].checkpoint) == "4"


def test_a_journal_torn_anywhere_reads_as_its_whole_lines(stored):
    journal = journal_of(stored)
    *earlier, last = journal.read_bytes().splitlines(keepends=True)

    for length in range(0, len(last), 17):
        journal.write_bytes(b"".join(earlier) + last[:length])
        trial = read_experiment(stored).trials[2]
        assert (trial.last_result["step"], content_of(trial.checkpoint)) == (1, "1")


def edit_snapshot(directory, **fields):
    path = snapshot_of(directory)
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def as_written_by_ray(directory):
    snapshot_of(directory).write_text('{"trial_data": [], "runner_data": {}, "stats": {}}')


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: edit_snapshot(path, version=2), "version 2.*Upgrade"),
        (as_written_by_ray, "written by Ray"),
        (lambda path: snapshot_of(path).write_text('{"format": "loc'), "json is damaged"),
    ],
)
def test_an_unreadable_experiment_is_explained_and_left_alone(stored, spoil, message):
    spoil(stored)
    before = contents(stored)

    with pytest.raises(tune.TuneError, match=message):
        tune.Tuner.restore(stored, count_up)
    with pytest.raises(tune.TuneError, match=message):
        tune.run(count_up, name="exp", storage_path=stored.parent)

    assert contents(stored) == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: edit_snapshot(path, trials=[{}]), "json is damaged"),
        (lambda path: edit_snapshot(path, settings={"a": 1}), "damaged.*trainable_name"),
        (lambda path: edit_snapshot(path, journal="../other"), "not a plain file name"),
        (lambda path: journal_of(path).unlink(), "is missing"),
        (lambda path: journal_of(path).write_text("garbage\n{}\n"), "jsonl is damaged"),
    ],
)
def test_damage_within_a_file_is_named(stored, spoil, message):
    spoil(stored)

    with pytest.raises(tune.TuneError, match=message):
        tune.Tuner.restore(stored, count_up)


def test_a_restored_run_is_the_latest_even_if_the_clock_has_gone_back(runtime, stored):
    snapshot_of(stored).rename(stored / "experiment_state-2999-01-01_00-00-00_000000.json")

    tune.Tuner.restore(stored, count_up).fit()

    assert len(read_experiment(stored).trials) == 5


def test_results_stay_readable_when_the_users_class_is_gone(fit, tmp_path, monkeypatch):
    (tmp_path / "vanishing.py").write_text("class Model:\n    __repr__ = lambda self: 'a model'")
    monkeypatch.syspath_prepend(tmp_path)
    fit(count_up, {"model": __import__("vanishing").Model()})
    (tmp_path / "vanishing.py").unlink()
    del sys.modules["vanishing"]

    (result,) = tune.Tuner.restore(tmp_path / "exp", count_up).get_results()

    assert (result.metrics["score"], repr(result.config["model"])) == (4, "a model")


@pytest.mark.parametrize(
    "value",
    [{"a": [1, (2.5, None)], "b": {3}}, {1: "a", (2, 3): "b"}, {"$": "float"}, -math.inf, "\udc80"],
)
def test_plain_values_survive_strict_json_without_pickle(value):
    text = json.dumps(codec.encode(value), allow_nan=False)

    assert codec.decode(json.loads(text), unpickle=False) == value


def test_numpy_scalars_are_stored_as_numbers():
    assert json.dumps(codec.encode([np.float32(0.5), np.int64(2), np.True_])) == "[0.5, 2, true]"
