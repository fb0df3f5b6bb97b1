"""Whether tasks keep flowing while the driver computes, or while another program does."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from benchmarks.workload import Meter, Ray, Reference, Workload, check, workload
from benchmarks.workloads import tasks

LOGICAL_CPUS = 32
NAP_SECONDS = 0.01
PATIENCE = 120  # Seconds for all workers to start.

nap_workload = partial(workload, unit="tasks/s", skip={"pool", "dask"}, cpus=LOGICAL_CPUS)


def compute_for(seconds: float) -> None:
    """Run Python code, which gives up the GIL only when the interpreter makes it."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(number * number for number in range(100))


def start_all_workers(ray: Ray) -> None:
    @ray.remote
    def occupy_worker() -> int:
        time.sleep(0.1)
        return os.getpid()

    workers: set[int] = set()
    deadline = time.monotonic() + PATIENCE
    while len(workers) < LOGICAL_CPUS:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {len(workers)} of {LOGICAL_CPUS} workers ran a task.")
        workers.update(ray.get([occupy_worker.remote() for _ in range(LOGICAL_CPUS)]))


def nap_rate(ray: Ray, meter: Meter, pass_time: Callable[[float], None], chained: bool) -> float:
    """Submit a second's worth of naps, and count those that end while the driver passes the time.

    Each task reports when it ended, because a driver that asked would no longer be left alone.
    """

    @ray.remote
    def nap(previous: tuple[int, float]) -> tuple[int, float]:
        time.sleep(NAP_SECONDS)
        return previous[0] + LOGICAL_CPUS, time.monotonic()  # One clock for all processes.

    start_all_workers(ray)
    steps, refs = meter.scaled(100), []
    for i in range(steps * LOGICAL_CPUS):
        follows = chained and i >= LOGICAL_CPUS
        refs.append(nap.remote(refs[i - LOGICAL_CPUS] if follows else (i - LOGICAL_CPUS, 0.0)))
    start = time.monotonic()
    pass_time(steps * NAP_SECONDS)
    stop = time.monotonic()

    numbers, ends = zip(*ray.get(refs), strict=True)
    check(numbers, tuple(range(len(refs))))
    count = sum(start < end <= stop for end in ends)
    # An engine that ran out of tasks is not charged for the rest of the time.
    return count / (min(stop, max(ends)) - start) if count else 0.0


def with_an_idle_driver(row: Workload) -> Reference:
    """localray's figure in `row`, so that a busy row can be judged when it is run alone."""

    def measure(meter: Meter) -> float:
        from benchmarks.engines import ENGINES
        from benchmarks.session import Session

        with closing(Session(ENGINES["localray"], row.cpus, meter.scale)) as session:
            return session.measure(row)

    return Reference("idle driver", measure)


@nap_workload("10 ms sleeps on 32 logical CPUs, idle driver")
def idle_driver_tasks(ray: Ray, meter: Meter) -> float:
    return nap_rate(ray, meter, time.sleep, chained=False)


@nap_workload(
    "10 ms sleeps on 32 logical CPUs, computing driver",
    reference=with_an_idle_driver(idle_driver_tasks),
)
def busy_driver_tasks(ray: Ray, meter: Meter) -> float:
    return nap_rate(ray, meter, compute_for, chained=False)


@nap_workload("10 ms sleeps in 32 chains, idle driver")
def idle_driver_chains(ray: Ray, meter: Meter) -> float:
    return nap_rate(ray, meter, time.sleep, chained=True)


@nap_workload(
    "10 ms sleeps in 32 chains, computing driver",
    reference=with_an_idle_driver(idle_driver_chains),
)
def busy_driver_chains(ray: Ray, meter: Meter) -> float:
    return nap_rate(ray, meter, compute_for, chained=True)


@workload("One empty task at a time, beside one process that spins", "tasks/s")
def busy_neighbour_round_trip(ray: Ray, meter: Meter) -> float:
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    # Linux may share out the CPUs by session, and an unrelated program would have its own.
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as neighbour:
        try:
            assert neighbour.stdout
            check(neighbour.stdout.readline(), b"\n")
            return tasks.task_round_trip.measure(ray, meter)
        finally:
            neighbour.kill()
