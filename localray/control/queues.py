"""Keeps the demands that wait for resources, so that the scheduler visits only a few of them.

Equal demands share a queue. Queues that differ only in their amounts share a lane. A lane is left
alone while nothing that concerns it changes: its placement group, or, if no node could hold it,
the set of nodes.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from localray.control.lanes import Lane
from localray.control.records import Demand
from localray.core.resources import Amounts
from localray.protocol.specs import Needs, Placement

NO_GROUP = b""


class Queue:
    def __init__(self, demand: Demand, lane: QueueLane, moment: float) -> None:
        self.lane = lane
        self.needs = demand.needs
        self.resources = demand.needs.resources
        self.demands: OrderedDict[Demand, None] = OrderedDict()  # The demands take turns.
        self.created_at = moment
        self.since = moment  # When the queue was last served, or else created.
        self.grants = 0

    @property
    def first(self) -> Demand:
        return next(iter(self.demands))


class QueueLane(Lane[Queue]):
    def __init__(self, key: Hashable, demand: Demand, placement: Placement) -> None:
        super().__init__()
        self.key = key
        self.depth = demand.depth
        self.is_for_actors = demand.is_actor
        self.placement = placement
        self.queues: dict[Amounts, Queue] = {}
        # The last recall for this lane covered the changes up to this number. Without it, each
        # recall would look at every node again.
        self.recalled_until = 0
        self.spares_leases = False  # A recall has skipped the leases of the only demand in need.
        self.is_known_feasible = False

    def needs(self, amounts: Amounts) -> Needs:
        return Needs(amounts, "", self.placement)


class Queues:
    def __init__(self) -> None:
        self._lanes: dict[Hashable, QueueLane] = {}
        self._queue_of: dict[Demand, Queue] = {}
        self._by_group: dict[bytes, dict[QueueLane, None]] = {}
        self._infeasible: dict[QueueLane, None] = {}  # These are not in `_by_group`.

    def all(self) -> list[Queue]:
        return [queue for lane in self._lanes.values() for queue in lane]

    def lanes(self, group: bytes) -> list[QueueLane]:
        return list(self._by_group.get(group, ()))

    def groups(self) -> list[bytes]:
        return list(self._by_group)

    def add(self, demand: Demand, placement: Placement, moment: float) -> Queue | None:
        """Returns the demand's queue if that is new."""
        if demand in self._queue_of:
            return None
        amounts = demand.needs.resources
        key = demand.is_actor, demand.depth, placement, *dict(amounts)
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = QueueLane(key, demand, placement)
        if is_new := (queue := lane.queues.get(amounts)) is None:
            queue = lane.queues[amounts] = Queue(demand, lane, moment)
            lane.append(queue, amounts)
            self._wake(lane)
        assert queue
        if is_new or lane.spares_leases:
            lane.recalled_until, lane.spares_leases = 0, False
        self._queue_of[demand] = queue
        queue.demands[demand] = None
        return queue if is_new else None

    def remove(self, demand: Demand) -> None:
        queue = self._queue_of.pop(demand)
        del queue.demands[demand]
        if queue.demands:
            return
        lane = queue.lane
        lane.remove(lane.queues.pop(queue.resources))
        if not lane.queues:
            del self._lanes[lane.key]
            self._unlist(lane)

    def on_served(self, queue: Queue, moment: float) -> None:
        """Send the queue to the back of its lane."""
        queue.since = moment
        queue.grants += 1
        if queue.demands and len(queue.lane.queues) > 1:
            queue.lane.remove(queue)
            queue.lane.append(queue, queue.resources)

    def set_aside(self, lane: QueueLane) -> None:
        """No node could hold any of the lane's queues."""
        self._unlist(lane)
        self._infeasible[lane] = None

    def on_nodes_changed(self) -> None:
        for lane in list(self._infeasible):
            self._wake(lane)

    def _wake(self, lane: QueueLane) -> None:
        self._infeasible.pop(lane, None)
        self._by_group.setdefault(lane.placement.group, {})[lane] = None

    def _unlist(self, lane: QueueLane) -> None:
        self._infeasible.pop(lane, None)
        lanes = self._by_group.get(lane.placement.group, {})
        lanes.pop(lane, None)
        if not lanes:
            self._by_group.pop(lane.placement.group, None)

    def check_invariants(self) -> None:
        listed = [lane for lanes in (self._infeasible, *self._by_group.values()) for lane in lanes]
        assert len(listed) == len(self._lanes), "a lane is lost"
        assert all(lane.queues for lane in self._lanes.values()), "an empty lane was kept"
        queues = self.all()
        assert all(queue.demands for queue in queues), "an empty queue was kept"
        assert self._queue_of == {demand: queue for queue in queues for demand in queue.demands}
        assert all(demand.wanted > 0 for demand in self._queue_of), "a sated demand waits"
