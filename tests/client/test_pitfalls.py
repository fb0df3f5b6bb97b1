"""Costs and mismatches that have hurt the users of other runtimes."""

import os

import psutil

import localray as ray
from tests.support import PATIENCE, run_driver


def test_a_thousand_calls_pickle_their_function_once_and_each_worker_loads_it_once(
    runtime, new_gate
):
    dumps, loads = new_gate(), new_gate()

    class Witness:
        def __reduce__(self):
            dumps.arrive()
            return loads.arrive, ()

    witness = Witness()
    task = ray.remote(lambda: witness and os.getpid())

    workers = set(ray.get([task.remote() for _ in range(1000)]))

    assert dumps.arrivals() == [os.getpid()]
    assert sorted(loads.arrivals()) == sorted(workers)


def test_finished_refs_are_drained_with_wait_while_no_other_process_runs(runtime):
    refs = [ray.remote(abs).remote(-1), *map(ray.put, range(2000))]
    ray.wait(refs, num_returns=len(refs), timeout=PATIENCE)
    others, total = psutil.Process().children(recursive=True), 0

    try:
        for process in others:
            process.suspend()
        while refs:
            (ready,), refs = ray.wait(refs, num_returns=1)
            total += ray.get(ready)
    finally:
        for process in others:
            process.resume()

    assert total == 1 + sum(range(2000))


def test_a_driver_on_another_patch_release_of_python_joins(runtime, tmp_path):
    source = f"""
        import sys

        major, minor, patch, *rest = sys.version_info
        sys.version_info = (major, minor, patch + 1, *rest)

        import localray as ray

        ray.init({runtime["address"]!r})
        print(sys.version_info[2] - ray.get(ray.remote(lambda: sys.version_info[2]).remote()))
        """

    assert run_driver(tmp_path, source)[0] == "1\n"
