"""Faults that are aimed at a program of their own, which has few retries or none.

The drivers' programs retry without limit, and so would not notice a retry that is spent for
nothing. No other fault strikes during a drill, so no error is excused.
"""

import os
import time
from collections import Counter

import localray as ray
from localray.exceptions import TaskCancelledError
from localray.util import placement_group, placement_group_table, remove_placement_group
from localray.util.queue import Queue
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.chaos.rig import HANG
from tests.chaos.workloads import expect, mix, mixture

_LARGE = 200_000  # Bytes. A result of this size is stored, and so can be lost.
_MANY = 12_000


def cancel_many(rig):
    """A call that is reported as cancelled while it waits its turn never runs."""
    gate, clerk = _new_path(rig), Clerk.remote()
    _get(clerk.add.remote())
    clerk.wait_for.remote(gate)
    refs = [clerk.add.remote() for _ in range(_MANY)]
    time.sleep(rig.rng.choice([0.1, 1]))  # For some of them to reach the actor, or all.
    for ref in refs:
        ray.cancel(ref)
    ray.wait(refs, num_returns=_MANY, timeout=HANG)
    gate.touch()
    outcomes = Counter(map(_outcome, refs))
    expect(_get(clerk.add.remote()), 2 + outcomes["ran"])


def crash_constructor(rig):
    """A call with no retries waits for the actor's first life."""
    clerk = Clerk.options(max_restarts=1).remote(crash_unless=_new_path(rig))
    expect(_get(clerk.add.remote()), 1)


def lose_constructor_argument(rig):
    """Its rebuild needs the resource that the restarting actor takes."""
    card = _replace_node(rig, rig.take_node(), f"card{rig.rng.getrandbits(32)}")
    weights = mix.options(resources=card).remote(1, _LARGE, 0)
    clerk = Clerk.options(resources=card, num_cpus=0, max_restarts=1, max_task_retries=1)
    clerk = clerk.remote(weights)
    expect(_get(clerk.add.remote()), 1)
    _replace_node(rig, rig.nodes.pop(), *card)
    expect(_get(clerk.add.remote()), 1)


def lose_siblings(rig):
    """One loss takes results that share a freed parent, and they are read one by one."""
    card = _replace_node(rig, rig.take_node(), f"card{rig.rng.getrandbits(32)}")
    task = mix.options(max_retries=3, resources=card)
    parent = task.remote(1, _LARGE, 0)
    children = {seed: task.remote(seed, _LARGE, 0, parent) for seed in range(1, 7)}
    del parent
    ray.wait(list(children.values()), num_returns=len(children), fetch_local=False, timeout=HANG)
    _replace_node(rig, rig.nodes.pop(), *card)
    for seed, child in children.items():
        expect(bytes(_get(child)), mixture(seed, _LARGE, mixture(1, _LARGE)))


def restart_group_creator(rig):
    """The group of a detached actor's last life is removed."""
    clerk = Clerk.options(lifetime="detached", max_restarts=1, max_task_retries=1).remote()
    group = _get(clerk.reserve.remote())
    ray.kill(clerk, no_restart=False)
    rig.wait_until(lambda: placement_group_table(group)["state"] == "REMOVED", "the group is gone")
    ray.kill(clerk)


def crowd_gpu_bundle(rig):
    """An actor that needs no GPU leaves the bundle that has one to the actor that comes later."""
    group = placement_group(rig.rng.sample([{"CPU": 0.5, "GPU": 1}, {"CPU": 0.5}], 2))
    place = PlacementGroupSchedulingStrategy(group)
    member, clerks = Clerk.options(num_cpus=0.5, scheduling_strategy=place), []
    for gpus in (0, 1):
        clerks.append(member.options(num_gpus=gpus).remote())
        expect(_get(clerks[-1].add.remote()), 1)
    remove_placement_group(group)


def kill_consumer(rig):
    """It dies while it waits for an item of a queue. The item goes to the next consumer."""
    queue, clerk = Queue(), Clerk.remote()
    _get([queue.actor.__ray_ready__.remote(), clerk.add.remote()])
    clerk.consume.remote(queue)
    time.sleep(rig.rng.uniform(0, 0.3))
    ray.kill(clerk)
    queue.put("item")
    expect(queue.get(timeout=HANG), "item")
    queue.shutdown()


WEIGHTS = {
    cancel_many: 0.3,
    crash_constructor: 0.5,
    lose_constructor_argument: 0.5,
    lose_siblings: 0.5,
    restart_group_creator: 0.5,
    crowd_gpu_bundle: 0.5,
    kill_consumer: 0.5,
}


@ray.remote
class Clerk:
    def __init__(self, weights=None, crash_unless=None):
        if crash_unless and not crash_unless.exists():
            crash_unless.touch()
            os._exit(1)
        self._count = 0

    def add(self):
        self._count += 1
        return self._count

    def wait_for(self, gate):
        while not gate.exists():
            time.sleep(0.01)

    def reserve(self):
        return ray.get(placement_group([{"CPU": 0.5}]).ready())

    def consume(self, queue):
        queue.get()


def _get(refs):
    return ray.get(refs, timeout=HANG)


def _outcome(ref):
    try:
        _get(ref)
    except TaskCancelledError:
        return "cancelled"
    return "ran"


def _new_path(rig):
    return rig.directory / f"flag-{rig.rng.getrandbits(32)}"


def _replace_node(rig, node, resource):
    """Kill it, and start the only node that has this resource. Returns a request for that."""
    rig.cluster.remove_node(node, allow_graceful=False)
    rig.add_node(resources={resource: 1})
    return {resource: 1}
