"""A pipeline whose node drains while it runs."""

import localray as ray
from localray import data
from localray.cluster import drain_nodes
from tests.cluster.conftest import cluster  # noqa: F401
from tests.cluster.support import here, start
from tests.support import wait_until


class Locate:
    def __call__(self, batch):
        return {"id": batch["id"], "node": [here()] * len(batch["id"])}


def test_tasks_and_actors_move_and_no_row_is_lost(cluster):  # noqa: F811
    (old,) = start(cluster, {"num_cpus": 2})
    dataset = data.range(20_000, override_num_blocks=40).map_batches(
        Locate, concurrency=1, num_cpus=1, max_restarts=1, max_task_retries=0, batch_size=None
    )
    (split,) = dataset.streaming_split(1)
    batches = iter(split.iter_batches(batch_size=500))
    seen = [next(batches)]

    cluster.add_node(num_cpus=2)
    drain_nodes(old.address, [old.node_id], deadline=None)
    seen += batches

    assert [id for batch in seen for id in batch["id"]] == list(range(20_000))
    assert seen[0]["node"][0] == old.node_id
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2, "the old node has ended")
