"""Trials whose nodes drain, and jobs that are given notice."""

import os
import signal
import time

import pytest

import localray as ray
from localray import tune
from localray.cluster import drain_nodes
from localray.training import notice
from tests.cluster.conftest import cluster  # noqa: F401
from tests.cluster.support import here, start
from tests.support import wait_until
from tests.tune.trainables import Counter, content_of, count_up, report_with_checkpoint


class AtResults(tune.Callback):
    """Takes one of the actions at each result."""

    def __init__(self, *actions):
        self._actions = list(actions)
        self.results = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results.append(result)
        if self._actions:
            self._actions.pop(0)()


@pytest.fixture
def signals():
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
    yield seen
    signal.signal(signal.SIGUSR1, previous)


def give_notice():
    os.kill(os.getpid(), signal.SIGUSR1)


def drain(node, deadline):
    drain_nodes(node.address, [node.node_id], deadline=deadline)
    wait_until(lambda: ray.util.draining_nodes() or not is_alive(node), "the driver has heard")


def is_alive(node):
    return any(row["Alive"] for row in ray.nodes() if row["NodeID"] == node.node_id)


def run(trainable, directory, callback, stop=None, **tuning):
    config = tune.RunConfig(storage_path=directory, verbose=0, callbacks=[callback], stop=stop)
    return tune.Tuner(trainable, run_config=config, tune_config=tune.TuneConfig(**tuning)).fit()


class Located(Counter):
    def step(self):
        return {**super().step(), "node": here()}


def located(config):
    checkpoint = tune.get_checkpoint()
    for count in range(int(content_of(checkpoint)) + 1 if checkpoint else 1, 100):
        report_with_checkpoint({"count": count, "node": here()}, count)


@pytest.mark.parametrize("trainable", [Counter, count_up])
def test_sigusr1_stops_trials_at_checkpoints_and_reaches_the_program(fit, signals, trainable):
    options = {"num_samples": 2, "max_concurrent_trials": 1, "callbacks": [AtResults(give_notice)]}
    first, *others = fit(trainable, {"steps": 10**6}, **options)

    assert signals == [signal.SIGUSR1]
    assert (first.metrics["training_iteration"], content_of(first.checkpoint)) == (2, "2")
    assert not any(other.metrics.get("training_iteration") for other in others)


def test_sigusr1_does_not_wait_for_ever_for_a_first_checkpoint(fit, signals, monkeypatch):
    monkeypatch.setattr(notice, "_PATIENCE", 0)

    def never_saves(config):
        tune.report({})
        time.sleep(600)

    (result,) = fit(never_saves, callbacks=[AtResults(give_notice)])

    assert (signals, result.error) == ([signal.SIGUSR1], None)


@pytest.mark.parametrize("trainable", [Located, located])
def test_a_trial_moves_once_there_is_room_and_repeats_no_step(cluster, tmp_path, trainable):  # noqa: F811
    (old,) = start(cluster, {"num_cpus": 1})
    added = []
    callback = AtResults(
        lambda: drain(old, 600), lambda: added.append(cluster.add_node(num_cpus=1))
    )

    (result,) = run(trainable, tmp_path, callback, {"count": 4}, reuse_actors=True)

    nodes = [old.node_id] * 2 + [added[0].node_id] * 2
    assert [(each["count"], each["node"]) for each in callback.results] == [*enumerate(nodes, 1)]
    assert len(result.best_checkpoints) >= 3  # Also at the first result, in case no room came.
    wait_until(lambda: not is_alive(old), "the node is empty")


def test_a_trial_that_meets_the_deadline_spends_no_failure(cluster, tmp_path):  # noqa: F811
    (old,) = start(cluster, {"num_cpus": 1})
    doomed = old.node_id

    def trainable(config):
        tune.report({"node": here()})
        while here() == doomed:
            time.sleep(0.05)

    def replace():
        cluster.add_node(num_cpus=1)
        drain(old, 0.2)

    (result,) = run(trainable, tmp_path, AtResults(replace))

    assert result.error is None and result.metrics["node"] != doomed
