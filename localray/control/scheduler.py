"""Decides who gets which resources, and whose leases to ask back.

Demands wait in one queue per shape, so the cost of an event follows the number of different
shapes and not the number of tasks or nodes. Deeper queues go first: children finish before new
parents start, which keeps the number of processes near the nesting depth.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial

from localray.control.placement import Placer
from localray.control.records import Demand, Group, Lease, ResourcePool
from localray.control.vacancies import Changes
from localray.core.clock import Clock
from localray.core.resources import CPU, Amounts, amount_of
from localray.protocol.messages import Recall

# A large demand would starve while small ones take each CPU as it falls free. So once it has
# waited this many seconds, a resource pool is reserved for it.
_STARVING_AFTER = 0.2
# A reservation ends once a recalled lease has run on for this long, or CPUs would stay idle.
_LONGEST_RESERVATION = 0.5
# A preferred node may only look full, because of idle leases. They end within this time.
WAIT_FOR_PREFERRED = 0.03


class Queue:
    def __init__(self, demand: Demand, moment: float) -> None:
        self.depth = demand.depth
        self.is_for_actors = demand.is_actor
        self.needs = demand.needs
        self.resources = demand.needs.resources
        self.demands: OrderedDict[Demand, None] = OrderedDict()  # The demands take turns.
        self.created_at = moment
        self.since = moment  # When the queue was last served, or else created.
        # The last recall for this queue covered the changes up to this number, and skipped the
        # leases of this demand. Without these, each recall would look at every node again.
        self.recalled_until = 0
        self.spared: Demand | None = None


class Scheduler:
    def __init__(self, placer: Placer, clock: Clock) -> None:
        self.placer = placer
        self.changed = False  # Something has happened since the last `schedule`.
        self.freed = False  # Resources have come back or been added, so a pending group may fit.
        # While this is set, the server must schedule again after WAIT_FOR_PREFERRED.
        self.awaits_preferred_node = False
        # These resources are reserved for groups that only wait for running tasks to end.
        self.claims: dict[Group, dict[ResourcePool, Amounts]] = {}
        self._clock = clock
        self._queues: dict[Hashable, Queue] = {}
        # This covers only the nodes' own resource pools, and only those with a lease to recall.
        self._recallable = Changes()

    def on_changed(self, resource_pool: ResourcePool) -> None:
        """Call this when a node joins or dies, resources come back, or a bundle takes some."""
        self.changed = self.freed = True
        self._note_change(resource_pool)

    def want(self, demand: Demand, count: int) -> None:
        key = _shape(demand)
        if key not in self._queues:
            self._queues[key] = Queue(demand, self._clock())
        self._queues[key].demands[demand] = None
        demand.wanted += count
        self.changed = True

    def withdraw(self, demand: Demand) -> None:
        if not demand.wanted:
            return
        demand.wanted = 0
        key = _shape(demand)
        del self._queues[key].demands[demand]
        if not self._queues[key].demands:
            del self._queues[key]

    def release(self, lease: Lease) -> None:
        resource_pool = lease.resource_pool
        self.set_blocked(lease, False)
        del resource_pool.leases[lease], lease.demand.leases[lease]
        self._stop_recalling(lease)
        resource_pool.ledger.give_back(lease.held, lease.gpus, lasting=lease.demand.is_actor)
        self.on_changed(resource_pool)
        if resource_pool.on_empty and not resource_pool.leases:
            resource_pool.on_empty()

    def set_blocked(self, lease: Lease, blocked: bool) -> None:
        """Unblocking never waits for the CPUs: the borrower might be waiting for this task."""
        if blocked != lease.blocked:
            lease.blocked = blocked
            cpus = tuple(item for item in lease.demand.needs.resources if item[0] == CPU)
            ledger = lease.resource_pool.ledger
            ledger.book(cpus, -1 if blocked else 1, lasting=lease.demand.is_actor)
            if lease.demand.is_actor:
                ledger.lent += amount_of(CPU, cpus) * (1 if blocked else -1)
            self.on_changed(lease.resource_pool)

    def recall(self, lease: Lease) -> None:
        if lease.recalled_at is not None:
            return
        lease.recalled_at = self._clock()
        self._stop_recalling(lease)
        if lease.worker:
            lease.worker.order(Recall(lease.id))

    def tick(self) -> None:
        # Reservations and waits for a preferred node expire without any event.
        self.changed |= bool(self._queues)

    def schedule(self, on_grant: Callable[[Lease], None]) -> None:
        """Grant all that fits, and recall what stands in the way of the rest."""
        while self.changed:
            self.changed = self.awaits_preferred_node = False
            unserved: list[Queue] = []
            for queue in sorted(self._queues.values(), key=lambda q: (-q.depth, q.since)):
                while queue.demands and (pool := self._find_resource_pool(queue, unserved)):
                    on_grant(self._grant(queue, pool))
                if queue.demands and not self.placer.is_feasible(next(iter(queue.demands))):
                    self._refuse_if_impossible(queue)
                if queue.demands:
                    unserved.append(queue)
            for queue in unserved:
                self._recall_for(queue)

    def waiting(self) -> list[Queue]:
        return list(self._queues.values())

    def _refuse_if_impossible(self, queue: Queue) -> None:
        """The demands in a queue are alike, so either all of them are refused or none is."""
        while queue.demands and (
            failure := self.placer.refusal(demand := next(iter(queue.demands)))
        ):
            self.withdraw(demand)
            demand.on_refused(failure)

    def _find_resource_pool(self, queue: Queue, ahead: list[Queue]) -> ResourcePool | None:
        moment = self._clock()
        is_usable = partial(self._is_usable, queue.resources, ahead, moment)
        resource_pool = self.placer.choose(next(iter(queue.demands)), is_usable)
        is_new = moment - queue.created_at < WAIT_FOR_PREFERRED
        if resource_pool and queue.needs.placement.node and is_new:
            preferred = self.placer.preferred(queue.needs)
            others = (lease.demand for lease in preferred.leases) if preferred else ()
            may_end_soon = (not (other.is_actor or other in queue.demands) for other in others)
            if resource_pool is not preferred and any(may_end_soon):
                self.awaits_preferred_node = True
                return None
        return resource_pool

    def _is_usable(
        self, amounts: Amounts, ahead: list[Queue], moment: float, resource_pool: ResourcePool
    ) -> bool:
        """Whether the resource pool is free of reservations by groups and by starving queues."""
        claims = [claim[resource_pool] for claim in self.claims.values() if resource_pool in claim]
        for queue in ahead:
            is_starving = moment - queue.since > _STARVING_AFTER
            if is_starving and self.placer.allows(queue.needs, resource_pool):
                claims.append(queue.resources)
        return not any(_is_reserved(resource_pool, claim, amounts, moment) for claim in claims)

    def _grant(self, queue: Queue, resource_pool: ResourcePool) -> Lease:
        demand = next(iter(queue.demands))
        if demand.wanted == 1:
            self.withdraw(demand)
        else:
            demand.wanted -= 1
            queue.demands.move_to_end(demand)
        queue.since = self._clock()
        gpus = resource_pool.ledger.take(queue.resources, lasting=demand.is_actor)
        lease = Lease(demand, resource_pool, gpus, queue.since)
        resource_pool.leases[lease] = demand.leases[lease] = None
        if not demand.is_actor:
            resource_pool.recallable[lease] = None
        self.placer.on_granted(demand, resource_pool)
        self._note_change(resource_pool)
        return lease

    def recall_all(self) -> None:
        """Recall every lease for tasks, except those inside bundles."""
        for lease in [lease for pool in self._recallable.latest for lease in pool.recallable]:
            self.recall(lease)

    def _recall_for(self, queue: Queue) -> None:
        # Taking a lease from a demand only to give it back would be a waste.
        only_demand = next(iter(queue.demands)) if len(queue.demands) == 1 else None
        if (resource_pools := self.placer.pinned_to(queue.needs)) is None:
            seen = queue.recalled_until if queue.spared in (None, only_demand) else 0
            changed = self._recallable.since(seen)
            resource_pools = [pool for pool in changed if self.placer.allows(queue.needs, pool)]
            queue.recalled_until, queue.spared = self._recallable.count, only_demand
        for pool in resource_pools:
            if pool.recallable and pool.ledger.would_fit_after_tasks(queue.resources):
                for lease in list(pool.recallable):
                    if lease.demand is not only_demand:
                        self.recall(lease)

    def _note_change(self, resource_pool: ResourcePool) -> None:
        if not resource_pool.is_bundle:
            self.placer.changes.note(resource_pool)
            if resource_pool.recallable:
                self._recallable.note(resource_pool)

    def _stop_recalling(self, lease: Lease) -> None:
        lease.resource_pool.recallable.pop(lease, None)
        if not lease.resource_pool.recallable:
            self._recallable.latest.pop(lease.resource_pool, None)

    def check_invariants(self) -> None:
        for node in self.placer.nodes.values():
            for resource_pool in (node.resource_pool, *node.bundles):
                left = dict(resource_pool.ledger.total)
                for bundle in node.bundles if resource_pool is node.resource_pool else ():
                    for name, amount in bundle.ledger.total.items():
                        left[name] -= amount
                for lease in resource_pool.leases:
                    for name, amount in lease.held:
                        left[name] -= amount
                assert left == resource_pool.ledger.available, "a resource is miscounted"
            assert bool(node.resource_pool.recallable) == (
                node.resource_pool in self._recallable.latest
            )
        for queue in self._queues.values():
            assert queue.demands, "an empty queue was kept"
            assert all(demand.wanted > 0 for demand in queue.demands)


def _shape(demand: Demand) -> Hashable:
    return demand.is_actor, demand.depth, demand.needs.resources, demand.needs.placement


def _is_reserved(
    resource_pool: ResourcePool, claim: Amounts, wanted: Amounts, moment: float
) -> bool:
    """Whether granting `wanted` would take what an older `claim` is about to get."""
    ledger = resource_pool.ledger
    short = {name for name, amount in claim if ledger.available.get(name, 0) < amount}
    if short.isdisjoint(dict(wanted)) or not ledger.would_fit_after_tasks(claim):
        return False
    recalls = [
        lease.recalled_at
        for lease in resource_pool.leases
        if lease.recalled_at is not None and not lease.blocked
    ]
    return bool(recalls) and moment - min(recalls) < _LONGEST_RESERVATION
