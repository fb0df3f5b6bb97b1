"""Nodes that are killed, frozen, drained or short of memory."""

import ctypes
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

import localray as ray
from localray import exceptions
from localray.cluster.admin import drain_nodes, shutdown_node
from localray.core import system
from tests.cluster.support import Resident, finish, get, held_at, large, make, on, start, where
from tests.support import run_driver, wait_for_exit, wait_until

SILENCE = 2  # Seconds after which a node is dead. Long enough for a crowded machine.
WATCHFUL = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 100,
    "health_check_failure_threshold": 1,
    "health_check_timeout_ms": SILENCE * 1000 - 100,
}


def address_of(node):
    return f"{node.node_ip_address}:{node.node_manager_port}"


def death_of(node):
    return next(n["DeathReasonMessage"] for n in ray.nodes() if n["NodeID"] == node.node_id)


ENDS = {
    "killed": (lambda node: node.kill(), "was killed"),
    "daemon killed": (lambda node: os.kill(node.pid, signal.SIGKILL), "was killed"),
    "crashed": (lambda node: shutdown_node(address_of(node), graceful=False), "was killed"),
    "drained": (lambda node: drain_nodes(node.address, [node.node_id]), "drained"),
    "stopped": (lambda node: shutdown_node(address_of(node)), "asked to stop"),
    "terminated": (lambda node: os.kill(node.pid, signal.SIGTERM), "asked to stop"),
    "frozen": (lambda node: node.freeze(), "silent"),
}


@pytest.mark.parametrize("end", ENDS)
def test_work_moves_on_however_a_node_ends(cluster, gate, end):
    (old,) = start(cluster, {"num_cpus": 4}, **(WATCHFUL if end == "frozen" else {}))
    restarting = Resident.options(max_restarts=1, max_task_retries=-1).remote()
    mortal = Resident.remote()
    assert get([restarting.where.remote(), mortal.where.remote()]) == [old.node_id] * 2
    value = make.remote(5)
    finish(value)
    retried, fragile = held_at.remote(gate), held_at.options(max_retries=0).remote(gate)
    workers = gate.wait_for_arrivals(2)
    new = cluster.add_node(num_cpus=3)

    action, cause = ENDS[end]
    action(old)
    if end == "frozen":
        assert get(value)[0] == 5  # Its transfer starts before the death is known.
    assert cause in wait_until(lambda: death_of(old), "the node is dead")
    if end == "frozen":
        old.resume()
    for pid in (old.pid, *workers):
        wait_for_exit(pid)
    gate.open()

    assert get([retried, restarting.where.remote()]) == [new.node_id] * 2
    assert get(value)[0] == 5
    with pytest.raises((exceptions.NodeDiedError, exceptions.WorkerCrashedError)) as caught:
        get(fragile)
    if end != "daemon killed":  # There the workers may be seen to die first.
        assert caught.type is exceptions.NodeDiedError
        assert cause in str(caught.value)
    with pytest.raises(exceptions.ActorDiedError, match=cause):
        get(mortal.where.remote())


@pytest.mark.parametrize("writer", ["print", "descriptor", "child"])
def test_printing_as_its_daemon_dies_does_not_fail_a_task(cluster, gate, writer):
    @ray.remote
    def chatter():
        gate.pass_through()
        if writer == "print":
            print("last words")
        elif writer == "descriptor":
            os.write(2, b"last words\n")
        else:
            subprocess.run(["echo", "last words"], check=True)
        return "done"

    (node,) = start(cluster, {})
    ref = chatter.remote()
    gate.wait_for_arrivals()
    control = psutil.Process(cluster.head_node.pid).parent()
    mourners = [control, *psutil.Process(node.pid).children()]  # Either would end the worker.
    try:
        for process in mourners:
            process.suspend()
        os.kill(node.pid, signal.SIGKILL)
        wait_for_exit(node.pid)
        gate.open()

        assert get(ref) == "done"
    finally:
        for process in reversed(mourners):
            with suppress(psutil.NoSuchProcess):
                process.resume()


def test_a_task_fails_once_nodes_have_used_up_its_retries(cluster, gate):
    start(cluster)
    ref = held_at.options(max_retries=1).remote(gate)
    for attempt in (1, 2):
        node = cluster.add_node()
        gate.wait_for_arrivals(attempt)
        node.kill()
    with pytest.raises(exceptions.NodeDiedError, match=node.node_id):
        get(ref)


def test_an_actor_waits_for_a_node_to_restart_on(cluster):
    (old,) = start(cluster, {})
    actor = Resident.options(max_restarts=1, max_task_retries=-1).remote()
    assert get(actor.where.remote()) == old.node_id
    old.kill()
    ref = actor.where.remote()
    new = cluster.add_node()
    assert get(ref) == new.node_id
    new.kill()
    with pytest.raises(exceptions.ActorDiedError, match=new.node_id):
        get(actor.where.remote())


def test_an_actor_dies_with_the_node_of_its_owner(cluster):
    first, second = start(cluster, {}, {})
    owner = Resident.options(**on(first)).remote()
    child = get(owner.run.remote(lambda: Resident.options(max_restarts=-1).remote()))
    assert get(child.where.remote()) == second.node_id
    first.kill()
    wait_until(lambda: ray.available_resources().get("CPU") == 1, "the child is gone")
    with pytest.raises(exceptions.ActorDiedError, match="owner"):
        get(child.where.remote())


def test_control_survives_an_actor_that_dies_with_the_last_handle_to_itself(cluster):
    doomed, other = start(cluster, {}, {})

    @ray.remote(num_cpus=1)
    class Narcissus:
        def keep(self, handle):
            self.handle = handle

    actor = Narcissus.options(**on(doomed)).remote()
    get(actor.keep.remote(actor))
    del actor
    assert get(where.remote()) == other.node_id  # By now control has heard of the deletion.
    doomed.kill()
    assert get(where.remote()) == other.node_id


def test_a_driver_is_told_of_a_crash_but_not_of_a_removal(cluster, capfd):
    removed, crashed = start(cluster, {}, {})
    cluster.remove_node(removed)
    crashed.kill()
    ray.shutdown()
    told = capfd.readouterr().err
    assert crashed.node_id in told
    assert removed.node_id not in told


def test_a_driver_whose_node_dies_gets_errors_while_others_work(cluster, tmp_path):
    (other,) = start(cluster, {})
    stored, waiting = ray.put(large(1)), where.options(resources={"absent": 1}).remote()
    cluster.head_node.kill()
    for attempt in (lambda: get(waiting), lambda: get(where.remote()), lambda: ray.put(large(1))):
        with pytest.raises(exceptions.LocalRayletDiedError):
            attempt()
    with pytest.raises((exceptions.LocalRayletDiedError, exceptions.ObjectLostError)):
        get(stored)
    source = f"""
        import localray as ray
        ray.init({cluster.address!r})
        print(ray.get(ray.remote(lambda: ray.get_runtime_context().get_node_id()).remote()))
    """
    assert run_driver(tmp_path, source)[0].strip() == other.node_id


def test_the_death_of_control_fails_calls_and_ends_every_node(cluster, gate):
    (node,) = start(cluster, {})
    ref = held_at.remote(gate)
    (worker,) = gate.wait_for_arrivals()
    psutil.Process(cluster.head_node.pid).parent().kill()
    with pytest.raises(exceptions.RaySystemError, match="control"):
        get(ref)
    for pid in (worker, node.pid, cluster.head_node.pid):
        wait_for_exit(pid)
    assert not cluster.remaining_processes_alive()


def test_a_short_freeze_loses_nothing(cluster):
    (node,) = start(cluster, {})
    value = make.options(max_retries=0).remote(3)
    finish(value)
    node.freeze()
    with pytest.raises(exceptions.GetTimeoutError):
        ray.get(value, timeout=0.01)
    node.resume()
    assert get(value)[0] == 3


def test_shutting_down_delivers_the_output_of_a_frozen_node(cluster, capfd):
    (node,) = start(cluster, {})
    get(ray.remote(lambda: print("unfinished line", end="")).remote())
    node.freeze()
    cluster.shutdown()
    assert "unfinished line" in capfd.readouterr().out


def test_a_pause_of_the_whole_machine_is_forgiven(cluster):
    (node,) = start(cluster, {}, **WATCHFUL)
    control = psutil.Process(cluster.head_node.pid).parent()
    control.suspend()
    node.freeze()
    time.sleep(SILENCE + 0.3)
    control.resume()
    assert not death_of(node)  # Control has run, and has still heard nothing.
    node.resume()
    assert get(where.remote()) == node.node_id


def test_a_task_that_holds_the_gil_is_not_a_dead_node(cluster):
    (node,) = start(cluster, {}, **WATCHFUL)
    hog = ray.remote(max_retries=0)(
        lambda: ctypes.PyDLL(None).usleep((SILENCE * 1000 + 500) * 1000)
    )
    assert get(hog.remote()) == 0
    assert not death_of(node)


@pytest.mark.parametrize("retries", [0, 2])
def test_the_memory_monitor_ends_a_task_and_says_why(cluster, gate, retries):
    used, limit = system.memory_use()
    threshold = used / limit / 1000  # So far below that other programs cannot end the pressure.
    (node,) = start(cluster, {}, memory_usage_threshold=threshold, memory_monitor_refresh_ms=10)
    with pytest.raises(exceptions.OutOfMemoryError, match="memory_usage_threshold"):
        get(held_at.options(max_retries=retries).remote(gate))
    assert len(gate.arrivals()) <= retries + 1
    assert not death_of(node)


def test_the_memory_monitor_can_be_switched_off(cluster):
    start(cluster, {}, memory_usage_threshold=0, memory_monitor_refresh_ms=0)
    assert get(ray.remote(max_retries=0)(lambda: time.sleep(0.4) or "done").remote()) == "done"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (4096, 10240)),
        (
            {
                "proc/self/cgroup": "0::/pod/box",
                "sys/fs/cgroup/pod/box/memory.max": "max",
                "sys/fs/cgroup/pod/memory.max": "1000",
                "sys/fs/cgroup/pod/memory.current": "990",
                "sys/fs/cgroup/pod/memory.stat": "anon 700\nactive_file 90\ninactive_file 200",
            },
            (700, 1000),
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/other\n4:memory:/box",
                "sys/fs/cgroup/memory/box/memory.limit_in_bytes": "1000",
                "sys/fs/cgroup/memory/box/memory.usage_in_bytes": "900",
                "sys/fs/cgroup/memory/box/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            },
            (800, 1000),
        ),
        (
            {
                "proc/self/cgroup": "0::/",
                "sys/fs/cgroup/memory.max": "1000",
                "sys/fs/cgroup/memory.current": "100",
            },
            (4096, 10240),
        ),
    ],
    ids=["machine", "v2 ancestor", "v1", "machine is fuller"],
)
def test_memory_use_is_that_of_the_fullest_limit_without_cache(tmp_path, files, expected):
    machine = {"proc/meminfo": "MemTotal: 10 kB\nMemFree: 1 kB\nMemAvailable: 6 kB"}
    for name, text in (machine | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.memory_use(str(tmp_path)) == expected
