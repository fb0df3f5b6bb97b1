"""What a loss costs in retries, and what ends the wait for a rebuild."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import localray as ray
from localray.client import current
from localray.client.waiting import recoveries
from localray.exceptions import GetTimeoutError, ObjectReconstructionFailedError
from localray.protocol.messages import Origin
from localray.testing import lose_object
from tests.cluster.support import finish, get, large, make, start
from tests.cluster.test_lineage import add, replace, stored_objects
from tests.support import wait_until

SAFE, SPOT = {"resources": {"safe": 1}}, {"resources": {"spot": 1}}
COUNT = 4

peek = ray.remote(**SPOT)(lambda array: int(array[0]))


def parents_of_each_kind(new_gate):
    """For each kind, its gate and COUNT refs that come from one call with one retry."""

    def one(gate):
        gate.arrive()
        return large(0)

    def several(gate):
        gate.arrive()
        yield from (large(0) for _ in range(COUNT))

    @ray.remote(max_task_retries=1, num_cpus=0, resources={"safe": 0.01})
    class Source:
        def make(self, gate):
            return one(gate)

    once = {"max_retries": 1, **SAFE}
    one_task, generator = ray.remote(**once)(one), ray.remote(**once)(several)
    split = ray.remote(num_returns=COUNT, **once)(lambda gate: list(several(gate)))
    kinds = {
        "task": lambda gate: [one_task.remote(gate)] * COUNT,
        "grandparent": lambda gate: [
            add.options(**once).remote(top, [-1]) for top in [one_task.remote(gate)] * COUNT
        ],
        "several results": split.remote,
        "generator": lambda gate: list(generator.remote(gate)),
        "actor": lambda gate: [Source.remote().make.remote(gate)] * COUNT,
    }
    return {kind: (gate := new_gate(), submit(gate)) for kind, submit in kinds.items()}


def test_one_loss_runs_a_common_parent_once(cluster, new_gate):
    _, doomed = start(cluster, {"resources": {"safe": 2}}, SPOT)
    families = {
        kind: (gate, [add.options(**SPOT).remote(ref, [i]) for i, ref in enumerate(refs)])
        for kind, (gate, refs) in parents_of_each_kind(new_gate).items()
    }
    unrelated = add.options(**SPOT).remote(gate=(unread := new_gate()))
    finish(unrelated, *(shard for _, shards in families.values() for shard in shards))
    wait_until(lambda: stored_objects(cluster) == len(families) * COUNT + 1, "parents are freed")
    replace(cluster, doomed, **SPOT)

    for kind, (gate, shards) in families.items():
        assert [get(peek.remote(shard)) for shard in shards] == [1, 2, 3, 4], kind
        assert len(gate.arrivals()) == 2, kind
    assert len(unread.arrivals()) == 1


def test_each_loss_still_costs_the_parent_a_retry(cluster):
    (node,) = start(cluster, SPOT)
    parent = make.options(max_retries=1).remote(1)
    shards = [add.options(max_retries=-1).remote(parent) for _ in range(2)]
    del parent
    finish(*shards)
    node = replace(cluster, node, **SPOT)
    assert [get(peek.remote(shard)) for shard in shards] == [2, 2]
    replace(cluster, node, **SPOT)
    with pytest.raises(ObjectReconstructionFailedError, match="max_retries"):
        get(shards[0])


def test_a_task_with_no_retry_left_does_not_run_its_parent_in_vain(cluster, gate):
    start(cluster, {})
    child = add.options(max_retries=1).remote(add.remote(gate=gate))
    for runs in (1, 2):
        assert get(child)[0] == 2
        wait_until(lambda runs=runs: stored_objects(cluster) == runs, "the parent is freed")
        lose_object(child)
    with pytest.raises(ObjectReconstructionFailedError, match="max_retries"):
        get(child)
    get(make.remote(0))  # It is queued behind any run of the parent.
    assert len(gate.arrivals()) == 2


@pytest.mark.parametrize("is_here", [True, False])
def test_a_blob_that_its_store_has_dropped_counts_as_lost(cluster, is_here):
    (node,) = start(cluster, {})
    ref = ray.put(large(1))
    client, blob = current.client, ref._entry.value.blob
    # Control lists a blob that the store has never seen.
    blob.id = bytes(20)
    blob.move_to(client.context.node.id if is_here else bytes.fromhex(node.node_id))
    ref._entry.keeps += (client.objects.announce(blob.id, blob.sizes, blob.node),)
    client.reactor.call_soon(client.control.send, Origin(blob.id, ref.binary(), "", False))
    client.objects.confirm()
    with pytest.raises(ObjectReconstructionFailedError, match="no longer has it"):
        get(ref)


def test_waits_that_time_out_leave_nothing_behind(cluster):
    (node,) = start(cluster, SPOT)
    finish(ref := make.options(**SPOT).remote(3))
    node.kill()

    async def give_up():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.ensure_future(ref), 0.05)

    for _ in range(2):
        with pytest.raises(GetTimeoutError):
            ray.get(ref, timeout=0)
        asyncio.run(give_up())
    client = current.client
    (recovery,) = client.reader.recoveries._under_way.values()
    wait_until(lambda: not recovery.waiters, "no waiter is left")
    cluster.add_node(**SPOT)
    assert get(ref)[0] == 3


class Maker:
    def make(self):
        return large(7)

    def read(self, refs):
        return int(ray.get(refs[0])[0])


class AsyncMaker(Maker):
    async def read_async(self, refs):
        return int((await refs[0])[0])


def actor_with_lost_result(cls, **options):
    actor = ray.remote(cls).options(max_task_retries=1, **options).remote()
    lose_object(ref := actor.make.remote())
    return actor, ref


def test_an_actor_that_blocks_the_rebuild_of_its_own_result_is_told(cluster):
    start(cluster, {})
    plain, async_, narrow = cases = [
        actor_with_lost_result(Maker),
        actor_with_lost_result(AsyncMaker),
        actor_with_lost_result(AsyncMaker, max_concurrency=1),
    ]
    calls = [actor.read.remote([ref]) for actor, ref in (plain, async_)]
    calls.append(narrow[0].read_async.remote([narrow[1]]))
    for call, (actor, ref) in zip(calls, cases, strict=True):
        with pytest.raises(ObjectReconstructionFailedError, match="cannot while it waits here"):
            get(call)
        assert get(ref)[0] == get(actor.read.remote([ref])) == 7


def test_it_is_told_too_if_its_own_result_is_only_an_ancestor(cluster):
    start(cluster, {})
    actor = ray.remote(max_task_retries=1)(Maker).remote()
    finish(ref := add.remote(actor.make.remote()))
    wait_until(lambda: stored_objects(cluster) == 1, "the ancestor is freed")
    lose_object(ref)
    with pytest.raises(ObjectReconstructionFailedError, match="cannot while it waits here"):
        get(actor.read.remote([ref]))
    assert get(ref)[0] == 8


class Roundabout(Maker):
    def __init__(self):
        recoveries._PATIENCE = 0.5

    def by_task(self, refs):
        return ray.get(add.remote(add.remote(refs[0])))

    def by_future(self, refs):
        return refs[0].future().result()

    def by_thread(self, refs):
        with ThreadPoolExecutor() as threads:
            return threads.submit(ray.get, refs[0]).result()


def test_it_is_told_too_if_it_waits_in_a_roundabout_way(cluster):
    start(cluster, {})
    cases = {way: actor_with_lost_result(Roundabout) for way in ("task", "future", "thread")}
    calls = [getattr(actor, f"by_{way}").remote([ref]) for way, (actor, ref) in cases.items()]
    for call, (_, ref) in zip(calls, cases.values(), strict=True):
        with pytest.raises(ObjectReconstructionFailedError, match="cannot while it waits here"):
            get(call)
        assert get(ref)[0] == 7


def test_a_future_in_an_actor_waits_for_a_slow_rebuild(cluster, gate):
    class Background(Roundabout):
        def make(self):
            if gate.arrive() > 1:
                gate.pass_through()
            return large(7)

        def begin(self, refs):
            self.future = refs[0].future()

        def end(self):
            return int(self.future.result()[0])

    start(cluster, {})
    actor, ref = actor_with_lost_result(Background)
    get(actor.begin.remote([ref]))
    wait_until(lambda: len(gate.arrivals()) > 1, "the rebuild runs")
    assert not ray.wait([end := actor.end.remote()], timeout=2)[0]
    gate.open()
    assert get(end) == 7


def test_its_wait_for_its_own_lost_result_ends_too(cluster):
    class Watcher(Maker):
        def count_ready(self, refs):
            return len(ray.wait(refs)[0])

    (node,) = start(cluster, {})
    actor = ray.remote(num_cpus=1, max_restarts=1, max_task_retries=1)(Watcher).remote()
    finish(ref := actor.make.remote())
    replace(cluster, node)
    assert get(actor.count_ready.remote([ref])) == 1
    assert get(ref)[0] == 7


def test_an_actor_with_room_waits_for_a_slow_rebuild(cluster, new_gate):
    class Slow(Maker):
        def make(self, gate):
            if gate.arrive() > 1:
                gate.pass_through()
            return large(7)

    start(cluster, {})
    slow, gate = ray.remote(max_task_retries=1)(Slow), new_gate()
    roomy, bystander = slow.options(max_concurrency=3).remote(), slow.remote()
    lose_object(ref := roomy.make.remote(gate))
    calls = [actor.read.remote([ref]) for actor in (roomy, bystander)]
    assert not ray.wait(calls, timeout=1.2)[0]
    gate.open()
    assert get(calls) == [7, 7]
