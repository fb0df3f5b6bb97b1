"""Whether an item costs as much among many as among few. Each size has a localray to itself."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import psutil

from benchmarks.engines import ENGINES
from benchmarks.session import Session
from benchmarks.workload import CPUS, Meter, Ray, Reference, Workload, check
from benchmarks.workloads.actors import echo_class
from benchmarks.workloads.cluster import PATIENCE, cluster_of, cluster_workload

Program: TypeAlias = Callable[[Ray, Meter], float]

PEERS = ENGINES.keys() - {"localray"}


def alone(title: str, unit: str, **fields: Any) -> Callable[[Program], Workload]:
    return lambda program: replace(cluster_workload(title, unit, **fields)(program), skip=PEERS)


def at_two_sizes(title: str, unit: str) -> Callable[[Program], Workload]:
    """A row whose reference is the same program at a tenth of the size."""

    def declare(program: Program) -> Workload:
        def tenth(meter: Meter) -> float:
            with closing(Session(ENGINES["localray"], None, meter.scale / 10)) as session:
                return session.run_alone(program)

        return alone(title, unit, reference=Reference("a tenth", tenth))(program)

    return declare


@contextmanager
def started(ray: Ray, **options: Any) -> Iterator[None]:
    """With numpy loaded in its workers, since a fixed cost would flatter the larger size."""
    ray.init(address="local", num_cpus=CPUS, **options)
    try:
        warm_up = ray.remote(lambda: np.ones(100_000))
        ray.get([warm_up.remote() for _ in range(4 * CPUS)])
        yield
    finally:
        ray.shutdown()


def queue_and_drain(ray: Ray, meter: Meter) -> None:
    task, count = ray.remote(lambda number: number), meter.scaled(1_000_000)
    hog = hog_cpus(ray)
    with meter.lap(count):
        refs = [task.remote(i) for i in range(count)]
        ray.kill(hog)
        results = ray.get(refs)
    check(results, list(range(count)))


@at_two_sizes("1,000,000 queued tasks", "tasks/s")
def queued_tasks(ray: Ray, meter: Meter) -> float:
    with started(ray):
        queue_and_drain(ray, meter)
    return meter.rate


def peak_memory(process: psutil.Process) -> int:
    """The kernel notes the peak of RSS only. What is shared with others is taken off it."""
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    memory = process.memory_full_info()
    return int(peak) * 1024 - (memory.rss - memory.pss)


@alone("1,000,000 queued tasks: peak memory of all processes", "MB")
def queued_tasks_memory(ray: Ray, meter: Meter) -> float:
    with started(ray):
        queue_and_drain(ray, meter)
        driver = psutil.Process()
        return sum(map(peak_memory, [driver, *driver.children(recursive=True)])) / 1e6


def hog_cpus(ray: Ray) -> Any:
    """An actor that keeps all else waiting until it is killed."""
    hog = echo_class(ray).options(num_cpus=CPUS).remote()
    ray.get(hog.echo.remote(0))
    return hog


@at_two_sizes("10,000 queued tasks that each ask for another amount of memory", "tasks/s")
def many_shapes(ray: Ray, meter: Meter) -> float:
    with started(ray):
        task, count, hog = ray.remote(lambda number: number), meter.scaled(10_000), hog_cpus(ray)
        with meter.lap(count):
            refs = [task.options(memory=1_000_000 + i).remote(i) for i in range(count)]
            ray.kill(hog)
            results = ray.get(refs)
        check(results, list(range(count)))
    return meter.rate


@at_two_sizes("10,000 queued tasks that each ask for a resource of another name", "tasks/s")
def many_names(ray: Ray, meter: Meter) -> float:
    names = [f"name{number}" for number in range(meter.scaled(10_000))]
    with started(ray, resources=dict.fromkeys(names, 1)):
        task, hog = ray.remote(lambda name: name), hog_cpus(ray)
        with meter.lap(len(names)):
            refs = [task.options(resources={name: 1}).remote(name) for name in names]
            ray.kill(hog)
            results = ray.get(refs)
        check(results, names)
    return meter.rate


@at_two_sizes("100,000 queued tasks, cancelled", "cancels/s")
def many_cancels(ray: Ray, meter: Meter) -> float:
    with started(ray):
        task, count, hog = ray.remote(lambda: None), meter.scaled(100_000), hog_cpus(ray)
        refs = [task.remote() for _ in range(count)]
        cancel_all(ray, meter, refs)
        ray.kill(hog)
    return meter.rate


def cancel_all(ray: Ray, meter: Meter, refs: list[Any]) -> None:
    with meter.lap(len(refs)):
        for ref in reversed(refs):
            ray.cancel(ref)
        ray.wait(refs, num_returns=len(refs))
    cancelled = 0
    for ref in refs:
        try:
            ray.get(ref)
        except ray.exceptions.TaskCancelledError:
            cancelled += 1
    check(cancelled, len(refs))


@at_two_sizes("20,000 calls of an async actor, cancelled", "cancels/s")
def many_cancelled_calls(ray: Ray, meter: Meter) -> float:
    class Sleeper:
        async def sleep(self, seconds: float) -> None:
            await asyncio.sleep(seconds)

    with started(ray):
        sleeper = ray.remote(max_concurrency=10)(Sleeper).remote()
        ray.get(sleeper.sleep.remote(0))
        cancel_all(ray, meter, [sleeper.sleep.remote(3600) for _ in range(meter.scaled(20_000))])
    return meter.rate


@at_two_sizes("100,000 pending calls under `max_pending_calls`", "calls/s")
def many_pending_calls(ray: Ray, meter: Meter) -> float:
    with started(ray):
        count, hog = meter.scaled(100_000), hog_cpus(ray)
        actor = echo_class(ray).options(num_cpus=1, max_pending_calls=count).remote()
        with meter.lap(count):
            refs = [actor.echo.remote(i) for i in range(count)]
            ray.kill(hog)
            results = ray.get(refs)
        check(results, list(range(count)))
    return meter.rate


@at_two_sizes("100,000 objects that hold one ref: made, shared and dropped", "holders/s")
def many_holders(ray: Ray, meter: Meter) -> float:
    with started(ray):
        count, shared = meter.scaled(100_000), ray.put(np.ones(100_000))
        measure = ray.remote(len)
        with meter.lap(count):
            holders = [ray.put([shared]) for _ in range(count)]
            check(ray.get(measure.remote(holders)), count)  # Passing them on tells control of each.
            del holders
            ray.nodes()
    return meter.rate


@at_two_sizes("10,000 refs as the arguments of one task", "refs/s")
def many_arguments(ray: Ray, meter: Meter) -> float:
    with started(ray):
        task, count = ray.remote(lambda *numbers: sum(numbers)), meter.scaled(10_000)
        refs = [ray.put(number) for number in range(count)]
        ray.get(task.remote())
        return meter.repeat(lambda: ray.get(task.remote(*refs)), count, sum(range(count)))


@at_two_sizes("3,000 returns of one task", "returns/s")
def many_returns(ray: Ray, meter: Meter) -> float:
    with started(ray):
        count = meter.scaled(3_000)
        task = ray.remote(num_returns=count)(lambda: list(range(count)))
        ray.get(task.remote())
        return meter.repeat(lambda: ray.get(task.remote()), count, list(range(count)))


@at_two_sizes("One `get` of 10,000 objects of 200 kB", "objects/s")
def many_large_objects(ray: Ray, meter: Meter) -> float:
    count, length = meter.scaled(10_000), 200_000 // 8
    with started(ray, object_store_memory=100_000_000 + count * 250_000):
        make = ray.remote(lambda number: np.full(length, number))
        refs = [make.remote(number) for number in range(count)]
        ray.wait(refs, num_returns=count, fetch_local=False)
        with meter.lap(count):
            arrays = ray.get(refs)
        check(all((array == number).all() for number, array in enumerate(arrays)), True)
    return meter.rate


@at_two_sizes("1,000 live actors: started, called and killed", "actors/s")
def many_actors(ray: Ray, meter: Meter) -> float:
    with started(ray):
        cls, count = echo_class(ray), meter.scaled(1_000)
        with meter.lap(count):
            actors = [cls.remote() for _ in range(count)]
            results = ray.get([actor.echo.remote(i) for i, actor in enumerate(actors)])
            for actor in actors:
                ray.kill(actor)
        check(results, list(range(count)))
    return meter.rate


@at_two_sizes("1,000 live placement groups: made, used and removed", "groups/s")
def many_groups(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(1_000)
    with started(ray, resources={"slot": count}):
        locate = ray.remote(num_cpus=0, resources={"slot": 1})(
            lambda: ray.util.get_current_placement_group().id
        )

        def run_if_idle(group: Any) -> Any:
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
            return ray.get(locate.options(scheduling_strategy=strategy).remote())

        with meter.lap(count):
            groups = [ray.util.placement_group([{"slot": 1}]) for _ in range(count)]
            ray.get([group.ready() for group in groups])
            places = [run_if_idle(group) for group in groups]
            for group in groups:
                ray.util.remove_placement_group(group)
        check(places, [group.id for group in groups])
    return meter.rate


@at_two_sizes("10,000 placement groups of different sizes that wait their turn", "groups/s")
def many_pending_groups(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(10_000)
    with started(ray), meter.lap(count):
        groups = [ray.util.placement_group([{"CPU": CPUS, "memory": 1 + i}]) for i in range(count)]
        for group in groups:
            check(group.wait(PATIENCE), True)
            ray.util.remove_placement_group(group)
    return meter.rate


@alone("A head after 10,000 jobs: its memory over that after 1,000", "times")
def many_jobs(ray: Ray, meter: Meter) -> float:
    def serve(count: int) -> int:
        for number in range(count):
            ray.init(address=cluster.address)
            check(ray.get(ray.remote(lambda n: n).remote(number)), number)
            ray.shutdown()
        # A worker shares pages with its template, which would seem smaller until it has gone.
        workers = set(psutil.Process().children(recursive=True)) - head
        psutil.wait_procs(workers, timeout=PATIENCE)
        return sum(process.memory_full_info().uss for process in head)

    with ray.cluster_utils.Cluster() as cluster:
        cluster.add_node(num_cpus=1)
        head = set(psutil.Process().children(recursive=True))
        first = serve(meter.scaled(1_000))
        return serve(meter.scaled(9_000)) / first


@at_two_sizes("50 nodes: started, used and stopped", "nodes/s")
def many_nodes(ray: Ray, meter: Meter) -> float:
    locate, count = ray.remote(lambda: ray.get_runtime_context().get_node_id()), meter.scaled(50)
    with meter.lap(count), cluster_of(ray, [1] * count) as (_, nodes):
        calls = [locate.options(resources={f"node{i}": 1}).remote() for i in range(count)]
        places = ray.get(calls, timeout=PATIENCE)
    check(places, [node.node_id for node in nodes])
    return meter.rate


@at_two_sizes("4 GB of arrays written and read through a store of 1 GB", "MB/s")
def four_times_the_store(ray: Ray, meter: Meter) -> float:
    count, megabytes = max(meter.scaled(2_000), 4 * CPUS), 2
    length = megabytes * 1_000_000 // 8
    with started(ray, object_store_memory=count * megabytes * 1_000_000 // 4):
        make = ray.remote(lambda number: np.full(length, number))
        add_up = ray.remote(lambda array: int(array.sum()))
        with meter.lap(count * megabytes):
            blocks = [make.remote(number) for number in range(count)]
            ray.wait(blocks, num_returns=count, fetch_local=False)
            sums = ray.get([add_up.remote(block) for block in blocks])
        check(sums, [number * length for number in range(count)])
    return meter.rate
