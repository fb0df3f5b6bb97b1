"""The faults and conditions of localray.testing do what they say, or say why not."""

import os
import time

import numpy as np
import pytest

import localray as ray
from localray import testing
from localray.cluster_utils import Cluster
from localray.exceptions import ObjectReconstructionFailedError, WorkerCrashedError
from tests.support import is_running

LINEAGE = {"lineage_pinning_enabled": True}
DELAY = 0.3


@ray.remote
def held(gate):
    gate.pass_through()
    return os.getpid()


@ray.remote
def random_array():
    return np.random.default_rng().random(50_000)


@ray.remote
class Actor:
    def pid(self):
        return os.getpid()

    def submit(self, gate):
        return [held.remote(gate)]


def test_a_gate_holds_a_task_until_it_is_opened(runtime):
    gate = testing.Gate()
    ref = held.remote(gate)
    gate.wait_for_arrivals()

    worker = testing.wait_until_running(ref)
    gate.open()

    assert ray.get(ref) == worker.pid
    assert worker.node_id == runtime["node_id"]
    with pytest.raises(TimeoutError, match="the gate has had 2 arrival"):
        gate.wait_for_arrivals(2, timeout=0)


def test_each_kill_of_a_tasks_worker_costs_one_attempt(runtime):
    gate = testing.Gate()
    ref = held.options(max_retries=2).remote(gate)

    for attempt in (1, 2, 3):
        gate.wait_for_arrivals(attempt)
        testing.kill_worker(ref)

    with pytest.raises(WorkerCrashedError):
        ray.get(ref)


def test_the_worker_of_a_task_that_another_process_submitted_can_be_killed(runtime):
    gate, submitter = testing.Gate(), Actor.remote()
    (ref,) = ray.get(submitter.submit.remote(gate))
    first = testing.wait_until_running(ref)

    testing.kill_worker(ref)
    gate.open()

    assert not is_running(first.pid)
    assert ray.get(ref) != first.pid


def test_a_killed_actor_restarts_as_often_as_it_may(runtime):
    actor = Actor.options(max_restarts=1).remote()
    first = testing.wait_until_running(actor)

    testing.kill_worker(actor)
    assert testing.wait_until_running(actor).pid == ray.get(actor.pid.remote()) != first.pid

    testing.kill_worker(actor)
    testing.wait_until_dead(actor)
    with pytest.raises(ValueError, match="is dead"):
        testing.kill_worker(actor)


@pytest.mark.init(_system_config=LINEAGE)
def test_an_object_is_made_anew_each_time_that_it_is_lost(runtime):
    ref = random_array.remote()
    firsts = {float(ray.get(ref)[0])}

    for _ in range(3):
        testing.lose_object(ref)
        firsts.add(float(ray.get(ref)[0]))

    assert len(firsts) == 4


def test_a_lost_put_cannot_be_made_again(runtime):
    ref = ray.put(np.zeros(50_000))

    testing.lose_object(ref)

    with pytest.raises(ObjectReconstructionFailedError, match="a test deleted"):
        ray.get(ref)


def test_each_kind_of_message_can_be_delayed():
    with Cluster(initialize_head=True, connect=True) as cluster:
        cluster.add_node(resources={"far": 1})
        far = random_array.options(resources={"far": 1}).remote()
        ray.wait([far], fetch_local=False)
        actions = {
            "task_scheduling": lambda: ray.get(random_array.options(num_cpus=0.5).remote()),
            "actor_creation": lambda: testing.wait_until_running(Actor.remote()),
            "placement_group_creation": lambda: ray.util.placement_group([{"CPU": 1}]).wait(30),
            "object_transfer": lambda: ray.get(far),
        }
        for kind, action in actions.items():
            with testing.delay_messages(kind, DELAY):
                start = time.monotonic()
                action()
                assert time.monotonic() - start >= DELAY, kind


def test_a_delay_ends_with_its_block(runtime):
    with testing.delay_messages("actor_creation", 1000):
        pass

    assert ray.get(Actor.remote().pid.remote(), timeout=30) != os.getpid()


def test_a_node_whose_heartbeats_are_late_is_given_up():
    impatient = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 100,
        "health_check_timeout_ms": 500,
    }
    with Cluster(True, True, {"_system_config": impatient}) as cluster:
        testing.delay_messages("heartbeat", 1000)

        testing.wait_until_dead(cluster.head_node)

        assert "silent" in ray.nodes()[0]["DeathReasonMessage"]


def test_a_fault_that_cannot_be_had_is_refused_with_the_reason(runtime):
    finished = random_array.remote()
    ray.wait([finished])

    with pytest.raises(ValueError, match=r"no unfinished call.*Gate"):
        testing.kill_worker(finished)
    with pytest.raises(TimeoutError, match="is running"):
        testing.kill_worker(random_array.options(num_cpus=99).remote(), timeout=0)
    with pytest.raises(TypeError, match="ObjectRef of a call, or an actor handle"):
        testing.kill_worker(os.getpid())
    with pytest.raises(ValueError, match="Use a larger value"):
        testing.lose_object(ray.put(1))
    with pytest.raises(ValueError, match="Use one of: actor_creation"):
        testing.delay_messages("CreateActor", 1)
    with pytest.raises(ValueError, match="0 or more"):
        testing.delay_messages("heartbeat", -1)
    with pytest.raises(TypeError, match="lambda"):
        testing.wait_until(False)
