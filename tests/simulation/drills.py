"""Moves of a driver that cause one fault on purpose, and know what must follow.

In a random program, a fault excuses every error that a fault could cause, so a retry that is
spent for nothing passes unnoticed. A drill excuses none, unless something else has gone wrong too.
"""

from contextlib import contextmanager
from functools import wraps

import localray as ray
from localray import exceptions as ex
from localray.util import placement_group, placement_group_table
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.simulation import seams
from tests.simulation.checks import LOSSES
from tests.simulation.programs import SHARE

_AMPLE = 10  # Seconds, for what should happen at once.
_CRUMB = 0.01  # Of a CPU.


def drill(move):
    @wraps(move)
    def run(program):
        program.own_upsets = 0
        try:
            if not program.depth:
                move(program)
        except ex.RayError as error:
            assert program.checks.upsets > program.own_upsets, f"{move.__name__} has met {error!r}"
            if not isinstance(error, ex.GetTimeoutError):
                raise

    return run


def grow(data=b""):
    return data + bytes(seams.INLINE_LIMIT)


def nap(seconds):
    seams.kernel.process.sleep(seconds)


class Clerk:
    def __init__(self, data=b"", crashes=0):
        self._size = len(data)
        process = seams.kernel.process
        if process.client.context.restarts < crashes:
            process.sleep(seams.kernel.random.choice([0, 0.01]))
            process.give_up()

    def size(self):
        return self._size

    def reserve(self):
        return placement_group([{"CPU": _CRUMB}])


# Not as decorators: a class that is pickled by value draws random bytes, but only the first time.
_GROW, _NAP, _CLERK = ray.remote(grow), ray.remote(nap), ray.remote(num_cpus=0)(Clerk)


@contextmanager
def _killing(actor):
    """A traceback may keep its handle, and others wait for what it has booked."""
    try:
        yield actor
    finally:
        ray.kill(actor)


def _other_node(program):
    home = program.process.client.context.node.id
    others = [node for node in program.world.nodes if node.alive and node.id != home]
    return program.random.choice(others) if others else None


def _upset(program):
    program.own_upsets += 1
    program.checks.excuse(LOSSES)


def _kill(program, node):
    _upset(program)
    program.world.kill(node)


@drill
def crash_constructor(program):
    """A call with no retries waits for the actor's first life."""
    clerk = _CLERK.options(max_restarts=2).remote(crashes=program.random.randint(1, 2))
    if program.chance(0.5):
        program.nap()
    assert ray.get(clerk.size.remote()) == 0


@drill
def lose_constructor_argument(program):
    """Its rebuild needs the resource that the restarting actor takes."""
    if node := _other_node(program):
        card = {"resources": {node.card: 1}}
        data = _GROW.options(max_retries=-1, **card).remote()
        cls = _CLERK.options(max_restarts=-1, max_task_retries=-1, **card)
        with _killing(cls.remote(data)) as clerk:
            if program.chance(0.5):
                del data
            ray.get(clerk.size.remote())
            _kill(program, node)
            assert ray.get(clerk.size.remote()) == seams.INLINE_LIMIT


@drill
def lose_siblings(program):
    """One loss takes results that share a freed parent, and they are read one by one."""
    if node := _other_node(program):
        task = _GROW.options(resources={node.card: 1}, max_retries=program.retries(3))
        parent = task.remote()
        children = [task.remote(parent) for _ in range(5)]
        del parent
        ray.wait(children, num_returns=len(children), fetch_local=False)
        _kill(program, node)
        for child in children:
            assert len(ray.get(child)) == 2 * seams.INLINE_LIMIT


@drill
def press_memory_for_seconds(program):
    """Its cause lies elsewhere, so a kill does not help. That costs a task only one attempt."""
    node = program.random.choice([node for node in program.world.nodes if node.alive] or [None])
    if node and node.storage:
        ref = _NAP.options(resources={node.card: 1}, max_retries=program.retries(1)).remote(1)
        _upset(program)
        for period in range(1, 12):
            node.reactor.call_later(period / 4, node.report_memory_pressure)
        ray.wait([ref])
        if program.world.faults.has_delayed:
            program.checks.excuse(LOSSES)  # Control takes a gap in the reports for their end.
        ray.get(ref)


@drill
def restart_group_creator(program):
    """The group of a detached actor's last life is removed."""
    cls = _CLERK.options(lifetime="detached", max_restarts=1, max_task_retries=1)
    with _killing(cls.remote()) as clerk:
        group = ray.get(clerk.reserve.remote())
        ray.kill(clerk, no_restart=False)
        ray.get(clerk.reserve.remote())
        program.process.sleep(0.5)
        state = placement_group_table(group).get("state", "REMOVED")
        assert state == "REMOVED", f"the group of an actor's last life is {state}"


@drill
def crowd_gpu_bundle(program):
    """An actor that needs no GPU leaves the bundle that has one to the actor that comes later."""
    if program.reserve(2):
        bundles = program.random.sample([{"CPU": SHARE, "GPU": SHARE}, {"CPU": SHARE}], 2)
        program.groups.append(group := placement_group(bundles))
        place = {"num_cpus": SHARE, "scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
        with _killing(_CLERK.options(**place).remote()) as loader:
            ray.get(loader.size.remote(), timeout=_AMPLE)
            with _killing(_CLERK.options(num_gpus=SHARE, **place).remote()) as learner:
                ray.get(learner.size.remote(), timeout=_AMPLE)


MOVES = {
    crash_constructor: 3,
    lose_constructor_argument: 3,
    lose_siblings: 3,
    press_memory_for_seconds: 2,
    restart_group_creator: 3,
    crowd_gpu_bundle: 3,
}
