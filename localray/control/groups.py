"""The life of each placement group.

PENDING ──▶ CREATED ◀──▶ RESCHEDULING        and from any of them to REMOVED
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial

from localray.control import bundle_placement
from localray.control.ledger import Ledger, Shares
from localray.control.records import ENDED_KEPT, Demand, Group, Job, Node, ResourcePool
from localray.control.scheduler import Scheduler
from localray.control.workers import Workers
from localray.core import resources
from localray.core.clock import Clock
from localray.protocol.messages import GroupStatus
from localray.protocol.specs import GroupSpec
from localray.protocol.values import Failure

_EXPLAIN_AFTER = 3.0  # Seconds before the driver is told that a group is infeasible.
_SHORTEST_LATENCY = 1e-6  # A latency of zero would mean that the group has not been placed yet.


class Groups:
    def __init__(self, scheduler: Scheduler, workers: Workers, clock: Clock) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self._clock = clock
        self._nodes = scheduler.placer.nodes
        self._groups = scheduler.placer.groups
        self._pending: dict[Group, None] = {}  # Oldest first.
        self._named: dict[tuple[str, str], Group] = {}
        self._removed: OrderedDict[bytes, GroupStatus] = OrderedDict()
        # The job of these groups has ended, so each is removed once its creator ends too.
        self._orphans: dict[Group, None] = {}
        # Freed resources rarely help an infeasible group, so those are tried again only after a
        # tick or a change of nodes. Trying them on every release would slow scheduling down.
        self._retries_infeasible = False

    def create(self, spec: GroupSpec, job: Job, creator: Demand | None) -> bool:
        name = (job.spec.namespace, spec.name)
        if name in self._named:
            return False
        group = self._groups[spec.id] = Group(spec, job, creator, self._clock())
        if spec.name:
            self._named[name] = group
        if job.driver is None and not spec.detached:
            self._orphans[group] = None
        if self._pending:
            self.schedule()  # Older groups come first.
        self._pending[group] = None
        self._attempt(group)
        return True

    def find(self, job: Job, name: str) -> GroupSpec | None:
        group = self._named.get((job.spec.namespace, name))
        return group.spec if group else None

    def when_ready(self, id: bytes, callback: Callable[[bool], object]) -> None:
        group = self._groups.get(id)
        if group in self._pending:
            self._groups[id].waiters.append(callback)
        else:
            callback(group is not None)

    def statuses(self, only: bytes) -> list[GroupStatus]:
        if only in self._groups:
            return [_status(self._groups[only])]
        if only:
            return [self._removed[only]] if only in self._removed else []
        return [*self._removed.values(), *map(_status, self._groups.values())]

    def remove(self, id: bytes) -> None:
        group = self._groups.pop(id, None)
        if group is None:
            return
        self._pending.pop(group, None)
        self._orphans.pop(group, None)
        self._scheduler.claims.pop(group, None)
        self._named.pop((group.job.spec.namespace, group.spec.name), None)
        bundles, group.bundles = group.bundles, [None] * len(group.bundles)
        group.state = group.scheduling_state = "REMOVED"
        self._removed[id] = _status(group)
        if len(self._removed) > ENDED_KEPT:
            self._removed.popitem(last=False)
        for bundle in filter(None, bundles):
            self._evict(bundle)
        self._scheduler.changed = True
        self._tell_waiters(group, False)

    def on_node_added(self) -> None:
        self._retries_infeasible = True

    def on_node_lost(self, node: Node) -> None:
        """Only the lost bundles are placed again."""
        self._retries_infeasible = True
        for group in self._groups.values():
            if any(bundle and bundle.node is node for bundle in group.bundles):
                group.bundles = [b if b and b.node is not node else None for b in group.bundles]
                group.state, group.asked_at, group.explained = "RESCHEDULING", self._clock(), False
                self._pending[group] = None

    def on_job_ended(self, job: Job) -> None:
        groups = self._groups.values()
        self._orphans |= {g: None for g in groups if g.job is job and not g.spec.detached}
        self._remove_orphans()

    def schedule(self) -> None:
        if not self._scheduler.freed:
            return
        self._scheduler.freed = False
        skips_infeasible, self._retries_infeasible = not self._retries_infeasible, False
        failed: dict[object, str] = {}  # An equal group would fail for the same reason.
        for group in list(self._pending):
            if skips_infeasible and group.scheduling_state == "INFEASIBLE":
                continue
            spec = group.spec
            shape = group if any(group.bundles) else (spec.strategy, *spec.bundles, *spec.labels)
            if shape in failed:
                group.scheduling_state = failed[shape]
            elif not self._attempt(group):
                failed[shape] = group.scheduling_state

    def tick(self) -> None:
        self._retries_infeasible = True
        self._remove_orphans()
        for group in self._pending:
            if not group.explained and self._clock() - group.asked_at > _EXPLAIN_AFTER:
                group.explained = group.scheduling_state == "INFEASIBLE"
                if group.explained:
                    group.job.notify(self.explain(group))

    def pending(self) -> list[Group]:
        return list(self._pending)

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
        return (
            f"The placement group {spec.name or spec.id.hex()} needs [{bundles}] with "
            f"{spec.strategy} and is waiting, because {why}."
        )

    def _attempt(self, group: Group) -> bool:
        group.attempts += 1
        placed = [bundle.node if bundle else None for bundle in group.bundles]
        nodes = self._nodes.values()
        found = bundle_placement.plan(group.spec, placed, nodes, "nothing")
        if found is None:
            after_tasks = bundle_placement.plan(group.spec, placed, nodes, "tasks")
            feasible = after_tasks or bundle_placement.plan(group.spec, placed, nodes, "everything")
            group.scheduling_state = "NO_RESOURCES" if feasible else "INFEASIBLE"
            if after_tasks:
                self._claim(group, after_tasks)
            return False
        self._scheduler.claims.pop(group, None)
        for index, node in found.items():
            amounts = group.spec.bundles[index]
            shares = node.resource_pool.ledger.take(amounts, lasting=True)
            bundle = group.bundles[index] = ResourcePool(node, Ledger(amounts, shares))
            node.bundles[bundle] = shares
            self._scheduler.on_changed(node.resource_pool)
        group.state, group.scheduling_state = "CREATED", "FINISHED"
        group.latency = group.latency or max(self._clock() - group.asked_at, _SHORTEST_LATENCY)
        del self._pending[group]
        self._tell_waiters(group, True)
        return True

    def _claim(self, group: Group, plan: bundle_placement.Plan) -> None:
        """Recall the tasks that are in a group's way, and keep new ones from taking their place."""
        wanted: dict[ResourcePool, Counter[str]] = {}
        for index, node in plan.items():
            wanted.setdefault(node.resource_pool, Counter()).update(dict(group.spec.bundles[index]))
        self._scheduler.claims[group] = {pool: tuple(n.items()) for pool, n in wanted.items()}
        self._scheduler.recall_all()

    def _evict(self, bundle: ResourcePool) -> None:
        """End the work in a bundle. The node gets the resources back once its workers are gone."""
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
        give_back = partial(self._give_back, bundle, bundle.node.bundles[bundle])
        if bundle.leases:
            bundle.on_empty = give_back
        else:
            give_back()

    def _give_back(self, bundle: ResourcePool, shares: Shares) -> None:
        del bundle.node.bundles[bundle]
        bundle.node.resource_pool.ledger.give_back(
            tuple(bundle.ledger.total.items()), shares, lasting=True
        )
        self._scheduler.on_changed(bundle.node.resource_pool)

    def _remove_orphans(self) -> None:
        for group in [g for g in self._orphans if not (g.creator and g.creator.is_living())]:
            self.remove(group.spec.id)

    def _tell_waiters(self, group: Group, is_ready: bool) -> None:
        waiters, group.waiters = group.waiters, []
        for waiter in waiters:
            waiter(is_ready)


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
