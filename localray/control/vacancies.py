"""Finds the best node for a kind of demand, without looking at the nodes that have not changed."""

import heapq
from collections.abc import Callable

from localray.control.records import ResourcePool

Rank = tuple[float, ...]  # A lower rank is better.


class Changes:
    """Keeps resource pools in the order of their last change, so each reader can catch up alone."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: dict[ResourcePool, int] = {}

    def note(self, resource_pool: ResourcePool) -> None:
        self.count += 1
        self.latest.pop(resource_pool, None)
        self.latest[resource_pool] = self.count

    def since(self, count: int) -> list[ResourcePool]:
        resource_pools = []
        for resource_pool, number in reversed(self.latest.items()):
            if number <= count:
                break
            resource_pools.append(resource_pool)
        return resource_pools[::-1]


class Vacancies:
    """A heap of the resource pools that have room for one kind of demand.

    `rank` returns None for a full pool. Its answers are cached, so whatever alters one must be
    noted in `changes`.
    """

    def __init__(
        self,
        changes: Changes,
        allows: Callable[[ResourcePool], bool],
        rank: Callable[[ResourcePool], Rank | None],
    ) -> None:
        self._changes = changes
        self._allows = allows
        self._rank = rank
        self._seen = 0
        self._allowed: set[ResourcePool] = set()
        # An entry is out of date once its resource pool has changed again.
        self._heap: list[tuple[Rank, int, ResourcePool]] = []

    def allows_any(self) -> bool:
        """Whether any resource pool is allowed, even one that is full."""
        self._catch_up()
        return bool(self._allowed)

    def best(self, is_usable: Callable[[ResourcePool], bool]) -> ResourcePool | None:
        self._catch_up()
        heap, latest, passed = self._heap, self._changes.latest, []
        while heap:
            _, number, resource_pool = heap[0]
            if number != latest[resource_pool]:
                heapq.heappop(heap)
            elif is_usable(resource_pool):
                break
            else:
                passed.append(heapq.heappop(heap))
        found = heap[0][2] if heap else None
        for entry in passed:
            heapq.heappush(heap, entry)
        return found

    def _catch_up(self) -> None:
        if self._seen == self._changes.count:
            return
        latest = self._changes.latest
        for resource_pool in self._changes.since(self._seen):
            if not resource_pool.node.takes_work:
                self._allowed.discard(resource_pool)
            elif resource_pool in self._allowed or self._allows(resource_pool):
                self._allowed.add(resource_pool)
                if (rank := self._rank(resource_pool)) is not None:
                    heapq.heappush(self._heap, (rank, latest[resource_pool], resource_pool))
        self._seen = self._changes.count
        if len(self._heap) > 4 * len(self._allowed):
            self._heap = sorted(entry for entry in self._heap if entry[1] == latest[entry[2]])
