import asyncio
import os
import sys
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool

import pytest

import localray as ray
from localray.util import Executor
from tests.support import is_running, run_driver, wait_for_exit


def test_it_serves_the_standard_library_and_asyncio(runtime):
    async def on_a_loop():
        return await asyncio.get_running_loop().run_in_executor(executor, abs, -4)

    with Executor() as executor:
        assert executor.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert list(executor.map(pow, range(5), range(9), chunksize=2)) == [1, 1, 4, 27, 256]
        submitted = [executor.submit(os.getpid) for _ in range(20)]
        pids = {future.result() for future in futures.as_completed(submitted)}
        assert asyncio.run(on_a_loop()) == 4

    assert len(pids) <= 2
    assert not any(map(is_running, pids))
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_only_what_has_not_started_can_be_cancelled(runtime, gate):
    executor = Executor(1)
    running, *waiting = (executor.submit(gate.pass_through) for _ in range(4))
    gate.wait_for_arrivals()

    assert running.running()
    assert not running.cancel()
    assert waiting[0].cancel()
    with pytest.raises(futures.TimeoutError):
        next(executor.map(abs, [1], timeout=0.01))
    executor.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in waiting)

    gate.open()
    executor.shutdown()
    assert running.result(0) is None
    assert len(gate.arrivals()) == 1


def test_a_failure_costs_only_its_own_call(runtime):
    with Executor(1) as executor:
        assert type(executor.submit(int, "x").exception()) is ValueError
        assert executor.submit(sys.exit, 3).exception().code == 3
        assert type(executor.submit(os._exit, 1).exception()) is BrokenProcessPool
        assert executor.submit(abs, -1).result() == 1


def test_a_failing_initializer_breaks_it(runtime):
    with Executor(1, initializer=int, initargs=("x",)) as executor:
        with pytest.raises(BrokenProcessPool, match="invalid literal"):
            executor.submit(int).result()
        with pytest.raises(BrokenProcessPool):
            executor.submit(int)


@pytest.mark.init(num_cpus=4, resources={"licence": 2})
def test_its_size_follows_the_resources_of_a_process(runtime, gate):
    def held():
        gate.pass_through()
        return ray.get_runtime_context().get_assigned_resources()

    with Executor(ray_remote_args={"resources": {"licence": 1}}) as executor:
        submitted = [executor.submit(held) for _ in range(2)]
        gate.wait_for_arrivals(2)
        gate.open()

    assert executor._max_workers == 2
    assert [future.result() for future in submitted] == [{"licence": 1}] * 2


def test_a_dropped_executor_finishes_its_work_and_ends(runtime):
    wait_for_exit(Executor(1).submit(os.getpid).result())


def test_python_waits_for_it_before_exiting(tmp_path):
    stdout, stderr = run_driver(
        tmp_path,
        """
        from localray.util import Executor

        executor = Executor(1, max_tasks_per_child=1)
        for number in range(3):
            executor.submit(abs, number).add_done_callback(lambda future: print(future.result()))
        """,
    )

    assert (stdout, stderr) == ("0\n1\n2\n", "")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_workers": 0}, ValueError, "greater than 0"),
        ({"initializer": 1}, TypeError, "callable"),
        ({"max_tasks_per_child": 0}, ValueError, ">= 1"),
        ({"ray_remote_args": {"num_cpu": 1}}, ValueError, "num_cpus"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, error, message):
    with pytest.raises(error, match=message):
        Executor(**arguments)

    assert not ray.is_initialized()
