"""What it costs to call an actor, and to start one."""

from typing import Any

from benchmarks.workload import Meter, Ray, check, workload


def echo_class(ray: Ray) -> Any:
    # A local class travels by value, as one in a script does. One at the top of this module
    # would add the import of the benchmarks to the start of every actor.
    class Echo:
        def echo(self, number: int) -> int:
            return number

    return ray.remote(Echo)


def async_echo_class(ray: Ray) -> Any:
    class AsyncEcho:
        async def echo(self, number: int) -> int:
            return number

    return ray.remote(AsyncEcho)


def running(ray: Ray, cls: Any, count: int = 1) -> list[Any]:
    actors = [cls.remote() for _ in range(count)]
    check(ray.get([actor.echo.remote(1) for actor in actors]), [1] * count)
    return actors


def one_at_a_time(ray: Ray, meter: Meter, cls: Any) -> float:
    (actor,), count = running(ray, cls), meter.scaled(100)
    return meter.repeat(
        lambda: [ray.get(actor.echo.remote(i)) for i in range(count)], count, list(range(count))
    )


def in_a_burst(ray: Ray, meter: Meter, cls: Any) -> float:
    (actor,), count = running(ray, cls), meter.scaled(1_000)
    return meter.repeat(
        lambda: ray.get([actor.echo.remote(i) for i in range(count)]), count, list(range(count))
    )


@workload("Actor calls, one at a time", "calls/s", skip={"pool"})
def actor_round_trip(ray: Ray, meter: Meter) -> float:
    return one_at_a_time(ray, meter, echo_class(ray))


@workload("Actor calls, in a burst of 1,000", "calls/s", skip={"pool"})
def actor_burst(ray: Ray, meter: Meter) -> float:
    return in_a_burst(ray, meter, echo_class(ray))


@workload("Async actor calls, in a burst of 1,000", "calls/s", skip={"pool"})
def async_actor_burst(ray: Ray, meter: Meter) -> float:
    return in_a_burst(ray, meter, async_echo_class(ray))


# Dask's actors are objects inside its existing workers: it starts no process for them.
@workload("Actors started and answering", "actors/s", skip={"pool", "dask"})
def actor_start(ray: Ray, meter: Meter) -> float:
    cls, count = echo_class(ray), meter.scaled(10)
    while meter.wants_more():
        with meter.lap(count):
            actors = [cls.remote() for _ in range(count)]
            results = ray.get([actor.echo.remote(i) for i, actor in enumerate(actors)])
        check(results, list(range(count)))
        for actor in actors:
            ray.kill(actor)
    return meter.rate
