import shutil
import threading

import pytest

import localray as ray
from localray import tune
from tests.support import run_driver
from tests.tune.trainables import count_up

RESUME, RESTART, SKIP = tune.ResumeConfig.ResumeType


class Crash(Exception):
    pass


class CrashAt(tune.Callback):
    """Ends the run at a trial's third result, unless `marker` says that it has done so before."""

    def __init__(self, index, marker):
        self.index, self.marker = index, marker

    def on_trial_result(self, trials, trial, result, **info):
        if trials.index(trial) == self.index and result["step"] == 3 and not self.marker.exists():
            self.marker.touch()
            raise Crash


@pytest.fixture
def crashed(fit, tmp_path):
    """The path of an experiment with a finished, an errored and an unfinished trial."""
    trap = tmp_path / "trap"
    trap.touch()
    space = {"trap": tune.grid_search(["", str(trap), ""])}
    with pytest.raises(Crash):
        fit(count_up, space, max_concurrent_trials=1, callbacks=[CrashAt(2, tmp_path / "marker")])
    trap.unlink()
    return tmp_path / "exp"


def outcome(result):
    """Where its last run started, and how far it got."""
    return "error" if result.error else (result.metrics["start"], result.metrics["step"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(0, 4), "error", (2, 4)]),
        ({"resume_errored": True}, [(0, 4), (2, 4), (2, 4)]),
        ({"restart_errored": True, "resume_unfinished": False}, [(0, 4), (0, 4), (0, 2)]),
        ({"_resume_config": tune.ResumeConfig(unfinished=RESTART)}, [(0, 4), "error", (0, 4)]),
    ],
)
def test_each_kind_of_trial_follows_its_resume_choice(crashed, options, expected):
    results = tune.Tuner.restore(crashed, count_up, **options).fit()

    assert list(map(outcome, results)) == expected
    assert results.num_terminated + results.num_errors == 3


@pytest.mark.parametrize(("choice", "starts"), [(RESUME, [0, 0, 2]), (RESTART, [0, 0, 0])])
def test_finished_trials_can_be_taken_further(runtime, tmp_path, choice, starts):
    options = {"name": "exp", "storage_path": tmp_path, "verbose": 0}
    tune.run(count_up, stop={"step": 2}, **options)

    again = tune.ResumeConfig(finished=choice)
    analysis = tune.run(count_up, stop={"step": 3}, resume_config=again, **options)

    (frame,) = analysis.trial_dataframes.values()
    assert list(frame["start"]) == starts


def test_an_optuna_run_goes_on_after_its_directory_has_moved(fit, tmp_path):
    from localray.tune.search.optuna import OptunaSearch

    with pytest.raises(Crash):
        fit(
            count_up,
            {"x": tune.uniform(0, 1)},
            search_alg=OptunaSearch(seed=1),
            metric="score",
            mode="max",
            num_samples=6,
            callbacks=[CrashAt(2, tmp_path / "marker")],
        )
    before = [trial.config for trial in tune.ExperimentAnalysis(tmp_path / "exp").trials]
    moved = shutil.move(tmp_path / "exp", tmp_path / "elsewhere")

    results = tune.Tuner.restore(moved, count_up).fit()

    assert [result.metrics["step"] for result in results] == [4] * 6
    assert [result.config for result in results][: len(before)] == before
    assert len({result.config["x"] for result in results}) == 6
    assert outcome(results[2]) == (2, 4)
    assert not (tmp_path / "exp").exists()


def test_a_ref_in_the_space_must_be_given_again(fit, tmp_path):
    def needs_data(config):
        tune.report({"inverse": 1 / ray.get(config["data"])})

    assert fit(needs_data, {"data": ray.put(0)}).num_errors == 1
    with pytest.raises(tune.TuneError, match=r"'/data'.*Pass param_space"):
        tune.Tuner.restore(tmp_path / "exp", needs_data, resume_errored=True).fit()

    tuner = tune.Tuner.restore(
        tmp_path / "exp", needs_data, resume_errored=True, param_space={"data": ray.put(4)}
    )

    assert tuner.fit()[0].metrics["inverse"] == 0.25


def test_fail_fast_leaves_the_other_trials_resumable(fit, tmp_path, gate):
    trap = tmp_path / "trap"
    trap.touch()

    def one_fails(config):
        if config["x"] == 0:
            gate.wait_for_arrivals()
            raise ValueError("first")
        if trap.exists():
            gate.pass_through()
        tune.report({})

    space = {"x": tune.grid_search(range(4))}
    with pytest.raises(ValueError, match="first"):
        fit(one_fails, space, failure_config=tune.FailureConfig(fail_fast="raise"))
    tuner = tune.Tuner.restore(tmp_path / "exp", one_fails)
    assert (tuner.get_results().num_errors, tuner.get_results().num_terminated) == (1, 0)

    trap.unlink()
    results = tuner.fit()

    assert (results.num_errors, results.num_terminated) == (1, 3)


def test_a_spent_time_budget_stays_spent(fit, tmp_path):
    first = fit(count_up, num_samples=-1, time_budget_s=0.2)

    assert len(tune.Tuner.restore(tmp_path / "exp", count_up).fit()) == len(first)


def test_a_callback_gets_its_state_back(fit, tmp_path):
    class Runs(tune.Callback):
        count = 0

        def on_step_begin(self, iteration, **info):
            self.count += iteration == 0
            (tmp_path / "runs").write_text(str(self.count))

        def get_state(self):
            return {"count": self.count}

        def set_state(self, state):
            self.count = state["count"]

    fit(count_up, {"trap": str(tmp_path)}, callbacks=[Runs()])
    tune.Tuner.restore(tmp_path / "exp", count_up, resume_errored=True).fit()

    assert (tmp_path / "runs").read_text() == "2"


def test_another_trainable_or_space_is_refused(crashed):
    assert tune.Tuner.can_restore(crashed)
    assert not tune.Tuner.can_restore(crashed.parent)
    with pytest.raises(tune.TuneError, match="no experiment"):
        tune.Tuner.restore(crashed.parent, count_up)
    with pytest.raises(ValueError, match="'count_up'"):
        tune.Tuner.restore(crashed, lambda config: None)
    with pytest.raises(ValueError, match="'trap'"):
        tune.Tuner.restore(crashed, count_up, param_space={"other": 1})


def test_a_new_experiment_of_the_same_name_warns_and_overwrites_nothing(fit, caplog):
    options = {"trial_dirname_creator": lambda trial: "trial"}
    (old,) = fit(count_up, {"steps": 1}, **options)

    (new,) = fit(count_up, {"steps": 2}, **options)

    assert "already holds an experiment" in caplog.text
    assert (len(old.metrics_dataframe), len(new.metrics_dataframe)) == (1, 2)


def test_a_directory_in_use_is_refused(fit, tmp_path, gate):
    def waits(config):
        gate.pass_through()

    first = threading.Thread(target=fit, args=(waits,))
    first.start()
    try:
        gate.wait_for_arrivals()
        for second in (lambda: fit(waits), tune.Tuner.restore(tmp_path / "exp", waits).fit):
            with pytest.raises(tune.TuneError, match=r"in use by another run \(pid \d+"):
                second()
    finally:
        gate.open()
        first.join()

    assert len(list(tmp_path.glob("exp/experiment_state-*"))) == 1


def test_a_restored_config_has_the_scripts_own_classes(tmp_path):
    script = """
        import enum, os
        from localray import tune

        class Optimizer(enum.Enum):
            ADAM = 1

        def train(config):
            assert not os.environ["CRASH"]
            tune.report({"is_adam": config["optimizer"] is Optimizer.ADAM})

        if os.environ["CRASH"]:
            tune.run(
                train,
                config={"optimizer": Optimizer.ADAM},
                name="e",
                storage_path=os.getcwd(),
                raise_on_failed_trial=False,
            )
        else:
            (result,) = tune.Tuner.restore(os.path.abspath("e"), train, restart_errored=True).fit()
            assert result.metrics["is_adam"] and result.config["optimizer"] is Optimizer.ADAM
    """

    run_driver(tmp_path, script, env={"CRASH": "yes"})
    run_driver(tmp_path, script, env={"CRASH": ""})

    (trial,) = tune.ExperimentAnalysis(tmp_path / "e").trials
    assert trial.config["optimizer"].name == "ADAM"
