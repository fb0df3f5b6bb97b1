"""One seed: a cluster, its programs and its faults, from start to end."""

import gc
import re

from localray import exceptions as ex
from localray.client import current
from localray.core.config import Config
from localray.protocol import wire
from localray.protocol.messages import MemoryPressure, Written
from tests.simulation import actors, programs, seams
from tests.simulation.checks import LOSSES, Checks
from tests.simulation.kernel import Kernel
from tests.simulation.parties import HEAD, Driver, Head, Node, Worker

_PATIENCE = 60  # Simulated seconds, after which a wait is a hang.
_MOST_STEPS = 100_000
_FAULTY_STEPS = 300  # Each fault comes this soon after the last, or after the start.
_LONG_FREEZE = 8  # Seconds. Enough for a node to be given up for dead.
_PAST_AN_AUDIT = 2.5  # Seconds.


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
        self.hosts = [HEAD, *random.choice([[], [HEAD], ["far"], ["far"], [HEAD, "far"]])]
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
        self.moves = dict.fromkeys(moves, 1) or self.moves
        self.always_retries = random.random() < 0.3
        self.shares = random.choice([0, 4])
        self.shapes = [(1, 0), (1, 0), (0.5, 0.6), (1, 0) if self.shares else (2, 0)]
        self.steps = 0
        self._faults_left = random.choice([0, 0, 1, 1, 2, 3])
        self._next_fault = self._next_collection = None
        self._note_faults_left = 0 if script else random.choice([0, 1, 3])
        self._program = script or programs.drive
        self._driver_count = 1 if script else random.choice([1, 1, 1, 2])
        if script:
            self.hosts, self._faults_left = [HEAD, random.choice([HEAD, "far"])][:node_count], 0
        self._trace = trace
        self.kernel.on_write = trace and self._trace_write
        self.kernel.on_note = self._on_note
        self.head = Head(self)
        self.checks = Checks(self)
        self.nodes = [Node(self, host) for host in self.hosts]
        self.drivers = []

    def run(self):
        try:
            self._start()
            for driver in self.drivers:
                self._run_while("hangs", driver.if_unfinished)
            self._next_fault, self._next_collection = None, self.kernel.time + 1
            self._note_faults_left = 0
            if self.head.alive:
                self._run_while("leaks", self._leftovers, every=0.1)
            for driver in self.drivers:
                driver.exit()
            self._run_while("outlives its job", self.checks.survivors, every=0.1)
        finally:
            self.kernel.close()

    def on_node_ended(self, node):
        """Another takes its place, so that no task waits for ever."""
        if self.head.alive:
            self.kernel.after(self.random.random(), None, self._add_node, node.host)

    def _add_node(self, host):
        self.nodes.append(Node(self, host))

    def _start(self):
        living = self.head.control.living
        self._run_while("never joins", lambda: (n.name for n in self.nodes if n.id not in living))
        for _ in range(self._driver_count):
            self.drivers.append(Driver(self, self.random.choice(self.hosts), self._program))
        self._run_while("never joins", lambda: (d.name for d in self.drivers if not d.client))
        self._plan_fault()

    def _run_while(self, complaint, find, every=0):
        """Step for as long as `find` yields anything."""
        kernel, check = self.kernel, self.checks.after_step
        deadline = kernel.time + _PATIENCE
        while any(find()):
            assert kernel.time < deadline, f"{', '.join(find())}: {complaint}"
            until = kernel.time + every
            while kernel.time <= until:
                check(kernel.step())
                self.steps += 1
                assert self.steps < _MOST_STEPS, "the cluster spins"
                if self.steps == self._next_fault:
                    self._strike()
                    self._plan_fault()

    def _leftovers(self):
        if self.kernel.time > self._next_collection:  # A traceback may hold refs in a cycle.
            self._next_collection = self.kernel.time + 2
            gc.collect()
            for process in self.kernel.processes:
                process.reactor.poll_for_finalizers()
        return self.checks.leftovers()

    # Faults

    def _plan_fault(self):
        if self._faults_left:
            self._faults_left -= 1
            self._next_fault = self.steps + self.random.randint(1, _FAULTY_STEPS)

    def _strike(self):
        living = [process for process in self.kernel.processes if process.alive]
        odds = [{Head: 0.2, Driver: 0.7, Node: 2, Worker: 2}[type(each)] for each in living]
        if not living:
            return
        (victim,), draw = self.random.choices(living, odds), self.random.random()
        if draw < 0.15:
            self._freeze([victim], 0.7)
            return
        self.checks.excuse(LOSSES)
        if draw < 0.3:
            self._freeze([victim, *getattr(victim, "workers", {}).values()], _LONG_FREEZE)
        elif draw < 0.4 and type(victim) is Node and victim.storage:
            self._note(f"{victim.name} is short of memory")
            victim.reactor.call_soon(victim._control.send, MemoryPressure(99, 100))
        else:
            if victim is self.head:
                self.checks.excuse((ex.RaySystemError,))
            self._kill(victim)

    def _on_note(self, note):
        """Chance alone would seldom strike between a result's note and its reply."""
        if type(note) is not Written:
            return
        self.checks.on_written(note)
        if not (note.call and self._note_faults_left and self.random.random() < 0.2):
            return
        self._note_faults_left -= 1
        writer, draw = self.kernel.process, self.random.random()
        if draw < 0.3:
            writer.stall(_PAST_AN_AUDIT)
            return
        id = note.client if draw < 0.8 else note.announcer
        for victim in self.kernel.processes:
            if victim.client and victim.client.context.id == id:
                self.checks.excuse(LOSSES)
                self.kernel.after(
                    self.random.choice([0, self.kernel.lag()]), None, self._kill, victim
                )
        if self.random.random() < 0.5:  # Otherwise the reply gets out first.
            writer.stall(self.kernel.lag())

    def _kill(self, victim):
        self._note(f"{victim.name} is killed")
        victim.exit()

    def _freeze(self, processes, seconds):
        for process in processes:
            self._note(f"{process.name} is frozen for {seconds} s")
            process.frozen_until = self.kernel.time + seconds

    # The trace

    def _trace_write(self, sock, data):
        if data != wire.OPENING:
            for message in wire.Parser().feed(wire.OPENING + data):
                self._note(f"{sock.process.name} > {sock.peer.process.name}: {_brief(message)}")

    def _note(self, text):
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
    gc.collect()
    gc.freeze()  # Or whatever outlives its seed would slow down every later collection.
    world = World(seed, trace, script, node_count, moves)
    world.run()
    return world.steps
