"""Objects that were lost with a node: those that are made again, and those that cannot be."""

import os
import random

import pytest

import localray as ray
from localray.client import current
from localray.cluster.admin import Admin
from localray.exceptions import ObjectReconstructionFailedError, OwnerDiedError, RayTaskError
from localray.protocol.messages import Inspect
from localray.testing import lose_object
from localray.util.state import list_tasks
from tests.cluster.support import Resident, finish, get, held_at, here, large, make, on, start
from tests.support import wait_until


@ray.remote
def add(*arrays, gate=None):
    if gate:
        gate.arrive()
    return large((1 + sum(int(array[0]) for array in arrays)) % 1_000_003)


def replace(cluster, node, **shape):
    node.kill()
    return cluster.add_node(**shape)


def stored_objects(cluster):
    with Admin(cluster.address) as admin:
        return len(admin.ask(Inspect("objects")))


def test_a_deep_chain_is_rebuilt_though_its_links_were_freed(cluster):
    (node,) = start(cluster, {})
    ref = make.remote(0)
    for _ in range(1000):
        ref = add.remote(ref)
    finish(ref)
    wait_until(lambda: stored_objects(cluster) == 1, "only the last is stored")
    replace(cluster, node)
    assert get(ref)[0] == 1000
    wait_until(lambda: stored_objects(cluster) <= 2, "the rebuilt links are freed")
    del ref
    wait_until(lambda: stored_objects(cluster) == 0, "nothing is stored")


def test_the_top_of_a_diamond_is_rebuilt_once(cluster, gate):
    (node,) = start(cluster, {})
    top = add.remote(gate=gate)
    bottom = add.remote(add.remote(top), add.remote(top))
    del top
    finish(bottom)
    replace(cluster, node)
    assert get(bottom)[0] == 5
    assert len(gate.arrivals()) == 2


def test_an_input_is_rebuilt_if_its_reply_is_read_after_its_nodes_death(cluster, gate):
    (node,) = start(cluster, {})
    tasks, control = current.client.tasks, current.client.control
    result = add.remote(ray.remote(lambda: gate.pass_through() or large(1)).remote())
    gate.wait_for_arrivals()
    cluster.add_node()

    def hear_of_the_death_first(*reply):
        del tasks.on_done
        node.kill()
        control.living.remove(bytes.fromhex(node.node_id))
        tasks.on_done(*reply)

    tasks.on_done = hear_of_the_death_first
    gate.open()

    assert get(result)[0] == 2
    assert len(gate.arrivals()) == 2


def test_one_run_rebuilds_all_results_of_a_task(cluster, gate):
    (node,) = start(cluster, {})
    split = ray.remote(num_returns=3)(lambda: (large(gate.arrive()), "small", large(-1)))
    first, small, last = split.remote()
    finish(first)
    replace(cluster, node)
    assert (get(last)[0], get(small), get(first)[0]) == (-1, "small", 2)
    assert len(gate.arrivals()) == 2


def test_inputs_that_no_task_made_are_kept_for_a_rebuild(cluster):
    (node,) = start(cluster, {})
    ref = add.remote(ray.put(large(10)), large(20), ray.put([30]))
    finish(ref)
    replace(cluster, node)
    assert get(ref)[0] == 61


def test_a_borrower_has_the_submitter_rebuild(cluster):
    doomed, safe = start(cluster, {"resources": {"maker": 1}}, {})
    borrower = Resident.options(**on(safe)).remote()
    ref = make.options(resources={"maker": 1}).remote(4)
    finish(ref)
    get(borrower.run.remote(lambda refs: setattr(os, "borrowed", refs[0]), [ref]))
    del ref
    replace(cluster, doomed, resources={"maker": 1})
    assert get(borrower.run.remote(lambda: ray.get(os.borrowed)[0])) == 4


def test_refs_inside_a_rebuilt_object_work(cluster):
    (node,) = start(cluster, {})
    outer = ray.remote(lambda: (large(1), ray.put(large(2)))).remote()
    finish(outer)
    replace(cluster, node)
    assert get(get(outer)[1])[0] == 2


def test_an_actor_result_is_rebuilt_if_its_calls_may_be_retried(cluster):
    (node,) = start(cluster, {})
    actor = Resident.options(max_restarts=1, max_task_retries=2).remote()
    ref = actor.run.remote(large, 6)
    finish(ref)
    replace(cluster, node)
    assert get(ref)[0] == 6


class Maker:
    def __init__(self):
        self.seen = []

    def make(self):
        return large(7)

    def note(self, array):
        self.seen.append(int(array[0]))
        return self.seen[:]

    def hold(self, gate):
        gate.pass_through()


class AsyncMaker(Maker):
    async def idle(self):
        pass


def own_lost_result(cluster, actor_class):
    """An actor, and a result of its own that is gone, though its caller does not know yet."""
    start(cluster, {})
    actor = actor_class.remote()
    ref = actor.make.options(max_task_retries=1).remote()
    lose_object(ref)
    return actor, ref


@pytest.mark.parametrize("groups", [{}, {"other": 1}], ids=["plain", "with groups"])
def test_an_actor_rebuilds_the_input_of_its_own_call_and_keeps_the_order(cluster, groups):
    actor, ref = own_lost_result(cluster, ray.remote(concurrency_groups=groups)(Maker))
    calls = [actor.note.remote(value) for value in ([1], ref, [2], ref, [3])]
    assert get(calls[-1]) == [1, 7, 2, 7, 3]


def test_a_rebuild_that_was_sent_behind_a_call_that_needs_it_goes_first(cluster, gate):
    actor, ref = own_lost_result(cluster, ray.remote(Maker))
    actor.hold.remote(gate)
    noted = actor.note.remote(ref)
    gate.wait_for_arrivals()
    reader = add.remote(ref)
    wait_until(lambda: len(list_tasks(filters=[("name", "=", "Maker.make")])) == 2, "it is sent")
    gate.open()
    assert (get(noted), get(reader)[0]) == ([7], 8)


@pytest.mark.parametrize(
    "actor_class",
    [
        ray.remote(allow_out_of_order_execution=True)(Maker),
        ray.remote(max_concurrency=2)(Maker),
        ray.remote(AsyncMaker),
    ],
    ids=["unordered", "threaded", "async"],
)
def test_calls_that_wait_for_a_rebuild_leave_their_actor_free_for_it(cluster, actor_class):
    actor, ref = own_lost_result(cluster, actor_class)
    assert max(get([actor.note.remote(ref) for _ in range(4)])) == [7] * 4


def test_calls_go_on_behind_one_whose_input_is_lost_for_good(cluster):
    start(cluster, {})
    actor, ref = ray.remote(Maker).remote(), ray.put(large(7))
    lose_object(ref)
    _, failed, last = [actor.note.remote(value) for value in ([1], ref, [2])]
    assert get(last) == [1, 2]
    with pytest.raises(RayTaskError) as caught:
        get(failed)
    assert isinstance(caught.value.cause, ObjectReconstructionFailedError)


def test_a_queued_task_does_not_take_what_the_rebuild_of_its_input_needs(cluster, gate):
    scarce = {"resources": {"scarce": 1}}
    (node,) = start(cluster, scarce)
    value = make.options(**scarce).remote(1)
    finish(value)
    held_at.options(**scarce, max_retries=0).remote(gate)
    gate.wait_for_arrivals()
    queued = add.options(**scarce).remote(value)
    assert not ray.wait([queued], timeout=0.05)[0]
    replace(cluster, node, **scarce)
    assert get(queued)[0] == 2


def test_a_task_whose_input_dies_in_transit_gives_way_to_the_rebuild(cluster):
    scarce = {"resources": {"scarce": 1}}
    nodes = {node.node_id: node for node in start(cluster, scarce, scarce)}
    value, source = ray.remote(num_returns=2, **scarce)(lambda: (large(1), here())).remote()
    source = nodes.pop(get(source))
    (target,) = nodes.values()
    source.freeze()
    ref = add.options(**scarce, **on(target), max_retries=0).remote(value)
    wait_until(lambda: list_tasks(filters=[("state", "=", "RUNNING")]), "the task has been sent")
    source.kill()
    assert get(ref)[0] == 2


def test_each_rebuild_uses_a_retry(cluster):
    (node,) = start(cluster, {})
    ref = make.options(max_retries=2).remote(8)
    peek = ray.remote(lambda array: int(array[0]))
    for _ in range(3):
        assert get(peek.remote(ref)) == 8
        node = replace(cluster, node)
    with pytest.raises(ObjectReconstructionFailedError, match="max_retries"):
        get(ref)


def test_what_cannot_be_rebuilt_names_the_node_and_where_its_ref_was_made(cluster):
    (node,) = start(cluster, {}, record_ref_creation_sites=True)
    once = make.options(max_retries=0).remote(1)
    put = get(ray.remote(lambda: ray.put(large(1))).remote())
    finish(once)
    replace(cluster, node)
    for ref, kind in ((once, "task call"), (put, "put object")):
        with pytest.raises(ObjectReconstructionFailedError, match=node.node_id) as caught:
            get(ref)
        assert caught.value.object_ref_hex == ref.hex()
        assert f"({kind}) {__file__}" in str(caught.value)
        with pytest.raises(RayTaskError) as caught:
            get(add.remote(ref))
        assert isinstance(caught.value.cause, ObjectReconstructionFailedError)


def test_a_rebuild_that_raises_gives_its_error(cluster, gate):
    (node,) = start(cluster, {})
    ref = ray.remote(lambda: large(1 // (2 - gate.arrive()))).remote()
    finish(ref)
    replace(cluster, node)
    with pytest.raises(ZeroDivisionError):
        get(ref)


def test_the_oldest_lineage_gives_way_to_the_budget(cluster):
    (node,) = start(cluster, {}, max_lineage_bytes=50_000)
    padded = ray.remote(lambda number, padding: large(number))
    refs = []
    for number in range(5):
        refs.append(padded.remote(number, bytes(20_000)))
        finish(refs[-1])
    replace(cluster, node)
    assert get(refs[-1])[0] == 4
    with pytest.raises(ObjectReconstructionFailedError, match="max_lineage_bytes"):
        get(refs[0])


def test_an_object_is_not_rebuilt_once_its_submitter_is_dead(cluster):
    (node,) = start(cluster, {})
    submitter = Resident.options(num_cpus=0, **on(cluster.head_node)).remote()
    ref = get(submitter.run.remote(lambda: make.remote(1)))
    finish(ref)
    ray.kill(submitter)
    replace(cluster, node)
    with pytest.raises(OwnerDiedError, match="submitted its task"):
        get(ref)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_graph_has_the_right_answers_while_nodes_die(cluster, seed):
    choices = random.Random(seed)
    shape = {"resources": {"scarce": 1}}
    nodes = start(cluster, shape, shape)
    kinds = [{}, {"scheduling_strategy": "SPREAD"}, shape]
    kept = []
    for step in range(1, 151):
        inputs = choices.sample(kept, min(len(kept), choices.randrange(4)))
        task = add.options(max_retries=-1, **choices.choice(kinds))
        answer = (1 + sum(answer for _, answer in inputs)) % 1_000_003
        kept.append((task.remote(*(ref for ref, _ in inputs)), answer))
        if len(kept) > 12:
            del kept[choices.randrange(12)]
        if step % 30 == 0:
            finish(choices.choice(kept)[0])
            nodes.append(replace(cluster, nodes.pop(choices.randrange(2)), **shape))
    assert [get(ref)[0] for ref, _ in kept] == [answer for _, answer in kept]


def test_a_quick_task_has_its_deleted_input_rebuilt(cluster):
    cluster.add_node(resources={"scarce": 1})
    cluster.connect()
    scarce = ray.remote(resources={"scarce": 1})
    value = scarce(lambda: large(9)).remote()
    finish(value)
    first = scarce(lambda array: int(array[0]))
    assert [get(first.remote([1])) for _ in range(20)] == [1] * 20
    lose_object(value)
    assert get(first.remote(value)) == 9


def test_a_ref_in_a_list_is_kept_though_an_earlier_recipe_had_it_while_it_was_private(cluster):
    start(cluster, {})
    value = ray.put(large(3))
    direct = add.remote(value)
    finish(direct)
    nested = ray.remote(lambda refs: ray.get(refs[0]) + 1).remote([value])
    finish(nested)

    del value
    ray.nodes()  # Control has heard of whatever that released.
    lose_object(nested)

    assert get(nested)[0] == 4
