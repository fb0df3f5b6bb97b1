import numpy as np

import localray as ray
from tests.support import wait_until

MIB = 2**20


def on(host):
    """Options that keep a task or an actor on a host, and take none of its CPUs."""
    return {"resources": {host.name: 1}, "num_cpus": 0}


def preferably_on(host):
    (node,) = (node for node in ray.nodes() if host.name in node["Resources"])
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], True)
    return {"scheduling_strategy": strategy}


def await_living(count):
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == count, f"{count} nodes live")


def noise(mebibytes):
    return np.random.default_rng(mebibytes).integers(0, 2**62, mebibytes * MIB // 8)


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Counter:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1
        return self.count

    def call(self, function, *args):
        return function(*args)
