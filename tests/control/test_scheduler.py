"""Control, driven by fake peers through random leases, actors, groups and deaths."""

import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from localray.control import pending_groups, scheduler
from localray.control.control import Control
from localray.control.routing import Session
from localray.core.config import Config
from localray.core.resources import to_fixed
from localray.protocol import messages as m
from localray.protocol.specs import (
    ActorSpec,
    Endpoint,
    GroupSpec,
    JobSpec,
    Needs,
    NodeInfo,
    Placement,
)

SHAPES = [{"CPU": 1}, {"CPU": 2}, {"CPU": 4}, {"CPU": 0.5, "GPU": 0.6}, {"GPU": 1}, {"GPU": 2}]

shapes, choices = st.sampled_from(SHAPES).map(to_fixed), st.integers(0, 7)
places = st.sampled_from(["anywhere", "spread", "group", "hard", "soft", "wish", "overdraft"])


class FakePeer:
    """A connection to control, seen from both ends."""

    is_remote = False

    def __init__(self, control, hello):
        self.closed = False
        self.inbox = []
        self._session = Session(control, self)
        self.say(hello)

    def say(self, message):
        if not self.closed:
            self._session.handle(message)

    def send(self, message):
        self.inbox.append(message)

    def reply(self, request, body):
        pass

    def close(self):
        if not self.closed:
            self.closed = True
            self._session.end()

    hang_up = close


def pick(items, choice):
    """A list of one of them, or an empty list."""
    items = list(items)
    return [items[choice % len(items)]] if items else []


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.time = 1.0
        config = Config(health_check_timeout_ms=1e9)
        self.control = Control(
            config, lambda: self.time, ("address", Endpoint(b"", "", "", 1, b""))
        )
        self.workers = self.control.workers.all
        self.ids = (b"%016d" % number for number in itertools.count())
        self.task_queues, self.groups, self.actors = {}, [], []

    def needs(self, shape, place, choice):
        placement = Placement(spread=place == "spread")
        if place == "group" and self.groups:
            placement = Placement(group=pick(self.groups, choice)[0])
        elif place == "overdraft":
            placement = Placement(overdraws="always" if choice else "on_restart")
        elif place in ("hard", "soft", "wish"):
            placement = Placement(node=pick(self.control.nodes.all, choice)[0], insistence=place)
        return Needs(shape, "{}", placement)

    def say(self, who, message):
        for client in pick(self.control.clients.values(), who):
            client.peer.say(message)

    @initialize()
    def begin(self):
        self.add_node(2)
        self.add_driver()

    @rule(gpus=st.integers(0, 2))
    def add_node(self, gpus):
        amounts, devices = to_fixed({"CPU": 3, "GPU": gpus}), list(map(str, range(gpus)))
        info = NodeInfo(next(self.ids), "ip", 1, "host", 1, b"/node", amounts, devices, False, {})
        FakePeer(self.control, m.JoinAsNode(info))

    @rule()
    def add_driver(self):
        job = JobSpec("namespace", "{}", b"/", [], 1, "")
        FakePeer(self.control, m.JoinAsDriver(next(self.ids), job, False))

    @rule(who=choices, shape=shapes, place=places, choice=choices, count=st.integers(1, 3))
    def want_leases(self, who, shape, place, choice, count):
        needs = self.needs(shape, place, choice)
        task_queue = self.task_queues.setdefault(needs, len(self.task_queues))
        self.say(who, m.WantLeases(task_queue, count, needs, 0, "task", True))

    @rule(who=choices, task_queue=choices)
    def withdraw(self, who, task_queue):
        self.say(who, m.Withdraw(task_queue))

    @rule(who=choices, shape=shapes, place=places, choice=choices, restarts=st.integers(-1, 1))
    def create_actor(self, who, shape, place, choice, restarts):
        id, needs = next(self.ids), self.needs(shape, place, choice)
        spec = ActorSpec(
            id, "A", "m", b"", b"", [], b"", needs, 0, "", "", False, restarts, False, {}
        )
        self.actors.append(id)
        self.say(who, m.CreateActor(spec))

    @rule(giver=choices, taker=choices, choice=choices)
    def hand_over_an_actor(self, giver, taker, choice):
        for id in pick(self.actors, choice):
            self.say(taker, m.Hold(id))
            self.say(giver, m.Release(id))

    @rule(choice=choices, no_restart=st.booleans())
    def kill_actor(self, choice, no_restart):
        for id in pick(self.actors, choice):
            self.say(0, m.KillActor(id, no_restart))

    @rule(
        who=choices,
        bundles=st.lists(shapes, min_size=1, max_size=3),
        strategy=st.sampled_from(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
    )
    def create_group(self, who, bundles, strategy):
        self.groups.append(id := next(self.ids))
        self.say(
            who, m.CreateGroup(GroupSpec(id, bundles, [()] * len(bundles), strategy, "", False))
        )

    @rule(choice=choices)
    def remove_group(self, choice):
        for id in pick(self.groups, choice):
            self.say(0, m.RemoveGroup(id))

    @rule()
    def workers_start(self):
        for worker in [worker for worker in self.workers.values() if not worker.client]:
            for for_orders in (False, True):
                FakePeer(self.control, m.JoinAsWorker(worker.id, for_orders))
            if worker.lease and worker.lease.demand.is_actor:
                worker.orders.say(m.Constructed(None))

    @rule(choice=choices, retiring=st.booleans())
    def end_lease(self, choice, retiring):
        busy = [w for w in self.workers.values() if w.lease and not w.lease.demand.is_actor]
        for worker in pick(busy, choice):
            worker.orders.say(m.LeaseEnded(worker.lease.id, retiring))

    @rule(choice=choices)
    def block_or_wake(self, choice):
        for worker in pick((w for w in self.workers.values() if w.lease), choice):
            worker.client.peer.say(m.Blocked(worker.lease.id, not worker.lease.blocked))

    @rule(choice=choices, clean=st.booleans())
    def worker_exits(self, choice, clean):
        for worker in pick(self.workers.values(), choice):
            worker.node.peer.say(m.WorkerExited(worker.id, "exited", clean))

    @rule(choice=choices)
    def node_dies(self, choice):
        for node in pick(self.control.living.values(), choice):
            node.peer.close()

    @rule(choice=choices)
    def driver_leaves(self, choice):
        for job in pick((job for job in self.control.jobs.values() if job.driver), choice):
            job.driver.close()

    @rule(choice=choices)
    def memory_runs_low(self, choice):
        for node in pick(self.control.living.values(), choice):
            node.peer.say(m.MemoryPressure(99, 100))

    @rule(seconds=st.sampled_from([0.25, 5, 100]))
    def time_passes(self, seconds):
        self.time += seconds
        self.control.tick()

    @invariant()
    def books_balance(self):
        self.control.schedule()
        self.control.check_invariants()
        assert all(worker.node.alive for worker in self.workers.values())

    @rule()
    def nothing_that_fits_is_left_waiting(self):
        """The scheduler looks only at what has changed, so compare it with a look at everything."""
        for _ in range(4):  # Reservations and waits for a better place expire.
            self.time_passes(1)
            self.control.schedule()
        for queue in self.control.scheduler.waiting():
            demand, placer = queue.first, self.control.scheduler.placer
            allowed = placer.allowed(queue.needs)
            assert allowed or not placer.refusal(demand), "it was not refused"
            for pool in allowed:
                assert not pool.ledger.fits(queue.resources), "it was not granted"
                if pool.ledger.would_fit_after_tasks(queue.resources):
                    assert all(lease.demand is demand for lease in pool.recallable), "no recall"
        for group in self.control.groups.pending():
            assert not self.control.groups._pending.plan(group, "nothing"), "it was not placed"

    @invariant()
    def groups_are_placed_as_their_state_and_strategy_say(self):
        for status in self.control.groups.statuses(b""):
            placed = [node for node in status.nodes if node]
            assert set(placed) <= self.control.living.keys()
            assert (len(placed) == len(status.nodes)) == (status.state == "CREATED")
            assert not placed or status.state in ("CREATED", "RESCHEDULING")
            if status.spec.strategy == "STRICT_SPREAD":
                assert len(set(placed)) == len(placed)
            if status.spec.strategy == "STRICT_PACK":
                assert len(set(placed)) <= 1

    def teardown(self):
        """Once every job and process has ended, all must have come back."""
        for job in self.control.jobs.values():
            if job.driver:
                job.driver.close()
        while self.workers:
            self.worker_exits(0, clean=False)
        self.time_passes(1)
        self.books_balance()
        assert not self.control.scheduler.waiting()
        assert not len(self.control.references)
        for node in self.control.living.values():
            assert node.resource_pool.ledger.available == node.resource_pool.ledger.total
            assert not any(node.resource_pool.ledger.lasting.values())


TestWorld = World.TestCase
TestWorld.settings = settings(
    max_examples=100, stateful_step_count=60, deadline=None, derandomize=True
)


@pytest.mark.parametrize("most_awake", [0, 1])
def test_the_same_holds_for_lanes_that_sleep(monkeypatch, most_awake):
    for module in (scheduler, pending_groups):
        monkeypatch.setattr(module, "MOST_AWAKE", most_awake)
    run_state_machine_as_test(World, settings=TestWorld.settings)


def test_memory_pressure_ends_one_worker_at_a_time_and_the_least_missed_first():
    world = World()
    world.begin()
    control = world.control
    (node,) = control.living.values()
    needs = Needs(to_fixed({"CPU": 0.5}), "{}")
    for task_queue, name in enumerate(["old retriable", "new retriable", "precious", "idle"]):
        world.time_passes(0.25)
        world.say(0, m.WantLeases(task_queue, 1, needs, 0, name, "retriable" in name))
        control.schedule()
        world.workers_start()
    names = {worker: worker.lease.demand.name for worker in world.workers.values()}
    world.end_lease(3, retiring=False)

    for expected in ("idle", "new retriable", "old retriable", "precious"):
        for _ in range(2):
            world.memory_runs_low(0)
        (victim,) = (worker for worker in world.workers.values() if worker.kill_reason)
        assert names[victim] == expected
        node.peer.say(m.WorkerExited(victim.id, "was killed"))
