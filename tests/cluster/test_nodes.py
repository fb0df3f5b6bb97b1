"""A cluster's members, its drivers, and objects that move between its nodes."""

import os
import signal

import numpy as np
import pytest

import localray as ray
from localray.cluster_utils import Cluster
from localray.experimental import get_object_locations
from tests import leaks
from tests.cluster.support import LARGE, finish, get, held_at, large, make, on, start, where
from tests.support import is_running, run_driver, start_driver, wait_for_exit, wait_until


def living():
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def copies(ref):
    return set(get_object_locations([ref])[ref]["node_ids"])


def test_a_cluster_lists_its_nodes_and_adds_up_their_resources(cluster):
    assert cluster.address is None
    first, second = start(cluster, {"num_cpus": 2, "resources": {"disk": 3}}, {})
    cluster.wait_for_nodes()
    assert cluster.list_all_nodes() == [cluster.head_node, first, second]
    assert cluster.worker_nodes == {first, second}
    assert cluster.address == cluster.gcs_address == ray.get_runtime_context().gcs_address
    assert living() == {node.node_id for node in cluster.list_all_nodes()}
    assert (ray.cluster_resources()["CPU"], ray.cluster_resources()["disk"]) == (3, 3)
    assert cluster.remaining_processes_alive()


def test_each_node_is_a_process_group(cluster):
    nodes = start(cluster, {}, {})
    group = ray.remote(lambda: os.getpgid(0))
    assert get([group.options(**on(node)).remote() for node in nodes]) == [n.pid for n in nodes]


def test_a_cluster_can_start_its_head_and_connect_at_once():
    with Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 3}) as cluster:
        assert get(where.remote()) == cluster.head_node.node_id
        assert ray.cluster_resources()["CPU"] == 3
    assert not ray.is_initialized()
    assert cluster.list_all_nodes() == []


def test_a_waiting_task_runs_on_a_node_that_joins_later(cluster):
    start(cluster)
    ref = where.remote()
    assert not ray.wait([ref], timeout=0.05)[0]
    node = cluster.add_node()
    assert get(ref) == node.node_id


@pytest.mark.parametrize("graceful", [True, False])
def test_a_removed_node_takes_its_workers_and_resources_along(cluster, gate, graceful):
    (old,) = start(cluster, {"resources": {"disk": 1}})
    ref = held_at.remote(gate)
    (worker,) = gate.wait_for_arrivals()
    new = cluster.add_node()
    cluster.remove_node(old, allow_graceful=graceful)
    wait_for_exit(worker)
    gate.open()
    assert get(ref) == new.node_id
    assert living() == {cluster.head_node.node_id, new.node_id}
    assert "disk" not in ray.cluster_resources()
    assert cluster.remaining_processes_alive()
    with pytest.raises(ValueError, match="removed already"):
        cluster.remove_node(old)


def test_a_node_that_died_by_itself_is_noticed(cluster):
    (node,) = start(cluster, {})
    os.kill(node.pid, signal.SIGKILL)
    wait_until(lambda: not cluster.remaining_processes_alive(), "the death shows")
    cluster.wait_for_nodes()
    assert node.node_id not in living()


def test_the_head_can_be_removed_once_no_driver_here_uses_it(cluster):
    (node,) = start(cluster, {})
    with pytest.raises(ValueError, match="connected to this process"):
        cluster.remove_node(cluster.head_node)
    ray.shutdown()
    cluster.remove_node(cluster.head_node)
    cluster.connect()
    assert ray.get_runtime_context().get_node_id() == get(where.remote()) == node.node_id


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"num_cpu": 1}, TypeError, "num_cpus"),
        ({"num_cpus": -1}, ValueError, "num_cpus"),
        ({"labels": {"zone": 1}}, TypeError, "labels"),
        ({"env_vars": {"A": 1}}, TypeError, "env_vars"),
        ({"_system_config": {"worker_niceness": 1}}, ValueError, "first node"),
    ],
)
def test_a_bad_node_is_refused(cluster, arguments, error, words):
    head = cluster.add_node()
    with pytest.raises(error, match=words):
        cluster.add_node(**arguments)
    assert cluster.list_all_nodes() == [head]


def test_a_node_that_cannot_start_is_reported_with_its_output(cluster):
    cluster.add_node()
    with pytest.raises(ray.exceptions.RaySystemError, match=r"(?s)failed to start.*PYTHONHASHSEED"):
        cluster.add_node(env_vars={"PYTHONHASHSEED": "junk"})
    assert cluster.remaining_processes_alive()


def test_an_empty_cluster_cannot_be_joined(cluster):
    with pytest.raises(RuntimeError, match="no node"):
        cluster.connect()


def test_a_dead_address_is_named(cluster):
    cluster.add_node()
    address = cluster.address
    cluster.shutdown()
    with pytest.raises(ConnectionError, match=address):
        ray.init(address)


def test_the_address_of_a_node_is_not_that_of_a_cluster(cluster):
    node = cluster.add_node()
    with pytest.raises(ConnectionError, match=str(node.node_manager_port)):
        ray.init(f"{node.node_ip_address}:{node.node_manager_port}")


def test_auto_finds_the_cluster_from_its_owner_and_from_a_child(cluster, tmp_path):
    cluster.add_node()
    assert ray.init("auto")["address"] == cluster.address
    out, _ = run_driver(tmp_path, "import localray; print(localray.init('auto')['address'])")
    assert out.strip() == cluster.address


def test_each_driver_has_its_own_job_workers_and_environment(cluster, tmp_path):
    # The node would otherwise keep only one idle worker, if the other driver took over a second.
    cluster.add_node(_system_config={"idle_worker_killing_time_threshold_ms": 600_000})
    ray.init(cluster.address, runtime_env={"env_vars": {"WHO": "parent"}})
    describe = ray.remote(lambda: (os.environ["WHO"], os.getpid(), os.getcwd()))
    ours = get(describe.remote())
    source = f"""
        import os
        import localray as ray
        ray.init({cluster.address!r}, runtime_env={{"env_vars": {{"WHO": "child"}}}})
        describe = ray.remote(lambda: (os.environ["WHO"], os.getpid(), os.getcwd()))
        print(*ray.get(describe.remote()), ray.get_runtime_context().get_job_id())
    """
    who, pid, directory, job = run_driver(tmp_path, source)[0].split()
    assert (who, directory) == ("child", str(tmp_path))
    assert job != ray.get_runtime_context().get_job_id()
    wait_for_exit(int(pid))
    assert get(describe.remote()) == ours == ("parent", ours[1], os.getcwd())


def test_a_killed_driver_frees_what_it_held_but_not_its_detached_actor(cluster, tmp_path):
    cluster.add_node(num_cpus=2)
    source = f"""
        import os, time
        import localray as ray
        ray.init({cluster.address!r}, namespace="shared")

        @ray.remote(num_cpus=1)
        class Keeper:
            def pid(self):
                return os.getpid()

        actors = [Keeper.remote(), Keeper.options(name="kept", lifetime="detached").remote()]
        print(*ray.get([actor.pid.remote() for actor in actors]), flush=True)
        input()
    """
    with start_driver(tmp_path, source) as driver:
        owned, detached = map(int, driver.stdout.readline().split())
        driver.kill()
    cluster.connect(namespace="shared")
    assert get(where.remote()) == cluster.head_node.node_id
    assert not is_running(owned)
    assert get(ray.get_actor("kept").pid.remote()) == detached


@pytest.mark.parametrize("frozen", ["head", "other"])
def test_nothing_outlives_a_killed_owner_even_on_a_frozen_node(tmp_path, leak_check, frozen):
    source = f"""
        import localray as ray
        from localray.cluster_utils import Cluster
        cluster = Cluster()
        head, other = cluster.add_node(), cluster.add_node()
        cluster.connect()
        make = ray.remote(scheduling_strategy="SPREAD")(lambda: bytes(10**6))
        refs = [make.remote() for _ in range(4)]
        ray.get(refs)
        {frozen}.freeze()
        print("frozen", flush=True)
        input()
    """
    with start_driver(tmp_path, source) as driver:
        assert driver.stdout.readline() == "frozen\n"
        assert len(leaks.marked_processes(leak_check.mark)) > 5
        driver.kill()
    wait_until(lambda: not leak_check.leftovers(), "nothing is left")


def test_an_object_is_copied_to_each_node_that_reads_it(cluster):
    first, second = start(cluster, {}, {})
    ref = make.options(**on(first)).remote(7)
    finish(ref)
    assert copies(ref) == {first.node_id}
    total = ray.remote(lambda array: int(array.sum()))
    assert get(total.options(**on(second)).remote(ref)) == large(7).sum()
    wait_until(lambda: copies(ref) == {first.node_id, second.node_id}, "the copy is known")
    first.kill()
    assert copies(ref) == {second.node_id}
    np.testing.assert_array_equal(get(ref), large(7))


def test_locations_of_small_and_pending_objects_are_empty(cluster):
    start(cluster)
    small, stored, pending = ray.put(1), ray.put(large(1)), where.remote()
    found = get_object_locations([small, stored, pending])
    assert found[small]["node_ids"] == found[pending]["node_ids"] == []
    assert found[pending]["object_size"] is None
    assert found[stored]["node_ids"] == [cluster.head_node.node_id]
    assert 0 < found[small]["object_size"] < LARGE <= found[stored]["object_size"]
    with pytest.raises(TypeError, match="list of ObjectRefs"):
        get_object_locations(small)


def test_objects_move_between_stores_that_are_too_small_for_them(cluster, tmp_path):
    shape = {"object_store_memory": 2**20, "object_spilling_directory": tmp_path / "spill"}
    source, target = start(cluster, shape, shape)
    refs = [make.options(**on(source)).remote(number) for number in range(20)]
    finish(*refs)
    assert any(path.stat().st_size >= LARGE for path in tmp_path.glob("spill/*/*"))
    ends = ray.remote(lambda *arrays: [(a[0], a[-1]) for a in arrays]).options(**on(target))
    assert get(ends.remote(*refs)) == [(number, number) for number in range(20)]
    assert [array[-1] for array in get(refs)] == list(range(20))
    del refs
    wait_until(lambda: not any(tmp_path.glob("spill/*/" + "?" * 40)), "every copy is deleted")


def test_many_readers_of_one_remote_object_all_get_it(cluster):
    (node,) = start(cluster, {"num_cpus": 4})
    values = np.arange(10**6)
    ref, total = ray.put(values), ray.remote(lambda array: int(array.sum()))
    assert get([total.remote(ref) for _ in range(40)]) == [values.sum()] * 40
    wait_until(lambda: node.node_id in copies(ref), "the copy is known")
