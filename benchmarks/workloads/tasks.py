"""What it costs to run a task, and how well tasks are scheduled."""

import time

from benchmarks.workload import Meter, Ray, Reference, check, workload


def echo(number: int) -> int:
    """As empty as a task can be while a result that goes astray still shows."""
    return number


def increment(number: int) -> int:
    return number + 1


def nap(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


@workload("One empty task at a time", "tasks/s", at_least={"ray": 10, "pool": 1})
def task_round_trip(ray: Ray, meter: Meter) -> float:
    task, count = ray.remote(echo), meter.scaled(100)
    while meter.wants_more():
        with meter.lap(count):
            results = [ray.get(task.remote(i)) for i in range(count)]
        check(results, list(range(count)))
    return meter.rate


@workload("10,000 empty tasks, submit all then get", "tasks/s", at_least={"ray": 25, "pool": 1.5})
def task_burst(ray: Ray, meter: Meter) -> float:
    task, count = ray.remote(echo), meter.scaled(10_000)
    while meter.wants_more():
        with meter.lap(count):
            results = ray.get([task.remote(i) for i in range(count)])
        check(results, list(range(count)))
    return meter.rate


@workload("A chain of 200 dependent tasks", "tasks/s", at_least={"ray": 8}, skip={"pool"})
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


def uneven_durations(meter: Meter) -> list[float]:
    return [0.001] * meter.scaled(500) + [1.0 * meter.scale] * 2


@workload(
    "500 calls of 1 ms, then two of 1 s, on 2 CPUs",
    "s",
    at_least={"reference": 0.85},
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


@workload("Recursive nested tasks, a tree of 31", "tasks/s", at_least={"ray": 5}, skip={"pool"})
def nested_tasks(ray: Ray, meter: Meter) -> float:
    @ray.remote
    def add_up(numbers: range) -> int:
        if len(numbers) == 1:
            return numbers[0]
        return sum(ray.get([add_up.remote(numbers[::2]), add_up.remote(numbers[1::2])]))

    leaves = range(meter.scaled(16))
    ray.get(add_up.remote(leaves))  # Starts the workers that a tree of this size blocks.
    while meter.wants_more():
        with meter.lap(2 * len(leaves) - 1):
            result = ray.get(add_up.remote(leaves))
        check(result, sum(leaves))
    return meter.rate
