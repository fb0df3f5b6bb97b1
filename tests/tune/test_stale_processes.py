"""A trial's process that was given up for lost, and goes on writing."""

import os
from pathlib import Path

import pytest

from localray import tune
from localray.filesystems.location import Location
from localray.tune.execution.launcher import Launcher
from localray.tune.trainable.worker import TrialWorker
from tests.s3 import BUCKET
from tests.tune.test_restore import Crash
from tests.tune.trainables import content_of, count_up, report_with_checkpoint


@pytest.fixture(params=["disk", "s3"])
def storage(request, tmp_path, s3_library):
    """Ask for it before `fit`."""
    if request.param == "disk":
        return str(tmp_path)
    return f"s3://{BUCKET}/runs{request.getfixturevalue('server').query}"


@pytest.fixture
def straggle(monkeypatch):
    """Plays the trial's first process, on a host that was cut off: it saves as it was told to."""
    assignments, assign = [], Launcher.assignment

    def keep(*arguments):
        assignments.append(assign(*arguments))
        return assignments[-1]

    def save_stale_state(config):
        while True:
            report_with_checkpoint({}, "stale")

    def straggle(steps):
        monkeypatch.setattr("localray.core.owners._process.state", {})
        monkeypatch.setenv("TUNE_ORIG_WORKING_DIR", "")
        first = assignments[0]._replace(chdir=False, next_checkpoint_index=steps[0])
        worker = TrialWorker("stale")
        worker.begin(save_stale_state, first)
        for _ in steps[1:]:
            worker.step()
        worker.end(False)
        if first.home.is_remote:
            Location(first.context.trial_dir).parent.remove()

    monkeypatch.setattr(Launcher, "assignment", keep)
    return straggle


def contents(result):
    return [content_of(checkpoint) for checkpoint, _ in result.best_checkpoints]


def dies_after_one_step(config):
    if tune.get_checkpoint() is None:
        count_up({"steps": 1})
        os._exit(1)
    count_up({"steps": 3})


def test_it_cannot_replace_the_checkpoint_of_a_retry(storage, fit, straggle):
    retry = tune.FailureConfig(max_failures=1)
    (result,) = fit(dies_after_one_step, storage_path=storage, failure_config=retry)

    straggle(steps=[1])

    assert contents(result) == ["1", "2", "3"]


def test_it_cannot_replace_the_checkpoints_of_a_restored_run(storage, fit, straggle, tmp_path):
    class CrashesOnce(tune.Callback):
        def on_trial_result(self, result, **info):
            if (result["step"], result["start"]) == (2, 0):
                raise Crash

    with pytest.raises(Crash):
        fit(count_up, storage_path=storage, callbacks=[CrashesOnce()])
    (result,) = tune.Tuner.restore((Location.of(storage) / "exp").path, count_up).fit()

    straggle(steps=[1, 2, 3])  # It had got further than the stored state knew.

    assert contents(result) == ["1", "2", "3", "4"]
    names = [checkpoint.path for checkpoint, _ in result.best_checkpoints]
    assert names == sorted(names)


def test_on_a_disk_a_retry_goes_on_with_the_same_numbers(fit):
    (result,) = fit(dies_after_one_step, failure_config=tune.FailureConfig(max_failures=1))

    names = sorted(path.name for path in Path(result.path).glob("*checkpoint_*"))
    assert names == ["checkpoint_000000", "checkpoint_000001", "checkpoint_000002"]


def test_the_checkpoint_of_a_step_that_was_given_up_is_removed(storage, fit, gate):
    class StopsInMidStep(tune.Stopper):
        def __call__(self, trial_id, result):
            return False

        def stop_all(self):
            return bool(gate.arrivals())

    class Releases(tune.Callback):
        def on_trial_complete(self, **info):
            gate.open()

    def late(config):
        report_with_checkpoint({}, "heard")
        gate.pass_through()
        report_with_checkpoint({}, "unheard")

    (result,) = fit(late, storage_path=storage, stop=StopsInMidStep(), callbacks=[Releases()])

    names = Location.of(result.path).names()
    assert [name for name in names if "checkpoint" in name] == ["checkpoint_000000"]
