"""Decides who gets which resources, and whose leases to ask back.

An event visits a few lanes (see `queues.py`), and those sleepers that it has made room for. Deeper
queues go first: children finish before new parents start, which keeps the number of processes near
the nesting depth.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter

from localray.control.overdrafts import pool_to_overdraw
from localray.control.placement import Placer, names_nodes
from localray.control.queues import NO_GROUP, Queue, QueueLane, Queues, Tier, Turn
from localray.control.records import Demand, Lease, Node, ResourcePool
from localray.control.sleepers import Sleepers
from localray.control.vacancies import Changes
from localray.core.clock import Clock
from localray.core.resources import CPU, Amounts, amount_of, describe
from localray.protocol.messages import Recall
from localray.protocol.values import Failure

# A large demand would starve while small ones take each CPU as it falls free. So once it has
# waited this many seconds, a resource pool is reserved for it.
_STARVING_AFTER = 0.2
# A reservation ends once a recalled lease has run on for this long, or CPUs would stay idle.
_LONGEST_RESERVATION = 0.5
# A preferred node may only look full, because of idle leases. They end within this time.
WAIT_FOR_PREFERRED = 0.03
# So many lanes of a group stay awake. Sleep costs a step for each node that a lane may use.
MOST_AWAKE = 8


class Scheduler:
    def __init__(self, placer: Placer, clock: Clock) -> None:
        self.placer = placer
        self.freed = False  # Resources have come back or been added, so a pending group may fit.
        self.freed_names: set[str] = set()  # Which resources those are.
        # While this is set, the server must schedule again after WAIT_FOR_PREFERRED.
        self.awaits_preferred_node = False
        # These resources are reserved for groups that only wait for running tasks to end.
        self.claims: dict[ResourcePool, list[Amounts]] = {}
        self._serving: Queue | None = None  # If `schedule` raises, this is the likely cause.
        self._clock = clock
        self._queues = Queues()
        self._sleepers = Sleepers()
        # Each group's bundles are scheduled apart, and so are the nodes, which count as NO_GROUP.
        self._changed: dict[bytes, None] = {}
        self._held_back: dict[bytes, None] = {}  # Something there waits only for time to pass.
        self._doubtful: dict[Queue, None] = {}  # It may be that these can never be served.
        self._impatient: dict[Queue, None] = {}  # These fail rather than wait.
        self._overdrawing: dict[Queue, None] = {}  # These wait only for the CPUs of tasks.
        # This covers only the nodes' own resource pools, and only those with a lease to recall.
        self._recallable = Changes()

    def on_changed(self, resource_pool: ResourcePool, freed: Amounts | None = None) -> None:
        """Call this when resources come back, or a bundle takes some. None stands for any."""
        self._changed[resource_pool.group] = None
        if not resource_pool.is_bundle:
            self.freed = True
            self.freed_names.update(resource_pool.ledger.total if freed is None else dict(freed))
        self._sleepers.on_freed(resource_pool, freed)
        self._note_change(resource_pool)

    def on_node_changed(self, node: Node) -> None:
        """The node has joined, has begun to drain, or has died."""
        if not node.takes_work:
            self._sleepers.on_pool_lost(node.resource_pool)
        for bundle in () if node.alive else node.bundles:
            self._sleepers.on_pool_lost(bundle)
        self.on_changed(node.resource_pool)
        for lane in self._queues.lanes(NO_GROUP):
            lane.is_known_feasible = False
            if lane.placement.node == node.id or names_nodes(lane.placement):
                self._reconsider(lane)
            elif lane.is_sleeper and self.placer.allows(lane.needs(lane.floor), node.resource_pool):
                self._sleepers.add_unseen(lane, node.resource_pool)

    def on_group_changed(self, group: bytes) -> None:
        """The group has been placed or removed, or has vacated some bundles."""
        for lane in self._queues.lanes(group):
            self._reconsider(lane)

    def _reconsider(self, lane: QueueLane) -> None:
        """The lane may now use other resource pools than before, or none."""
        lane.recalled_until, lane.is_filed = 0, False
        self._sleepers.remove(lane)
        self._queues.wake(lane)
        self._changed[lane.placement.group] = None
        self._doubtful |= dict.fromkeys(lane)

    def want(self, demand: Demand, count: int) -> None:
        placement = self.placer.in_effect(demand.needs)
        new_queue = self._queues.add(demand, placement, self._clock())
        if new_queue and (
            placement.group or placement.insistence == "hard" or names_nodes(placement)
        ):
            self._doubtful[new_queue] = None
        if new_queue and placement.fails_if_full:
            self._impatient[new_queue] = None
        if new_queue and placement.overdraws == "always":
            self._overdrawing[new_queue] = None
        demand.wanted += count
        self._changed[placement.group] = None

    def withdraw(self, demand: Demand) -> None:
        if demand.wanted:
            demand.wanted = 0
            if (lane := self._queues.remove(demand)) is not None:
                self._sleepers.remove(lane)
            demand.on_shrunk()

    def release(self, lease: Lease) -> None:
        resource_pool = lease.resource_pool
        self.set_blocked(lease, False)
        del resource_pool.leases[lease], lease.demand.leases[lease]
        self._stop_recalling(lease)
        resource_pool.recalled.pop(lease, None)
        resource_pool.ledger.give_back(lease.held, lease.gpus, lasting=lease.demand.is_actor)
        self.on_changed(resource_pool, lease.held)
        lease.demand.on_shrunk()
        if resource_pool.on_empty and not resource_pool.leases:
            resource_pool.on_empty()

    def set_blocked(self, lease: Lease, blocked: bool) -> None:
        """Unblocking never waits for the CPUs: the borrower might be waiting for this task."""
        if blocked != lease.blocked:
            lease.blocked, lease.blocked_changed_at = blocked, self._clock()
            cpus = tuple(item for item in lease.demand.needs.resources if item[0] == CPU)
            ledger = lease.resource_pool.ledger
            ledger.book(cpus, -1 if blocked else 1, lasting=lease.demand.is_actor)
            if lease.demand.is_actor:
                ledger.lent += amount_of(CPU, cpus) * (1 if blocked else -1)
            elif blocked:
                lease.resource_pool.blocked[lease] = None
            else:
                del lease.resource_pool.blocked[lease]
            self.on_changed(lease.resource_pool, cpus)

    def recall(self, lease: Lease) -> None:
        if lease.recalled_at is not None:
            return
        lease.recalled_at = lease.resource_pool.recalled[lease] = self._clock()
        self._stop_recalling(lease)
        if lease.worker:
            lease.worker.order(Recall(lease.id))

    def recall_all(self) -> None:
        """Recall every lease for tasks, except those inside bundles."""
        for lease in [lease for pool in self._recallable.latest for lease in pool.recallable]:
            self.recall(lease)

    def tick(self) -> None:
        # Reservations and waits for a better place expire without any event.
        self._changed |= self._held_back
        self._held_back.clear()

    def schedule(self, on_grant: Callable[[Lease], None]) -> None:
        """Grant all that fits, and recall what stands in the way of the rest."""
        while self._changed:
            if self._doubtful:
                self._refuse_impossible()
            groups, self._changed = self._changed, {}
            try:
                for group in groups:
                    self._serve(group, on_grant)
                if self._overdrawing:
                    self._overdraw(on_grant)
            except Exception:
                self._held_back |= groups  # The next tick tries again.
                raise
            if self._impatient:
                self._refuse_impatient()
        self._serving = None

    def refuse_culprit(self, explanation: str) -> None:
        """`schedule` has raised. Refuse what it was serving, or that would stop it every time."""
        queue, self._serving = self._serving, None
        while queue and queue.demands:
            self.withdraw(demand := queue.first)
            demand.on_refused(Failure("RaySystemError", f"It cannot be scheduled. {explanation}"))
        self.tick()

    def waiting(self) -> list[Queue]:
        return self._queues.all()

    def _refuse_impossible(self) -> None:
        """The demands in a queue are alike, so either all of them are refused or none is."""
        while self._doubtful:
            queue = self._serving = self._doubtful.popitem()[0]
            if not queue.demands or self.placer.is_feasible(queue.needs, queue.first.is_actor):
                continue
            while queue.demands and (failure := self.placer.refusal(demand := queue.first)):
                self.withdraw(demand)
                demand.on_refused(failure)

    def _refuse_impatient(self) -> None:
        for queue in list(self._impatient):
            is_recent = self._clock() - queue.since < _LONGEST_RESERVATION
            pools = self.placer.allowed(queue.needs)
            if not (is_recent and any(_may_be_idle(pool, queue) for pool in pools)):
                # A refusal would also take the leases whose workers are still starting.
                for demand in [d for d in queue.demands if all(each.worker for each in d.leases)]:
                    self.withdraw(demand)
                    demand.on_refused(_refusal_to_wait(demand))
            if queue.demands:
                self._held_back[NO_GROUP] = None
            else:
                del self._impatient[queue]

    # Granting

    def _serve(self, group: bytes, on_grant: Callable[[Lease], None]) -> None:
        if group == NO_GROUP:
            self.awaits_preferred_node = False
        lanes, any_marked = self._queues.awake(group), self._sleepers.any_marked(group)
        if not (lanes or any_marked):
            return
        ahead: list[Queue] = []  # These have been passed over, and may reserve what they need.

        def is_unreserved(tier: Tier, resource_pool: ResourcePool, amounts: Amounts) -> bool:
            turn = -tier.depth, math.inf
            return self._is_usable(amounts, turn, ahead, self._clock(), resource_pool)

        if len(lanes) == 1 and len(lanes[0].queues) == 1 and not any_marked:
            candidates: Iterable[Queue] = list(lanes[0])  # The usual case needs no search.
        else:
            seen, lines = set(lanes), self._sleepers.with_room(group, is_unreserved)
            candidates = heapq.merge(
                *(self._candidates(lane, ahead) for lane in lanes),
                *(self._candidates_in_line(line, seen, ahead) for line in lines),
                key=attrgetter("turn"),
            )
        for queue in candidates:
            self._serving = queue
            while queue.demands and (pool := self._find_resource_pool(queue, ahead)):
                on_grant(self._grant(queue, pool))
            if queue.demands:
                ahead.append(queue)
        self._serving = None
        self._leave_waiting([lane for lane in lanes if lane.queues])
        self._sleepers.end_round(is_unreserved, self._recall_in)

    def _overdraw(self, on_grant: Callable[[Lease], None]) -> None:
        for queue in list(self._overdrawing):
            self._serving, is_actor = queue, queue.lane.tier.is_actor
            while queue.demands and (pool := pool_to_overdraw(self.placer, queue.needs, is_actor)):
                on_grant(self._grant(queue, pool))
            if not queue.demands:
                del self._overdrawing[queue]
        self._serving = None

    def _leave_waiting(self, lanes: list[QueueLane]) -> None:
        """Recall what is in the way of these lanes, and put all but a few to sleep."""
        awake = 0
        for lane in lanes:
            if not (lane.placement.group or lane.is_known_feasible):
                needs = lane.needs(lane.floor)
                lane.is_known_feasible = self.placer.is_feasible(needs, lane.tier.is_actor)
            if may_be_served := lane.placement.group or lane.is_known_feasible:
                self._recall_for(lane)
            if may_be_served and not lane.is_sleeper and awake < MOST_AWAKE:
                awake += 1
                continue
            self._queues.put_to_sleep(lane)
            if not lane.is_filed:
                lane.is_filed = True
                self._sleepers.add(lane, self.placer.allowed(lane.needs(lane.floor)))

    def _candidates_in_line(
        self, line: Iterator[QueueLane], seen: set[QueueLane], ahead: list[Queue]
    ) -> Iterator[Queue]:
        for lane in line:
            if lane not in seen:
                seen.add(lane)
                yield from self._candidates(lane, ahead)

    def _candidates(self, lane: QueueLane, ahead: list[Queue]) -> Iterator[Queue]:
        """The queues of a lane that are worth a try, oldest first.

        Those are the ones that running tasks alone keep waiting, until one of them is passed over,
        and from then on only those that have room.
        """
        if len(lane.queues) == 1:
            yield from list(lane)
            return
        placer = self.placer
        passed_over: Queue | None = None

        def is_worth_trying(amounts: Amounts) -> bool:
            if passed_over is None:
                return placer.has_room_after_tasks(lane.needs(amounts))
            is_usable = partial(self._is_usable, amounts, passed_over.turn, ahead, self._clock())
            return bool(placer.choose(lane.needs(amounts), lane.tier.is_actor, None, is_usable))

        while queue := lane.find(is_worth_trying, after=passed_over):
            grants = queue.grants
            yield queue
            if queue.demands and queue.grants == grants:  # Otherwise it has gone to the back.
                passed_over = queue

    def _find_resource_pool(self, queue: Queue, ahead: list[Queue]) -> ResourcePool | None:
        moment, demand = self._clock(), queue.first
        is_usable = partial(self._is_usable, queue.resources, queue.turn, ahead, moment)
        found = self.placer.choose(queue.needs, demand.is_actor, demand.asker.node, is_usable)
        placement = queue.needs.placement
        has_wishes = placement.group or placement.node or placement.fallbacks
        if (
            found
            and has_wishes
            and self._awaits_better_than(found, queue, moment - queue.created_at)
        ):
            self._held_back[found.group] = None
            return None
        return found

    def _awaits_better_than(self, found: ResourcePool, queue: Queue, waited: float) -> bool:
        """Whether a better place may only look full, because of leases that a recall will end."""
        if found.is_bundle:
            # An actor keeps its bundle for good, and may so shut out the one that it was meant for.
            return (
                queue.lane.tier.is_actor
                and waited < _LONGEST_RESERVATION
                and any(
                    bundle.ledger.would_fit_after_tasks(queue.resources)
                    for bundle in self.placer.thriftier_than(found, queue.needs)
                )
            )
        if waited >= WAIT_FOR_PREFERRED:
            return False
        better = self.placer.preferred_to(found, queue.needs)
        may_end_soon = any(_may_be_idle(resource_pool, queue) for resource_pool in better)
        self.awaits_preferred_node |= may_end_soon
        return may_end_soon

    def _is_usable(
        self,
        amounts: Amounts,
        turn: Turn,
        ahead: list[Queue],
        moment: float,
        resource_pool: ResourcePool,
    ) -> bool:
        """Whether the resource pool is free of reservations by groups and by starving queues."""
        if not resource_pool.recalled:
            return True
        claims = list(self.claims.get(resource_pool, ()))
        sleeping = self._sleepers.first_in_line(resource_pool, amounts)
        for queue in (*ahead, *(queue for queue in sleeping if queue.turn < turn)):
            is_starving = moment - queue.since > _STARVING_AFTER
            if is_starving and self.placer.allows(queue.needs, resource_pool):
                claims.append(queue.resources)
        if any(_is_reserved(resource_pool, claim, amounts, moment) for claim in claims):
            self._held_back[resource_pool.group] = None
            return False
        return True

    def _grant(self, queue: Queue, resource_pool: ResourcePool) -> Lease:
        demand = queue.first
        if demand.wanted == 1:
            self.withdraw(demand)
        else:
            demand.wanted -= 1
            queue.demands.move_to_end(demand)
        self._queues.on_served(queue, self._clock())
        gpus = resource_pool.ledger.take(queue.resources, lasting=demand.is_actor)
        lease = Lease(demand, resource_pool, gpus, queue.since)
        resource_pool.leases[lease] = demand.leases[lease] = None
        if not demand.is_actor:
            resource_pool.recallable[lease] = None
        self.placer.on_granted(demand, resource_pool)
        self._sleepers.on_granted(queue.lane, resource_pool)
        self._note_change(resource_pool)
        return lease

    # Recalling

    def _recall_for(self, lane: QueueLane) -> None:
        if lane.recalled_until and lane.recalled_until == self._recallable.count:
            return  # No node has a lease to recall that it did not have last time.
        needs = lane.needs(lane.floor)
        if (resource_pools := self.placer.pinned_to(needs)) is None:
            changed = self._recallable.since(lane.recalled_until)
            resource_pools = [pool for pool in changed if self.placer.allows(needs, pool)]
            lane.recalled_until = self._recallable.count
        for resource_pool in resource_pools:
            self._recall_in(lane, resource_pool)

    def _recall_in(self, lane: QueueLane, resource_pool: ResourcePool) -> None:
        fits = resource_pool.ledger.would_fit_after_tasks
        if not (resource_pool.recallable and (queue := lane.find(fits))):
            return
        # Taking a lease from a demand only to give it back would be a waste.
        is_alone = len(queue.demands) == 1 and not lane.find(fits, after=queue)
        lane.spares_leases |= is_alone
        for lease in list(resource_pool.recallable):
            if not (is_alone and lease.demand is queue.first):
                self.recall(lease)

    def _note_change(self, resource_pool: ResourcePool) -> None:
        if not resource_pool.is_bundle:
            self.placer.changes.note(resource_pool)
            if resource_pool.recallable:
                self._recallable.note(resource_pool)

    def _stop_recalling(self, lease: Lease) -> None:
        lease.resource_pool.recallable.pop(lease, None)
        if not lease.resource_pool.recallable:
            self._recallable.latest.pop(lease.resource_pool, None)

    def check_invariants(self) -> None:
        for node in (self.placer.nodes | self.placer.draining).values():
            for resource_pool in (node.resource_pool, *node.bundles):
                left = dict(resource_pool.ledger.total)
                for bundle in node.bundles if resource_pool is node.resource_pool else ():
                    for name, amount in bundle.ledger.total.items():
                        left[name] -= amount
                for lease in resource_pool.leases:
                    for name, amount in lease.held:
                        left[name] -= amount
                assert left == resource_pool.ledger.available, "a resource is miscounted"
            assert bool(node.resource_pool.recallable) == (
                node.resource_pool in self._recallable.latest
            ), "a lease cannot be recalled"
        self._queues.check_invariants()
        self._sleepers.check_invariants()


def _may_be_idle(resource_pool: ResourcePool, queue: Queue) -> bool:
    """Whether the queue may lack room there only because of other demands' idle leases."""
    leases = (*resource_pool.recallable, *resource_pool.recalled)
    others = (lease for lease in leases if not lease.blocked and lease.demand not in queue.demands)
    return any(others) and resource_pool.ledger.would_fit_after_tasks(queue.resources)


def _refusal_to_wait(demand: Demand) -> Failure:
    message = (
        f"{demand.name} needs {describe(demand.needs.resources)} on node "
        f"{demand.needs.placement.node.hex()}, which is full. To wait, drop _fail_on_unavailable."
    )
    return Failure(f"{'Actor' if demand.is_actor else 'Task'}UnschedulableError", message)


def _is_reserved(
    resource_pool: ResourcePool, claim: Amounts, wanted: Amounts, moment: float
) -> bool:
    """Whether granting `wanted` would take what an older `claim` is about to get."""
    ledger = resource_pool.ledger
    short = {name for name, amount in claim if ledger.available.get(name, 0) < amount}
    if short.isdisjoint(dict(wanted)) or not ledger.would_fit_after_tasks(claim):
        return False
    recalls = (at for lease, at in resource_pool.recalled.items() if not lease.blocked)
    earliest = next(recalls, None)
    return earliest is not None and moment - earliest < _LONGEST_RESERVATION
