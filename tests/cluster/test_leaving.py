"""What a driver has read stays as it was after `shutdown`, while the cluster serves others."""

import gc

import numpy as np
import pytest

import localray as ray
from localray.client import current
from localray.protocol.messages import MeasureNodes
from tests.support import wait_until

MIB = 2**20


def stored_objects():
    (usage,) = current.client.control.ask(MeasureNodes())
    return usage.store.objects


@pytest.mark.parametrize("step", [1, 2], ids=["in place", "as a private view"])
def test_an_array_keeps_its_blob_after_shutdown_until_it_is_dropped(cluster, step):
    cluster.add_node(num_cpus=1, object_store_memory=80 * MIB)
    ray.init(address=cluster.address)
    kept = ray.get(ray.put(np.ones(MIB // 2)[::step]))
    ray.put(np.zeros(MIB // 2))  # This one goes with the job.
    ray.shutdown()

    ray.init(address=cluster.address)
    wait_until(lambda: stored_objects() <= 1, "the first job's objects are freed")
    others = [ray.put(np.full(MIB // 2, 7.0)) for _ in range(5)]

    assert (kept == 1).all()
    del kept, others
    gc.collect()
    wait_until(lambda: stored_objects() == 0, "the array's blob is freed")
