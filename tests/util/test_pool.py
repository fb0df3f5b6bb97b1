import itertools
import multiprocessing
import os
import threading

import numpy as np
import pytest

import localray as ray
from localray.util.multiprocessing import Pool
from tests.support import is_running, run_driver, wait_for_exit

pytestmark = pytest.mark.usefixtures("runtime")


def pid(*_):
    return os.getpid()


def test_every_way_to_call_gives_the_standard_results():
    seen = []
    with Pool() as pool:
        assert pool.apply(divmod, (7, 2)) == (3, 1)
        assert pool.apply(int, ("11",), kwds={"base": 2}) == 3
        assert pool.apply(int, ("11",), kwargs={"base": 2}) == 3
        assert pool.map(lambda x: -x, iter(range(50))) == [-x for x in range(50)]
        assert pool.map(abs, []) == []
        assert pool.starmap(pow, [(2, 3), (3, 2)], 1) == [8, 9]
        assert list(pool.imap(str, range(9), 2)) == list("012345678")
        assert sorted(pool.imap_unordered(str, range(9), None)) == list("012345678")
        pool.starmap_async(pow, [(2, 3)], 1, seen.append).wait()
        pool.starmap_async(pow, [(3, 2)], seen.append).wait()
        pool.map_async(int, "x", error_callback=lambda error: seen.append(type(error))).wait()

    assert seen == [[8], [9], ValueError]


def test_arrays_arrive_as_writable_copies_and_refs_as_refs():
    def add_in_place(array, ref):
        array += ray.get(ref)
        return array

    arrays = [np.zeros(3), np.zeros(500_000), np.zeros((600, 700), order="F")]
    with Pool(2) as pool:
        results = pool.starmap(add_in_place, [(array, ray.put(1)) for array in arrays])

    for array, result in zip(arrays, results, strict=True):
        result += 1
        assert result.shape == array.shape
        assert (result == 2).all()
        assert not array.any()


def test_a_slow_job_holds_up_no_other(gate):
    def work(number):
        if number == 0:
            gate.pass_through()
        return number

    with Pool(2) as pool:
        results = pool.imap_unordered(work, range(20))
        assert [next(results) for _ in range(19)] == list(range(1, 20))
        with pytest.raises(multiprocessing.TimeoutError):
            results.next(timeout=0.01)
        gate.open()
        assert list(results) == [0]


def test_a_failure_costs_only_its_own_job():
    def stop(_):
        raise StopIteration

    with Pool(1) as pool:
        with pytest.raises(ZeroDivisionError) as raised:
            pool.map(lambda x: 1 / x, [1, 0])
        assert type(raised.value) is ZeroDivisionError
        assert "1 / x" in str(raised.value.__cause__)
        with pytest.raises(RuntimeError, match="StopIteration"):
            pool.map(stop, [1])
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(pool.imap(stop, [1]))
        with pytest.raises(TypeError, match="pickle"):
            pool.apply(id, (threading.Lock(),))
        with pytest.raises(TypeError, match="pickle"):
            pool.apply(threading.Lock)
        with pytest.raises(ray.exceptions.ActorDiedError):
            pool.apply(os._exit, (1,))
        assert pool.apply(abs, (-1,)) == 1


def test_a_failing_initializer_fails_the_work():
    with Pool(2, int, ("x",)) as pool, pytest.raises(ValueError, match="invalid literal"):
        pool.map(abs, range(10))


def test_an_initializer_may_wait_for_the_pools_creator(gate, monkeypatch):
    monkeypatch.setattr("localray.util.pools.job_pool._START_PATIENCE", 0.1)
    with Pool(1, gate.pass_through) as pool:
        gate.open()
        assert pool.apply(abs, (-1,)) == 1


def test_processes_are_replaced_after_maxtasksperchild_and_gone_after_join():
    pool = Pool(1, maxtasksperchild=2)
    result = pool.map_async(pid, range(5), 1)
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    pool.close()
    pool.join()

    pids = result.get(0)
    assert [len(list(run)) for _, run in itertools.groupby(pids)] == [2, 2, 1]
    assert not any(map(is_running, pids))
    with pytest.raises(ValueError, match="not running"):
        pool.map(abs, [1])


def test_terminate_kills_and_fails_what_is_unfinished(gate):
    called = []
    with Pool(1) as pool:
        running = pool.apply_async(gate.pass_through, error_callback=called.append)
        endless = pool.imap(abs, itertools.count())
        (process,) = gate.wait_for_arrivals()
    pool.join()

    wait_for_exit(process)
    for collect in running.get, endless.next:
        with pytest.raises(RuntimeError, match="terminated"):
            collect()
    assert not called


def test_a_dropped_pool_finishes_its_work_and_ends():
    wait_for_exit(Pool(1).apply_async(pid).get())


def test_join_does_not_wait_for_processes_that_never_found_room():
    pool = Pool(3, ray_remote_args={"num_cpus": 2})
    assert len(set(pool.map(pid, range(10)))) == 1
    pool.close()
    pool.join()


def test_tasks_that_hold_every_cpu_can_use_pools():
    @ray.remote
    def outer():
        with Pool(1, ray_remote_args={"num_cpus": 1}) as pool:
            return pool.map(abs, [-1, -2])

    assert ray.get([outer.remote(), outer.remote()]) == [[1, 2], [1, 2]]


def test_a_pool_does_not_bring_back_a_runtime_that_was_shut_down():
    pool = Pool(1)
    pool.apply(pid)
    ray.shutdown()

    with pytest.raises(ValueError, match="shutdown"):
        pool.apply(pid)
    pool.terminate()
    pool.join()
    assert not ray.is_initialized()


def test_the_functions_of_a_script_see_the_globals_of_its_initializer(tmp_path):
    stdout, stderr = run_driver(
        tmp_path,
        """
        from localray.util.multiprocessing import Pool

        base, table, calls, factor = None, {}, 0, 1

        def set_up(value):
            global base, calls, unseen
            base, calls, unseen = value, 0, "new"
            table["key"] = value

        def count():
            global calls
            calls += 1
            return calls

        def work(x):
            return base + x * factor, table["key"], unseen, count()

        pool = Pool(1, set_up, (10,))
        print(pool.map(work, [1, 2], 1))
        factor = 100
        print(pool.apply(work, (3,)))
        pool.apply_async(__import__("time").sleep, (600,), error_callback=print)
        """,
    )

    assert stdout == "[(11, 10, 'new', 1), (12, 10, 'new', 2)]\n(310, 10, 'new', 3)\n"
    assert not stderr
