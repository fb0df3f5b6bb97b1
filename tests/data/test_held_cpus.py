"""Blocks are lost while every CPU that is left is held for good."""

import threading

import numpy as np
import pyarrow as pa
import pytest

import localray as ray
from localray import data
from localray.data.execution.worker import Order, PoolWorker, Program
from localray.exceptions import ActorDiedError, TaskUnschedulableError
from tests.cluster.conftest import cluster  # noqa: F401
from tests.cluster.support import Resident, get, large, on, start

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


def test_a_call_that_its_actor_did_not_outlive_still_has_its_items_made_again(cluster):  # noqa: F811
    """A pool may end between a call's last block and its reply."""

    def items():
        yield large(7)

    @ray.remote(num_cpus=1, max_task_retries=3)
    class Maker:
        def run(self):
            yield from items()
            threading.Event().wait()

    (doomed,) = start(cluster, {"num_cpus": 1})
    maker = Maker.remote()
    stream = maker.run.options(_stand_in=ray.remote(items)).remote()
    item = next(stream)
    ray.kill(maker)
    with pytest.raises(ActorDiedError):
        get(stream.completed())
    cluster.add_node(num_cpus=1)

    cluster.remove_node(doomed, allow_graceful=False)

    assert get(item)[0] == 7


def test_a_call_that_has_given_its_last_block_may_end_after_the_clean_up():
    worker = PoolWorker(Program("step", [], None, False, data.DataContext()), takes_turns=False)
    call = worker.run(Order(0, None, None, [(0, 0, 2)]), pa.table({"id": [1, 2]}))
    _, label = next(call), next(call)
    worker.close()

    assert label.rows == 2
    assert list(call) == []


@pytest.mark.parametrize(
    ("cpus", "options"), [(1, {"memory": 1000}), (1, {"scheduling_strategy": "SPREAD"}), (0, {})]
)
def test_a_stand_in_takes_a_cpu_if_its_nodes_have_any(cluster, cpus, options):  # noqa: F811
    """Otherwise each lost block would get a process, and a model, of its own."""

    class CountCpus:
        def __call__(self, batch):
            held = ray.get_runtime_context().get_assigned_resources()
            return {"cpus": np.full(len(batch["id"]), held.get("CPU", 0))}

    shape = {"num_cpus": cpus, "labels": {"role": "pool"}}
    (doomed,) = start(cluster, shape)
    numbers = data.range(ROWS, override_num_blocks=1)
    counted = numbers.map_batches(CountCpus, label_selector=shape["labels"], **options)
    counted = counted.materialize()
    cluster.add_node(**shape)

    cluster.remove_node(doomed, allow_graceful=False)

    assert counted.take(1) == [{"cpus": cpus}]
