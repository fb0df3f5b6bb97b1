import datetime
import math

import pytest

from localray import tune
from localray.tune import stopper as stoppers
from localray.tune.stopper import (
    CombinedStopper,
    ExperimentPlateauStopper,
    MaximumIterationStopper,
    TimeoutStopper,
    TrialPlateauStopper,
    as_stopper,
)
from tests.tune.simulation import SimulatedTrial, saved_and_loaded


def stops_at(stopper, losses, trial_id="a"):
    """The number of the result at which the trial is stopped, if any."""
    verdicts = (stopper(trial_id, {"loss": loss}) for loss in losses)
    return next((number for number, stop in enumerate(verdicts, 1) if stop), None)


def test_a_dict_stops_a_trial_that_reaches_any_limit():
    stopper = as_stopper({"loss": 3, "other": 1})

    assert stopper("a", {"loss": 0, "other": 1})
    with pytest.warns(UserWarning, match="'other' is not in a result"):
        assert stops_at(stopper, [1, math.nan, 3]) == 3
    assert not stopper.stop_all()


def test_a_function_gets_the_trial_id_and_the_result():
    stopper = saved_and_loaded(as_stopper(lambda id, result: id == "b" and result["loss"] < 1))

    assert (stops_at(stopper, [2, 0]), stops_at(stopper, [2, 0], "b")) == (None, 2)


def test_iterations_are_counted_for_each_trial():
    stopper = MaximumIterationStopper(3)

    assert [stops_at(stopper, [0] * 2), stops_at(stopper, [0] * 9, "b")] == [None, 3]


@pytest.mark.parametrize(
    ("options", "losses", "expected"),
    [
        ({}, [9, 5, 1, 1.01, 1, 1.01, 1], 6),
        ({}, [4, 3, 2, 1, 0, -1], None),
        ({}, [math.nan] * 6, None),
        ({"grace_period": 6}, [1] * 9, 6),
        ({"num_results": 2, "grace_period": 0}, [3, 1, 1], 3),
        ({"metric_threshold": 2, "mode": "min"}, [5] * 5 + [1] * 5, 9),
        ({"metric_threshold": 2, "mode": "max"}, [1] * 5 + [5] * 5, 9),
    ],
)
def test_a_trial_is_stopped_on_its_plateau(options, losses, expected):
    assert stops_at(TrialPlateauStopper("loss", **options), losses) == expected


def test_repeated_results_are_no_plateau():
    stopper = TrialPlateauStopper("loss", num_results=2, grace_period=0)
    first = {"loss": 1, "training_iteration": 1, "iterations_since_restore": 1}

    assert [stopper("a", first), stopper("a", first)] == [False, False]
    assert stopper("a", {"loss": 1, "training_iteration": 2, "iterations_since_restore": 2})


@pytest.mark.parametrize("how", ["retry", "restore"])
def test_a_trial_that_starts_over_still_gets_all_its_iterations(fit, tmp_path, how):
    trap = tmp_path / "trap"
    trap.touch()

    def train(config):
        for step in range(1, 10):
            if step == 4 and trap.exists():
                trap.unlink()
                raise ValueError("trapped")
            tune.report({"step": step})

    failures = tune.FailureConfig(max_failures=int(how == "retry"))
    (result,) = fit(train, stop=MaximumIterationStopper(5), failure_config=failures)
    if how == "restore":
        (result,) = tune.Tuner.restore(tmp_path / "exp", train, resume_errored=True).fit()

    assert list(result.metrics_dataframe["step"]) == [1, 2, 3, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("patience", "expected"), [(0, 5), (3, 7)])
def test_an_experiment_is_stopped_once_its_best_values_agree(patience, expected):
    stopper = ExperimentPlateauStopper("loss", top=3, patience=patience)

    assert stops_at(stopper, [5, 1, 1, 9, 1, 9, 9, 9]) == expected
    assert stopper.stop_all()


def test_combined_stoppers_all_hear_each_result_and_continue_after_a_restore(monkeypatch):
    now = 100
    monkeypatch.setattr(stoppers.time, "monotonic", lambda: now)
    original = CombinedStopper(
        as_stopper({"loss": 1}),
        MaximumIterationStopper(3),
        TimeoutStopper(datetime.timedelta(seconds=10)),
    )
    restored = saved_and_loaded(original)
    assert not original.stop_all()
    assert [original("a", {"loss": loss}) for loss in (1, 1, 0)] == [True] * 3
    now = 107
    state = original.get_state()

    now = 5000
    restored.resume([SimulatedTrial("b", {})], lambda trial: [{"loss": 0}], state)

    assert stops_at(restored, [0] * 5, "b") == 2
    assert not restored.stop_all()
    now = 5003
    assert restored.stop_all()
    monkeypatch.undo()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: as_stopper(3), "stop must be a dict"),
        (lambda: as_stopper({"a": "1"}), r"stop\['a'\] must be a number"),
        (lambda: TimeoutStopper("1h"), "timeout must be a number"),
        (lambda: TrialPlateauStopper("loss", metric_threshold=1), "needs a mode"),
        (lambda: ExperimentPlateauStopper("loss", mode="low"), "mode must be"),
        (lambda: ExperimentPlateauStopper("loss", top=1), "top must be at least 2"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_plateau_stopper_points_out_a_metric_that_a_result_lacks():
    with pytest.warns(UserWarning, match="Did you mean 'loss'"):
        assert not TrialPlateauStopper("los")("a", {"loss": 1})
