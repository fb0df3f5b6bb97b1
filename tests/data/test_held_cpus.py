"""Blocks are lost while every CPU that is left is held for good."""

import pytest

from localray import data
from localray.exceptions import TaskUnschedulableError
from tests.cluster.conftest import cluster  # noqa: F401
from tests.cluster.support import Resident, get, on, start

ROWS = 200_000  # So many that each block is in a node's store.


class Negate:
    def __call__(self, batch):
        return {"id": -batch["id"]}


def test_a_pool_and_its_blocks_come_back_on_a_node_that_an_actor_fills(cluster):  # noqa: F811
    doomed, full = start(cluster, {"num_cpus": 2}, {"num_cpus": 1, "resources": {"licence": 1}})
    holder = Resident.options(**on(full)).remote()
    get(holder.where.remote())
    numbers = data.range(ROWS, override_num_blocks=4)
    pooled = numbers.map_batches(Negate, concurrency=1, num_cpus=1)
    assert numbers.map_batches(Negate, num_cpus=1, resources={"licence": 1}).count() == ROWS
    batches = iter(pooled.random_shuffle().iter_batches(batch_size=1000, prefetch_batches=0))
    seen = next(batches)["id"].tolist()

    cluster.remove_node(doomed, allow_graceful=False)
    seen += [id for batch in batches for id in batch["id"]]

    assert sorted(seen, reverse=True) == [-id for id in range(ROWS)]
    assert data.from_pandas_refs(numbers.limit(3).to_pandas_refs()).sum("id") == 3


def test_tasks_make_the_blocks_of_a_pool_that_has_ended(cluster):  # noqa: F811
    shape = {"num_cpus": 1, "resources": {"licence": 1}}
    (doomed,) = start(cluster, shape)
    numbers = data.range(ROWS, override_num_blocks=2)
    plain = numbers.map_batches(Negate, concurrency=1).materialize()
    licensed = numbers.map_batches(Negate, concurrency=1, resources={"licence": 1}).materialize()
    holder = Resident.options(resources={"licence": 1}, **on(cluster.add_node(**shape))).remote()
    get(holder.where.remote())

    cluster.remove_node(doomed, allow_graceful=False)

    assert plain.to_pandas()["id"].tolist() == [-id for id in range(ROWS)]
    with pytest.raises(TaskUnschedulableError, match="licence is held by 1 x actor Resident"):
        licensed.to_pandas()
