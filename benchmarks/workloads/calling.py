"""What a small task costs when it is called in the other ways that programs call it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from uuid import uuid4

from benchmarks.workload import Meter, Ray, check, workload
from benchmarks.workloads.tasks import echo

calling_workload = partial(workload, unit="tasks/s", skip={"pool", "dask"})


@calling_workload("Tasks that are given a list of 10 refs and `get` it")
def ref_list_tasks(ray: Ray, meter: Meter) -> float:
    task, count = ray.remote(lambda refs: ray.get(refs)), meter.scaled(200)
    lists = [list(range(i, i + 10)) for i in range(count)]
    while meter.wants_more():
        # Each task gets new objects, so that no worker has seen them before.
        ref_lists = [[ray.put(number) for number in numbers] for numbers in lists]
        with meter.lap(count):
            results = ray.get([task.remote(refs) for refs in ref_lists])
        check(results, lists)
    return meter.rate


@calling_workload("1,000 tasks, with `.options(...)` on every call")
def options_per_call(ray: Ray, meter: Meter) -> float:
    task, count = ray.remote(echo), meter.scaled(1_000)
    return meter.repeat(
        lambda: ray.get([task.options(num_cpus=1, max_retries=2).remote(i) for i in range(count)]),
        count,
        list(range(count)),
    )


@calling_workload("200 tasks, with a new closure for every call")
def closure_per_call(ray: Ray, meter: Meter) -> float:
    def call_closure_over(word: str) -> Any:
        return ray.remote(lambda: word).remote()

    count = meter.scaled(200)
    while meter.wants_more():
        # An engine may recognize a closure that it has shipped before, so no value comes twice.
        words = [uuid4().hex for _ in range(count)]
        with meter.lap(count):
            results = ray.get([call_closure_over(word) for word in words])
        check(results, words)
    return meter.rate


@calling_workload("`await` of one empty task at a time")
def await_round_trip(ray: Ray, meter: Meter) -> float:
    task, count = ray.remote(echo), meter.scaled(100)

    async def main() -> None:
        while meter.wants_more():
            with meter.lap(count):
                results = [await task.remote(i) for i in range(count)]
            check(results, list(range(count)))

    asyncio.run(main())
    return meter.rate


@calling_workload("Eight threads, each with one empty task at a time")
def threaded_round_trips(ray: Ray, meter: Meter) -> float:
    task, threads, count = ray.remote(echo), 8, meter.scaled(100)
    shares = [list(range(thread * count, (thread + 1) * count)) for thread in range(threads)]

    def call_and_wait(numbers: list[int]) -> list[int]:
        return [ray.get(task.remote(number)) for number in numbers]

    with ThreadPoolExecutor(threads) as pool:
        return meter.repeat(lambda: list(pool.map(call_and_wait, shares)), threads * count, shares)
