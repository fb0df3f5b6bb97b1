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


def running_actor(ray: Ray) -> Any:
    actor = echo_class(ray).remote()
    check(ray.get(actor.echo.remote(1)), 1)
    return actor


@workload("Actor calls, one at a time", "calls/s", at_least={"ray": 8}, skip={"pool"})
def actor_round_trip(ray: Ray, meter: Meter) -> float:
    actor, count = running_actor(ray), meter.scaled(100)
    while meter.wants_more():
        with meter.lap(count):
            results = [ray.get(actor.echo.remote(i)) for i in range(count)]
        check(results, list(range(count)))
    return meter.rate


@workload("Actor calls, in a burst of 1,000", "calls/s", at_least={"ray": 15}, skip={"pool"})
def actor_burst(ray: Ray, meter: Meter) -> float:
    actor, count = running_actor(ray), meter.scaled(1_000)
    while meter.wants_more():
        with meter.lap(count):
            results = ray.get([actor.echo.remote(i) for i in range(count)])
        check(results, list(range(count)))
    return meter.rate


# Dask's actors are objects inside its existing workers: it starts no process for them.
@workload("Actors started and answering", "actors/s", at_least={"ray": 30}, skip={"pool", "dask"})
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
