"""Where Tune does more than Ray, or does the same in a way of its own."""

import csv
import logging
import os
import pickle
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import localray as ray
from localray import tune
from localray.filesystems.location import Location
from localray.training import session
from localray.tune import utils
from localray.tune.errors import as_tune_error
from localray.tune.execution.launcher import Launcher
from localray.tune.logger import CSVLoggerCallback
from localray.tune.storage import mirror
from localray.tune.storage.reading import read_experiment
from localray.tune.storage.settings import SavedSettings
from tests.tune.trainables import Counter, count_up, report_with_checkpoint


class PickyError(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


@pytest.mark.parametrize("error", [KeyError("k"), FileNotFoundError(2, "Gone", "a.txt")])
def test_a_plug_ins_error_gains_tunes_class_and_keeps_the_rest(error):
    both = pickle.loads(pickle.dumps(as_tune_error(error)))

    assert isinstance(both, tune.TuneError)
    assert isinstance(both, type(error))
    assert (str(both), both.args) == (str(error), error.args)


def test_an_error_that_cannot_be_copied_is_raised_as_it_is():
    assert as_tune_error(error := PickyError(code=3)) is error


def test_a_nested_stop_dict_means_its_flat_form(fit):
    def nested(config):
        for step in range(1, 9):
            tune.report({"val": {"step": step}})

    assert fit(nested, stop={"val": {"step": 2}})[0].metrics["val"] == {"step": 2}


def test_an_unpicklable_trainable_is_refused_before_any_runtime_starts():
    lock = threading.Lock()

    with pytest.raises(TypeError, match=r"cannot be sent.*-> lock"):
        tune.Tuner(lambda config: lock)

    assert not ray.is_initialized()


def test_parameters_outlive_the_runtime_in_which_they_were_stored(fit):
    given = tune.with_parameters(lambda config, data: {"sum": sum(data)}, data=[1, 2])
    ray.shutdown()
    ray.init(num_cpus=1)

    assert fit(given)[0].metrics["sum"] == 3


def test_settings_that_fit_refuses_cannot_be_restored(tmp_path):
    config = tune.RunConfig(name="exp", storage_path=tmp_path, stop="never")
    tuner = tune.Tuner(count_up, run_config=config)
    assert tune.Tuner.can_restore(tmp_path / "exp")

    with pytest.raises(TypeError, match="stop must be"):
        tuner.fit()

    assert not tune.Tuner.can_restore(tmp_path / "exp")


def test_a_tuner_that_never_ran_is_restored_with_its_space(runtime, tmp_path):
    config = tune.RunConfig(name="exp", storage_path=tmp_path, verbose=0)
    tune.Tuner(count_up, param_space={"x": tune.grid_search([2, 3])}, run_config=config)

    results = tune.Tuner.restore(tmp_path / "exp", count_up).fit()

    assert [result.metrics["score"] for result in results] == [8, 12]
    assert not list(tmp_path.glob("exp/planned*"))


def test_a_new_tuner_does_not_hide_the_experiment_in_its_directory(fit, tmp_path):
    fit(count_up, {"x": 2})
    before = sorted(os.listdir(tmp_path / "exp"))

    tune.Tuner(count_up, run_config=tune.RunConfig(name="exp", storage_path=tmp_path))

    assert sorted(os.listdir(tmp_path / "exp")) == before


def test_a_silent_trial_can_be_restored_under_a_searcher_that_wants_a_metric(fit, tmp_path):
    def silent(config):
        pass

    space = {"x": tune.uniform(0, 1)}
    with pytest.warns(UserWarning, match="without reporting"):
        fit(silent, space, metric="loss", mode="min", search_alg="optuna", scheduler="asha")

    (result,) = tune.Tuner.restore(tmp_path / "exp", silent).fit()

    assert result.metrics["done"]


def test_a_failed_export_fails_the_trial(runtime, tmp_path):
    class Clumsy(Counter):
        def _export_model(self, export_formats, export_dir):
            raise KeyError("onnx")

    with pytest.raises(tune.TuneError, match="did not complete") as caught:
        tune.run(Clumsy, stop={"count": 1}, export_formats="onnx", storage_path=tmp_path, verbose=0)

    assert isinstance(caught.value.__cause__, KeyError)


def test_a_failure_in_one_experiment_is_raised_after_the_others_have_run(runtime, tmp_path):
    experiments = [
        tune.Experiment("bad", lambda config: 1 / 0, storage_path=tmp_path),
        tune.Experiment("good", count_up, storage_path=tmp_path),
    ]

    with pytest.raises(tune.TuneError, match="did not complete"):
        tune.run(experiments, verbose=0, metric="score", mode="max", scheduler="asha")

    assert tune.ExperimentAnalysis(tmp_path / "good").best_result["score"] == 4


def test_only_so_many_trials_overtake_one_that_cannot_reuse_a_process(fit, monkeypatch):
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "3")
    sized = tune.with_resources(lambda config: 0, lambda config: {"cpu": 1 + (config["n"] == 1)})
    order = []

    class Watch(tune.Callback):
        def on_trial_start(self, trial, **info):
            order.append(trial.config["n"])

    space = {"n": tune.grid_search(list(range(5)))}
    fit(sized, space, reuse_actors=True, max_concurrent_trials=1, callbacks=[Watch()])

    assert order == [0, 2, 3, 1, 4]


def test_a_csv_file_stops_widening_for_a_trial_that_never_stops_inventing_names(tmp_path):
    logger, trial = CSVLoggerCallback(), SimpleNamespace(trial_id="a", local_path=tmp_path)

    for number in range(101):
        logger.log_trial_result(0, trial, {number: number})
    with pytest.warns(UserWarning, match="only in result.json"):
        logger.log_trial_result(0, trial, {"one more": 1})

    with open(tmp_path / "progress.csv", newline="") as file:
        assert [len(row) for row in csv.reader(file)] == [101] * 103


def test_trackers_hear_how_a_trial_ended_even_if_one_of_them_fails(fit):
    def tracked(config):
        session.current().on_end.append(lambda failed: Path("ended").write_text(str(failed)))
        session.current().on_end.append(lambda failed: 1 / 0)
        return 1 / config["x"]

    results = fit(tracked, {"x": tune.grid_search([0, 1])})

    assert [Path(result.path, "ended").read_text() for result in results] == ["True", "False"]


def test_an_analysis_ranks_the_trials_of_a_library_that_subclasses_it():
    class Foreign:
        def __init__(self, last, recent):
            self.config, self.last_result = {"x": last}, {"loss": last}
            self.metric_analysis = {"loss": {"last": last, "last-5-avg": recent}}

    class Analysis(tune.ExperimentAnalysis):
        def __init__(self, trials):
            self.trials, self.default_metric, self.default_mode = trials, "loss", "min"

    analysis = Analysis([Foreign(1, 9), Foreign(2, 3)])

    assert (analysis.best_config, analysis.best_result) == ({"x": 1}, {"loss": 1})
    assert analysis.get_best_config(scope="last-5-avg") == {"x": 2}


def test_the_best_checkpoint_of_a_trial_is_found_by_its_directory(fit, tmp_path):
    (result,) = fit(count_up)
    analysis = tune.ExperimentAnalysis(tmp_path / "exp")

    assert analysis.get_best_checkpoint(result.path, "score", "max") == result.checkpoint
    with pytest.raises(ValueError, match="not the directory of one"):
        analysis.get_best_checkpoint(str(tmp_path), "score", "max")


def test_a_domain_that_was_made_a_grid_is_still_one_after_a_restore(runtime, tmp_path):
    config = tune.RunConfig(name="exp", storage_path=tmp_path, verbose=0)
    tune.Tuner(count_up, param_space={"x": tune.choice([1, 2]).grid()}, run_config=config)

    results = tune.Tuner.restore(tmp_path / "exp", count_up).fit()

    assert [result.config["x"] for result in results] == [1, 2]


# Variables


def test_a_variable_that_makes_no_sense_is_named_and_ignored(fit, monkeypatch):
    wrong = {
        "TUNE_GLOBAL_CHECKPOINT_S": "often",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "true",
        "TUNE_FUNCTION_THREAD_TIMEOUT_S": "-1",
        "TUNE_MAX_LEN_IDENTIFIER": "1.5",
    }
    for name, value in wrong.items():
        monkeypatch.setenv(name, value)

    with pytest.warns(UserWarning, match="is ignored") as caught:
        (result,) = fit(count_up)

    assert {str(warning.message).split()[0] for warning in caught} >= wrong.keys()
    assert Path(result.path, "progress.csv").exists()


def test_variables_choose_when_snapshots_are_written_and_who_gets_ctrl_c(fit, monkeypatch):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0")
    monkeypatch.setenv("TUNE_DISABLE_SIGINT_HANDLER", "1")
    handlers, journals = set(), set()

    class Watch(tune.Callback):
        def on_trial_result(self, trial, **info):
            handlers.add(signal.getsignal(signal.SIGINT))
            journals.update(Path(trial.path).parent.glob("journal-*"))

    fit(count_up, {"steps": 3}, callbacks=[Watch()])

    assert (handlers, len(journals)) == ({signal.getsignal(signal.SIGINT)}, 3)


@pytest.mark.parametrize("name", ["TUNE_FORCE_TRIAL_CLEANUP_S", "TUNE_FUNCTION_THREAD_TIMEOUT_S"])
def test_a_variable_bounds_the_wait_for_a_trial_that_will_not_end(fit, monkeypatch, name):
    def stubborn(config):
        try:
            tune.report({"done": True})
        finally:
            threading.Event().wait()

    monkeypatch.setenv("TUNE_FORCE_TRIAL_CLEANUP_S", "0")
    monkeypatch.setenv("TUNE_FUNCTION_THREAD_TIMEOUT_S", "100000")
    monkeypatch.setenv(name, "0.1")

    assert fit(stubborn).num_terminated == 1


def test_failures_can_be_left_to_the_last_table(fit, monkeypatch, capsys):
    monkeypatch.setenv("TUNE_PRINT_ALL_TRIAL_ERRORS", "0")

    fit(lambda config: 1 / 0, verbose=1)

    assert capsys.readouterr().out.count("failed: ZeroDivisionError") == 1


# Syncing


def test_a_sync_config_is_stored_and_sets_the_period_of_uploads(fit, tmp_path):
    config = tune.SyncConfig(sync_period=7, sync_timeout=9)
    fit(count_up, sync_config=config)
    directory = Location.of(tmp_path / "exp")

    restored = SavedSettings(read_experiment(directory)).run_config(directory).sync_config
    uploads = mirror.Mirror("local", directory, records=(), private=(), config=restored)

    assert restored == config
    assert (uploads._period, uploads._stall) == (7, 9)


@pytest.mark.parametrize("wanted", [True, False])
def test_a_trial_on_another_host_uploads_its_files_if_asked(fit, tmp_path, monkeypatch, wanted):
    import fsspec

    assign, elsewhere = Launcher.assignment, tmp_path / "other host" / "trial"
    elsewhere.mkdir(parents=True)

    def to_other_host(*arguments):
        assignment = assign(*arguments)
        return assignment._replace(context=assignment.context._replace(trial_dir=str(elsewhere)))

    def writes(config):
        Path("early").touch()
        report_with_checkpoint({}, "state")
        tune.report(
            {"arrived": Path(tune.get_context().get_storage().trial_fs_path, "early").exists()}
        )
        Path("late").touch()

    monkeypatch.setattr(Launcher, "assignment", to_other_host)
    sync = tune.SyncConfig(sync_artifacts=wanted)

    (result,) = fit(writes, storage_filesystem=fsspec.filesystem("file"), sync_config=sync)

    assert result.metrics["arrived"] == Path(result.path, "late").exists() == wanted


# Utilities


@pytest.fixture
def gpu_memory(tmp_path, monkeypatch):
    """An nvidia-smi whose second GPU has, at each look, the next of the given MiB in use."""

    def install(*used):
        (tmp_path / "used").write_text("".join(f"{amount}\n" for amount in used))
        program = tmp_path / "nvidia-smi"
        program.write_text(
            '#!/bin/sh\ncd "$(dirname "$0")"\necho "0, GPU-a, 999, 1000"\n'
            'echo "1, GPU-b, $(head -n 1 used), 1000"\ntail -n +2 used > rest && mv rest used\n'
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


@pytest.mark.parametrize("gpu_id", [1, "1", "GPU-b"])
def test_wait_for_gpu_returns_once_the_memory_is_free(gpu_memory, tmp_path, gpu_id):
    gpu_memory(900, 11, 10, 900)

    assert utils.wait_for_gpu(gpu_id, delay_s=0)
    assert (tmp_path / "used").read_text() == "900\n"


def test_wait_for_gpu_says_why_it_gives_up(gpu_memory, monkeypatch, tmp_path):
    gpu_memory(900, 900, "[N/A]")

    with pytest.raises(RuntimeError, match="not freed: after 2 looks"):
        utils.wait_for_gpu(1, retry=2, delay_s=0)
    with pytest.raises(RuntimeError, match="N/A"):
        utils.wait_for_gpu(1)
    with pytest.raises(ValueError, match="no GPU 7"):
        utils.wait_for_gpu(7)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    with pytest.raises(RuntimeError, match="needs NVIDIA's nvidia-smi"):
        utils.wait_for_gpu(0)


def test_unflatten_dict_undoes_flatten_dict():
    nested = {"a": {"b": 1, "c": {"d": [2]}}, "e": 3}

    assert utils.unflatten_dict(utils.flatten_dict(nested)) == nested
    with pytest.raises(TypeError, match="'a' has a value"):
        utils.unflatten_dict({"a": 1, "a/b": 2})


def test_warn_if_slow_warns_only_past_its_threshold(caplog):
    with caplog.at_level(logging.WARNING, "localray.tune"):
        with utils.warn_if_slow("quick", threshold=1e6) as quick:
            pass
        with utils.warn_if_slow("slow", threshold=-1) as slow:
            pass

    assert (quick.too_slow, slow.too_slow, len(caplog.messages)) == (False, True, 1)


def test_a_reporter_may_have_its_own_names_for_the_arguments_of_setup(fit):
    class Reporter(tune.CLIReporter):
        def setup(self, began, total, goal, direction, **more):
            self.told = total, goal, direction

    reporter = Reporter()
    fit(lambda config: {"a": 1}, metric="a", mode="max", progress_reporter=reporter)

    assert reporter.told == (1, "a", "max")
