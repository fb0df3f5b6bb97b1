"""Programs behave across hosts as they do on one."""

import os
from pathlib import Path

import numpy as np
import psutil
import pytest

import localray as ray
from localray.util import placement_group
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.hosts.support import MIB, Counter, call, noise, on
from tests.support import wait_for_exit, wait_until


def temp_directory():
    return os.environ["RAY_TMPDIR"]


def test_tasks_actors_errors_and_output_cross_hosts(lab, capfd):
    head, other = lab.cluster("head", "other")
    assert ray.init()["address"] == lab.address
    there, on_head = call.options(**on(other)), on(head)

    assert ray.get(there.remote(temp_directory)) == str(other.temp)
    assert ray.get(there.remote(ray.util.get_node_ip_address)) == other.ip
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {head.ip, other.ip}
    assert f"node:{other.ip}" in ray.cluster_resources()
    assert ray.get([there.remote(abs, -n) for n in range(3000)]) == list(range(3000))
    nested = there.remote(lambda: ray.get(call.options(**on_head).remote(temp_directory)))
    assert ray.get(nested) == str(head.temp)
    assert ray.get(ray.get(there.remote(lambda: ray.put("borrowed")))) == "borrowed"

    counter = Counter.options(**on(other), name="counter").remote()
    assert ray.get([counter.add.remote() for _ in range(3000)]) == list(range(1, 3001))
    with pytest.raises(ZeroDivisionError, match=f"ip={other.ip}"):
        ray.get(counter.call.remote(divmod, 1, 0))

    ray.get(there.remote(print, "from afar"))
    ray.shutdown()
    assert f"ip={other.ip}) from afar" in capfd.readouterr().out


def test_crashes_exits_and_cancels_cross_hosts(lab, new_gate):
    _, other = lab.cluster("head", "other")
    ray.init()
    there, first = call.options(**on(other)), new_gate()

    assert ray.get(there.remote(lambda: first.arrive() > 1 or os._exit(1))) is True
    with pytest.raises(ray.exceptions.WorkerCrashedError, match="exit code 7"):
        ray.get(call.options(**on(other), max_retries=0).remote(os._exit, 7))
    once = ray.remote(max_calls=1, max_retries=0, **on(other))(lambda: bytes(90_000))
    assert ray.get([once.remote() for _ in range(10)]) == [bytes(90_000)] * 10

    for force in (False, True):
        gate = new_gate()
        ref = there.remote(gate.pass_through)
        gate.wait_for_arrivals()
        ray.cancel(ref, force=force)
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(ref)

    counter = Counter.options(**on(other), max_restarts=1).remote()
    answered = [counter.add.remote() for _ in range(100)]
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(counter.call.remote(os._exit, 1))
    assert ray.get(answered) == list(range(1, 101))
    assert ray.get(counter.add.options(max_task_retries=-1).remote()) == 1
    with pytest.raises(ray.exceptions.ActorDiedError, match="exit_actor"):
        ray.get(counter.call.remote(ray.actor.exit_actor))


def test_tasks_sent_ahead_are_taken_back_from_behind_a_slow_one(lab, gate):
    lab.cluster("head", "other")
    ray.init()
    step = ray.remote(resources={"other": 50}, num_cpus=0)(lambda g: g and g.pass_through())
    ray.get([step.remote(None) for _ in range(500)])

    refs = [step.remote(gate if n == 100 else None) for n in range(500)]

    assert ray.wait(refs, num_returns=499)[1] == [refs[100]]
    gate.open()
    ray.get(refs)
    assert len(gate.arrivals()) == 1


def test_a_large_object_crosses_once_and_from_any_copy(lab):
    head, second, third = lab.cluster("head", "second", "third")
    ray.init()
    array = noise(64)
    ref = call.options(**on(second)).remote(noise, 64)
    ray.wait([ref], fetch_local=False)

    sums = [call.options(**on(third)).remote(np.sum, ref) for _ in range(6)]
    assert ray.get(sums) == [array.sum()] * 6
    if second.prefix:
        assert 64 * MIB < second.sent_bytes() < 80 * MIB

    second.localray("stop")
    assert second.is_clean()
    assert np.array_equal(ray.get(ref), array)  # It cannot be rebuilt without that host.
    assert ray.get(call.options(**on(third)).remote(np.sum, ray.put(array))) == array.sum()
    head.localray("stop")
    wait_until(lambda: head.is_clean() and third.is_clean(), "nothing is left")


def test_objects_larger_than_the_stores_stream_from_file_to_file_in_little_memory(lab):
    head, other = lab.host("head"), lab.host("other")
    for host in (head, other):
        host.start(f"--object-store-memory={8 * MIB}")
    head.enter()
    ray.init()

    assert np.array_equal(ray.get(call.options(**on(other)).remote(noise, 200)), noise(200))

    for process in head.processes():
        peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        assert int(peak) * 1024 < 100 * MIB


def test_each_host_assigns_its_own_gpus_to_a_gang(lab):
    head, other = lab.host("head"), lab.host("other")
    head.start("--num-gpus=1", env={"CUDA_VISIBLE_DEVICES": "3"})
    other.start("--num-gpus=2", env={"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"})
    head.enter()
    ray.init()

    group = placement_group([{"GPU": 1}, {"GPU": 2}], strategy="STRICT_SPREAD")
    seen = [
        call.options(
            num_cpus=0,
            num_gpus=index + 1,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote(lambda: (temp_directory(), os.environ["CUDA_VISIBLE_DEVICES"]))
        for index in range(2)
    ]

    assert ray.get(seen) == [(str(head.temp), "3"), (str(other.temp), "GPU-a,GPU-b")]


def test_a_program_on_another_host_finds_the_cluster_through_that_hosts_node(lab, monkeypatch):
    _, other = lab.cluster("head", "other")
    other.enter()
    monkeypatch.setenv("LOCALRAY_TOKEN_FILE", str(other.temp / "none"))

    assert ray.init()["address"] == lab.address

    own = ray.get_runtime_context().get_node_id()
    assert [node["NodeID"] for node in ray.nodes() if "other" in node["Resources"]] == [own]
    assert lab.address in other.localray("status")


def test_one_port_serves_a_node_and_all_its_workers(lab):
    head, other = lab.host("head"), lab.host("other")
    head.start()
    other.start(
        f"--node-ip-address={other.ip}", *(["--node-manager-port=7000"] * bool(other.prefix))
    )
    other.enter()  # Sockets are listed by namespace.
    ray.init()
    counters = [Counter.options(**on(other)).remote() for _ in range(3)]
    ray.get([counter.add.remote() for counter in counters])

    listening = {
        tuple(connection.laddr)
        for process in other.processes()
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    (port,) = (n["NodeManagerPort"] for n in ray.nodes() if "other" in n["Resources"])
    assert listening == {(other.ip, port), ("127.0.0.1", port)}
    assert port == 7000 or not other.prefix


def test_everything_works_over_a_slow_link(lab):
    head, far = lab.host("head"), lab.host("far", latency=0.025)
    head.start()
    far.start()
    head.enter()
    ray.init()
    there = call.options(resources={"far": 50}, num_cpus=0)

    assert ray.get([there.remote(abs, -n) for n in range(200)]) == list(range(200))
    assert np.array_equal(ray.get(there.remote(np.negative, noise(1))), -noise(1))
    counter = Counter.options(**on(far)).remote()
    pid, last = counter.call.remote(os.getpid), counter.add.remote()
    counter.__ray_terminate__.remote()
    assert ray.get(last) == 1
    wait_for_exit(ray.get(pid))
