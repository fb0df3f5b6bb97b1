"""Workers whose nodes drain, and jobs that are given notice."""

import os
import signal
import time

import pytest

import localray as ray
from localray import train
from localray.cluster import drain_nodes
from tests.cluster.support import here, start
from tests.support import wait_until
from tests.train.support import first_epoch, rank, report_epoch


class When(train.UserCallback):
    """Acts at the first report."""

    def __init__(self, action):
        self._actions = [action]

    def after_report(self, run_context, metrics, checkpoint):
        while self._actions:
            self._actions.pop()()


def saves_just_in_time():
    if first_epoch():
        return here()
    train.report({})
    info = wait_until(train.get_preemption_info, "the ranks are warned")
    report_epoch(0, ranks=info.preempted_ranks, deadline=info.deadline_ms)
    time.sleep(600)


def never_saves(config):
    train.report({})
    while here() == config["doomed"]:
        time.sleep(0.05)
    return rank(), here()


def draining(node, deadline):
    return When(lambda: drain_nodes(node.address, [node.node_id], deadline=deadline))


def test_workers_checkpoint_and_leave_a_draining_node(cluster, fit):
    (old,) = start(cluster, {"num_cpus": 2})
    added = []
    callbacks = [When(lambda: added.append(cluster.add_node(num_cpus=2))), draining(old, 600)]

    result = fit(saves_just_in_time, callbacks=callbacks)

    assert result.return_value == added[0].node_id
    assert result.metrics["ranks"] == [0, 1]
    assert result.metrics["deadline"] / 1000 == pytest.approx(time.time() + 600, abs=120)
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2, "the old node has ended")


def test_a_deadline_costs_no_failure_but_has_a_limit_of_its_own(cluster, fit):
    (old,) = start(cluster, {"num_cpus": 1})
    added = []
    callbacks = [When(lambda: added.append(cluster.add_node(num_cpus=1))), draining(old, 0.2)]
    result = fit(never_saves, 1, train_loop_config={"doomed": old.node_id}, callbacks=callbacks)
    (new,) = added
    assert result.return_value == (0, new.node_id)

    options = {"name": "other", "max_preemption_failures": 0, "callbacks": [draining(new, 0.2)]}
    with pytest.raises(train.PreemptionError) as caught:
        fit(never_saves, 1, train_loop_config={"doomed": new.node_id}, **options)
    assert caught.value.drain_timed_out
    assert caught.value.preemption_info.preempted_node_to_ranks == {new.node_id: [0]}


def test_sigusr1_stops_a_run_at_a_checkpoint_and_then_reaches_the_program(runtime, fit, tmp_path):
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.extend(tmp_path.glob("run/checkp*")))
    try:
        with pytest.raises(train.PreemptionError, match="same name and storage_path"):
            fit(saves_just_in_time, callbacks=[When(lambda: os.kill(os.getpid(), signal.SIGUSR1))])
    finally:
        signal.signal(signal.SIGUSR1, previous)

    assert len(seen) == 1
    assert fit(saves_just_in_time).return_value == here()
