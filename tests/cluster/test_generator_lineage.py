"""A generator's items that were lost with a node."""

import pytest

import localray as ray
from localray.exceptions import ObjectReconstructionFailedError
from localray.testing import lose_object
from tests.cluster.support import finish, get, large, start
from tests.cluster.test_lineage import add, replace, stored_objects
from tests.support import wait_until


def produce(count, runs, steps=None):
    runs.arrive()
    for number in range(count):
        if steps:
            steps.arrive()
        yield large(number)


arrays = ray.remote(produce)


def firsts(refs):
    return [int(get(ref)[0]) for ref in refs]


@pytest.mark.parametrize("returns", ["streaming", "dynamic", 4])
def test_one_run_remakes_every_item(cluster, gate, returns):
    (node,) = start(cluster, {})
    result = arrays.options(num_returns=returns).remote(4, gate)
    refs = list(get(result) if returns == "dynamic" else result)
    del result
    finish(*refs)
    replace(cluster, node)
    assert firsts(refs) == [0, 1, 2, 3]
    assert len(gate.arrivals()) == 2
    del refs
    wait_until(lambda: stored_objects(cluster) == 0, "nothing is stored")


def test_a_paused_generator_survives_its_node(cluster, gate):
    (node,) = start(cluster, {"num_cpus": 1})
    stream = arrays.options(_generator_backpressure_num_objects=2).remote(6, gate)
    refs = [next(stream), next(stream)]
    replace(cluster, node, num_cpus=1)
    assert firsts(refs) == [0, 1]
    assert firsts(stream) == [2, 3, 4, 5]


def test_a_replay_runs_beside_the_original_and_stops_early(cluster, new_gate):
    start(cluster, {"num_cpus": 2})
    runs, steps = new_gate(), new_gate()
    stream = arrays.options(_generator_backpressure_num_objects=1).remote(10**6, runs, steps)
    first = next(stream)
    steps.wait_for_arrivals(2)
    lose_object(first)
    assert firsts([first]) == [0]
    wait_until(lambda: ray.available_resources().get("CPU") == 1, "the replay has ended")
    assert len(runs.arrivals()) == 2
    assert len(steps.arrivals()) <= 4
    assert firsts([next(stream), next(stream)]) == [1, 2]


def test_freed_items_are_remade_for_a_task_that_used_them(cluster, gate):
    (node,) = start(cluster, {})
    total = add.remote(*arrays.remote(4, gate))
    finish(total)
    wait_until(lambda: stored_objects(cluster) == 1, "only the total is stored")
    replace(cluster, node)
    assert firsts([total]) == [7]
    assert len(gate.arrivals()) == 2


def test_an_actor_with_retries_remakes_its_items(cluster, gate):
    @ray.remote(max_restarts=1, max_task_retries=1, num_cpus=1)
    class Source:
        def arrays(self):
            yield from produce(3, gate)

    (node,) = start(cluster, {})
    refs = list(Source.remote().arrays.remote())
    replace(cluster, node)
    assert firsts(refs) == [0, 1, 2]


def test_an_item_that_cannot_be_remade_says_why(cluster, gate):
    @ray.remote(max_retries=1)
    def dwindling():
        yield from map(large, range(2 if gate.arrive() == 1 else 1))

    start(cluster, {})
    first, second = dwindling.remote()
    lose_object(second)
    with pytest.raises(ObjectReconstructionFailedError, match="fewer items"):
        get(second)
    lose_object(first)
    with pytest.raises(ObjectReconstructionFailedError, match="max_retries"):
        get(first)
