"""What random seeds have found or seldom meet, as scripts: a seed's course shifts with the code."""

import asyncio
from contextlib import closing
from pickle import PickleBuffer

import pytest

import localray as ray
from localray.actor import ActorClass
from localray.client.objects.daemon import DaemonClient
from localray.client.objects.local_store import LocalStore
from localray.client.routes.actors import ActorRoute
from localray.client.routes.leases import WorkerConnection
from localray.client.waiting.lending import CpuLender
from localray.control.actors import Actors
from localray.control.blobs import Blobs
from localray.control.routing import Session
from localray.exceptions import ActorDiedError, ObjectReconstructionFailedError, WorkerCrashedError
from localray.node.storage import Storage
from localray.protocol.addresses import node_socket
from localray.protocol.messages import Recover
from localray.protocol.values import Failure
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from localray.worker.actor import ActorServer
from localray.worker.async_calls import AsyncCalls
from tests.simulation import seams, world
from tests.simulation.checks import Planned, watched
from tests.simulation.kernel import Socket
from tests.simulation.parties import Worker
from tests.simulation.planting import Bug


def sleep(seconds):
    seams.kernel.process.sleep(seconds)


def own_node():
    home = seams.kernel.process.client.context.node.id
    return next(node for node in seams.kernel.process.world.nodes if node.id == home)


def other_node():
    return next(node for node in seams.kernel.process.world.nodes if node is not own_node())


def on(node):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.id.hex(), soft=True)}


def grow(data=b"", seconds=0):
    sleep(seconds)
    return data + bytes(seams.INLINE_LIMIT)


class SlowToLoad:
    def __reduce__(self):
        return sleep, (1,)


class Grower:
    @watched
    def __init__(self, pause=None, refs=()):
        assert all(ray.get(ref) == grow() for ref in refs)

    def grow(self, *args):
        return grow(*args)

    def wrap(self, seconds):
        sleep(seconds)
        return [ray.put("inside")]


def start_grower(node, *args):
    return ray.remote(max_restarts=-1, max_task_retries=-1, **on(node))(Grower).remote(*args)


def an_actor_rebuilds_a_chain_of_its_own_results():
    actor = start_grower(node := other_node())
    last = actor.grow.remote(actor.grow.remote())
    ray.wait([last], fetch_local=False)
    node.exit()

    assert len(ray.get(last)) == 2 * seams.INLINE_LIMIT


def a_retried_call_does_not_block_the_actor_that_must_rebuild_its_input():
    actor = start_grower(node := other_node())
    ray.wait([first := actor.grow.remote()], fetch_local=False)
    last = actor.grow.remote(first, 2)
    sleep(1)
    node.exit()

    assert len(ray.get(last)) == 2 * seams.INLINE_LIMIT


def a_task_that_outlives_its_store_is_retried():
    node = other_node()
    ref = ray.remote(**on(node))(grow).remote(b"", 2)
    sleep(1)
    seams.kernel.listeners[node_socket(seams.directory_of(node.id))].close()
    sleep(3)  # Control is the last to hear that the daemon has died.
    node.exit()

    assert len(ray.get(ref)) == seams.INLINE_LIMIT


def a_restarting_actor_that_is_dropped_keeps_its_arguments():
    actor = start_grower(other_node(), SlowToLoad(), [ray.put(grow())])
    ray.get(actor.__ray_ready__.remote())
    ray.kill(actor, no_restart=False)
    sleep(0.5)
    del actor
    sleep(2)


def a_blob_that_control_hears_of_after_its_nodes_death_is_lost():
    client = seams.kernel.process.client
    own_node().exit()
    sleep(1)
    entry = client.objects.announce(b"blob", (1,), client.context.node.id)

    assert isinstance(client.control.ask(Recover(entry.id)).replacement, Failure)


@watched
def fail_unheard(tag, node):
    process = seams.kernel.process
    process.world.checks.on_run(tag)
    for sock in process.descriptors if process.node.id == node else ():
        if isinstance(sock, Socket) and sock.peer and sock.peer.process in process.world.drivers:
            sock.hold_up(100)
    raise Planned


def replies_die_with_their_host(retries):
    checks, node = seams.kernel.process.world.checks, other_node()
    checks.excuse((WorkerCrashedError,))
    task = ray.remote(max_retries=retries, retry_exceptions=True, **on(node))(fail_unheard)
    for place in (None, node.id):  # First it proves short, so that calls are sent ahead.
        refs = [task.remote(checks.new_tag(retries), place) for _ in range(30)]
        sleep(2)
    node.exit()

    assert len(ray.wait(refs, num_returns=len(refs))[0]) == len(refs)


def a_task_whose_reply_is_lost_has_had_its_attempt():
    replies_die_with_their_host(retries=0)


def so_have_those_that_were_sent_ahead():
    replies_die_with_their_host(retries=1)


def an_actor_that_is_being_killed_leaves_no_escrow():
    actor = start_grower(node := other_node())
    ray.get(actor.__ray_ready__.remote())
    ref = actor.wrap.remote(0.9)  # Longer than the kill can be delayed.
    sleep(0.1)
    node.frozen_until = seams.kernel.time + 1.3  # The actor outlives the news of its death.
    ray.kill(actor)

    with pytest.raises(ActorDiedError):
        ray.get(ref)


def an_actor_call_that_is_cancelled_as_it_ends_leaves_no_escrow():
    actor = start_grower(other_node())
    ray.get(actor.__ray_ready__.remote())
    for sock in seams.kernel.process.descriptors:
        if isinstance(sock, Socket) and type(sock.peer.process) is Worker:
            sock.peer.hold_up(10)
    ref = actor.wrap.remote(0)
    sleep(1)
    ray.cancel(ref)

    assert ray.wait([ref], timeout=5)[0]


def a_blob_whose_writer_dies_before_announcing_it_is_freed():
    ref = ray.put(grow())
    sleep(0.002)  # On one node, an announcement waits a little longer than this.
    seams.kernel.process.exit()
    del ref


def an_array_stays_intact_when_its_frozen_node_is_given_up():
    ref = ray.put(PickleBuffer(data := b"x" * seams.INLINE_LIMIT))
    view = ray.get(ref)
    del ref
    sleep(1)
    own_node().frozen_until = seams.kernel.time + 8
    sleep(9)

    assert bytes(view) == data


def a_task_whose_daemon_ends_just_before_it_writes_is_retried():
    node = other_node()

    def hang_up():
        for sock in list(node.descriptors):
            if isinstance(sock, Socket) and type(sock.peer.process) is Worker:
                sock.close()

    def allocate_and_end(*args):
        del node.storage.allocate
        node.storage.allocate(*args)
        seams.kernel.after(0, node, hang_up)
        seams.kernel.after(1, node, node.exit)

    node.storage.allocate = allocate_and_end

    assert len(ray.get(ray.remote(max_retries=-1, **on(node))(grow).remote())) == seams.INLINE_LIMIT


class Listener:
    async def hear(self, data):
        return len(data)


def an_event_loop_does_not_wait_for_news_of_lost_arguments():
    actor = ray.remote(**on(other_node()))(Listener).remote()
    ray.get(actor.hear.remote(b""))
    ref = actor.hear.remote(grow())
    own_node().exit()

    with pytest.raises(ObjectReconstructionFailedError, match="All copies of it are lost"):
        ray.get(ref)


def await_a_child():
    with closing(asyncio.new_event_loop()) as loop:
        ref = ray.remote(sleep).remote(0.1)
        ray.put([ref])  # So that control has a record of it.
        loop.run_until_complete(asyncio.ensure_future(ref, loop=loop))


def an_idle_worker_does_not_hold_what_its_last_task_awaited():
    ray.get(ray.remote(await_a_child).remote())


def grow_and_die():
    for _ in range(3):  # Until it has a slab.
        yield grow(b"", 0.5)
    yield grow()
    seams.kernel.after(0, None, seams.kernel.process.exit)
    sleep(1)


def a_result_survives_a_writer_whose_last_note_is_unread():
    refs = list(ray.remote(max_retries=0)(grow_and_die).remote())

    assert ray.get(refs[3]) == grow()


class Fetcher:
    def __init__(self):
        self._order = []

    def fail(self):
        raise Planned

    def note(self, number, *inputs):
        self._order.append(number)
        return self._order


def a_threaded_actor_serves_a_retry_that_overtakes_its_reply():
    seams.kernel.late_after_sending = 0.5
    actor = ray.remote(max_concurrency=4, max_task_retries=10)(Fetcher).remote()

    with pytest.raises(Planned):
        ray.get(actor.fail.options(retry_exceptions=True).remote())
    assert ray.get(actor.note.remote(1)) == [1]


def a_concurrency_group_keeps_its_order_behind_an_input():
    actor = ray.remote(concurrency_groups={"side": 1})(Fetcher).remote()
    note = actor.note.options(concurrency_group="side")
    refs = [note.remote(1, ray.remote(sleep).remote(1)), note.remote(2)]

    assert ray.get(refs[1]) == [1, 2], "a call was overtaken"


# Each script, and the bug that it was written for.
FOUND = {
    an_actor_rebuilds_a_chain_of_its_own_results: Bug(
        ActorRoute.admit,
        " and not task.recipe",
        "",
        "hangs",
        also=Bug(ActorRoute.enqueue, "if task.recipe:", "if False:", ""),
    ),
    a_retried_call_does_not_block_the_actor_that_must_rebuild_its_input: Bug(
        ActorRoute._send_ready, "self._tasks.has_lost_input(task)", "False", "hangs"
    ),
    a_task_that_outlives_its_store_is_retried: Bug(
        DaemonClient.on_node_gone, "self._control.on_lost()", "pass", "LocalRayletDiedError"
    ),
    a_restarting_actor_that_is_dropped_keeps_its_arguments: Bug(
        Actors._on_unreachable, "State.RESTARTING and actor.worker", "None", "ObjectLostError"
    ),
    a_blob_that_control_hears_of_after_its_nodes_death_is_lost: Bug(
        Blobs.add, "if node.alive:", "if True:", "hangs"
    ),
    a_task_whose_reply_is_lost_has_had_its_attempt: Bug(
        WorkerConnection._is_blameless,
        "lease.id in verdict.lapsed",
        "lease.id != verdict.lease",
        "has run 2 times",
    ),
    so_have_those_that_were_sent_ahead: Bug(
        WorkerConnection.on_verdict, "if is_all_heard:", "if True:", "has run 3 times"
    ),
    an_actor_that_is_being_killed_leaves_no_escrow: Bug(
        Session._about_objects, "control.workers.all[client.id].kill_reason", "False", "an escrow"
    ),
    an_actor_call_that_is_cancelled_as_it_ends_leaves_no_escrow: Bug(
        ActorRoute._on_interrupted, "on_attempt_lost(task, self._worker,", "fail(task,", "an escrow"
    ),
    a_blob_whose_writer_dies_before_announcing_it_is_freed: Bug(
        Storage.seal, 'self._auditor.add(id, announcer, b"")', "pass", "leaks"
    ),
    an_array_stays_intact_when_its_frozen_node_is_given_up: Bug(
        DaemonClient._on_membership, "give_up_on_answers()", "close()", "assert b"
    ),
    a_task_whose_daemon_ends_just_before_it_writes_is_retried: Bug(
        LocalStore._fill,
        "self._daemon.on_node_gone()",
        "Failure('LocalRayletDiedError', '')",
        "LocalRayletDiedError",
    ),
    a_result_survives_a_writer_whose_last_note_is_unread: Bug(
        Storage._disconnect, "self._notes.catch_up()", "pass", "ObjectReconstructionFailedError"
    ),
    an_event_loop_does_not_wait_for_news_of_lost_arguments: Bug(
        AsyncCalls._fetch_arguments, "blocks[own.id] is None", "False", "loop is blocked"
    ),
    an_idle_worker_does_not_hold_what_its_last_task_awaited: Bug(
        CpuLender.lend,
        "id(waiter)",
        "waiter",
        "leaks",
        also=Bug(CpuLender.take_back, "id(waiter)", "waiter", ""),
    ),
    a_threaded_actor_serves_a_retry_that_overtakes_its_reply: Bug(
        ActorServer._run_on_thread,
        "del self._executor.running[call.id]",
        "channel.reply((done,)); del self._executor.running[call.id]; return",
        "KeyError",
    ),
    a_concurrency_group_keeps_its_order_behind_an_input: Bug(
        ActorClass._resolve_options, "threads == 1 or is_asked", "is_asked", "overtaken"
    ),
}


def run_seeds(script):
    node_count = 1 if script is a_blob_whose_writer_dies_before_announcing_it_is_freed else 2
    for seed in range(16):
        world.run(seed, script=script, node_count=node_count)


@pytest.mark.parametrize("script", FOUND)
def test_it_stays_fixed(script):
    run_seeds(script)


@pytest.mark.parametrize("script", FOUND)
def test_it_fails_without_its_fix(monkeypatch, script):
    FOUND[script].plant(monkeypatch)

    with pytest.raises(Exception) as caught:
        run_seeds(script)

    assert FOUND[script].symptom in repr(caught.value)
