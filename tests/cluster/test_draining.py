"""Nodes that are given time to hand over their work."""

import asyncio
import math
import subprocess
import sys
import time

import pytest

import localray as ray
from localray import exceptions
from localray.client.objects.local_store import LocalStore
from localray.cluster import drain_nodes
from localray.util import draining_nodes, placement_group, placement_group_table, state
from tests.cluster.support import Resident, finish, get, held_at, here, inside, large, on, start
from tests.cluster.support import where as task_node
from tests.support import PATIENCE, wait_until


def drain(node, deadline=None, reason="maintenance"):
    drain_nodes(node.address, [node.node_id], deadline=deadline, reason=reason)


def row_of(node):
    return next(row for row in ray.nodes() if row["NodeID"] == node.node_id)


def wait_for_end(node):
    return wait_until(lambda: row_of(node)["DeathReasonMessage"], "the node has ended")


def command(node, *arguments):
    words = [sys.executable, "-m", "localray", *arguments, "--address", node.address]
    return subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, check=False)


@ray.remote(max_retries=0)
def store_something():
    return [ray.put(large(1))]


@ray.remote(num_cpus=1, max_restarts=1)
class Serial:
    def note(self, path, number, gate=None):
        if gate:
            gate.pass_through()
        with open(path, "a") as file:
            print(number, file=file)
        return here()

    def was_restarted(self):
        return ray.get_runtime_context().was_current_actor_reconstructed

    def submit(self, gate):
        return [held_at.options(max_retries=0).remote(gate)]


@ray.remote(num_cpus=1, max_restarts=1)
class Waiting:
    def __init__(self):
        self.event = asyncio.Event()

    async def wait(self, gate):
        gate.arrive()
        await self.event.wait()
        return here()

    async def set(self):
        self.event.set()
        return here()


def test_tasks_finish_and_objects_are_handed_over_with_no_retry(cluster, gate):
    (old,) = start(cluster, {"num_cpus": 1})
    (stored,) = get(store_something.remote())
    held = held_at.options(max_retries=0).remote(gate)
    result = ray.remote(max_retries=0)(lambda: gate.pass_through() or large(2))
    gate.wait_for_arrivals()
    old_cpus = ray.cluster_resources()["CPU"]

    drain(old, deadline=600)
    queued = [task_node.options(max_retries=0).remote() for _ in range(5)]
    wait_until(draining_nodes, "the driver has heard")
    assert draining_nodes() == {old.node_id: pytest.approx(time.time() + 600, abs=PATIENCE)}
    assert (row_of(old)["Alive"], row_of(old)["Draining"]) == (True, True)
    assert ray.cluster_resources()["CPU"] == old_cpus
    (row,) = state.list_nodes(filters=[("state", "=", "DRAINING")])
    assert row.state_message.startswith("maintenance; ") and "1 task" in row.state_message
    with pytest.raises(exceptions.TaskUnschedulableError, match="which is draining"):
        get(task_node.options(**on(old)).remote())

    new = cluster.add_node(num_cpus=2)
    assert get([*queued, task_node.options(**on(old, soft=True)).remote()]) == [new.node_id] * 6
    assert get(ray.remote(draining_nodes).remote()).keys() == {old.node_id}
    late = result.options(**on(new)).remote()
    gate.wait_for_arrivals(2)
    drain(new)  # Its result is written after this, and goes to the head.
    gate.open()
    finish(held, late)
    assert wait_for_end(old) == wait_for_end(new) == "it was drained (maintenance)"
    assert (get(held), get(stored)[-1], get(late)[-1]) == (old.node_id, 1, 2)
    wait_until(lambda: not draining_nodes(), "the driver has heard of the end")


def test_an_object_is_handed_over_only_once_it_is_written(cluster, gate):
    @ray.remote(max_retries=0)
    def write_slowly():
        fill = LocalStore._fill
        LocalStore._fill = lambda *args: gate.pass_through() or fill(*args)
        return [ray.put(b"x" * 2**24)]

    (old,) = start(cluster, {"num_cpus": 1})
    result = write_slowly.remote()
    gate.wait_for_arrivals()

    drain(old)
    draining = [("state", "=", "DRAINING")]
    for _ in range(50):  # Time for a copy that is made too early.
        assert "1 object" in state.list_nodes(filters=draining)[0].state_message
    gate.open()

    wait_for_end(old)
    assert get(get(result)[0]).count(b"x") == 2**24


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_actor_moves_and_runs_each_call_once(cluster, gate, tmp_path, concurrency):
    (old,) = start(cluster, {"num_cpus": 2})
    group = placement_group([{"CPU": 1}])
    options = inside(group) if concurrency == 2 else {}
    actor, path = Serial.options(max_concurrency=concurrency, **options).remote(), tmp_path / "log"
    calls = [actor.note.remote(path, n, gate if n < concurrency else None) for n in range(20)]
    gate.wait_for_arrivals(concurrency)
    new = cluster.add_node(num_cpus=2)

    drain(old)
    gate.open()
    while row_of(old)["Alive"]:
        calls.append(actor.note.remote(path, len(calls)))
        get(calls[-1])
    nodes, numbers = get(calls), list(map(int, path.read_text().split()))
    assert (nodes[0], nodes[-1]) == (old.node_id, new.node_id)
    assert (numbers if concurrency == 1 else sorted(numbers)) == list(range(len(calls)))
    assert placement_group_table(group)["bundles_to_node_id"] == {0: new.node_id}
    assert get(actor.was_restarted.remote())

    ray.kill(actor, no_restart=False)  # Its one restart is still there.
    assert get(actor.was_restarted.options(max_task_retries=-1).remote())
    (row,) = state.list_actors(detail=True)
    assert (row.num_restarts, row.num_restarts_due_to_node_preemption) == (2, 1)


def test_an_actor_serves_on_while_its_calls_need_that(cluster, new_gate):
    (old,) = start(cluster, {"num_cpus": 2})
    waiting, submitter = Waiting.remote(), Serial.remote()
    arrival, held = new_gate(), new_gate()
    waiter = waiting.wait.remote(arrival)
    arrival.wait_for_arrivals()
    (inner,) = get(submitter.submit.remote(held))
    new = cluster.add_node(num_cpus=3)
    held.wait_for_arrivals()

    drain(old)
    wait_until(lambda: get(waiting.__ray_call__.remote(lambda _: draining_nodes())), "it has heard")
    assert get([waiting.set.remote(), waiter]) == [old.node_id] * 2
    assert not get(submitter.was_restarted.remote())
    held.open()
    wait_for_end(old)
    assert get([inner, waiting.set.remote()]) == [new.node_id] * 2


def test_what_cannot_move_runs_to_the_deadline(cluster):
    (old,) = start(cluster, {"num_cpus": 2})
    group = placement_group([{"CPU": 2}])
    mortal = Resident.options(**inside(group)).remote()
    get(mortal.where.remote())
    cluster.add_node(num_cpus=2)

    drain(old)
    assert draining_nodes() in ({}, {old.node_id: math.inf})
    stays = [mortal.where.remote(), task_node.options(**inside(group)).remote()]
    assert get(stays) == [old.node_id] * 2
    drain(old, deadline=0.3, reason="spot price")
    assert "(spot price), and still had 1 actor, 1 placement group" in wait_for_end(old)
    with pytest.raises(exceptions.ActorDiedError, match=r"spot price.*at its deadline") as caught:
        get(mortal.where.remote())
    assert caught.value.preempted


def test_the_deadline_spends_no_retry(cluster, gate):
    (node,) = start(cluster, {"num_cpus": 2})
    actor = Resident.options(max_restarts=1, max_task_retries=1).remote()
    calls = [
        held_at.options(max_retries=1).remote(gate),
        actor.run.remote(lambda: gate.pass_through() or here()),
    ]
    for arrivals in (2, 4):
        gate.wait_for_arrivals(arrivals)
        drain(node, deadline=0.1)
        wait_for_end(node)
        node = cluster.add_node(num_cpus=2)
    gate.open()
    assert get(calls) == [node.node_id] * 2


def test_the_command(cluster):
    (node,) = start(cluster, {"num_cpus": 1})
    actor = Resident.remote()
    get(actor.where.remote())
    assert "2 nodes run on this host" in command(node, "drain-node").stderr
    words = ("drain-node", "--node-id", node.node_id[:10], "--reason-message", "new kernel")
    refused = command(node, *words, "--reason", "DRAIN_NODE_REASON_IDLE_TERMINATION")
    assert refused.returncode and "is not idle: it has 1 actor" in refused.stderr
    assert not row_of(node)["Draining"]

    assert "is draining" in command(node, *words).stdout
    shown = command(node, "status").stdout
    assert "draining (new kernel; no deadline; it still has 1 actor)" in shown
    ended = command(node, *words, "--deadline-remaining-seconds", "1", "--wait")
    assert "has ended: it was drained (new kernel), and still had 1 actor" in ended.stdout
    events = [e["message"] for e in state.list_cluster_events() if node.node_id in e["message"]]
    assert any(event.endswith("is draining (new kernel), with no deadline.") for event in events)
    assert any("has left, because it was drained (new kernel)" in event for event in events)


@pytest.mark.parametrize("deadline", [-1, math.nan, "soon"])
def test_a_bad_deadline_is_refused(deadline):
    with pytest.raises(ValueError, match="deadline must be None or seconds"):
        drain_nodes("auto", [], deadline=deadline)
