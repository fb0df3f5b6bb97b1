"""What a program can see of Tune. These tests pass on Ray too."""

import csv
import json
import os
import pickle
import threading
import time
from pathlib import Path

import pytest

import localray as ray
from localray import tune
from localray.tune.stopper import MaximumIterationStopper, TimeoutStopper, TrialPlateauStopper
from tests.tune.trainables import Counter, content_of, count_up, report_with_checkpoint


@pytest.fixture
def run(runtime, tmp_path):
    return lambda *args, **options: tune.run(*args, storage_path=tmp_path, verbose=0, **options)


def holding_a_lock():
    lock = threading.Lock()
    return lambda config: {"locked": lock.locked()}


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda: tune.Tuner(), tune.TuneError),
        (lambda: tune.Tuner(3), tune.TuneError),
        (lambda: tune.Tuner(holding_a_lock()), TypeError),
        (lambda: tune.Tuner(count_up, param_space=[1]), ValueError),
        (lambda: tune.Tuner.restore("/no/such/experiment", count_up), FileNotFoundError),
        (lambda: tune.ExperimentAnalysis("/no/such/experiment"), ValueError),
        (lambda: tune.RunConfig(local_dir="out"), DeprecationWarning),
        (lambda: tune.with_parameters(3), ValueError),
        (lambda: tune.with_resources(3, {}), ValueError),
        (lambda: tune.register_env("env", 3), TypeError),
        (lambda: tune.PlacementGroupFactory([{"CPU": 1}], colour="red"), RuntimeError),
        (lambda: tune.Experiment.from_json("e", {}), tune.TuneError),
        (lambda: tune.Experiment.from_json("e", {"run": count_up, "colour": 1}), tune.TuneError),
        (lambda: TimeoutStopper("soon"), ValueError),
    ],
)
def test_a_mistake_in_the_settings_has_rays_class(mistake, kind):
    with pytest.raises(kind):
        mistake()


def test_a_mistake_in_a_call_to_run_has_rays_class(run):
    with pytest.raises(ValueError, match="single 'config'"):
        run(lambda config, data: None)
    with pytest.raises(ValueError, match="stop must be"):
        run(count_up, stop=3)
    with pytest.raises(ValueError, match="must be a"):
        run(count_up, config=3)
    with pytest.raises(DeprecationWarning, match="RAY_CHDIR_TO_TRIAL_DIR"):
        run(count_up, chdir_to_trial_dir=False)
    with pytest.raises(tune.TuneError, match="list of them"):
        tune.run_experiments(3)
    with pytest.raises(tune.TuneError, match="positional argument"):
        run(count_up, stop=lambda result: True)


def test_outside_a_trial_the_context_knows_nothing():
    context = tune.get_context()

    assert (context.get_trial_id(), context.get_trial_dir(), context.get_storage()) == (None,) * 3
    assert isinstance(context, tune.TuneContext)


def test_what_trials_leave_behind(run):
    def varied(config):
        if config["how"]["much"] == "plenty":
            home = tune.get_context().get_storage().trial_fs_path
            report_with_checkpoint({"early": 'a,"b"\nc', "home": home}, "saved")
            tune.report({"late": 2})

    heard = []

    class Listener(tune.Callback):
        def setup(self, time_budget_s, **info):
            heard.append(time_budget_s)

        def on_checkpoint(self, **info):
            heard.append("checkpoint")

        def on_trial_save(self, **info):
            heard.append("save")

    space = {"how": {"much": tune.grid_search(["nothing", "plenty"])}}
    analysis = run(varied, config=space, callbacks=[Listener()], time_budget_s=0)
    silent, talker = analysis.trials

    assert heard == [0, "checkpoint", "save"]
    assert silent.last_result["done"]
    assert {"trial_id", "pid", "date", "config"} <= silent.last_result.keys()
    assert Path(silent.path, "result.json").read_text() == ""
    assert list(analysis.dataframe()["trial_id"]) == [talker.trial_id]

    assert talker.experiment_tag == "1_much=plenty"
    assert Path(talker.path).name[: -len("_2000-01-01_00-00-00")].endswith(talker.experiment_tag)
    assert talker.remote_experiment_path == analysis.experiment_path
    with open(f"{talker.path}/progress.csv", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["early"], second["early"]) == ('a,"b"\nc', "")
    assert (first["home"], first["should_checkpoint"]) == (talker.path, "True")
    checkpoint = talker.checkpoint
    with checkpoint.filesystem.open_input_stream(f"{checkpoint.path}/state") as stream:
        assert stream.read() == b"saved"


def test_a_stopper_gets_nested_results_and_a_class_exports_its_model(run, tmp_path):
    class Exporter(Counter):
        def step(self):
            return {"inner": super().step(), "time_this_iter_s": 10}

        def _export_model(self, export_formats, export_dir):
            (tmp_path / "exported").write_text(json.dumps([export_formats, self.count]))

    def stop(trial_id, result):
        return result["inner"]["count"] == result["config"]["until"]

    analysis = run(Exporter, config={"until": 2}, stop=stop, export_formats=["model"])

    assert analysis.get_best_trial("unheard_of", "max").last_result["time_total_s"] == 20
    assert json.loads((tmp_path / "exported").read_text()) == [["model"], 2]


def test_best_checkpoints_end_with_the_best_and_leave_out_a_poor_latest(run):
    def uneven(config):
        for score in (4, 1, 3, 0):
            report_with_checkpoint({"score": score}, score)

    keep = tune.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="score")

    (result,) = tune.ResultGrid(run(uneven, checkpoint_config=keep))

    assert [metrics["score"] for _, metrics in result.best_checkpoints] == [3, 4]
    assert content_of(result.checkpoint) == "0"


def test_a_tuner_can_be_restored_before_it_has_run(runtime, tmp_path):
    path, space = str(tmp_path / "early"), {"x": tune.grid_search([5]), "steps": 1}
    tune.Tuner(
        count_up,
        param_space=space,
        run_config=tune.RunConfig(name="early", storage_path=str(tmp_path), verbose=0),
    )

    assert tune.Tuner.can_restore(path)
    with pytest.raises(RuntimeError, match="no results yet"):
        tune.Tuner.restore(path, count_up).get_results()
    (result,) = tune.Tuner.restore(path, count_up, param_space=space).fit()
    assert result.metrics["score"] == 5


def test_resuming_starts_an_experiment_that_is_missing_and_then_needs_no_config(run, tmp_path):
    trap = tmp_path / "trap"
    trap.touch()
    with pytest.raises(tune.TuneError, match="did not complete"):
        run(count_up, name="exp", config={"trap": trap}, resume=True)
    trap.unlink()

    (trial,) = run(count_up, name="exp", resume="AUTO+ERRORED").trials

    assert (trial.config, trial.last_result["start"]) == ({"trap": trap}, 2)


def test_run_experiments_gives_each_its_directory_and_returns_all_trials(runtime, tmp_path):
    specs = {
        name: {"run": count_up, "config": {"x": x, "steps": 1}, "storage_path": str(tmp_path)}
        for name, x in [("first", 3), ("second", 4)]
    }

    trials = tune.run_experiments(specs, verbose=0)

    found = [(Path(trial.path).parent.name, trial.last_result["score"]) for trial in trials]
    assert found == [("first", 3), ("second", 4)]


def test_variables_shape_the_names_and_let_a_restore_be_tried_again(run, tmp_path, monkeypatch):
    class Flaky(Counter):
        def step(self):
            if (self.count, self.start) == (1, 0):
                raise ValueError("the only failure that counts")
            return {"inner": super().step()}

        def load_checkpoint(self, checkpoint):
            if not (tried := tmp_path / "tried").exists():
                tried.touch()
                raise OSError("not yet")
            super().load_checkpoint(checkpoint)

    monkeypatch.setenv("TUNE_DISABLE_DATED_SUBDIR", "1")
    monkeypatch.setenv("TUNE_MAX_LEN_IDENTIFIER", "3")
    monkeypatch.setenv("TUNE_RESTORE_RETRY_NUM", "1")
    monkeypatch.setenv("TUNE_RESULT_DELIM", ".")

    analysis = run(Flaky, stop={"inner/count": 2}, checkpoint_freq=1, max_failures=1)

    assert analysis.experiment_path == str(tmp_path / "Flaky")
    assert list(analysis.results_df["inner.start"]) == [1]
    assert analysis.trials[0].num_failures == 1


def test_a_process_is_reused_past_a_trial_of_another_shape(run, monkeypatch):
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "4")
    sized = tune.with_resources(
        lambda config: {"process": os.getpid()},
        lambda config: tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": config["more"]}]),
    )

    analysis = run(sized, config={"more": tune.grid_search([0.5, 1, 0.5, 1])}, reuse_actors=True)

    assert len({trial.last_result["process"] for trial in analysis.trials}) == 2


def test_with_parameters_leaves_its_values_in_the_store(runtime):
    def measure(config, data):
        return len(data)

    pickled = ray.cloudpickle.dumps(tune.with_parameters(measure, data=bytes(1_000_000)))

    assert len(pickled) < 100_000
    assert pickle.loads(pickled)({}) == 1_000_000


def test_a_class_that_is_driven_by_hand_fills_in_its_results(runtime, tmp_path):
    class Agent(Counter):
        def step(self):
            return {**super().step(), "timesteps_this_iter": 5}

        def log_result(self, result):
            self.logged = result["training_iteration"]

    first, second = Agent({"x": 1}), Agent({"x": 1})
    assert len(first.train_buffered(600, max_buffer_length=2)) == 2
    saved = first.save(str(tmp_path))

    second.restore(saved)
    result = second.train()

    assert (saved.checkpoint.path, saved.metrics["count"]) == (str(tmp_path), 2)
    assert (result["timesteps_total"], result["iterations_since_restore"]) == (15, 1)
    assert (result["config"], result["done"], result["trial_id"]) == ({"x": 1}, False, "default")
    assert second.get_state()["iteration"] == second.logged == 3
    assert second.get_auto_filled_metrics()["pid"] == second.get_current_ip_pid()[1] == os.getpid()
    assert not second.is_actor()
    with pytest.raises(ValueError, match="no checkpoint"):
        second.restore(str(tmp_path / "missing"))


def test_a_factory_passes_its_other_arguments_to_the_group(runtime):
    group = tune.PlacementGroupFactory([{"CPU": 1}], "SPREAD", "by-name")()

    assert group.wait(60)
    assert ray.util.get_placement_group("by-name").id == group.id
    ray.util.remove_placement_group(group)


def test_a_pickled_timeout_stopper_keeps_the_time_that_it_had_left(monkeypatch):
    stopper = TimeoutStopper(600)
    stopper.stop_all()
    saved = pickle.dumps(stopper)

    with monkeypatch.context() as patch:
        for name in ("time", "monotonic"):
            clock = getattr(time, name)
            patch.setattr(time, name, lambda clock=clock: clock() + 700)
        verdicts = stopper.stop_all(), pickle.loads(saved).stop_all()

    assert verdicts == (True, False)


@pytest.mark.filterwarnings("ignore:The stopper's metric")
def test_stoppers_take_a_float_limit_and_a_result_without_their_metric():
    stopper = MaximumIterationStopper(2.0)

    assert [stopper("a", {}), stopper("a", {})] == [False, True]
    assert not TrialPlateauStopper("loss")("a", {})


def test_an_experiment_shows_its_settings(runtime, tmp_path):
    spec = {"run": count_up, "env": "maze", "stop": {"step": 2}, "storage_path": str(tmp_path)}

    experiment = tune.Experiment.from_json("named", spec)

    assert experiment.public_spec == {"stop": {"step": 2}, "num_samples": 1, "time_budget_s": None}
    assert (experiment.spec["run"], experiment.spec["config"]) == ("count_up", {"env": "maze"})
    assert experiment.path == str(tmp_path / "named")
    assert tune.RunConfig().storage_path == os.path.expanduser("~/ray_results")


def test_a_number_that_the_last_result_lacks_is_an_empty_column(fit):
    def train(config):
        tune.report({"loss": 2, "val": {"loss": 3}})
        tune.report({"loss": 1})

    frame = fit(train).get_dataframe()

    assert frame["loss"].tolist() == [1]
    assert frame["val/loss"].isna().tolist() == [True]
