"""Large objects come to the node that asks for them, and tasks go to where they are."""

import localray as ray
from localray.client import current
from localray.experimental import get_object_locations
from tests.cluster.support import finish, get, large, on, start, where
from tests.support import PATIENCE, wait_until


def holders(ref):
    return set(get_object_locations([ref])[ref]["node_ids"])


def test_wait_fetches_unless_it_is_told_not_to(cluster):
    (node,) = start(cluster, {"num_cpus": 1})
    ref = ray.remote(large).remote(1)
    finish(ref)
    assert holders(ref) == {node.node_id}

    assert ray.wait([ref], timeout=PATIENCE) == ([ref], [])

    wait_until(lambda: len(holders(ref)) == 2, "control knows of the copy")


def test_wait_fetches_in_a_worker_that_has_not_yet_heard_of_the_other_nodes(cluster):
    @ray.remote(num_cpus=0)
    def wait_for(refs):
        # That news comes on another connection than a new worker's first call does.
        current.client.control.is_distributed = False
        ray.wait(refs)

    one, two = start(cluster, {"num_cpus": 1}, {"num_cpus": 0})
    finish(ref := ray.remote(large).remote(1))

    get(wait_for.options(**on(two)).remote([ref]))

    wait_until(lambda: holders(ref) == {one.node_id, two.node_id}, "control knows of the copy")


def test_an_object_is_not_ready_before_it_has_been_fetched(cluster):
    (node,) = start(cluster, {"num_cpus": 1})
    remote, small = ray.remote(large).remote(1), ray.put(2)
    finish(remote)

    node.freeze()
    assert ray.wait([remote, small], timeout=0.1) == ([small], [remote])
    assert ray.wait([remote, small], num_returns=2, timeout=0.1) == ([small], [remote])
    node.resume()

    assert ray.wait([remote], timeout=PATIENCE) == ([remote], [])


def test_a_task_goes_to_a_node_that_has_fetched_its_inputs_before(cluster):
    east, west = start(cluster, {"num_cpus": 1}, {"num_cpus": 1})
    make = ray.remote(lambda size: bytes(size))
    inputs = make.options(**on(east)).remote(300_000), make.options(**on(west)).remote(200_000)

    get(where.options(**on(west)).remote(*inputs))
    # A preference yields after a moment if its node is still busy.
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "both nodes are idle")

    assert get(where.remote(*inputs)) == west.node_id


def test_an_async_actor_can_await_a_lost_result_that_only_it_can_rebuild(cluster):
    @ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)
    class Maker:
        async def make(self):
            return large(3)

        async def first(self, refs):
            return (await refs[0])[0]

    (node,) = start(cluster, {"num_cpus": 1})
    maker = Maker.remote()
    finish(made := maker.make.remote())

    cluster.remove_node(node)
    cluster.add_node(num_cpus=1)

    assert get(maker.first.remote([made])) == 3
