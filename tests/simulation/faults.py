"""What strikes a cluster while its programs run, and which errors each fault excuses."""

import math

from localray import exceptions as ex
from localray.protocol.messages import DrainNodes, Written
from tests.simulation.checks import LOSSES
from tests.simulation.parties import Driver, Head, Node, Worker

_FAULTY_STEPS = 300  # Each fault comes this soon after the last, or after the start.
_SHORT_FREEZE, _SHORT_CUT = 0.7, 1.2  # Seconds. Even three in a row must lose nothing.
_LONG_FREEZE = 8  # Enough for a node to be given up for dead.
_LONG_CUTS = [10, 10, 30]  # TCP outlasts the shorter one.
_SHORTAGES = [0.01, 0.3, 2]
_DEADLINES = [0.01, 0.3, 2]
_PAST_AN_AUDIT = 2.5
_ODDS = {Head: 0.2, Driver: 0.7, Node: 2, Worker: 2}


class Faults:
    def __init__(self, world, *, are_wanted):
        self.next_step = None  # The step after which `strike` is due.
        self.has_delayed = False  # A fault that loses nothing has held up messages.
        self._world = world
        self._kernel, self._random, self._checks = world.kernel, world.random, world.checks
        self._left = self._random.choice([0, 0, 1, 1, 2, 3]) if are_wanted else 0
        self._left_for_notes = self._random.choice([0, 1, 3]) if are_wanted else 0
        self._kernel.on_note = self._on_note

    def plan(self):
        if self._left:
            self._left -= 1
            self.next_step = self._world.steps + self._random.randint(1, _FAULTY_STEPS)

    def stop(self):
        self.next_step, self._left_for_notes = None, 0

    def strike(self):
        if living := [process for process in self._kernel.processes if process.alive]:
            (fault,) = self._random.choices(list(WEIGHTS), WEIGHTS.values())
            (victim,) = self._random.choices(living, [_ODDS[type(each)] for each in living])
            fault(self, victim)
        self.plan()

    def kill(self, victim):
        self._checks.excuse(LOSSES)
        if type(victim) is Head:
            self._checks.excuse((ex.RaySystemError,))
        self._world.kill(victim)

    def pause(self, victim):
        self.has_delayed = True
        self._freeze([victim], _SHORT_FREEZE)

    def freeze(self, victim):
        self._checks.excuse(LOSSES)
        self._freeze([victim, *getattr(victim, "workers", {}).values()], _LONG_FREEZE)

    def press_memory(self, victim):
        node = getattr(victim, "node", victim)
        if type(node) is Node and node.storage:
            self._checks.excuse(LOSSES)
            self._world.note(f"{node.name} is short of memory")
            node.reactor.call_soon(node.report_memory_pressure)

    def drain(self, victim):
        """With no deadline, nothing may be lost or run twice."""
        self._drain(math.inf)

    def preempt(self, victim):
        self._checks.excuse(LOSSES)
        self._drain(self._random.choice(_DEADLINES))

    def _drain(self, seconds):
        world, head = self._world, self._world.head
        self._checks.on_drain()
        if nodes := [node for node in world.nodes if node.id in head.control.living]:
            node = self._random.choice(nodes)
            world.note(f"{node.name} drains for {seconds} s")
            self.has_delayed = True
            head.reactor.call_soon(head.control.drains.request, DrainNodes([node.id], "", seconds))
            world.replace_soon(node)

    def drop_link(self, victim):
        self.has_delayed = True
        self._cut(victim.host, _SHORT_CUT)

    def cut_link(self, victim):
        if self._cut(victim.host, self._random.choice(_LONG_CUTS)):
            self._checks.excuse(LOSSES)
            self._checks.excuse_shortage("cannot be reached")
            if any(driver.host != self._world.head.host for driver in self._world.drivers):
                self._checks.excuse((ex.RaySystemError,))  # Control may be the first to give up.

    def fill_disk(self, victim):
        seconds = self._random.choice(_SHORTAGES)
        self._world.note(f"the disk of {victim.host} is full for {seconds} s")
        self._checks.excuse_shortage("OutOfDiskError")
        self._kernel.full_disks[victim.host] = self._kernel.time + seconds

    def exhaust_descriptors(self, victim):
        if self._random.random() < 0.3:
            victim = self._world.head  # It opens more of them than any other process.
        seconds = self._random.choice(_SHORTAGES)
        self._world.note(f"{victim.name} is out of descriptors for {seconds} s")
        self._checks.excuse_shortage("open files")
        victim.lacks_descriptors_until = self._kernel.time + seconds

    def _cut(self, host, seconds):
        """False if there is no other host."""
        if others := sorted(set(self._world.hosts) - {host}):
            other = self._random.choice(others)
            self._world.note(f"the link between {host} and {other} is down for {seconds} s")
            self._world.patience += seconds
            self._kernel.cut(host, other, seconds)
        return bool(others)

    def _freeze(self, processes, seconds):
        for process in processes:
            self._world.note(f"{process.name} is frozen for {seconds} s")
            process.frozen_until = self._kernel.time + seconds

    def _on_note(self, note):
        """Chance alone would seldom strike between a result's note and its reply."""
        if type(note) is not Written:
            return
        kernel, random = self._kernel, self._random
        self._checks.on_written(note)
        if not (note.call and self._left_for_notes and random.random() < 0.2):
            return
        self._left_for_notes -= 1
        writer, draw = kernel.process, random.random()
        if draw < 0.3:
            writer.stall(_PAST_AN_AUDIT)
            return
        id = note.client if draw < 0.8 else note.announcer
        for victim in kernel.processes:
            if victim.client and victim.client.context.id == id:
                self._checks.excuse(LOSSES)
                kernel.after(random.choice([0, kernel.lag()]), None, self._world.kill, victim)
        if random.random() < 0.5:  # Otherwise the reply gets out first.
            writer.stall(kernel.lag())


WEIGHTS = {
    Faults.kill: 12,
    Faults.pause: 3,
    Faults.freeze: 3,
    Faults.press_memory: 1,
    Faults.drain: 6,
    Faults.preempt: 3,
    Faults.drop_link: 2,
    Faults.cut_link: 3,
    Faults.fill_disk: 2,
    Faults.exhaust_descriptors: 3,
}
