"""How fast a generator's items reach its caller, who reads the value of each."""

from collections.abc import Iterator
from typing import Any

from benchmarks.workload import Meter, Ray, check, workload

_WITHOUT_GENERATORS = {"pool", "dask"}


def counting_task(ray: Ray) -> Any:
    def count_to(end: int) -> Iterator[int]:
        for number in range(end):  # noqa: UP028 (Ray calls `send`, which a range lacks.)
            yield number

    return ray.remote(count_to)


def read_streams(ray: Ray, meter: Meter, generator: Any, count: int) -> float:
    check([ray.get(ref) for ref in generator.remote(2)], [0, 1])
    return meter.repeat(
        lambda: [ray.get(ref) for ref in generator.remote(count)], count, list(range(count))
    )


@workload("Items streamed by a task", "items/s", skip=_WITHOUT_GENERATORS)
def task_stream(ray: Ray, meter: Meter) -> float:
    return read_streams(ray, meter, counting_task(ray), meter.scaled(2_000))


@workload("Items streamed by an actor", "items/s", skip=_WITHOUT_GENERATORS)
def actor_stream(ray: Ray, meter: Meter) -> float:
    class Counter:
        def count_to(self, end: int) -> Iterator[int]:
            for number in range(end):  # noqa: UP028
                yield number

    actor = ray.remote(Counter).remote()
    return read_streams(ray, meter, actor.count_to, meter.scaled(2_000))


@workload("Items streamed, at most 64 unread", "items/s", skip=_WITHOUT_GENERATORS)
def bounded_stream(ray: Ray, meter: Meter) -> float:
    generator = counting_task(ray).options(_generator_backpressure_num_objects=64)
    return read_streams(ray, meter, generator, meter.scaled(2_000))
