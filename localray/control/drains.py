"""Empties the nodes that drain, and ends each when it is empty or at its deadline.

ALIVE ──▶ DRAINING ──▶ DEAD

Each tick looks at what is left on such a node, and sends on whatever has somewhere to go. Once the
drain is *late*, what can leave does so even if it must then wait for room.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Protocol

from localray.control.actors import Actor, Actors, State
from localray.control.blobs import Blobs
from localray.control.events import Events
from localray.control.groups import Groups
from localray.control.handovers import Handovers
from localray.control.jobs import Jobs
from localray.control.ledger import Ledger
from localray.control.nodes import Nodes
from localray.control.records import ClientRecord, Drain, Job, Lease, Node, ResourcePool, Worker
from localray.control.scheduler import Scheduler
from localray.control.workers import Workers
from localray.core.clock import Clock
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.specs import JOB_SERVER

_LATE = 0.75  # Of the time until the deadline.
_MOST_PATIENCE = 300  # Seconds for an actor to find a good moment, however far the deadline is.


class Tables(Protocol):
    """What a drain needs of control."""

    actors: Actors
    blobs: Blobs
    clients: dict[bytes, ClientRecord]
    events: Events
    groups: Groups
    jobs: Jobs
    living: dict[bytes, Node]
    nodes: Nodes
    scheduler: Scheduler
    workers: Workers

    def must_stay(self, worker: Worker) -> bool: ...


class Drains:
    def __init__(self, control: Tables, clock: Clock) -> None:
        self._control = control
        self._clock = clock
        self._placer = control.scheduler.placer
        self._nodes = self._placer.draining
        self._handovers = Handovers(control.blobs, self._placer.nodes)
        self._moving: dict[Actor, None] = {}  # Told to move, and not yet placed anew.

    def request(self, request: m.DrainNodes) -> str:
        control = self._control
        nodes = list(filter(None, map(control.living.get, dict.fromkeys(request.nodes))))
        for node in nodes if request.only_if_idle else ():
            if work := _in_words(self._count_work(node)):
                return f"Node {node.describe()} is not idle: it has {work}."
        for node in nodes:
            if request.seconds:
                self._begin(node, request.reason, request.seconds)
            else:
                control.nodes.end(node, _drained(request.reason))
        self._announce()
        self.tick()
        return ""

    def status(self, node: Node) -> m.DrainStatus | None:
        if not (node.alive and (drain := node.drain)):
            return None
        return m.DrainStatus(drain.reason, self._seconds_left(drain), drain.remaining)

    def news(self) -> m.Draining:
        return m.Draining({node.id: self._seconds_left(drain) for node, drain in self._all()})

    def on_node_lost(self, node: Node) -> None:
        if self._nodes.pop(node.id, None):
            self._announce()
        if not self._nodes:
            self._moving.clear()
            self._handovers.begin_round([], ())

    def tick(self) -> None:
        for node, drain in self._all():
            if self._clock() >= drain.deadline:
                left = f", and still had {drain.remaining}" if drain.remaining else ""
                self._control.nodes.end(node, f"{_drained(drain.reason)}{left} at its deadline")
        if not self._nodes:
            return
        workers: dict[Node, list[Worker]] = {node: [] for node in self._nodes.values()}
        for worker in self._control.workers.all.values():
            workers.get(worker.node, []).append(worker)
        wanted = []
        for node, drain in self._all():
            is_late = self._clock() >= drain.late_at
            self._move_groups(node, is_late)
            self._move_actors(node, drain, is_late)
            self._retire_workers(node, workers[node], is_late)
            wanted += (blobs := self._handovers.only_copies(node))
            self._end_if_empty(node, drain, workers[node], len(blobs))
        with_writers = [node for node in workers if workers[node] or self._count_drivers(node)]
        self._handovers.begin_round(wanted, with_writers)

    def _all(self) -> list[tuple[Node, Drain]]:
        return [(node, node.drain) for node in self._nodes.values() if node.drain]

    def _seconds_left(self, drain: Drain) -> float:
        return max(0, drain.deadline - self._clock())

    def _announce(self) -> None:
        news = self.news()
        for client in self._control.clients.values():
            client.send(news)

    def _begin(self, node: Node, reason: str, seconds: float) -> None:
        """A second request can only bring the deadline forward."""
        control, moment = self._control, self._clock()
        if node.drain and node.drain.deadline <= moment + seconds:
            return
        node.drain = Drain(reason, moment + seconds, moment + _LATE * seconds)
        terms = f"a deadline in {seconds:g} s" if seconds < math.inf else "no deadline"
        control.events.of_node(node, "INFO", f"is draining{_aside(reason)}, with {terms}.")
        if node.id in self._nodes:
            for pool in (node.resource_pool, *node.bundles):
                for actor in _actors_in(pool):
                    if actor.is_moving:  # Its patience was meant for the later deadline.
                        control.actors.move(actor, seconds / 2)
            return
        self._nodes[node.id] = self._placer.nodes.pop(node.id)
        control.scheduler.on_node_changed(node)
        for lease in list(node.resource_pool.leases):
            demand = lease.demand
            if not lease.worker and self._placer.is_feasible(demand.needs, demand.is_actor):
                control.workers.cancel(lease)
                control.scheduler.want(demand, 1)
            elif not demand.is_actor:
                control.scheduler.recall(lease)

    # What can leave

    def _move_groups(self, node: Node, is_late: bool) -> None:
        """A group's bundles leave together, so one actor that must stay keeps them all in use."""
        groups = self._control.groups
        for group, bundles in groups.placed_on(node).items():
            actors = (actor for bundle in bundles for actor in _actors_in(bundle))
            may_leave = all(actor.can_restart() for actor in actors)
            if may_leave and (is_late or groups.has_room_without(group, node)):
                groups.vacate(group, node)

    def _move_actors(self, node: Node, drain: Drain, is_late: bool) -> None:
        movable = [
            actor
            for resource_pool in (node.resource_pool, *node.bundles)
            if resource_pool.is_vacated or not resource_pool.is_bundle
            for actor in _actors_in(resource_pool)
            if self._can_move(actor)
        ]
        if not movable:
            return
        # Room is counted on copies of the ledgers, so that two actors never leave for one place.
        spare: dict[ResourcePool, Ledger] = {}
        self._moving = {actor: None for actor in self._moving if _lacks_a_place(actor)}
        for actor in self._moving:
            self._take_room(actor, spare)
        patience = 0 if is_late else min(self._seconds_left(drain) / 2, _MOST_PATIENCE)
        for actor in movable:
            if is_late or self._take_room(actor, spare):
                self._moving[actor] = None
                self._control.actors.move(actor, patience)

    def _can_move(self, actor: Actor) -> bool:
        if actor.state is not State.ALIVE or actor.is_moving or not actor.can_restart():
            return False
        return self._placer.is_feasible(actor.needs, True) or not self._placer.refusal(actor)

    def _take_room(self, actor: Actor, spare: dict[ResourcePool, Ledger]) -> bool:
        for resource_pool in self._placer.allowed(actor.needs):
            if resource_pool not in spare:
                ledger = resource_pool.ledger
                spare[resource_pool] = ledger.copy(ledger.total, "tasks")
            if spare[resource_pool].fits(actor.needs.resources):
                spare[resource_pool].take(actor.needs.resources, lasting=True)
                return True
        return False

    def _retire_workers(self, node: Node, workers: list[Worker], is_late: bool) -> None:
        """One that retires hands its actors on, and first sees its own calls through."""
        is_last = is_late or not any(_leases_on(node))
        for worker in workers:
            if self._control.workers.is_idle(worker) and (
                is_last or not self._control.must_stay(worker)
            ):
                self._control.workers.retire(worker)

    # The end

    def _count_work(self, node: Node) -> dict[str, int]:
        actors = [lease.demand.is_actor for lease in _leases_on(node)]
        return {
            "task": actors.count(False),
            "actor": actors.count(True),
            "placement group": len(self._control.groups.placed_on(node)),
            "driver": self._count_drivers(node),
            "submitted job": sum(job.unfinished_jobs for job in self._jobs_with_driver_on(node)),
        }

    def _count_drivers(self, node: Node) -> int:
        """The job server never leaves by itself, and starts again when it is needed."""
        return sum(job.spec.namespace != JOB_SERVER for job in self._jobs_with_driver_on(node))

    def _jobs_with_driver_on(self, node: Node) -> Iterator[Job]:
        jobs = self._control.jobs.active.values()
        return (job for job in jobs if job.node is node and job.driver is not None)

    def _end_if_empty(self, node: Node, drain: Drain, workers: list[Worker], blobs: int) -> None:
        spare = sum(not worker.lease for worker in workers)
        drain.remaining = _in_words(self._count_work(node) | {"worker": spare, "object": blobs})
        if drain.remaining:
            drain.is_audited = False
        elif drain.is_audited:
            self._control.nodes.end(node, _drained(drain.reason))
        elif not drain.is_auditing:
            # A result is announced by its caller, who may not have read the reply yet.
            drain.is_auditing = True
            node.peer.request(m.AuditNow(), partial(_on_audited, drain), ignore)


def _on_audited(drain: Drain, knows_all: bool) -> None:
    drain.is_auditing, drain.is_audited = False, knows_all


def _drained(reason: str) -> str:
    return f"it was drained{_aside(reason)}"


def _aside(reason: str) -> str:
    return f" ({reason})" if reason else ""


def _leases_on(node: Node) -> Iterator[Lease]:
    return (lease for pool in (node.resource_pool, *node.bundles) for lease in pool.leases)


def _actors_in(resource_pool: ResourcePool) -> Iterator[Actor]:
    return (lease.demand for lease in resource_pool.leases if isinstance(lease.demand, Actor))


def _lacks_a_place(actor: Actor) -> bool:
    return actor.is_living() and all(lease.resource_pool.node.drain for lease in actor.leases)


def _in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n)
