"""What the cluster tests share."""

import os

import localray as ray
from localray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from tests.support import PATIENCE, wait_until

LARGE = 200_000  # Bytes. Such a value is in a node's store, and is lost with it.


def start(cluster, *shapes, **settings):
    """Connect to a head with no CPU, so that all work runs on the nodes that are returned."""
    cluster.add_node(num_cpus=0, _system_config=settings)
    nodes = [cluster.add_node(**shape) for shape in shapes]
    cluster.connect()
    return nodes


def get(refs):
    return ray.get(refs, timeout=PATIENCE)


def finish(*refs):
    """Wait without reading, which would copy the values to the driver's node."""
    assert not ray.wait(list(refs), num_returns=len(refs), timeout=PATIENCE, fetch_local=False)[1]


def on(node, soft=False):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.node_id, soft)}


def here():
    return ray.get_runtime_context().get_node_id()


def visible():
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def large(value):
    import numpy as np  # Here, to spare the many workers that do not need it.

    return np.full(LARGE // 8, value, dtype=np.int64)


def wait_until_all_is_free():
    wait_until(lambda: ray.available_resources() == ray.cluster_resources(), "all is free")


@ray.remote
def where(*_):
    return here()


@ray.remote
def held_at(gate, *_):
    gate.pass_through()
    return here()


@ray.remote
def make(value):
    return large(value)


@ray.remote(num_cpus=1)
class Resident:
    def where(self):
        return here()

    def run(self, function, *args):
        return function(*args)


def inside(group, index=-1, captures=None):
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index, captures)}
