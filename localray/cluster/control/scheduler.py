"""Decides who gets which resources, and whose leases to ask back.

Demands wait in one queue per shape, so the cost of an event follows the number of different
shapes and not the number of tasks. Deeper queues go first: children finish before new parents
start, which keeps the number of processes near the nesting depth.
"""

from collections.abc import Callable, Hashable

from localray.cluster.control.placement import Placer
from localray.cluster.control.records import Demand, Group, Lease, Site
from localray.core.clock import Clock
from localray.core.resources import CPU, Amounts, amount_of
from localray.rpc.messages import Recall

# A wide demand would starve while narrow ones take each CPU as it falls free. So once it has
# waited this long, a site is kept for it, but only while its recalled leases are ending promptly.
_STARVING_AFTER = 0.2
_PROMPTLY = 0.5
# A preferred node may only look full, because of idle leases. They end within this time.
WAIT_FOR_PREFERRED = 0.03


class Queue:
    def __init__(self, demand: Demand, moment: float) -> None:
        self.depth = demand.depth
        self.is_for_actors = demand.is_actor
        self.needs = demand.needs
        self.resources = demand.needs.resources
        self.demands: dict[Demand, None] = {}  # They take turns.
        self.made = moment
        self.since = moment  # When it was last served, or else made.


class Scheduler:
    def __init__(self, placer: Placer, clock: Clock) -> None:
        self.placer = placer
        self.changed = False  # Since the last `schedule`.
        self.freed = False  # For placement groups: resources have come back, or been added.
        self.is_holding_out = False  # For a preferred node. Schedule again when that wait is over.
        self.claims: dict[Group, list[tuple[Site, Amounts]]] = {}  # Of groups that wait for tasks.
        self._clock = clock
        self._queues: dict[Hashable, Queue] = {}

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
        site = lease.site
        self.set_blocked(lease, False)
        del site.leases[lease], lease.demand.leases[lease]
        site.recallable.pop(lease, None)
        site.ledger.give_back(lease.held, lease.gpus, lasting=lease.demand.is_actor)
        self.changed = self.freed = True
        if site.on_empty and not site.leases:
            site.on_empty()

    def set_blocked(self, lease: Lease, blocked: bool) -> None:
        """Unblocking never waits for the CPUs: the borrower might be waiting for this task."""
        if blocked != lease.blocked:
            lease.blocked = blocked
            cpus = tuple(item for item in lease.demand.needs.resources if item[0] == CPU)
            lease.site.ledger.book(cpus, -1 if blocked else 1, lasting=lease.demand.is_actor)
            if lease.demand.is_actor:
                lease.site.ledger.lent += amount_of(CPU, cpus) * (1 if blocked else -1)
            self.changed = self.freed = True

    def recall(self, lease: Lease) -> None:
        if lease.recalled_at is not None:
            return
        lease.recalled_at = self._clock()
        lease.site.recallable.pop(lease, None)
        if lease.worker:
            lease.worker.order(Recall(lease.id))

    def tick(self) -> None:
        self.changed |= bool(self._queues)  # Time alone can end a wait for a particular site.

    def schedule(self, on_grant: Callable[[Lease], None]) -> None:
        """Grant all that fits, and recall what stands in the way of the rest."""
        while self.changed:
            self.changed = self.is_holding_out = False
            unserved: list[tuple[Queue, list[Site]]] = []
            for queue in sorted(self._queues.values(), key=lambda q: (-q.depth, q.since)):
                allowed = self.placer.allowed(queue.needs)
                if not allowed:
                    self._refuse_hopeless(queue)
                while queue.demands and (sites := self._with_room(queue, allowed, unserved)):
                    demand = next(iter(queue.demands))
                    on_grant(self._grant(queue, demand, self.placer.choose(demand, sites)))
                if queue.demands:
                    unserved.append((queue, allowed))
            for queue, allowed in unserved:
                self._recall_for(queue, allowed)

    def waiting(self) -> list[Queue]:
        return list(self._queues.values())

    def _refuse_hopeless(self, queue: Queue) -> None:
        for demand in list(queue.demands):
            if failure := self.placer.refusal(demand):
                self.withdraw(demand)
                demand.on_refused(failure)

    def _with_room(
        self, queue: Queue, allowed: list[Site], ahead: list[tuple[Queue, list[Site]]]
    ) -> list[Site]:
        sites = [site for site in allowed if site.ledger.fits(queue.resources)]
        if not sites and not queue.is_for_actors:
            sites = [site for site in allowed if _fits_what_is_owed(site, queue.resources)]
        if not sites:
            return sites
        moment = self._clock()
        claims = [claim for claims in self.claims.values() for claim in claims]
        for wide, wanted in ahead:
            if moment - wide.since > _STARVING_AFTER:
                claims += [(site, wide.resources) for site in wanted]
        for site, amounts in claims:
            if site in sites and _is_kept(site, amounts, queue.resources, moment):
                sites.remove(site)
        if (node := queue.needs.placement.node) and moment - queue.made < WAIT_FOR_PREFERRED:
            for site in allowed:
                others = (
                    lease.demand for lease in site.leases if lease.demand not in queue.demands
                )
                if (
                    site.node.id == node
                    and site not in sites
                    and any(not d.is_actor for d in others)
                ):
                    self.is_holding_out = True
                    return []
        return sites

    def _grant(self, queue: Queue, demand: Demand, site: Site) -> Lease:
        if demand.wanted == 1:
            self.withdraw(demand)
        else:
            demand.wanted -= 1
            queue.demands[demand] = queue.demands.pop(demand)
        queue.since = self._clock()
        gpus = site.ledger.take(queue.resources, lasting=demand.is_actor)
        lease = Lease(demand, site, gpus, queue.since)
        site.leases[lease] = demand.leases[lease] = None
        if not demand.is_actor:
            site.recallable[lease] = None
        return lease

    def _recall_for(self, queue: Queue, allowed: list[Site]) -> None:
        # Taking a lease from a demand only to give it back would be a waste.
        alone = next(iter(queue.demands)) if len(queue.demands) == 1 else None
        for site in allowed:
            if site.recallable and site.ledger.would_fit_after_tasks(queue.resources):
                for lease in list(site.recallable):
                    if lease.demand is not alone:
                        self.recall(lease)

    def check_invariants(self) -> None:
        for node in self.placer.nodes.values():
            for site in (node.site, *node.bundles):
                held = [lease.held for lease in site.leases]
                held += [tuple(b.ledger.total.items()) for b in node.bundles if site is node.site]
                for name, total in site.ledger.total.items():
                    booked = sum(dict(amounts).get(name, 0) for amounts in held)
                    assert site.ledger.available[name] == total - booked, f"{name} is miscounted"
        for queue in self._queues.values():
            assert queue.demands, "an empty queue was kept"
            assert all(demand.wanted > 0 for demand in queue.demands)


def _shape(demand: Demand) -> Hashable:
    return demand.is_actor, demand.depth, demand.needs.resources, demand.needs.placement


def _fits_what_is_owed(site: Site, amounts: Amounts) -> bool:
    """An actor may have taken for good the CPUs that another had lent. When that one blocks again,
    its tasks still get them, or it would wait for ever.
    """
    ledger = site.ledger
    owed = min(ledger.lent, ledger.lasting[CPU] + ledger.lent - ledger.total.get(CPU, 0))
    return owed > 0 and ledger.fits(tuple((k, n - owed if k == CPU else n) for k, n in amounts))


def _is_kept(site: Site, wide: Amounts, narrow: Amounts, moment: float) -> bool:
    ledger = site.ledger
    short = {name for name, amount in wide if ledger.available.get(name, 0) < amount}
    if short.isdisjoint(dict(narrow)) or not ledger.would_fit_after_tasks(wide):
        return False
    recalls = [
        lease.recalled_at
        for lease in site.leases
        if lease.recalled_at is not None and not lease.blocked
    ]
    return bool(recalls) and moment - min(recalls) < _PROMPTLY
