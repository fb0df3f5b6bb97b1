"""The rows of Ray's published microbenchmark, under its names, but for those of Ray Client.

There, "sync" means one at a time, "async" a burst, and a "client" any process that makes calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.workload import CPUS, Meter, Ray, check, workload
from benchmarks.workloads import actors, cluster, objects, tasks
from benchmarks.workloads.actors import async_echo_class, echo_class, running

MANY = max(2, CPUS // 2)  # Callers, and as many callees.

micro = partial(workload, skip={"pool", "dask"})


def from_many_clients(
    ray: Ray, meter: Meter, job: Callable[[], object], work: float, expected: object
) -> float:
    """The rate at which several processes, side by side, each do the work of `job`."""

    class Client:
        def run(self) -> object:
            return job()

    cls = ray.remote(Client)
    clients = [cls.remote() for _ in range(MANY)]

    def run_all() -> Any:
        return ray.get([client.run.remote() for client in clients])

    check(run_all(), [expected] * MANY)
    return meter.repeat(run_all, MANY * work, [expected] * MANY)


def calls_to_many(ray: Ray, cls: Any, count: int, by_ref: bool = False) -> Callable[[], int]:
    """A job that deals `count` calls out to several actors. They add up to `count`."""
    callees = running(ray, cls, MANY)

    def job() -> int:
        one = ray.put(1) if by_ref else 1
        return sum(ray.get([callees[i % len(callees)].echo.remote(one) for i in range(count)]))

    return job


def one_to_many(ray: Ray, meter: Meter, cls: Any) -> float:
    count = meter.scaled(1_000)
    return meter.repeat(calls_to_many(ray, cls, count), count, count)


def many_to_many(ray: Ray, meter: Meter, cls: Any, by_ref: bool = False) -> float:
    count = meter.scaled(500)
    return from_many_clients(ray, meter, calls_to_many(ray, cls, count, by_ref), count, count)


def small_puts(ray: Ray, count: int) -> Callable[[], int]:
    """A job that stores the numbers below `count`, and reads the last."""

    def job() -> Any:
        for number in range(count):
            ref = ray.put(number)
        return ray.get(ref)

    return job


@micro("single client get calls", "calls/s")
def micro_get(ray: Ray, meter: Meter) -> float:
    ref, count = ray.put(7), meter.scaled(500)
    return meter.repeat(lambda: [ray.get(ref) for _ in range(count)], count, [7] * count)


@micro("single client put calls", "calls/s")
def micro_put(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(500)
    return meter.repeat(small_puts(ray, count), count, count - 1)


@micro("multi client put calls", "calls/s")
def micro_multi_put(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(500)
    return from_many_clients(ray, meter, small_puts(ray, count), count, count - 1)


@micro("single client put gigabytes", "GB/s")
def micro_put_gigabytes(ray: Ray, meter: Meter) -> float:
    return objects.large_put.measure(ray, meter)


@micro("multi client put gigabytes", "GB/s")
def micro_multi_put_gigabytes(ray: Ray, meter: Meter) -> float:
    length, count = meter.scaled(80_000_000 // 8), 4
    made: list[Any] = []  # Each client fills its own copy, in the lap that is not timed.

    def job() -> int:
        if not made:
            made.append(np.arange(length))
        for _ in range(count - 1):
            ray.put(made[0])
        return int(ray.get(ray.put(made[0]))[-1])

    return from_many_clients(ray, meter, job, count * length * 8 / 1e9, length - 1)


@micro("single client get object containing 10k refs", "calls/s")
def micro_get_nested_refs(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(10_000)

    class Owner:
        def make(self) -> list[Any]:
            return [ray.put(number) for number in range(count)]

    owner = ray.remote(Owner).remote()
    outer = owner.make.remote()
    check(ray.get(ray.get(outer)[-1]), count - 1)
    return meter.repeat(lambda: len(ray.get(outer)), 1, count)


@micro("single client wait 1k refs", "tasks/s")
def micro_wait(ray: Ray, meter: Meter) -> float:
    return tasks.wait_loop.measure(ray, meter)


@micro("single client tasks sync", "tasks/s")
def micro_tasks_sync(ray: Ray, meter: Meter) -> float:
    return tasks.task_round_trip.measure(ray, meter)


def task_batch(ray: Ray, count: int) -> Callable[[], int]:
    """A job that runs a burst of `count` tasks. They add up to `count`."""
    task = ray.remote(tasks.echo)
    return lambda: sum(ray.get([task.remote(1) for _ in range(count)]))


@micro("single client tasks async", "tasks/s")
def micro_tasks_async(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(1_000)
    return meter.repeat(task_batch(ray, count), count, count)


@micro("single client tasks and get batch", "batches/s")
def micro_tasks_batch(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(1_000)
    batch = ray.remote(task_batch(ray, count))
    check(ray.get(batch.remote()), count)
    return meter.repeat(lambda: ray.get(batch.remote()), 1, count)


@micro("multi client tasks async", "tasks/s")
def micro_multi_tasks(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(500)
    return from_many_clients(ray, meter, task_batch(ray, count), count, count)


@micro("1:1 actor calls sync", "calls/s")
def micro_actor_sync(ray: Ray, meter: Meter) -> float:
    return actors.actor_round_trip.measure(ray, meter)


@micro("1:1 actor calls async", "calls/s")
def micro_actor_async(ray: Ray, meter: Meter) -> float:
    return actors.actor_burst.measure(ray, meter)


@micro("1:1 actor calls concurrent", "calls/s")
def micro_actor_concurrent(ray: Ray, meter: Meter) -> float:
    return actors.in_a_burst(ray, meter, echo_class(ray).options(max_concurrency=16))


@micro("1:n actor calls async", "calls/s")
def micro_actor_1_n(ray: Ray, meter: Meter) -> float:
    return one_to_many(ray, meter, echo_class(ray))


@micro("n:n actor calls async", "calls/s")
def micro_actor_n_n(ray: Ray, meter: Meter) -> float:
    return many_to_many(ray, meter, echo_class(ray))


@micro("n:n actor calls with arg async", "calls/s")
def micro_actor_n_n_ref(ray: Ray, meter: Meter) -> float:
    return many_to_many(ray, meter, echo_class(ray), by_ref=True)


@micro("1:1 async-actor calls sync", "calls/s")
def micro_async_actor_sync(ray: Ray, meter: Meter) -> float:
    return actors.one_at_a_time(ray, meter, async_echo_class(ray))


@micro("1:1 async-actor calls async", "calls/s")
def micro_async_actor_async(ray: Ray, meter: Meter) -> float:
    return actors.async_actor_burst.measure(ray, meter)


@micro("1:1 async-actor calls with args async", "calls/s")
def micro_async_actor_ref(ray: Ray, meter: Meter) -> float:
    (actor,), ref, count = running(ray, async_echo_class(ray)), ray.put(7), meter.scaled(1_000)
    return meter.repeat(
        lambda: ray.get([actor.echo.remote(ref) for _ in range(count)]), count, [7] * count
    )


@micro("1:n async-actor calls async", "calls/s")
def micro_async_actor_1_n(ray: Ray, meter: Meter) -> float:
    return one_to_many(ray, meter, async_echo_class(ray))


@micro("n:n async-actor calls async", "calls/s")
def micro_async_actor_n_n(ray: Ray, meter: Meter) -> float:
    return many_to_many(ray, meter, async_echo_class(ray))


@micro("placement group create/removal", "groups/s")
def micro_groups(ray: Ray, meter: Meter) -> float:
    return cluster.group_burst.measure(ray, meter)
