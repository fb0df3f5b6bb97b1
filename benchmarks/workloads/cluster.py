"""Several nodes on one machine: what they cost to start, to reserve, to cross and to lose."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.workload import Meter, Ray, Reference, Workload, check, workload
from benchmarks.workloads.objects import large_array, warm_copy

if TYPE_CHECKING:
    from benchmarks.session import Session

NO_CLUSTERS = {"pool", "dask"}
PATIENCE = 120  # Seconds.
SMALL_STORE = 100 * 2**20


def cluster_workload(
    title: str, unit: str, **fields: Any
) -> Callable[[Callable[[Ray, Meter], float]], Workload]:
    """Like `workload`, for a function that starts its own cluster in a fresh interpreter."""

    def declare(measure: Callable[[Ray, Meter], float]) -> Workload:
        @wraps(measure)
        def probe(session: Session) -> float:
            return session.run_alone(measure)

        # `cpus` gives these a session apart, in which no idle engine runs beside the cluster.
        return Workload(probe, title, unit, skip=NO_CLUSTERS, cpus=1, probe=True, **fields)

    return declare


@contextmanager
def cluster_of(ray: Ray, cpus: list[int], store: int = SMALL_STORE) -> Iterator[tuple[Any, Any]]:
    """A connected cluster and its nodes, the head first. Node N has the resource `nodeN`."""
    cluster = ray.cluster_utils.Cluster()
    try:
        nodes = [
            cluster.add_node(
                num_cpus=count,
                resources={f"node{index}": 1},
                object_store_memory=store,
                include_dashboard=False,
            )
            for index, count in enumerate(cpus)
        ]
        ray.init(address=cluster.address)
        yield cluster, nodes
    finally:
        ray.shutdown()
        cluster.shutdown()


@cluster_workload("Three nodes started, used and stopped", "ms")
def cluster_life(ray: Ray, meter: Meter) -> float:
    locate = ray.remote(lambda: ray.get_runtime_context().get_node_id())
    with meter.lap(), cluster_of(ray, [1, 1, 1]) as (_, nodes):
        calls = [locate.options(resources={f"node{i}": 1}).remote() for i in range(3)]
        places = ray.get(calls, timeout=PATIENCE)
    check(places, [node.node_id for node in nodes])
    return 1000 * meter.seconds


def cycle_groups(ray: Ray, meter: Meter, batch: int) -> float:
    while meter.wants_more():
        with meter.lap(batch):
            groups = [ray.util.placement_group([{"CPU": 0.001}]) for _ in range(batch)]
            placed = [group.wait(PATIENCE) for group in groups]
            for group in groups:
                ray.util.remove_placement_group(group)
        check(placed, [True] * batch)
    check(ray.util.placement_group_table(groups[-1])["state"], "REMOVED")
    return meter.rate


@workload(
    "Placement groups made and removed, one at a time",
    "groups/s",
    skip=NO_CLUSTERS,
)
def group_round_trip(ray: Ray, meter: Meter) -> float:
    return cycle_groups(ray, meter, batch=1)


@workload(
    "Placement groups made and removed, 100 at a time",
    "groups/s",
    skip=NO_CLUSTERS,
)
def group_burst(ray: Ray, meter: Meter) -> float:
    return cycle_groups(ray, meter, batch=meter.scaled(100))


@cluster_workload(
    "A 256 MB array moved between two nodes",
    "GB/s",
    reference=Reference("numpy copy", warm_copy),
)
def node_transfer(ray: Ray, meter: Meter) -> float:
    array = large_array(meter)
    length = len(array)
    make = ray.remote(resources={"node1": 1})(lambda start: np.arange(start, start + length))

    def move(start: int, meter: Meter) -> None:
        ref = make.remote(start)
        ray.wait([ref], fetch_local=False, timeout=PATIENCE)
        with meter.lap(array.nbytes / 1e9):
            moved = ray.get(ref, timeout=PATIENCE)
        check(np.array_equal(moved, array + start), True)

    with cluster_of(ray, [1, 1], store=SMALL_STORE + 2 * array.nbytes):
        for _ in range(4):  # Warms both stores' memory, as the reference does its destination.
            move(0, Meter(meter.scale))
        for start in range(1, 6):  # Not `wants_more`: making an array takes longer than moving it.
            move(start, meter)
    return meter.rate


@cluster_workload("A killed node's task running again elsewhere", "s")
def node_failover(ray: Ray, meter: Meter) -> float:
    @ray.remote
    def hang_once(directory: str) -> tuple[float, str]:
        started, node_id = time.monotonic(), ray.get_runtime_context().get_node_id()
        if not any(Path(directory).iterdir()):
            Path(directory, node_id).touch()
            time.sleep(PATIENCE)
        return started, node_id

    with TemporaryDirectory() as directory, cluster_of(ray, [0, 1, 1]) as (cluster, nodes):
        ref = hang_once.remote(directory)
        while not (arrivals := list(Path(directory).iterdir())):
            check(ray.wait([ref], timeout=0.01)[0], [])
        victim, survivor = sorted(nodes[1:], key=lambda node: node.node_id != arrivals[0].name)
        killed = time.monotonic()  # One clock for all processes of the machine.
        cluster.remove_node(victim, allow_graceful=False)
        restarted, place = ray.get(ref, timeout=PATIENCE)
    check(place, survivor.node_id)
    return restarted - killed
