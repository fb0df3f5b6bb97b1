"""What random seeds have found, cut down to scripts: a seed's course shifts as the code changes."""

import pytest

import localray as ray
from localray.exceptions import WorkerCrashedError
from localray.protocol.addresses import node_socket
from localray.protocol.messages import Recover
from localray.protocol.values import Failure
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.simulation import seams, world
from tests.simulation.checks import Planned, watched
from tests.simulation.kernel import Socket


def sleep(seconds):
    seams.kernel.process.sleep(seconds)


def other_node():
    home = seams.kernel.process.client.context.node.id
    return next(node for node in seams.kernel.process.world.nodes if node.id != home)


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
        assert all(ray.get(ref) == "argument" for ref in refs)

    def grow(self, *args):
        return grow(*args)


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
    actor = start_grower(other_node(), SlowToLoad(), [ray.put("argument")])
    ray.get(actor.__ray_ready__.remote())
    ray.kill(actor, no_restart=False)
    sleep(0.5)
    del actor
    sleep(2)


def a_blob_that_control_hears_of_after_its_nodes_death_is_lost():
    client, nodes = seams.kernel.process.client, seams.kernel.process.world.nodes
    next(node for node in nodes if node.id == client.context.node.id).exit()
    sleep(1)
    entry = client.objects.announce(b"blob", 1, client.context.node.id)

    assert isinstance(client.control.ask(Recover(entry.id)).replacement, Failure)


@watched
def fail_unheard(tag, host):
    process = seams.kernel.process
    process.world.checks.on_run(tag)
    for sock in process.descriptors if process.host == host else ():
        if isinstance(sock, Socket) and sock.peer and sock.peer.process in process.world.drivers:
            sock.hold_up(100)
    raise Planned


def replies_die_with_their_host(retries):
    checks, node = seams.kernel.process.world.checks, other_node()
    checks.excuse((WorkerCrashedError,))
    task = ray.remote(max_retries=retries, retry_exceptions=True, **on(node))(fail_unheard)
    for host in (None, node.host):  # First it proves short, so that calls are sent ahead.
        refs = [task.remote(checks.new_tag(retries), host) for _ in range(30)]
        sleep(2)
    node.exit()

    assert len(ray.wait(refs, num_returns=len(refs))[0]) == len(refs)


def a_task_whose_reply_is_lost_has_had_its_attempt():
    replies_die_with_their_host(retries=0)


def so_have_those_that_were_sent_ahead():
    replies_die_with_their_host(retries=1)


@pytest.mark.parametrize(
    "script",
    [
        an_actor_rebuilds_a_chain_of_its_own_results,
        a_retried_call_does_not_block_the_actor_that_must_rebuild_its_input,
        a_task_that_outlives_its_store_is_retried,
        a_restarting_actor_that_is_dropped_keeps_its_arguments,
        a_blob_that_control_hears_of_after_its_nodes_death_is_lost,
        a_task_whose_reply_is_lost_has_had_its_attempt,
        so_have_those_that_were_sent_ahead,
    ],
)
def test_it_stays_fixed(script):
    with seams.installed():
        for seed in range(8):
            world.run(seed, script=script)


@pytest.mark.parametrize("seed", [21115, 27338, 27591])
def test_an_actor_that_is_being_killed_leaves_no_escrow(seed):
    with seams.installed():
        world.run(seed)


@pytest.mark.parametrize("seed", [83736, 98856])
def test_an_actor_call_that_is_cancelled_as_it_ends_leaves_no_escrow(seed):
    with seams.installed():
        world.run(seed)
