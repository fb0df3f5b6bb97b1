"""One seed: a cluster, its programs and its faults, from start to end."""

import gc
import re

from localray.calls import group_waits
from localray.client import current
from localray.core.config import Config
from localray.protocol import wire
from localray.protocol.peer import ignore
from tests.simulation import actors, drills, faults, programs, seams, switching
from tests.simulation.checks import Checks
from tests.simulation.kernel import Kernel
from tests.simulation.parties import HEAD, Driver, Head, Node

_OTHER_HOSTS = [[], [HEAD], ["far"], ["far"], [HEAD, "far"], ["far", "farther"]]  # Of the nodes.
_MOST_STEPS = 100_000


class World:
    def __init__(self, seed, trace, script, node_count, moves):
        self.kernel = seams.kernel = Kernel(seed)
        self.random = random = self.kernel.random
        self.config = Config(
            health_check_initial_delay_ms=0,
            health_check_period_ms=1000,
            health_check_failure_threshold=2,
            health_check_timeout_ms=1000,
            idle_worker_killing_time_threshold_ms=random.choice([0, 1000]),
            prestart_worker_first_driver=random.random() < 0.3,
        )
        self.hosts = [HEAD, *random.choice(_OTHER_HOSTS)]
        # Each seed leaves out some moves, so that the others meet more often.
        self.moves = {move: n for move, n in programs.MOVES.items() if random.random() < 0.7}
        self.moves.setdefault(programs.Program.submit, 1)
        self.large_share = random.choice([0, 0.3, 0.8])
        self.store_pages = [1, 2, 8, 32, 32, 64]
        if random.random() < 0.5:  # This seed is about the store.
            self.moves |= programs.STORE_MOVES
            self.large_share, self.store_pages = 0.9, [8, 12, 12, 24, 64]
        self.has_concurrency = random.random() < 0.3
        self.actor_kinds = actors.CONCURRENT if self.has_concurrency else actors.PLAIN
        if self.has_concurrency:
            self.moves |= programs.CONCURRENT_MOVES
        if random.random() < 0.2:
            self.moves |= drills.MOVES
        self.flaky_share = random.choice([0, 0.3, 1])
        self.moves = dict.fromkeys(moves, 1) or self.moves
        self.always_retries = random.random() < 0.3
        self.shares = random.choice([0, 4])
        self.shapes = [(1, 0), (1, 0), (0.5, 0.6), (1, 0) if self.shares else (2, 0)]
        self.switch_share = random.choice([0.02, 0.1]) if random.random() < 0.08 else 0
        self.steps = 0
        self.patience = 60  # Simulated seconds, after which a wait is a hang.
        self._next_collection = None
        self._program = script or programs.drive
        self._driver_count = 1 if script else random.choice([1, 1, 1, 2])
        if script:
            self.hosts = [HEAD, random.choice([HEAD, "far"])][:node_count]
        self._trace = trace
        self.kernel.on_write = trace and self._trace_write
        self.head = Head(self)
        self.checks = Checks(self)
        self.faults = faults.Faults(self, are_wanted=not script)
        self.nodes = [Node(self, host, f"card{n}") for n, host in enumerate(self.hosts)]
        self.drivers = []

    def run(self):
        try:
            self._start()
            with switching.at_calls(self.kernel, self.switch_share):
                for driver in self.drivers:
                    self._run_while("hangs", driver.if_unfinished)
            self.faults.stop()
            self._next_collection = self.kernel.time + 1
            if self.head.alive:
                self._run_while("leaks", self._leftovers, every=0.1)
            for driver in self.drivers:
                driver.exit()
            self._run_while("outlives its job", self._survivors, every=0.1)
        finally:
            self.kernel.close()

    def replace_soon(self, node):
        """Another takes its place, so that no task waits for ever."""
        if self.head.alive and not node.is_replaced:
            node.is_replaced = True
            self.kernel.after(self.random.random(), None, self._replace, node)

    def _replace(self, node):
        self.nodes.append(Node(self, node.host, node.card))

    def _start(self):
        living = self.head.control.living
        self._run_while("never joins", lambda: (n.name for n in self.nodes if n.id not in living))
        for _ in range(self._driver_count):
            self.drivers.append(Driver(self, self.random.choice(self.hosts), self._program))
        self._run_while("never joins", lambda: (d.name for d in self.drivers if not d.client))
        self.faults.plan()

    def _run_while(self, complaint, find, every=0):
        """Step for as long as `find` yields anything."""
        kernel, check = self.kernel, self.checks.after_step
        start = kernel.time
        while any(find()):
            assert kernel.time < start + self.patience, f"{', '.join(find())}: {complaint}"
            until = kernel.time + every
            while kernel.time <= until:
                check(kernel.step())
                self.steps += 1
                assert self.steps < _MOST_STEPS, "the cluster spins"
                if self.steps == self.faults.next_step:
                    self.faults.strike()

    def _leftovers(self):
        if self.kernel.time > self._next_collection:  # A traceback may hold refs in a cycle.
            self._next_collection = self.kernel.time + 2
            gc.collect()
            for process in self.kernel.processes:
                process.reactor.poll_for_finalizers()
        self._end_detached_actors()
        return self.checks.leftovers()

    def _survivors(self):
        self._end_detached_actors()
        return self.checks.survivors()

    def _end_detached_actors(self):
        """Their driver may have died or lost the head before it could."""
        actors = self.head.control.actors
        for actor in actors.known():
            if actor.spec.detached and actor.is_living():
                self.head.reactor.call_soon(actors.kill, actor.spec.id, True, ignore)

    def kill(self, victim):
        self.note(f"{victim.name} is killed")
        victim.exit()

    # The trace

    def _trace_write(self, sock, data):
        if data != wire.OPENING:
            for message in wire.Parser().feed(wire.OPENING + data):
                self.note(f"{sock.process.name} > {sock.peer.process.name}: {_brief(message)}")

    def note(self, text):
        if self._trace:
            self._trace(f"{self.steps:5} {self.kernel.time - 1000:9.4f}  {text}")


def _brief(value):
    if isinstance(value, bytes):
        return (value[:1] + value[-2:]).hex() if len(value) in (16, 18, 20, 24, 28) else "..."
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value))}]"
    if hasattr(value, "__struct_fields__"):
        fields = (getattr(value, name) for name in value.__struct_fields__)
        shown = (field for field in fields if not isinstance(field, Config | dict))
        return f"{type(value).__name__}({', '.join(map(_brief, shown))})"
    return re.sub(r"\s+", " ", f"{value:.4g}" if isinstance(value, float) else str(value))[:70]


def run(seed, trace=None, script=None, node_count=2, moves=()):
    """Raises what went wrong. Call it inside `seams.installed()`.

    A script is a driver's program. It gets one node or two, and no faults but its own.
    If `moves` are given, random programs make no others.
    """
    seams.kernel = current.client = None
    group_waits._by_client.clear()  # A seed that runs again gives its clients the same ids.
    gc.collect()
    gc.freeze()  # Or whatever outlives its seed would slow down every later collection.
    world = World(seed, trace, script, node_count, moves)
    world.run()
    return world.steps
