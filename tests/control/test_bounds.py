"""What control keeps has a budget, or goes with its owner."""

import os
import platform

import psutil
import pytest

import localray as ray
from localray.client import current
from localray.control import nodes, references, services
from localray.control.recent import Recent
from localray.control.services import KeyValueStore
from localray.core import system
from localray.experimental.internal_kv import _internal_kv_del, _internal_kv_put
from localray.protocol import messages as m
from localray.protocol.specs import JOBS
from localray.protocol.values import Failure
from tests.control.rig import Peer, Rig
from tests.support import wait_until

MIB = 2**20


def test_control_is_no_larger_after_10000_jobs_than_after_1000():
    rig = Rig(CPU=2)
    service, never = rig.actor(fields={"detached": True}), rig.group({"CPU": 64})

    def serve(count):
        for _ in range(count):
            driver, name = rig.add_driver(), next(rig.ids).decode()
            driver.say(
                m.HoldPackage(name),
                m.WritePackage(name, 0, 1, name.encode() * 100),
                m.Publish(name.encode() + b"function", b"code", True),
                m.Hold(name.encode() + b"function", True),
                m.TaskHistory(name.encode() * 10, 1, {}),
                m.WatchActor(service.spec.id),
                m.AwaitGroup(never),
                m.AwaitExit(service.worker.id),
                m.AwaitNode(name.encode()),
                m.SubscribeToErrors(),
            )
            rig.actor(driver, fields={"name": name})
            rig.group({"CPU": 1}, creator=driver, name=name)
            rig.want(driver, CPU=1)
            rig.end_lease()
            driver.close()
            rig.settle()
        rig.pass_time(1)
        return rig.size()

    after_1000, after_10000 = serve(1000), serve(9000)

    assert after_10000 <= after_1000
    assert len(rig.control.jobs.values()) == 501


def test_a_job_that_is_over_leaves_no_large_environment():
    rig = Rig(CPU=1)
    for number in range(40):
        driver = rig.add_driver(env := f'{{"env_vars": {{"A": "{number}{"x" * MIB}"}}}}')
        rig.actor(driver, env=env)
        driver.close()
        rig.settle()

    assert rig.size() < 10 * MIB
    assert "omitted" in rig.control.jobs.values()[-1].spec.env


def test_a_detached_actor_keeps_its_job_whole_until_it_dies():
    rig = Rig(CPU=1)
    actor = rig.actor(fields={"detached": True, "max_restarts": 1})
    rig.driver.close()
    for _ in range(600):
        rig.add_driver().close()
    killer = rig.add_driver()

    killer.say(m.KillActor(actor.spec.id, False))
    assert actor.worker and rig.control.key_values.get(JOBS, actor.job.id)
    killer.say(m.KillActor(actor.spec.id, True))
    assert rig.control.key_values.get(JOBS, actor.job.id) is None


def test_the_dead_of_a_running_job_have_a_budget_in_bytes():
    rig = Rig(CPU=1)
    for number in range(40):
        large = f"{number}{'x' * MIB}"
        actor = rig.actor(env=f'{{"env_vars": {{"A": "{large}"}}}}', fields={"args": bytes(MIB)})
        rig.node.say(m.WorkerExited(actor.worker.id, "crashed", last_words=large))
        rig.driver.say(m.Release(actor.spec.id), m.RemoveGroup(rig.group({large: 1})))
        rig.driver.say(m.TaskHistory(bytes(4 * MIB), 1, {}))
    rig.pass_time(1)

    assert rig.size() < (32 + 4 * 8 + 4) * MIB


def test_a_caller_whose_link_is_cut_again_and_again_leaves_only_its_latest_attempts(monkeypatch):
    monkeypatch.setattr(references, "ABANDONED_KEPT", 100)
    rig = Rig(CPU=1)
    actor, table = rig.actor(), rig.control.references
    worker, caller = actor.worker, actor.asker.id
    calls = [b"%024d" % number for number in range(2000)]

    rig.driver.say(*(m.Abandon(call, worker.id, 0) for call in calls[:1000]))
    size = rig.size()
    rig.driver.say(*(m.Abandon(call, worker.id, 0) for call in calls[1000:]))
    assert rig.size() <= size

    for attempt, holders in (0, 1), (1, 2):
        result = m.Escrow(caller, calls[-1], [b"inner"], attempt)
        worker.client.peer.say(m.Publish(b"inner", b"value"), result)
        assert len(table.holders(b"inner")) == holders

    rig.driver.say(m.KillActor(actor.spec.id, True))
    assert not table.is_abandoned(calls[-1], worker.id, 0)


def test_dead_nodes_are_forgotten_but_for_the_head(monkeypatch):
    monkeypatch.setattr(nodes, "_DEAD_KEPT", 20)
    rig = Rig(CPU=1)
    rig.node.close()

    def churn(count):
        for _ in range(count):
            node = rig.add_node(CPU=1)
            rig.want(CPU=1)
            rig.end_lease()
            node.close()
        rig.pass_time(1)
        return node

    first = churn(1)
    churn(50)
    rig.driver.say(m.AddBlob(b"late", (1,), first.id), m.Recover(b"late"))

    assert len(rig.control.nodes.all) == len(rig.control.scheduler.placer.changes.latest) == 21
    assert next(iter(rig.control.nodes.all)) == rig.node.id
    assert isinstance(rig.driver.answers[-1].replacement, Failure)


def test_a_tool_that_asks_again_and_again_for_a_node_leaves_one_wait():
    rig = Rig(CPU=1)
    tool = Peer(rig)
    tool.say(m.AwaitNode(b"absent"))
    size = rig.size()

    tool.say(*(m.AwaitNode(b"absent") for _ in range(100)))

    assert rig.size() == size


def test_a_client_that_answers_no_poll_is_asked_again_only_once_it_does():
    rig = Rig(CPU=1)
    tool = Peer(rig)
    for _ in range(40):
        tool.say(m.ListActivities())
        rig.pass_time(2.4)
    assert (len(tool.answers), len(rig.driver.asked)) == (40, 16)

    rig.driver.asked[0][0]([])
    tool.say(m.ListActivities())

    assert len(rig.driver.asked) == 17


def test_a_full_key_value_store_refuses_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(services, "_KEY_VALUE_BYTES", 3 * MIB)
    store = KeyValueStore()
    store.put(b"", b"a", bytes(2 * MIB), True)

    assert "at most 3 MiB" in store.put(b"", b"b", bytes(2 * MIB), True).message
    assert store.put(b"", b"a", bytes(2 * MIB), True) is True
    assert store.delete(b"", b"a", False) == 1
    assert store.put(b"", b"b", bytes(2 * MIB), True) is False


def test_the_newest_value_is_kept_however_large_it_is():
    recent = Recent(most=10, most_bytes=100)
    recent.add(1, "small", 10)

    assert recent.add(2, "huge", 1000) == ["small"]
    assert recent.values() == ["huge"]


@pytest.mark.init(num_cpus=1)
def test_waits_for_a_group_that_time_out_share_one_request(runtime):
    group = ray.util.placement_group([{"CPU": 2}])
    connection = current.client.control.connection

    assert not any(group.wait(0) for _ in range(20))
    refs = [group.ready() for _ in range(20)]
    ray.nodes()

    assert len(connection._requests) == 1
    ray.util.remove_placement_group(group)
    assert len(ray.wait(refs, num_returns=20)[0]) == 20


@pytest.mark.skipif(
    not system.LINUX or platform.libc_ver()[0] != "glibc", reason="Only glibc is asked to trim"
)
@pytest.mark.init(num_cpus=1)
def test_control_gives_back_the_memory_that_lies_free_between_what_it_keeps(runtime):
    control = psutil.Process(ray.get(ray.remote(lambda: os.getsid(0)).remote())).parent()
    for number in range(500):
        _internal_kv_put(f"passing {number}", bytes(100_000))
        _internal_kv_put(f"lasting {number}", bytes(2000))
    peak = control.memory_info().rss

    assert _internal_kv_del("passing", del_by_prefix=True) == 500

    wait_until(lambda: control.memory_info().rss < peak - 30 * MIB, "control has shrunk")
