"""The load of the soak: other workloads side by side, among calls that fail."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.workload import Meter, Ray, check, workload
from benchmarks.workloads import actors, cluster, objects, streams, tasks


def failures(ray: Ray, meter: Meter) -> None:
    def raised_by(ref: Any) -> type[Exception] | None:
        try:
            ray.get(ref)
        except ray.exceptions.RayError as error:
            return type(getattr(error, "cause", None) or error)
        return None

    raising = ray.remote(lambda: 1 / 0).remote()
    crashing = ray.remote(max_retries=0)(lambda: os._exit(1)).remote()
    cancelled = ray.remote(num_cpus=0)(lambda: time.sleep(3600)).remote()
    ray.cancel(cancelled)
    check(raised_by(raising), ZeroDivisionError)
    check(raised_by(crashing), ray.exceptions.WorkerCrashedError)
    check(raised_by(cancelled), ray.exceptions.TaskCancelledError)


def lasting_actor(ray: Ray, meter: Meter) -> None:
    """One actor serves the whole soak, and is handed refs that it keeps for a while."""

    class Shelf:
        def __init__(self) -> None:
            self.held: list[Any] = []

        def swap(self, refs: list[Any]) -> int:
            self.held = refs
            return int(ray.get(refs[0])[-1])

    shelf = (
        ray.remote(Shelf).options(name="shelf", lifetime="detached", get_if_exists=True).remote()
    )
    numbers = range(meter.scaled(100))
    calls = [shelf.swap.remote([ray.put(np.full(25_000, number))]) for number in numbers]
    check(ray.get(calls), list(numbers))


PARTS = (
    tasks.task_burst.measure,
    tasks.task_chain.measure,
    tasks.nested_tasks.measure,
    tasks.wait_loop.measure,
    actors.actor_burst.measure,
    actors.async_actor_burst.measure,
    actors.actor_start.measure,
    streams.task_stream.measure,
    objects.tree_reduction.measure,
    cluster.group_round_trip.measure,
    failures,
    lasting_actor,
)


@workload("One cycle of the mixed load", "s")
def mixed_cycle(ray: Ray, meter: Meter) -> float:
    with meter.lap(), ThreadPoolExecutor(len(PARTS)) as threads:
        list(threads.map(lambda part: part(ray, Meter(meter.scale)), PARTS))
    return meter.seconds
