"""Keeps the demands that wait for resources, so that the scheduler visits only a few of them.

Equal demands share a queue. Queues that differ only in their amounts, or in the node that they wish
for, share a lane. The scheduler visits the lanes that are *awake* whenever their placement group,
or any node, has changed. All others are in the care of `sleepers.py`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import msgspec

from localray.control.lanes import Lane
from localray.control.records import Demand, ResourcePool
from localray.core.resources import Amounts
from localray.protocol.specs import Needs, Placement

NO_GROUP = b""

Turn = tuple[int, float]  # The lower is served first.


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

    @property
    def turn(self) -> Turn:
        return -self.lane.tier.depth, self.since


class Tier(NamedTuple):
    depth: int
    is_actor: bool


class QueueLane(Lane[Queue]):
    def __init__(self, key: Hashable, tier: Tier, placement: Placement) -> None:
        super().__init__()
        self.key = key
        self.tier = tier
        self.placement = placement
        self.queues: dict[tuple[Amounts, bytes], Queue] = {}
        # The last recall for this lane covered the changes up to this number. Without it, each
        # recall would look at every node again.
        self.recalled_until = 0
        self.spares_leases = False  # A recall has skipped the leases of the only demand in need.
        self.is_known_feasible = False
        self.is_sleeper = False  # Once it has slept, it is only ever woken for one round.
        self.filed_in: dict[ResourcePool, None] = {}
        self.is_filed = False  # `filed_in` covers all that the lane's floor may use.

    def needs(self, amounts: Amounts) -> Needs:
        return Needs(amounts, "", self.placement)


class Queues:
    def __init__(self) -> None:
        self._queue_of: dict[Demand, Queue] = {}
        self._lanes: dict[bytes, dict[Hashable, QueueLane]] = {}  # By group.
        self._awake: dict[bytes, dict[QueueLane, None]] = {}

    def all(self) -> list[Queue]:
        return [queue for group in self._lanes for lane in self.lanes(group) for queue in lane]

    def lanes(self, group: bytes) -> list[QueueLane]:
        return list(self._lanes.get(group, {}).values())

    def awake(self, group: bytes) -> list[QueueLane]:
        return list(self._awake.get(group, ()))

    def add(self, demand: Demand, placement: Placement, moment: float) -> Queue | None:
        """Returns the demand's queue if that is new."""
        if demand in self._queue_of:
            return None
        amounts, node = demand.needs.resources, placement.node
        if node and placement.insistence == "wish":
            placement = msgspec.structs.replace(placement, node=b"")
        key = demand.depth, demand.is_actor, placement, *dict(amounts)
        lanes = self._lanes.setdefault(placement.group, {})
        if (lane := lanes.get(key)) is None:
            lane = lanes[key] = QueueLane(key, Tier(demand.depth, demand.is_actor), placement)
        if is_new := (queue := lane.queues.get((amounts, node))) is None:
            queue = lane.queues[amounts, node] = Queue(demand, lane, moment)
            floor = lane.floor if lane.is_filed else None
            lane.append(queue, amounts)
            lane.is_filed = lane.floor == floor
        assert queue
        self.wake(lane)
        if is_new or lane.spares_leases:
            lane.recalled_until, lane.spares_leases = 0, False
        self._queue_of[demand] = queue
        queue.demands[demand] = None
        return queue if is_new else None

    def remove(self, demand: Demand) -> QueueLane | None:
        """Returns the demand's lane if that has gone with it."""
        queue = self._queue_of.pop(demand)
        del queue.demands[demand]
        if queue.demands:
            return None
        lane, group = queue.lane, queue.lane.placement.group
        lane.remove(lane.queues.pop((queue.resources, queue.needs.placement.node)))
        if lane.queues:
            return None
        del self._lanes[group][lane.key]
        if not self._lanes[group]:
            del self._lanes[group]
        self.put_to_sleep(lane)
        return lane

    def on_served(self, queue: Queue, moment: float) -> None:
        """Send the queue to the back of its lane."""
        queue.since = moment
        queue.grants += 1
        if queue.demands and len(queue.lane.queues) > 1:
            queue.lane.remove(queue)
            queue.lane.append(queue, queue.resources)

    def wake(self, lane: QueueLane) -> None:
        self._awake.setdefault(lane.placement.group, {})[lane] = None

    def put_to_sleep(self, lane: QueueLane) -> None:
        lane.is_sleeper = True
        lanes = self._awake.get(lane.placement.group, {})
        lanes.pop(lane, None)
        if not lanes:
            self._awake.pop(lane.placement.group, None)

    def check_invariants(self) -> None:
        for group in self._lanes:
            for lane in self.lanes(group):
                assert lane.queues, "an empty lane was kept"
                assert lane.is_filed or lane in self._awake[group], "a lane is lost"
        queues = self.all()
        assert all(queue.demands for queue in queues), "an empty queue was kept"
        assert self._queue_of == {demand: queue for queue in queues for demand in queue.demands}
        assert all(demand.wanted > 0 for demand in self._queue_of), "a sated demand waits"
