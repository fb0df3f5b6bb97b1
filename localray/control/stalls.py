"""Tells the driver about demands that would still wait if every running task finished."""

from collections import Counter

from localray.control.records import Demand, Job, ResourcePool
from localray.control.scheduler import Queue, Scheduler
from localray.core import labels, resources
from localray.core.clock import Clock
from localray.core.config import Config
from localray.protocol.specs import Needs
from localray.protocol.values import Failure

_EXPLAIN_AFTER = 1.5  # Seconds. A shorter wait may only be for a node to join or an actor to exit.


class Stalls:
    def __init__(self, scheduler: Scheduler, config: Config, clock: Clock) -> None:
        self._scheduler = scheduler
        self._placer = scheduler.placer
        self._fail_infeasible = config.enable_infeasible_task_early_exit
        self._clock = clock
        self._explained: set[tuple[Job, Needs]] = set()  # Each stall is explained only once.

    def check(self) -> None:
        stalled = set()
        for queue in self._scheduler.waiting():
            if self._clock() - queue.since < _EXPLAIN_AFTER:
                continue
            resource_pools = self._placer.allowed(queue.needs)
            if not resource_pools and queue.needs.placement.group:
                continue  # `Groups` explains why the group is pending.
            reason = self.reason(queue)
            for demand in list(queue.demands) if reason else ():
                kind = "actor" if demand.is_actor else "task"
                request = f"The {kind} {demand.name} needs {resources.describe(queue.resources)}"
                deadlock = _held_by_submitter(demand, resource_pools)
                if deadlock or (not resource_pools and self._fail_infeasible):
                    self._scheduler.withdraw(demand)
                    error = f"{kind.title()}UnschedulableError"
                    demand.on_refused(Failure(error, f"{request}, but {deadlock or reason}"))
                    continue
                key = (demand.job, queue.needs)
                if key not in self._explained and key not in stalled:
                    demand.job.notify(f"{request} and is waiting, because {reason}")
                stalled.add(key)
        self._explained = stalled

    def reason(self, queue: Queue) -> str:
        """Say why the queue is stalled, or return "" if it only waits for running tasks."""
        if resource_pools := self._placer.allowed(queue.needs):
            return _held_for_good(queue, resource_pools)
        if queue.needs.placement.group:
            return "its placement group has not been placed."
        rules = queue.needs.placement.labels
        nodes = [n for n in self._placer.nodes.values() if labels.matches(rules, n.info.labels)]
        if rules and not nodes:
            return f"no node has the labels {labels.describe(rules)}. Add one, or change the rules."
        most = {
            name: max((node.resource_pool.ledger.total.get(name, 0) for node in nodes), default=0)
            for name, _ in queue.resources
        }
        short = [(name, most[name]) for name, amount in queue.resources if most[name] < amount]
        lack = f"the most on any node is {resources.describe(short)}"
        return (
            f"no node can hold it: {lack if short else 'none has all of these'}. "
            "Ask for less, give init() more (num_cpus, num_gpus, resources), or add a node."
        )


def _held_by_submitter(demand: Demand, resource_pools: list[ResourcePool]) -> str:
    """Explain a demand that needs a part of its bundle which the submitting actor holds.

    That wait would never end, since no new node adds to a bundle and an actor lends only its CPUs.
    """
    if not demand.needs.placement.group or len(resource_pools) != 1:
        return ""
    for lease in resource_pools[0].leases:
        if lease.demand.is_actor and lease.worker and lease.worker.client is demand.asker:
            held, total = dict(lease.held), resource_pools[0].ledger.total
            for name, amount in demand.needs.resources:
                if name != resources.CPU and amount > total[name] - held.get(name, 0):
                    return (
                        f"the {name} of its placement group is held by the actor that submitted "
                        "it. Add a bundle for it to the group, or give it "
                        "scheduling_strategy='DEFAULT' to run it outside."
                    )
    return ""


def _held_for_good(queue: Queue, resource_pools: list[ResourcePool]) -> str:
    """Name the actors, bundles and blocked tasks in the way, if they block every pool."""
    holders: Counter[str] = Counter()
    short: set[str] = set()
    for resource_pool in resource_pools:
        lasting = [
            (f"{'actor' if lease.demand.is_actor else 'blocked task'} {lease.demand.name}", held)
            for lease in resource_pool.leases
            if (lease.demand.is_actor or lease.blocked) and (held := dict(lease.held))
        ]
        if not resource_pool.is_bundle:
            lasting += [
                ("placement group bundle", b.ledger.total) for b in resource_pool.node.bundles
            ]
        missing = {
            name
            for name, amount in queue.resources
            if sum(held.get(name, 0) for _, held in lasting) + amount
            > resource_pool.ledger.total[name]
        }
        if not missing and len(lasting) >= len(resource_pool.leases):
            # Enough GPU may be free in total, but spread over several devices.
            missing = set() if resource_pool.ledger.fits(queue.resources) else {resources.GPU}
        if not missing:
            return ""
        short |= missing
        holders.update(holder for holder, held in lasting if missing & held.keys())
    names = ", ".join(f"{count} x {holder}" for holder, count in holders.most_common(5))
    return (
        f"its {' and '.join(sorted(short))} is held by {names}. "
        "End some of those, have them ask for less, or provide more."
    )
