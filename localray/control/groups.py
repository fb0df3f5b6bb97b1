"""The life of each placement group.

PENDING ──▶ CREATED ◀──▶ RESCHEDULING        and from any of them to REMOVED
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain

from localray.control import bundle_placement, holders
from localray.control.ledger import Ledger, Shares
from localray.control.pending_groups import PendingGroups
from localray.control.recent import Recent, footprint
from localray.control.records import (
    ENDED_KEPT,
    ClientRecord,
    Group,
    Job,
    Node,
    ResourcePool,
    Worker,
)
from localray.control.scheduler import Scheduler
from localray.control.waiters import Waiters
from localray.control.workers import Workers
from localray.core import resources
from localray.core.clock import Clock
from localray.protocol.messages import GroupStatus
from localray.protocol.specs import GroupSpec
from localray.protocol.values import Failure

_EXPLAIN_AFTER = 3.0  # Seconds before the driver is told that a group is infeasible.
_REVIEWED_AT_ONCE = 8  # Pending groups whose state is brought up to date at each tick.
_SHORTEST_LATENCY = 1e-6  # A latency of zero would mean that the group has not been placed yet.


class Groups:
    def __init__(self, scheduler: Scheduler, workers: Workers, clock: Clock) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self._clock = clock
        self._nodes = scheduler.placer.nodes
        self._groups = scheduler.placer.groups
        self._pending = PendingGroups(self._nodes)
        self._named: dict[tuple[str, str], Group] = {}
        self._kept_by: dict[Job | Worker, dict[Group, None]] = {}
        self._round = 0  # How often `schedule` has had reason to look for room.
        self._unreviewed: list[Group] = []
        self.removed: Recent[bytes, GroupStatus] = Recent(ENDED_KEPT)
        self.waiters: Waiters[Group, Callable[[bool], object]] = Waiters()

    def create(self, spec: GroupSpec, job: Job, creator: Worker | None) -> bool:
        name = (job.spec.namespace, spec.name)
        if name in self._named:
            return False
        group = self._groups[spec.id] = Group(spec, job, self._clock())
        if spec.name:
            self._named[name] = group
        keepers = [creator or job] if spec.ends_with_creator else _keepers(job, creator)
        for keeper in () if spec.detached else keepers:
            group.keepers.add(keeper)
            self._kept_by.setdefault(keeper, {})[group] = None
        self.schedule()  # Older groups come first.
        if not self._attempt(group):
            self._add_pending(group)
        return True

    def find(self, job: Job, name: str) -> GroupSpec | None:
        group = self._named.get((job.spec.namespace, name))
        return group.spec if group else None

    def when_ready(
        self, id: bytes, asker: ClientRecord, callback: Callable[[bool], object]
    ) -> None:
        group = self._groups.get(id)
        if group and group.state != "CREATED":
            self.waiters.add(group, asker, callback)
        else:
            callback(group is not None)

    def statuses(self, only: bytes) -> list[GroupStatus]:
        if only in self._groups:
            return [_status(self._groups[only])]
        if only:
            return list(filter(None, [self.removed.get(only)]))
        return [*self.removed.values(), *map(_status, self._groups.values())]

    def remove(self, id: bytes) -> None:
        group = self._groups.pop(id, None)
        if group is None:
            return
        self._scheduler.freed |= self._pending.discard(group)  # It may have had a claim.
        for keeper in group.keepers:
            del self._kept_by[keeper][group]
        self._named.pop((group.job.spec.namespace, group.spec.name), None)
        bundles, group.bundles = group.bundles, [None] * len(group.bundles)
        group.state = group.scheduling_state = "REMOVED"
        self.removed.add(id, _status(group), footprint(group.spec), group.job)
        for bundle in filter(None, bundles):
            self._evict(bundle)
            self._give_back_when_empty(bundle)
        for bundle in group.vacated:
            self._evict(bundle)
        self._scheduler.on_group_changed(id)
        self._tell_waiters(group, False)

    def on_node_added(self) -> None:
        self._pending.on_node_added()
        self._unreviewed.clear()

    def on_node_lost(self, node: Node) -> None:
        """Only the lost bundles are placed again."""
        for group in self.placed_on(node):
            for bundle in self._reschedule(group, node):
                del node.bundles[bundle]
        self._unreviewed.clear()

    def placed_on(self, node: Node) -> dict[Group, list[ResourcePool]]:
        found: dict[Group, list[ResourcePool]] = {}
        for bundle in node.bundles:
            if not bundle.is_vacated and (group := self._groups.get(bundle.group)):
                found.setdefault(group, []).append(bundle)
        return found

    def has_room_without(self, group: Group, node: Node) -> bool:
        return bool(self._pending.plan_without(group, node))

    def vacate(self, group: Group, node: Node) -> None:
        """Place the group's bundles on this node anew. What runs in the old ones may finish."""
        bundles = self._reschedule(group, node)
        group.vacated = [bundle for bundle in (*group.vacated, *bundles) if bundle.leases]
        for bundle in bundles:
            bundle.is_vacated = True
            for lease in list(bundle.recallable):
                self._scheduler.recall(lease)
            self._give_back_when_empty(bundle)
        self._scheduler.on_group_changed(group.spec.id)
        self.schedule()

    def _reschedule(self, group: Group, node: Node) -> list[ResourcePool]:
        """Returns the bundles that the group had on the node."""
        self._pending.discard(group)
        left = [bundle for bundle in group.bundles if bundle and bundle.node is node]
        group.bundles = [each if each and each.node is not node else None for each in group.bundles]
        group.state, group.asked_at, group.explained = "RESCHEDULING", self._clock(), False
        group.scheduling_state = "NO_RESOURCES"
        self._add_pending(group)
        return left

    def on_keeper_gone(self, keeper: Job | Worker) -> None:
        for group in self._kept_by.pop(keeper, ()):
            group.keepers.remove(keeper)
            if not group.keepers:
                self.remove(group.spec.id)

    def schedule(self) -> None:
        """Place the groups that fit, and clear the way for those that only tasks keep waiting."""
        if not self._scheduler.freed:
            return
        self._round += 1
        freed, self._scheduler.freed_names = self._scheduler.freed_names, set()
        if not (self._pending or self._scheduler.claims):
            self._scheduler.freed = False
            return
        for group, plan in self._pending.placeable(freed):
            group.attempts += 1
            self._place(group, plan)
        self._scheduler.freed = False
        self._scheduler.claims = self._pending.claims()
        if self._scheduler.claims:
            self._scheduler.recall_all()

    def tick(self) -> None:
        """`schedule` skips most groups, so find out for a few at a time why they still wait."""
        self.schedule()
        self._unreviewed = self._unreviewed or self._pending.all()[::-1]
        for _ in range(min(len(self._unreviewed), _REVIEWED_AT_ONCE)):
            group = self._unreviewed.pop()
            if group not in self._pending:
                continue
            if group.tried_in_round != self._round and self._attempt(group):
                continue
            if not group.explained and self._clock() - group.asked_at > _EXPLAIN_AFTER:
                group.explained = group.scheduling_state == "INFEASIBLE"
                if group.explained:
                    group.job.notify(self.explain(group))

    def pending(self) -> list[Group]:
        return self._pending.all()

    def explain(self, group: Group) -> str:
        spec = group.spec
        bundles = ", ".join(map(resources.describe, spec.bundles[:8]))
        if len(spec.bundles) > 8:
            bundles += ", ..."
        why = "other work holds those resources"
        if group.scheduling_state == "INFEASIBLE":
            why = (
                "the nodes could not hold that even if they were empty. Ask for less, or add nodes"
            )
        elif in_the_way := self._lasting_holders(spec):
            why += f", including {holders.describe(in_the_way)}"
        within = f" within one {spec.domain}" if spec.domain else ""
        return (
            f"The placement group {spec.name or spec.id.hex()} needs [{bundles}] with "
            f"{spec.strategy}{within} and is waiting, because {why}."
        )

    def _lasting_holders(self, spec: GroupSpec) -> Counter[str]:
        names = {name for bundle in spec.bundles for name, _ in bundle}
        found = (holders.lasting(node.resource_pool, names) for node in self._nodes.values())
        return Counter(chain.from_iterable(found))

    def _add_pending(self, group: Group) -> None:
        self._pending.add(group)
        self._scheduler.freed = True  # So that `schedule` considers it.

    def _attempt(self, group: Group) -> bool:
        group.attempts += 1
        group.tried_in_round = self._round
        if found := self._pending.plan(group, "nothing"):
            self._place(group, found)
        elif self._pending.plan(group, "everything") or self._pending.plan(group, "tasks"):
            group.scheduling_state = "NO_RESOURCES"
        else:
            group.scheduling_state = "INFEASIBLE"
        return bool(found)

    def _place(self, group: Group, found: bundle_placement.Plan) -> None:
        self._pending.discard(group)
        for index, node in found.items():
            amounts = group.spec.bundles[index]
            shares = node.resource_pool.ledger.take(amounts, lasting=True)
            bundle = group.bundles[index] = ResourcePool(
                node, Ledger(amounts, shares), group.spec.id
            )
            node.bundles[bundle] = shares
            self._scheduler.on_changed(node.resource_pool, ())
        group.state, group.scheduling_state = "CREATED", "FINISHED"
        group.latency = group.latency or max(self._clock() - group.asked_at, _SHORTEST_LATENCY)
        self._scheduler.on_group_changed(group.spec.id)
        self._tell_waiters(group, True)

    def _evict(self, bundle: ResourcePool) -> None:
        """End the work in a bundle."""
        because = "its placement group was removed"
        for lease in list(bundle.leases):
            demand = lease.demand
            if demand.is_actor:
                demand.on_evicted(because)
            elif lease.worker:
                self._workers.kill(lease.worker, because)
                # Tell the caller now, or it would send more tasks while the kill is on its way.
                demand.on_lost(lease.worker, Failure("WorkerCrashedError", because))
            else:
                has_begun = not self._workers.is_building(lease)
                self._workers.cancel(lease)
                if has_begun:
                    message = f"Its worker was stopped as it started, because {because}."
                    demand.on_forfeited(Failure("WorkerCrashedError", message))
                else:
                    self._scheduler.want(demand, 1)  # The scheduler refuses it, with the reason.

    def _give_back_when_empty(self, bundle: ResourcePool) -> None:
        give_back = partial(self._give_back, bundle, bundle.node.bundles[bundle])
        if bundle.leases:
            bundle.on_empty = give_back
        else:
            give_back()

    def _give_back(self, bundle: ResourcePool, shares: Shares) -> None:
        del bundle.node.bundles[bundle]
        amounts = tuple(bundle.ledger.total.items())
        bundle.node.resource_pool.ledger.give_back(amounts, shares, lasting=True)
        self._scheduler.on_changed(bundle.node.resource_pool, amounts)

    def _tell_waiters(self, group: Group, is_ready: bool) -> None:
        for waiter in self.waiters.pop(group):
            waiter(is_ready)


def _keepers(job: Job, creator: Worker | None) -> list[Job | Worker]:
    """As in Ray, a group lasts as long as its job, and as the process of the actor that made it.

    For a detached actor only its process counts, so each of its lives has groups of its own.
    """
    if not (creator and creator.lease and creator.lease.demand.is_actor):
        return [job]
    return [job, creator] if job.driver and not creator.lease.demand.is_detached else [creator]


def _status(group: Group) -> GroupStatus:
    return GroupStatus(
        group.spec,
        group.job.id,
        group.state,
        [bundle.node.id if bundle else b"" for bundle in group.bundles],
        group.scheduling_state,
        group.attempts,
        group.latency,
    )
