"""Mistakes are named before any time is spent."""

import threading

import pytest

import localray as ray
from localray import tune
from localray.tune.schedulers import FIFOScheduler
from tests.tune.trainables import count_up


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.TuneConfig(mode="maximum"), "'maximum'"),
        (lambda: tune.TuneConfig(num_samples=2.5), "num_samples"),
        (lambda: tune.TuneConfig(time_budget_s=-1), "time_budget_s"),
        (lambda: tune.CheckpointConfig(num_to_keep=0), "num_to_keep"),
        (lambda: tune.FailureConfig(max_failures=1, fail_fast=True), "fail_fast"),
        (lambda: tune.ResumeConfig(errored="again"), "errored"),
        (lambda: tune.RunConfig(storage_filesystem=object()), "fsspec"),
        (lambda: tune.PlacementGroupFactory([{"CPU": -1}]), "'CPU'"),
        (lambda: tune.Tuner(object), "subclass of tune.Trainable"),
        (lambda: tune.Tuner(ray.remote(count_up)), "plain function"),
        (lambda: tune.Tuner("unheard_of"), "register_trainable"),
        (lambda: tune.Tuner(count_up, param_space=[1]), "param_space"),
        (lambda: tune.run(count_up, checkpoint_freq=1), "class trainables"),
        (lambda: tune.run(count_up, callbacks=[print]), "Callback"),
        (lambda: tune.run(count_up, local_dir="out"), "storage_path"),
        (lambda: tune.run(count_up, num_sample=None), "Did you mean 'num_samples'"),
        (lambda: tune.run(tune.Experiment("e", count_up), num_samples=3), "Give num_samples to"),
        (lambda: tune.run(tune.Trainable, checkpoint_at_end=True), "implement save_checkpoint"),
        (lambda: tune.RunConfig(verbose="quiet"), "verbose"),
        (lambda: tune.run(count_up, resume="LOCAL"), "resume must be"),
        (lambda: tune.report(0.5), "dict of metrics"),
        (lambda: tune.report({}, checkpoint="dir"), "from_directory"),
    ],
)
def test_bad_settings_are_refused_without_starting_anything(make, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError, tune.TuneError), match=message):
        make()

    assert not ray.is_initialized()


def test_a_missing_metric_ends_the_run_at_the_first_result(fit):
    with pytest.raises(ValueError, match=r"metric 'scoer'.*score"):
        fit(count_up, num_samples=-1, metric="scoer", mode="max")


def test_a_trial_that_reports_nothing_is_pointed_out(fit):
    with pytest.warns(UserWarning, match="without reporting 'score'"):
        fit(lambda config: None, metric="score", mode="max")


def test_a_checkpoint_without_the_metric_that_ranks_it_is_pointed_out(fit):
    keep = tune.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="scoer")

    with pytest.warns(UserWarning, match="came without 'scoer'"):
        fit(count_up, checkpoint_config=keep)


def test_a_trainable_that_cannot_be_pickled_is_named_with_the_cause(fit):
    lock = threading.Lock()

    def locked(config):
        return {"locked": lock.locked()}

    with pytest.raises(TypeError, match=r"trainable locked cannot be sent.*lock"):
        fit(locked)


def test_a_scheduler_that_resumes_nothing_is_an_error_and_no_hang(fit):
    class Forgetful(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE

        def choose_trial_to_run(self, tune_controller):
            return next((t for t in tune_controller.get_trials() if t.status == "PENDING"), None)

    with pytest.raises(tune.TuneError, match="Forgetful runs none"):
        fit(count_up, scheduler=Forgetful())


def test_a_training_function_can_be_called_outside_a_trial():
    with pytest.warns(UserWarning, match="no effect") as warned:
        count_up({"steps": 2})

    assert len(warned) == 2
