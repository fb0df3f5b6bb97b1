"""Finds the best node for a kind of demand, without looking at the nodes that have not changed."""

import heapq
from collections.abc import Callable

from localray.cluster.control.records import Site

Rank = tuple[float, ...]  # The lower, the better.


class Changes:
    """Sites in the order of their last change, so that each reader can catch up by itself."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: dict[Site, int] = {}

    def note(self, site: Site) -> None:
        self.count += 1
        self.latest.pop(site, None)
        self.latest[site] = self.count

    def since(self, count: int) -> list[Site]:
        sites = []
        for site, number in reversed(self.latest.items()):
            if number <= count:
                break
            sites.append(site)
        return sites[::-1]


class Vacancies:
    """`rank` gives None for a site with no room. Only a noted change may alter what it gives."""

    def __init__(
        self, changes: Changes, allows: Callable[[Site], bool], rank: Callable[[Site], Rank | None]
    ) -> None:
        self._changes = changes
        self._allows = allows
        self._rank = rank
        self._seen = 0
        self._allowed: set[Site] = set()
        # An entry is out of date once its site has changed again.
        self._heap: list[tuple[Rank, int, Site]] = []

    def has_sites(self) -> bool:
        """Whether any is allowed, be it full."""
        self._catch_up()
        return bool(self._allowed)

    def best(self, is_usable: Callable[[Site], bool]) -> Site | None:
        self._catch_up()
        heap, latest, passed = self._heap, self._changes.latest, []
        while heap:
            _, number, site = heap[0]
            if number != latest[site]:
                heapq.heappop(heap)
            elif is_usable(site):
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
        for site in self._changes.since(self._seen):
            if not site.node.alive:
                self._allowed.discard(site)
            elif site in self._allowed or self._allows(site):
                self._allowed.add(site)
                if (rank := self._rank(site)) is not None:
                    heapq.heappush(self._heap, (rank, latest[site], site))
        self._seen = self._changes.count
        if len(self._heap) > 4 * len(self._allowed):
            self._heap = sorted(entry for entry in self._heap if entry[1] == latest[entry[2]])
