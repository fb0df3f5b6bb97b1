"""Lets lanes sleep until something that they lack comes back, however many there are.

A sleeping lane is on the waitlist of each resource pool that it may use, under one resource that it
lacks there. A release *marks* that resource, and the next round of scheduling looks down its line
for as long as there is room. A lane that then turns out to lack something else moves to that line.

Invariant: if a sleeper has room in a resource pool, the resource that it is filed under is marked.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from localray.control.lanes import Lane
from localray.control.queues import Queue, QueueLane, Tier
from localray.control.records import ResourcePool
from localray.control.waitlists import Waitlist
from localray.core.resources import Amounts

# Whether no reservation keeps these amounts from a lane of this tier.
IsUnreserved = Callable[[Tier, ResourcePool, Amounts], bool]

_NOTHING = ("", 0)  # What a lane that asks for no resources is filed under.


class _PoolWaitlist(Waitlist[QueueLane, Tier]):
    def __init__(self) -> None:
        super().__init__()
        self.marked: dict[str, None] = {}
        # In the lines of other resources, nobody would have room even if all tasks ended.
        self.contested: OrderedDict[str, None] = OrderedDict()


class Sleepers:
    def __init__(self) -> None:
        self._waitlists: dict[ResourcePool, _PoolWaitlist] = {}
        self._marked: dict[bytes, dict[ResourcePool, None]] = {}  # By group.
        # No line gains a lane while it is scanned, so these three wait for the end of the round.
        self._scanned: dict[tuple[ResourcePool, str], bool] = {}  # Whether the mark must stay.
        self._misfiled: dict[tuple[QueueLane, ResourcePool], bool] = {}  # Whether it was served.
        self._stirred: dict[ResourcePool, None] = {}  # These may have leases to recall.

    def add(self, lane: QueueLane, resource_pools: Iterable[ResourcePool]) -> None:
        """The lane is filed in these resource pools, or filed anew, at the end of the round."""
        for resource_pool in resource_pools:
            self._misfiled.setdefault((lane, resource_pool), False)

    def add_unseen(self, lane: QueueLane, resource_pool: ResourcePool) -> None:
        """Between rounds: the lane may use a new resource pool, which the next round tries."""
        self._file(lane, resource_pool, lambda *_: True)

    def remove(self, lane: QueueLane) -> None:
        for resource_pool in list(lane.filed_in):
            self._unfile(lane, resource_pool)

    def on_pool_lost(self, resource_pool: ResourcePool) -> None:
        if waitlist := self._waitlists.get(resource_pool):
            for lane in waitlist.waiters():
                self._unfile(lane, resource_pool)

    def on_freed(self, resource_pool: ResourcePool, amounts: Amounts | None) -> None:
        """None stands for any resource."""
        if waitlist := self._waitlists.get(resource_pool):
            for name in waitlist.names() if amounts is None else dict(amounts):
                if waitlist.lines(name):
                    waitlist.contested[name] = None
                    self._mark(resource_pool, name)

    def on_granted(self, lane: QueueLane, resource_pool: ResourcePool) -> None:
        if resource_pool in self._waitlists:
            self._stirred[resource_pool] = None
            if resource_pool in lane.filed_in:
                self._misfiled[lane, resource_pool] = True

    # A round of scheduling

    def any_marked(self, group: bytes) -> bool:
        return group in self._marked

    def with_room(self, group: bytes, is_unreserved: IsUnreserved) -> Iterator[Iterator[QueueLane]]:
        """For each marked line, the lanes that have what they lacked when their turn comes."""
        for resource_pool in self._marked.get(group, ()):
            waitlist = self._waitlists[resource_pool]
            self._stirred[resource_pool] = None
            for name in waitlist.marked:
                self._scanned[resource_pool, name] = False
                for tier, line in waitlist.lines(name).items():
                    yield self._scan(resource_pool, tier, line, is_unreserved)

    def first_in_line(self, resource_pool: ResourcePool, amounts: Amounts) -> Iterator[Queue]:
        """From each line for one of these resources, the first that only tasks keep waiting."""
        if waitlist := self._waitlists.get(resource_pool):
            for name, _ in amounts:
                for line in waitlist.lines(name).values():
                    if queue := next(self._contenders(resource_pool, line), None):
                        yield queue

    def end_round(
        self, is_unreserved: IsUnreserved, recall: Callable[[QueueLane, ResourcePool], None]
    ) -> None:
        while self._scanned:
            (resource_pool, name), stays = self._scanned.popitem()
            if not stays and resource_pool in self._waitlists:
                self._unmark(resource_pool, name)
        while self._misfiled or self._stirred:
            misfiled, self._misfiled = self._misfiled, {}
            for (lane, resource_pool), was_served in misfiled.items():
                if was_served and resource_pool in lane.filed_in:
                    self._waitlists[resource_pool].discard(lane)  # It goes to the back.
                if lane.queues and resource_pool.node.alive:
                    self._file(lane, resource_pool, is_unreserved)
            while self._stirred:
                self._recall_in(self._stirred.popitem()[0], recall)

    def _scan(
        self,
        resource_pool: ResourcePool,
        tier: Tier,
        line: Lane[QueueLane],
        is_unreserved: IsUnreserved,
    ) -> Iterator[QueueLane]:
        def fits(lack: Amounts) -> bool:
            if not _has_room(resource_pool, tier, lack):
                return False
            if not (is_free := is_unreserved(tier, resource_pool, lack)):
                self._scanned[resource_pool, lack[0][0]] = True  # A reservation ends unannounced.
            return is_free

        for lane in line.scan(fits):
            self.add(lane, (resource_pool,))
            yield lane

    def _contenders(self, resource_pool: ResourcePool, line: Lane[QueueLane]) -> Iterator[Queue]:
        fits = resource_pool.ledger.would_fit_after_tasks
        for lane in line.scan(fits):
            if queue := lane.find(fits):
                yield queue
            else:
                self.add(lane, (resource_pool,))

    def _recall_in(
        self, resource_pool: ResourcePool, recall: Callable[[QueueLane, ResourcePool], None]
    ) -> None:
        """It stops after two contenders at most, since each spares only its own leases."""
        if not (waitlist := self._waitlists.get(resource_pool)):
            return
        uncontested = []
        for name in waitlist.contested:
            if not resource_pool.recallable:
                break
            is_contested = False
            for line in waitlist.lines(name).values():
                for queue in self._contenders(resource_pool, line):
                    is_contested = True
                    recall(queue.lane, resource_pool)
                    if not resource_pool.recallable:
                        break
            if not is_contested:
                uncontested.append(name)
        for name in uncontested:
            del waitlist.contested[name]

    def _file(
        self, lane: QueueLane, resource_pool: ResourcePool, is_unreserved: IsUnreserved
    ) -> None:
        if resource_pool not in self._waitlists:
            self._waitlists[resource_pool] = _PoolWaitlist()
        waitlist, floor = self._waitlists[resource_pool], lane.floor or (_NOTHING,)
        has_room = partial(_has_room, resource_pool, lane.tier)
        lack = waitlist.first_lack(
            lane,
            floor,
            lambda lack: resource_pool.ledger.would_fit_after_tasks(lack) or has_room(lack),
            has_room,
            partial(is_unreserved, lane.tier, resource_pool),
        )
        lack, before = lack or floor[0], waitlist.lack_of(lane)
        waitlist.file(lane, lack, lane.tier)
        waitlist.contested[lack[0]] = lane.filed_in[resource_pool] = None
        if before and not waitlist.lines(before[0]):
            waitlist.contested.pop(before[0], None)
        if has_room((lack,)):  # Something else holds it back, so each round tries it.
            self._mark(resource_pool, lack[0])

    def _unfile(self, lane: QueueLane, resource_pool: ResourcePool) -> None:
        waitlist = self._waitlists[resource_pool]
        lack = waitlist.lack_of(lane)
        waitlist.discard(lane)
        del lane.filed_in[resource_pool]
        if lack and not waitlist.lines(lack[0]):
            waitlist.contested.pop(lack[0], None)
        if not waitlist:
            for name in list(waitlist.marked):
                self._unmark(resource_pool, name)
            del self._waitlists[resource_pool]

    def _mark(self, resource_pool: ResourcePool, name: str) -> None:
        self._waitlists[resource_pool].marked[name] = None
        self._marked.setdefault(resource_pool.group, {})[resource_pool] = None

    def _unmark(self, resource_pool: ResourcePool, name: str) -> None:
        names, group = self._waitlists[resource_pool].marked, resource_pool.group
        if name in names:
            del names[name]
            if not names:
                del self._marked[group][resource_pool]
                if not self._marked[group]:
                    del self._marked[group]

    def check_invariants(self) -> None:
        for resource_pool, waitlist in self._waitlists.items():
            assert waitlist and resource_pool.node.alive, "a waitlist was kept for nothing"
            for lane in waitlist.waiters():
                lack = waitlist.lack_of(lane)
                assert lane.queues and lack, "an empty lane sleeps"
                has_room = _has_room(resource_pool, lane.tier, (lack,))
                assert lack[0] in waitlist.marked or not has_room, "a lane has overslept"


def _has_room(resource_pool: ResourcePool, tier: Tier, amounts: Amounts) -> bool:
    ledger = resource_pool.ledger
    fits = ledger.fits(amounts) or (not tier.is_actor and ledger.fits_with_owed_cpus(amounts))
    return fits and not resource_pool.node.is_short_of_memory
