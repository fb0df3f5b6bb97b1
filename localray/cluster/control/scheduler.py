"""Decides who gets which resources, and whose leases to ask back.

Demands wait in one queue per shape, so the cost of an event follows the number of different
shapes and not the number of tasks or nodes. Deeper queues go first: children finish before new
parents start, which keeps the number of processes near the nesting depth.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial

from localray.cluster.control.placement import Placer
from localray.cluster.control.records import Demand, Group, Lease, Site
from localray.cluster.control.vacancies import Changes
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
        self.demands: OrderedDict[Demand, None] = OrderedDict()  # They take turns.
        self.made = moment
        self.since = moment  # When it was last served, or else made.
        self.recalled_until = 0  # The last change that it has recalled leases for,
        self.spared: Demand | None = None  # and whose it left alone.


class Scheduler:
    def __init__(self, placer: Placer, clock: Clock) -> None:
        self.placer = placer
        self.changed = False  # Since the last `schedule`.
        self.freed = False  # For placement groups: resources have come back, or been added.
        self.is_holding_out = False  # For a preferred node. Schedule again when that wait is over.
        self.claims: dict[Group, dict[Site, Amounts]] = {}  # Of groups that wait for tasks.
        self._clock = clock
        self._queues: dict[Hashable, Queue] = {}
        self._recallable = Changes()  # Only of the nodes' own sites that have a lease to recall.

    def on_changed(self, site: Site) -> None:
        """Call when its node joins or dies, and when resources come back or bundles take some."""
        self.changed = self.freed = True
        self._note(site)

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
        self._spare(lease)
        site.ledger.give_back(lease.held, lease.gpus, lasting=lease.demand.is_actor)
        self.on_changed(site)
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
            self.on_changed(lease.site)

    def recall(self, lease: Lease) -> None:
        if lease.recalled_at is not None:
            return
        lease.recalled_at = self._clock()
        self._spare(lease)
        if lease.worker:
            lease.worker.order(Recall(lease.id))

    def tick(self) -> None:
        self.changed |= bool(self._queues)  # Time alone can end a wait for a particular site.

    def schedule(self, on_grant: Callable[[Lease], None]) -> None:
        """Grant all that fits, and recall what stands in the way of the rest."""
        while self.changed:
            self.changed = self.is_holding_out = False
            unserved: list[Queue] = []
            for queue in sorted(self._queues.values(), key=lambda q: (-q.depth, q.since)):
                while queue.demands and (site := self._find_site(queue, unserved)):
                    on_grant(self._grant(queue, site))
                if queue.demands and not self.placer.is_feasible(next(iter(queue.demands))):
                    self._refuse_hopeless(queue)
                if queue.demands:
                    unserved.append(queue)
            for queue in unserved:
                self._recall_for(queue)

    def waiting(self) -> list[Queue]:
        return list(self._queues.values())

    def _refuse_hopeless(self, queue: Queue) -> None:
        """All in a queue are alike, so it is all of them or none."""
        while queue.demands and (
            failure := self.placer.refusal(demand := next(iter(queue.demands)))
        ):
            self.withdraw(demand)
            demand.on_refused(failure)

    def _find_site(self, queue: Queue, ahead: list[Queue]) -> Site | None:
        moment = self._clock()
        is_usable = partial(self._is_usable, queue.resources, ahead, moment)
        site = self.placer.choose(next(iter(queue.demands)), is_usable)
        if site and queue.needs.placement.node and moment - queue.made < WAIT_FOR_PREFERRED:
            preferred = self.placer.preferred(queue.needs)
            others = (lease.demand for lease in preferred.leases) if preferred else ()
            if site is not preferred and any(
                not (d.is_actor or d in queue.demands) for d in others
            ):
                self.is_holding_out = True
                return None
        return site

    def _is_usable(self, amounts: Amounts, ahead: list[Queue], moment: float, site: Site) -> bool:
        """Whether nothing that has waited longer has a claim to it."""
        claims = [claim[site] for claim in self.claims.values() if site in claim]
        for wide in ahead:
            if moment - wide.since > _STARVING_AFTER and self.placer.allows(wide.needs, site):
                claims.append(wide.resources)
        return not any(_is_kept(site, claim, amounts, moment) for claim in claims)

    def _grant(self, queue: Queue, site: Site) -> Lease:
        demand = next(iter(queue.demands))
        if demand.wanted == 1:
            self.withdraw(demand)
        else:
            demand.wanted -= 1
            queue.demands.move_to_end(demand)
        queue.since = self._clock()
        gpus = site.ledger.take(queue.resources, lasting=demand.is_actor)
        lease = Lease(demand, site, gpus, queue.since)
        site.leases[lease] = demand.leases[lease] = None
        if not demand.is_actor:
            site.recallable[lease] = None
        self.placer.on_granted(demand, site)
        self._note(site)
        return lease

    def recall_all(self) -> None:
        """Those on the nodes themselves, not in bundles."""
        for lease in [lease for site in self._recallable.latest for lease in site.recallable]:
            self.recall(lease)

    def _recall_for(self, queue: Queue) -> None:
        # Taking a lease from a demand only to give it back would be a waste.
        alone = next(iter(queue.demands)) if len(queue.demands) == 1 else None
        if (sites := self.placer.named(queue.needs)) is None:
            seen = queue.recalled_until if queue.spared in (None, alone) else 0
            sites = [s for s in self._recallable.since(seen) if self.placer.allows(queue.needs, s)]
            queue.recalled_until, queue.spared = self._recallable.count, alone
        for site in sites:
            if site.recallable and site.ledger.would_fit_after_tasks(queue.resources):
                for lease in list(site.recallable):
                    if lease.demand is not alone:
                        self.recall(lease)

    def _note(self, site: Site) -> None:
        if site is site.node.site:
            self.placer.changes.note(site)
            if site.recallable:
                self._recallable.note(site)

    def _spare(self, lease: Lease) -> None:
        """From any further recall."""
        lease.site.recallable.pop(lease, None)
        if not lease.site.recallable:
            self._recallable.latest.pop(lease.site, None)

    def check_invariants(self) -> None:
        for node in self.placer.nodes.values():
            for site in (node.site, *node.bundles):
                left = dict(site.ledger.total)
                for bundle in node.bundles if site is node.site else ():
                    for name, amount in bundle.ledger.total.items():
                        left[name] -= amount
                for lease in site.leases:
                    for name, amount in lease.held:
                        left[name] -= amount
                assert left == site.ledger.available, "a resource is miscounted"
            assert bool(node.site.recallable) == (node.site in self._recallable.latest)
        for queue in self._queues.values():
            assert queue.demands, "an empty queue was kept"
            assert all(demand.wanted > 0 for demand in queue.demands)


def _shape(demand: Demand) -> Hashable:
    return demand.is_actor, demand.depth, demand.needs.resources, demand.needs.placement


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
