"""Decides who gets which resources, and whose leases to ask back.

Demands wait in one queue per (depth, resources), so the cost of an event follows the number of
different shapes and not the number of tasks. Deeper queues go first: children finish before new
parents start, which keeps the number of processes near the nesting depth.
"""

from collections.abc import Callable, Iterator

from localray.cluster.control.records import Demand, Lease, Node
from localray.core.clock import Clock
from localray.core.resources import Amounts
from localray.rpc.messages import Recall

# A wide demand would starve while narrow ones take each CPU as it falls free. So once it has
# waited this long, a node is kept for it, but only while its recalled leases are ending promptly.
_STARVING_AFTER = 0.2
_PROMPTLY = 0.5


class Queue:
    def __init__(self, depth: int, resources: Amounts, since: float) -> None:
        self.depth = depth
        self.resources = resources
        self.demands: dict[Demand, None] = {}  # They take turns.
        self.since = since  # When it was last served, or else made.


class Scheduler:
    def __init__(self, clock: Clock) -> None:
        self.nodes: dict[bytes, Node] = {}  # The living ones.
        self._clock = clock
        self._queues: dict[tuple[int, Amounts], Queue] = {}
        self._changed = False

    def add_node(self, node: Node) -> None:
        self.nodes[node.id] = node
        self._changed = True

    def remove_node(self, node: Node) -> None:
        del self.nodes[node.id]

    def want(self, demand: Demand, count: int) -> None:
        key = (demand.depth, demand.needs.resources)
        if key not in self._queues:
            self._queues[key] = Queue(*key, self._clock())
        self._queues[key].demands[demand] = None
        demand.wanted += count
        self._changed = True

    def withdraw(self, demand: Demand) -> None:
        if not demand.wanted:
            return
        demand.wanted = 0
        key = (demand.depth, demand.needs.resources)
        del self._queues[key].demands[demand]
        if not self._queues[key].demands:
            del self._queues[key]

    def release(self, lease: Lease) -> None:
        node = lease.node
        del node.leases[lease], lease.demand.leases[lease]
        node.recallable.pop(lease, None)
        node.ledger.give_back(lease.held, lasting=lease.demand.is_actor)
        self._changed = True

    def set_blocked(self, lease: Lease, blocked: bool) -> None:
        """Unblocking never waits for the CPUs: the borrower might be waiting for this task."""
        ledger, lasting = lease.node.ledger, lease.demand.is_actor
        ledger.give_back(lease.held, lasting=lasting)
        lease.blocked = blocked
        ledger.take(lease.held, lasting=lasting)
        self._changed = True

    def recall(self, lease: Lease) -> None:
        if lease.recalled_at is not None:
            return
        lease.recalled_at = self._clock()
        lease.node.recallable.pop(lease, None)
        if lease.worker:
            lease.worker.order(Recall(lease.id))

    def tick(self) -> None:
        self._changed |= bool(self._queues)  # Time alone can end a node's being kept.

    def schedule(self, on_grant: Callable[[Lease], None]) -> None:
        """Grant all that fits, then recall what stands in the way of the rest."""
        while self._changed:
            self._changed = False
            passed_over: list[Queue] = []
            for queue in sorted(self._queues.values(), key=lambda q: (-q.depth, q.since)):
                while queue.demands and (node := self._place(queue, passed_over)):
                    on_grant(self._grant(queue, node))
                if queue.demands and self._clock() - queue.since > _STARVING_AFTER:
                    passed_over.append(queue)
            for queue in self._queues.values():
                self._recall_for(queue)

    def waiting(self) -> Iterator[Queue]:
        return iter(list(self._queues.values()))

    def _place(self, queue: Queue, starving: list[Queue]) -> Node | None:
        for node in self.nodes.values():
            if node.ledger.fits(queue.resources) and not any(
                self._is_kept(node, other, queue) for other in starving
            ):
                return node
        return None

    def _is_kept(self, node: Node, wide: Queue, narrow: Queue) -> bool:
        ledger = node.ledger
        short = {name for name, amount in wide.resources if ledger.available.get(name, 0) < amount}
        if short.isdisjoint(dict(narrow.resources)):
            return False
        recalls = [
            lease.recalled_at
            for lease in node.leases
            if lease.recalled_at is not None and not lease.blocked
        ]
        return (
            ledger.would_fit_after_tasks(wide.resources)
            and bool(recalls)
            and self._clock() - min(recalls) < _PROMPTLY
        )

    def _grant(self, queue: Queue, node: Node) -> Lease:
        demand = next(iter(queue.demands))
        if demand.wanted == 1:
            self.withdraw(demand)
        else:
            demand.wanted -= 1
            queue.demands[demand] = queue.demands.pop(demand)
        queue.since = self._clock()
        lease = Lease(demand, node)
        node.ledger.take(lease.held, lasting=demand.is_actor)
        node.leases[lease] = demand.leases[lease] = None
        if not demand.is_actor:
            node.recallable[lease] = None
        return lease

    def _recall_for(self, queue: Queue) -> None:
        # Taking a lease from a demand only to give it back would be a waste.
        alone = next(iter(queue.demands)) if len(queue.demands) == 1 else None
        for node in self.nodes.values():
            if node.recallable and node.ledger.would_fit_after_tasks(queue.resources):
                for lease in list(node.recallable):
                    if lease.demand is not alone:
                        self.recall(lease)

    def check_invariants(self) -> None:
        for node in self.nodes.values():
            for name, total in node.ledger.total.items():
                held = sum(dict(lease.held).get(name, 0) for lease in node.leases)
                assert node.ledger.available[name] == total - held, f"{name} is miscounted"
        for queue in self._queues.values():
            assert queue.demands, "an empty queue was kept"
            assert all(demand.wanted > 0 for demand in queue.demands)
