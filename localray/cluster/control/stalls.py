"""Explains waits that running tasks will not end by finishing."""

from collections import Counter

from localray.cluster.control.records import Job, Node
from localray.cluster.control.scheduler import Queue, Scheduler
from localray.core import resources
from localray.core.clock import Clock
from localray.core.config import Config
from localray.core.resources import Amounts
from localray.rpc.values import Failure

_PATIENCE = 1.5  # Seconds. A node may be joining, or an actor on its way out.


class Stalls:
    def __init__(self, scheduler: Scheduler, config: Config, clock: Clock) -> None:
        self._scheduler = scheduler
        self._fail_infeasible = config.enable_infeasible_task_early_exit
        self._clock = clock
        self._explained: set[tuple[Job, Amounts]] = set()  # Each once, for as long as it lasts.

    def check(self) -> None:
        stalled = set()
        for queue in self._scheduler.waiting():
            if self._clock() - queue.since < _PATIENCE:
                continue
            nodes = [
                node
                for node in self._scheduler.nodes.values()
                if node.ledger.could_ever_fit(queue.resources)
            ]
            reason = _held_for_good(queue, nodes) if nodes else self._infeasible(queue)
            for demand in list(queue.demands) if reason else ():
                kind = "actor" if demand.is_actor else "task"
                wish = f"The {kind} {demand.name} needs {resources.describe(queue.resources)}"
                if not nodes and self._fail_infeasible:
                    self._scheduler.withdraw(demand)
                    error = f"{kind.title()}UnschedulableError"
                    demand.on_refused(Failure(error, f"{wish}, but {reason}"))
                    continue
                key = (demand.job, queue.resources)
                if key not in self._explained and key not in stalled:
                    demand.job.notify(f"{wish} and is waiting, because {reason}")
                stalled.add(key)
        self._explained = stalled

    def _infeasible(self, queue: Queue) -> str:
        nodes = self._scheduler.nodes.values()
        most = {
            name: max((node.ledger.total.get(name, 0) for node in nodes), default=0)
            for name, _ in queue.resources
        }
        short = [(name, most[name]) for name, amount in queue.resources if most[name] < amount]
        lack = f"the most on any node is {resources.describe(short)}"
        return (
            f"no node can hold it: {lack if short else 'none has all of these'}. "
            "Ask for less, or give init() more (num_cpus, num_gpus, resources)."
        )


def _held_for_good(queue: Queue, nodes: list[Node]) -> str:
    """Name the actors and blocked tasks in the way, if they are in the way on every node."""
    holders: Counter[str] = Counter()
    short: set[str] = set()
    for node in nodes:
        lasting = [lease for lease in node.leases if lease.demand.is_actor or lease.blocked]
        missing = {
            name
            for name, amount in queue.resources
            if sum(resources.amount_of(name, lease.held) for lease in lasting) + amount
            > node.ledger.total[name]
        }
        if not missing:
            return ""
        short |= missing
        holders.update(
            f"{'actor' if lease.demand.is_actor else 'blocked task'} {lease.demand.name}"
            for lease in lasting
            if any(name in missing for name, _ in lease.held)
        )
    names = ", ".join(f"{count} x {holder}" for holder, count in holders.most_common(5))
    return (
        f"its {' and '.join(sorted(short))} is held by {names}. "
        "End some of those, have them ask for less, or give init() more."
    )
