"""What it costs to run a task, and how well tasks are scheduled."""

import math
import time

from benchmarks.workload import CPUS, Meter, Ray, Reference, check, workload


def echo(number: int) -> int:
    """As empty as a task can be while a result that goes astray still shows."""
    return number


def increment(number: int) -> int:
    return number + 1


def compute(number: int, seconds: float) -> int:
    """Work by the thread's CPU clock, which stands still while it waits for a core or the GIL."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(20))
    return number


def nap(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


@workload("One empty task at a time", "tasks/s")
def task_round_trip(ray: Ray, meter: Meter) -> float:
    task, count = ray.remote(echo), meter.scaled(100)
    return meter.repeat(
        lambda: [ray.get(task.remote(i)) for i in range(count)], count, list(range(count))
    )


@workload("10,000 empty tasks, submit all then get", "tasks/s")
def task_burst(ray: Ray, meter: Meter) -> float:
    task, count = ray.remote(echo), meter.scaled(10_000)
    return meter.repeat(
        lambda: ray.get([task.remote(i) for i in range(count)]), count, list(range(count))
    )


@workload("A chain of 200 dependent tasks", "tasks/s", skip={"pool"})
def task_chain(ray: Ray, meter: Meter) -> float:
    task, length = ray.remote(increment), meter.scaled(200)
    while meter.wants_more():
        with meter.lap(length):
            link = 0
            for _ in range(length):
                link = task.remote(link)
            result = ray.get(link)
        check(result, length)
    return meter.rate


@workload(
    "1,000 tasks, collected by `wait` one at a time",
    "tasks/s",
    skip={"pool", "dask"},
)
def wait_loop(ray: Ray, meter: Meter) -> float:
    task, count = ray.remote(echo), meter.scaled(1_000)

    def collect() -> list[int]:
        results, pending = [], [task.remote(i) for i in range(count)]
        while pending:
            (ready,), pending = ray.wait(pending)
            results.append(ray.get(ready))
        return sorted(results)

    return meter.repeat(collect, count, list(range(count)))


@workload(
    "Tasks of 1 ms of CPU work",
    "speed-up",
    reference=Reference("ideal", lambda meter: CPUS),
    cpus=CPUS,
)
def busy_tasks(ray: Ray, meter: Meter, microseconds: int = 1_000) -> float:
    """Bursts grow until one lasts long enough, since engines differ by a factor of hundreds."""
    task, seconds, count = ray.remote(compute), microseconds / 1e6, 2 * CPUS
    while True:
        burst = Meter(meter.scale)
        with burst.lap(count * seconds):
            results = ray.get([task.remote(i, seconds) for i in range(count)])
        check(results, list(range(count)))
        if not burst.wants_more():
            return burst.rate
        count *= min(8, math.ceil(1.2 * burst.wanted_seconds / burst.seconds))


def uneven_durations(meter: Meter) -> list[float]:
    return [0.001] * meter.scaled(500) + [1.0 * meter.scale] * 2


@workload(
    "500 calls of 1 ms, then two of 1 s, on 2 CPUs",
    "s",
    reference=Reference("ideal schedule", lambda meter: sum(uneven_durations(meter)) / 2),
    cpus=2,
)
def uneven_tasks(ray: Ray, meter: Meter) -> float:
    """An engine that has learnt that `nap` is short may queue both long calls on one worker."""
    task, durations = ray.remote(nap), uneven_durations(meter)
    with meter.lap():
        results = ray.get([task.remote(seconds) for seconds in durations])
    check(results, durations)
    return meter.seconds


@workload("Recursive nested tasks, a tree of 31", "tasks/s", skip={"pool"})
def nested_tasks(ray: Ray, meter: Meter) -> float:
    @ray.remote
    def add_up(numbers: range) -> int:
        if len(numbers) == 1:
            return numbers[0]
        return sum(ray.get([add_up.remote(numbers[::2]), add_up.remote(numbers[1::2])]))

    leaves = range(meter.scaled(16))
    ray.get(add_up.remote(leaves))  # Starts the workers that a tree of this size blocks.
    return meter.repeat(lambda: ray.get(add_up.remote(leaves)), 2 * len(leaves) - 1, sum(leaves))
