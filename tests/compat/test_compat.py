"""The test helpers that stand in for Ray's private ones. Those that check must be able to fail."""

import contextlib
import os
import subprocess

import pytest

import localray as ray
from localray.cluster_utils import Cluster
from localray.compat import private_test_utils as utils
from localray.compat import ray_constants
from localray.compat.common_test_utils import SignalActor, run_string_as_driver, wait_for_condition
from localray.compat.private_worker import global_worker
from localray.compat.state_api_test_utils import verify_failed_task
from tests.support import PATIENCE, wait_until


def test_a_signal_releases_its_waiters_and_can_be_used_again(runtime):
    signal = SignalActor.remote()

    for clear in (True, False):
        waiter = signal.wait.remote()
        wait_until(lambda: ray.get(signal.cur_num_waiters.remote()) == 1, "it waits")
        ray.get(signal.wait.remote(should_wait=False))
        assert not ray.wait([waiter], timeout=0)[0]
        signal.send.remote(clear=clear)
        ray.get(waiter)

    ray.get(signal.wait.remote())


def test_a_condition_is_retried_through_errors():
    def is_last(left):
        return 1 / left.pop() and not left

    divisors = [1, 1, 0]
    wait_for_condition(is_last, PATIENCE, retry_interval_ms=1, left=divisors)
    assert not divisors

    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        wait_for_condition(is_last, timeout=0, left=[0])
    with pytest.raises(ZeroDivisionError):
        wait_for_condition(is_last, raise_exceptions=True, left=[0])


def test_a_script_gives_its_output_even_if_it_fails():
    assert run_string_as_driver("print(6 * 7)") == "42\n"

    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_string_as_driver("raise SystemExit('no good')")
    assert failure.value.output == b"no good\n"


def test_a_script_in_the_background_can_be_waited_for():
    with utils.run_string_as_driver_nonblocking("import signal; signal.pause()") as process:
        try:
            with pytest.raises(TimeoutError):
                utils.wait_for_pid_to_exit(process.pid, timeout=0)
        finally:
            process.kill()
        utils.wait_for_pid_to_exit(process.pid)
        assert process.poll() is not None


def test_only_a_sudden_death_of_a_node_is_published():
    with Cluster(initialize_head=True, connect=True) as cluster:
        polite, sudden = cluster.add_node(), cluster.add_node()
        assert utils.get_other_nodes(cluster) == [polite, sudden]
        assert ray_constants.PROCESS_TYPE_RAYLET in sudden.all_processes

        with contextlib.closing(utils.init_error_pubsub()) as errors:
            utils.kill_raylet(ray.nodes()[1], graceful=True)
            utils.kill_raylet(ray.nodes()[2])

            (error,) = utils.get_error_message(errors, 1, ray_constants.REMOVED_NODE_ERROR)
            assert sudden.node_id in error["error_message"]
            assert utils.get_error_message(errors, timeout=0) == []


def test_the_leak_check_of_groups_removes_them_and_sees_what_is_still_held(runtime, monkeypatch):
    groups = [ray.util.placement_group([{"CPU": 1}]) for _ in range(2)]
    ray.get([group.ready() for group in groups])

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"only .* is free"):
        patch.setattr(utils, "wait_for_condition", lambda check: wait_for_condition(check, 0))
        utils.placement_group_assert_no_leak(groups[:1])
    assert list(map(utils.is_placement_group_removed, groups)) == [True, False]

    utils.placement_group_assert_no_leak(groups)


def test_a_failed_task_is_verified_against_its_record(runtime):
    ray.wait([ray.remote(max_retries=0)(lambda: os._exit(3)).options(name="crash").remote()])

    assert verify_failed_task("crash", "WORKER_DIED", "exit code 3")
    for wrong in [
        ("other", "WORKER_DIED", ""),
        ("crash", "NODE_DIED", ""),
        ("crash", "WORKER_DIED", ["exit code 3", "exit code 4"]),
    ]:
        with pytest.raises(AssertionError):
            verify_failed_task(*wrong)


def test_the_global_worker_follows_the_connection():
    with ray.init("local", num_cpus=0) as context:
        assert global_worker.connected
        assert global_worker.node.unique_id == context["node_id"]

    assert (global_worker.connected, global_worker.node) == (False, None)
