"""Tells the driver about demands that would still wait if every running task finished."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator

from localray.control import holders
from localray.control.placement import has_labels
from localray.control.queues import Queue
from localray.control.records import Demand, ResourcePool
from localray.control.scheduler import Scheduler
from localray.core import labels, resources
from localray.core.clock import Clock
from localray.core.config import Config
from localray.protocol.values import Failure

_EXPLAIN_AFTER = 1.5  # Seconds. A shorter wait may only be for a node to join or an actor to exit.
# A check does this much work, and the next goes on from there. A demand counts as 1.
_WORK_AT_ONCE, _WORK_OF_A_QUEUE = 200, 10


class Stalls:
    def __init__(self, scheduler: Scheduler, config: Config, clock: Clock) -> None:
        self._scheduler = scheduler
        self._placer = scheduler.placer
        self._fail_infeasible = config.enable_infeasible_task_early_exit
        self._clock = clock
        self._explained: dict[Hashable, Hashable] = {}  # Each stall is explained only once.
        self._causes: set[Hashable] = set()  # Those of the stalls that have been explained.
        self._sweep: Iterator[int] = iter(())

    def check(self) -> None:
        if not self._go_on():
            self._sweep = self._visit_all()
            self._go_on()

    def _go_on(self) -> bool:
        """Returns whether the sweep had any work left."""
        done = 0
        for work in self._sweep:
            if (done := done + work) >= _WORK_AT_ONCE:
                break
        return bool(done)

    def _visit_all(self) -> Iterator[int]:
        """Yields the work that it has done. Anything may change before it is resumed."""
        stalled: dict[Hashable, Hashable] = {}
        for queue in self._scheduler.waiting():
            for index, demand in enumerate(list(queue.demands)):
                # What was found holds for a while, and finding it costs more than the rest.
                if index % _WORK_AT_ONCE == 0:
                    yield _WORK_OF_A_QUEUE
                    if not self._is_stalled(queue):
                        break
                if demand in queue.demands:
                    self._explain(queue, demand, stalled)
                yield 1
        self._explained, self._causes = stalled, set(stalled.values())

    def _is_stalled(self, queue: Queue) -> bool:
        if not queue.demands or self._clock() - queue.since < _EXPLAIN_AFTER:
            return False
        if resource_pools := self._placer.allowed(queue.needs):
            return all(_lacking(queue, resource_pool) for resource_pool in resource_pools)
        return not queue.needs.placement.group  # `Groups` explains why a group is pending.

    def _explain(self, queue: Queue, demand: Demand, stalled: dict[Hashable, Hashable]) -> None:
        kind = "actor" if demand.is_actor else "task"
        request = f"The {kind} {demand.name} needs {resources.describe(queue.resources)}"
        hopeless = _held_by_submitter(demand, self._placer.pinned_to(queue.needs) or [])
        if self._fail_infeasible and not self._placer.is_feasible(queue.needs, demand.is_actor):
            hopeless = self.reason(queue)
        if queue.needs.placement.fails_if_held and not hopeless:
            hopeless = _held_beyond_cpus(queue, self._placer.allowed(queue.needs))
        if hopeless:
            self._scheduler.withdraw(demand)
            error = f"{kind.title()}UnschedulableError"
            demand.on_refused(Failure(error, f"{request}, but {hopeless}"))
            return
        # One notice stands for all that a function or a class asks for and lacks for one reason.
        stall = demand.job.id, queue.lane.key, demand.name
        if not (cause := stalled.get(stall) or self._explained.get(stall)):
            if not (reason := self.reason(queue)):
                return
            if (cause := (demand.job.id, demand.name, reason)) not in self._causes:
                self._causes.add(cause)
                demand.job.notify(f"{request} and is waiting, because {reason}")
        stalled[stall] = cause

    def reason(self, queue: Queue) -> str:
        """Say why the queue is stalled, or return "" if it only waits for running tasks."""
        if resource_pools := self._placer.allowed(queue.needs):
            if all(resource_pool.node.is_short_of_memory for resource_pool in resource_pools):
                return "its node is low on memory. Free some, in the driver or elsewhere."
            return _held_for_good(queue, resource_pools)
        if queue.needs.placement.group:
            return "its placement group has not been placed."
        rules = queue.needs.placement.labels
        nodes = [n for n in self._placer.nodes.values() if has_labels(queue.needs.placement, n)]
        for node in self._placer.draining.values():
            fits = node.resource_pool.ledger.could_ever_fit(queue.resources)
            if fits and has_labels(queue.needs.placement, node):
                return "every node that could hold it is draining. Add another."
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


def _held_beyond_cpus(queue: Queue, resource_pools: list[ResourcePool]) -> str:
    """Name the actors and bundles in the way, unless they hold only what can be overdrawn."""
    others = tuple(item for item in queue.resources if item[0] != resources.CPU)
    if not resource_pools or any(it.ledger.would_fit_after_tasks(others) for it in resource_pools):
        return ""
    return _held_for_good(queue, resource_pools)


def _lacking(queue: Queue, resource_pool: ResourcePool) -> set[str]:
    """The resources that the pool would still lack if all its running tasks finished."""
    ledger = resource_pool.ledger
    held = Counter({name: ledger.lasting[name] for name, _ in queue.resources})
    for lease in resource_pool.blocked:
        held.update(dict(lease.held))
    lacking = {name for name, amount in queue.resources if held[name] + amount > ledger.total[name]}
    gpus = tuple(item for item in queue.resources if item[0] == resources.GPU)
    tasks = itertools.chain(resource_pool.recallable, resource_pool.recalled)
    if lacking or ledger.fits(gpus) or any(lease.gpus and not lease.blocked for lease in tasks):
        return lacking
    return {resources.GPU}  # Enough is free in total, but it is spread over several devices.


def _held_for_good(queue: Queue, resource_pools: list[ResourcePool]) -> str:
    """Name the actors, bundles and blocked tasks in the way, if they block every pool."""
    in_the_way: Counter[str] = Counter()
    short: set[str] = set()
    for resource_pool in resource_pools:
        if not (missing := _lacking(queue, resource_pool)):
            return ""
        short |= missing
        in_the_way.update(holders.lasting(resource_pool, missing))
    return (
        f"its {' and '.join(sorted(short))} is held by {holders.describe(in_the_way)}. "
        "End some of those, have them ask for less, or provide more."
    )
