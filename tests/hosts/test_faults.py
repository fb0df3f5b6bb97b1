"""Links that drop, and hosts that vanish."""

import os
import sys
import time

import numpy as np
import pytest

import localray as ray
from localray.util import state
from tests.hosts.lab import need_namespaces
from tests.hosts.support import MIB, Counter, await_living, call, noise, on, preferably_on
from tests.support import PATIENCE, is_running, wait_until

pytestmark = pytest.mark.usefixtures("impatient")

HEALTH_TIMEOUT = 3


@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_a_link_that_drops_for_less_than_the_health_timeout_loses_nothing(lab, fault):
    _, other = lab.cluster("head", "other")
    ray.init()
    there = call.options(**on(other), max_retries=0)
    counter, stored = Counter.options(**on(other)).remote(), there.remote(noise, 8)
    ray.wait([stored, counter.add.remote()], num_returns=2, fetch_local=False)

    getattr(other, fault)()
    counts, tasks = [counter.add.remote() for _ in range(100)], there.remote(abs, -1)
    newcomer, fetched = Counter.options(**on(other)).remote().add.remote(), stored.future()
    time.sleep(HEALTH_TIMEOUT - 0.5)  # This is the fault, not a wait for something.
    other.restore()

    assert ray.get([*counts, tasks, newcomer]) == [*range(2, 102), 1, 1]
    assert np.array_equal(fetched.result(PATIENCE), noise(8))
    assert all(node["Alive"] for node in ray.nodes())


@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_a_node_that_is_cut_off_ends_itself_before_its_actor_starts_elsewhere(lab, fault, gate):
    head, other = lab.host("head"), lab.host("other")
    head.start()
    with other.popen(*other.start_command("--block")) as node:
        node.stdout.readline()
        head.enter()
        ray.init()

        @ray.remote(max_restarts=1, max_task_retries=1, **preferably_on(other))
        class Only:
            def __init__(self):
                self.had_a_twin = any(map(is_running, gate.arrivals()))
                gate.arrive()

            def describe(self):
                return os.environ["RAY_TMPDIR"], self.had_a_twin

        actor = Only.remote()
        assert ray.get(actor.describe.remote()) == (str(other.temp), False)

        try:
            getattr(other, fault)()
            assert ray.get(actor.describe.remote()) == (str(head.temp), False)
            assert node.wait(PATIENCE) == 1
        finally:
            node.kill()
        assert "the head has not answered" in node.stderr.read()
    assert other.is_clean()
    other.restore()
    other.start()
    assert [node["Alive"] for node in ray.nodes()] == [True, False, True]


def test_work_finishes_on_the_survivors_when_a_host_dies(lab, gate):
    head, other = lab.cluster("head", "other")
    ray.init()
    there = call.options(**preferably_on(other))
    stored, doomed = there.remote(noise, 8), Counter.options(**on(other)).remote()
    ray.wait([stored, doomed.add.remote()], num_returns=2, fetch_local=False)
    running = there.remote(lambda: gate.pass_through() or os.environ["RAY_TMPDIR"])
    gate.wait_for_arrivals()

    other.kill()
    gate.open()

    assert ray.get(running) == str(head.temp)
    assert np.array_equal(ray.get(stored), noise(8))
    with pytest.raises(ray.exceptions.ActorDiedError, match="has died"):
        ray.get(doomed.add.remote())


@pytest.mark.parametrize("victim", ["source", "target"])
def test_a_host_dies_in_the_middle_of_a_transfer(lab, victim):
    _, source, target = lab.cluster("head", "source", "target")
    ray.init()
    stored = call.options(**preferably_on(source)).remote(noise, 16)
    ray.wait([stored], fetch_local=False)
    source.throttle("32mbit")
    total = call.options(**preferably_on(target)).remote(np.sum, stored)
    wait_until(lambda: source.sent_bytes() > MIB, "the transfer is under way")

    {"source": source, "target": target}[victim].kill()

    assert ray.get(total) == noise(16).sum()
    await_living(2)


def test_a_node_that_only_the_head_can_reach_is_named(lab):
    _, near, far = lab.cluster("head", "near", "far")
    counter_options = on(far)
    near.shun(far)
    near.enter()
    ray.init()
    counter = Counter.options(**counter_options).remote()
    count, task = counter.add.remote(), call.options(**on(far), max_retries=0).remote(abs, 1)

    with pytest.raises(ray.exceptions.ActorUnavailableError, match=f"cannot reach.*{far.ip}"):
        ray.get(count)
    with pytest.raises(ray.exceptions.WorkerCrashedError, match="firewall"):
        ray.get(task)

    near.shell(f"ip neigh del {far.ip} dev eth0")
    assert ray.get(counter.add.remote()) == 1


@pytest.mark.parametrize("how", ["its process", "its host"])
def test_when_control_dies_drivers_are_told_and_nodes_end(lab, gate, how):
    head, other = lab.cluster("head", "other")
    other.enter()
    ray.init()
    ref = call.options(**on(other)).remote(gate.pass_through)
    gate.wait_for_arrivals()

    if how == "its host":
        head.kill()
    else:
        min(head.processes(), key=lambda process: len(process.parents())).kill()

    with pytest.raises(ray.exceptions.RaySystemError, match=r"has ended|cannot be reached"):
        ray.get(ref)
    wait_until(other.is_clean, "the node has ended itself")


def test_the_job_of_a_driver_that_vanished_ends(lab):
    need_namespaces()
    lab.cluster("head")
    laptop = lab.host("laptop")
    script = f"""
import localray as ray
ray.init({lab.address!r})
actor = ray.remote(num_cpus=1)(type("Holder", (), {{}})).remote()
print(ray.get(actor.__ray_ready__.remote()), flush=True)
input()
"""
    with laptop.popen(sys.executable, "-c", script) as driver:
        assert driver.stdout.readline() == "True\n"
        laptop.kill()

    wait_until(lambda: state.list_actors(lab.address)[0].state == "DEAD", "its actor has ended")


def test_a_killed_daemon_leaves_nothing_on_its_host(lab):
    _, other = lab.cluster("head", "other")
    ray.init()
    counter = Counter.options(**on(other)).remote()
    daemon = ray.get(counter.call.remote(os.getsid, 0))

    os.kill(daemon, 9)

    await_living(1)
    wait_until(other.is_clean, "its workers and files are gone")
