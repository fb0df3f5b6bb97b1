"""Function trainables, from start to end."""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import localray as ray
from localray import train, tune
from tests.support import is_running, wait_until
from tests.tune.trainables import count_up


def test_each_config_of_a_nested_grid_becomes_a_trial(fit):
    def add(config):
        tune.report({"sum": config["a"] + config["inner"]["b"]})

    results = fit(add, {"a": tune.grid_search([1, 2]), "inner": {"b": tune.grid_search([10, 20])}})

    assert [result.metrics["sum"] for result in results] == [11, 12, 21, 22]
    assert results.num_terminated == 4
    assert all(result.metrics["done"] for result in results)


def test_returned_and_yielded_values_are_results(fit):
    def returns(config):
        tune.report({"a": 1})
        return {"a": 2}

    def yields(config):
        yield from (3, 5)

    returned, yielded = fit(returns)[0], fit(yields, name="other")[0]

    assert list(returned.metrics_dataframe["a"]) == [1, 2]
    assert (yielded.metrics["_metric"], yielded.metrics["training_iteration"]) == (5, 2)


def test_no_global_leaks_from_one_trial_into_the_next(fit):
    def leaky(config):
        tune.report({"found": hasattr(sys, "left_behind")})
        sys.left_behind = True

    results = fit(leaky, num_samples=4)

    assert [result.metrics["found"] for result in results] == [False] * 4
    pids = {result.metrics["pid"] for result in results}
    assert len(pids) == 4
    wait_until(lambda: not any(map(is_running, pids)), "the trials' processes have ended")


def test_reuse_actors_runs_trials_in_one_process(fit):
    space = {"x": tune.grid_search([1, 2, 3]), "steps": 2}

    results = fit(count_up, space, reuse_actors=True, max_concurrent_trials=1)

    assert len({result.metrics["pid"] for result in results}) == 1
    assert [result.metrics["score"] for result in results] == [2, 4, 6]
    assert [result.metrics["training_iteration"] for result in results] == [2, 2, 2]


def test_a_stopped_function_runs_its_finally_block(fit):
    def endless(config):
        try:
            while True:
                tune.report({})
        finally:
            Path("unwound").touch()

    (result,) = fit(endless, stop={"training_iteration": 3})

    assert result.metrics["training_iteration"] == 3
    assert Path(result.path, "unwound").exists()


def test_the_time_budget_ends_a_trial_that_never_reports(fit):
    def stuck(config):
        threading.Event().wait()

    results = fit(stuck, num_samples=-1, time_budget_s=0.2)

    assert results.num_terminated == len(results) > 0


def test_a_failed_trial_keeps_its_error_and_spares_the_others(fit):
    def picky(config):
        tune.report({"inverse": 1 / config["x"]})

    results = fit(picky, {"x": tune.grid_search([1, 0, 2])})

    assert (results.num_terminated, results.num_errors) == (2, 1)
    assert isinstance(results[1].error, ZeroDivisionError)
    assert results[1].config == {"x": 0}
    assert "in picky" in Path(results[1].path, "error.txt").read_text()


@pytest.mark.parametrize("leave", [os._exit, sys.exit])
def test_a_trial_that_exits_with_a_failure_status_has_failed(fit, leave):
    assert fit(lambda config: leave(3)).num_errors == 1


def test_max_concurrent_trials_is_never_exceeded(fit):
    running = []

    class Watch(tune.Callback):
        def on_trial_start(self, trials, **info):
            running.append(sum(trial.status == "RUNNING" for trial in trials))

    fit(count_up, num_samples=3, max_concurrent_trials=1, callbacks=[Watch()])

    assert running == [1, 1, 1]


def test_callbacks_hear_a_trials_events_in_order(fit):
    heard = []
    hooks = "on_trial_start on_trial_result on_checkpoint on_trial_complete on_experiment_end"
    methods = {hook: lambda self, hook=hook, **info: heard.append(hook) for hook in hooks.split()}

    fit(count_up, {"steps": 1}, callbacks=[type("Listener", (tune.Callback,), methods)()])

    assert heard == hooks.split()


def test_objects_and_refs_in_the_space_reach_the_trial(fit):
    def total(config):
        tune.report({"total": config["reduce"](ray.get(config["data"]))})

    space = {"data": ray.put([1, 2, 3]), "reduce": tune.grid_search([sum, max])}
    results = fit(total, space)

    assert [(r.config["reduce"], r.metrics["total"]) for r in results] == [(sum, 6), (max, 3)]


def test_with_parameters_passes_data_that_stays_out_of_storage(fit, tmp_path):
    def total(config, data, offset):
        tune.report({"total": data.sum() + offset})

    (result,) = fit(tune.with_parameters(total, data=np.ones(500_000), offset=ray.put(1)))

    assert result.metrics["total"] == 500_001
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 50_000


def test_the_train_names_work_in_a_trial(fit):
    def who(config):
        context = train.get_context()
        train.report({"id": context.get_trial_id(), "experiment": context.get_experiment_name()})

    metrics = fit(who)[0].metrics

    assert (metrics["id"], metrics["experiment"]) == (metrics["trial_id"], "exp")


def test_a_relative_storage_path_is_resolved_and_a_relative_file_explained(
    tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    fit = request.getfixturevalue("fit")
    Path("data.csv").write_text("7")

    def reads(config):
        tune.report({"data": Path("data.csv").read_text()})

    (result,) = fit(reads, storage_path="./out")
    assert Path(result.path).parent == tmp_path / "out" / "exp"
    assert isinstance(result.error, FileNotFoundError)
    assert "RAY_CHDIR_TO_TRIAL_DIR=0" in str(result.error)

    monkeypatch.setenv("RAY_CHDIR_TO_TRIAL_DIR", "0")
    assert fit(reads, storage_path="./out")[0].metrics["data"] == "7"


def test_log_to_file_copies_what_a_trial_prints(fit):
    (result,) = fit(lambda config: print("hello"), log_to_file=True)

    assert Path(result.path, "stdout").read_text() == "hello\n"


def test_directory_names_stay_short_and_distinct(fit):
    space = {f"parameter/{n}": tune.choice(["../" * 50]) for n in range(30)}

    long = fit(count_up, space, num_samples=2)
    same = fit(count_up, num_samples=2, name="same", trial_dirname_creator=lambda trial: "trial")

    assert all(Path(r.path).parent.name == "exp" and len(Path(r.path).name) <= 150 for r in long)
    assert same[0].path != same[1].path


def test_concurrent_runs_keep_their_same_named_trainables_apart(fit, new_gate):
    gate, got = new_gate(), {}

    def run(value):
        def same_name(config):
            gate.pass_through()
            tune.report({"value": value})

        results = fit(same_name, num_samples=2, max_concurrent_trials=1, name=f"run-{value}")
        got[value] = [result.metrics["value"] for result in results]

    threads = [threading.Thread(target=run, args=(value,)) for value in (1, 2)]
    for thread in threads:
        thread.start()
    gate.wait_for_arrivals(2)
    gate.open()
    for thread in threads:
        thread.join()

    assert got == {1: [1, 1], 2: [2, 2]}
