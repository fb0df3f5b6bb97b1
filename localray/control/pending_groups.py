"""Keeps the groups that wait, and finds those that fit without trying each.

Groups that differ only in their amounts share a lane (see `lanes.py`), whose amounts are those of
all bundles in a row. A group that has lost some of its bundles has a lane to itself.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator

import msgspec

from localray.control import bundle_placement
from localray.control.bundle_placement import Plan
from localray.control.lanes import Lane
from localray.control.ledger import Ignoring
from localray.control.records import Group, Node, ResourcePool
from localray.core.resources import Amounts


class PendingGroups:
    def __init__(self, nodes: dict[bytes, Node]) -> None:
        self._nodes = nodes
        self._arrivals = itertools.count()
        self._entries: dict[Group, tuple[int, Hashable]] = {}  # Its arrival and its lane's key.
        self._lanes: dict[Hashable, Lane[Group]] = {}
        self._infeasible: dict[Hashable, Lane[Group]] = {}  # Only another node can help these.

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, group: Group) -> bool:
        return group in self._entries

    def all(self) -> list[Group]:
        """Oldest first."""
        return list(self._entries)

    def add(self, group: Group) -> None:
        spec = group.spec
        names = (tuple(dict(bundle)) for bundle in spec.bundles)
        key = group if any(group.bundles) else (spec.strategy, *spec.labels, *names)
        self._entries[group] = next(self._arrivals), key
        if key not in self._lanes:
            self._lanes[key] = self._infeasible.pop(key, Lane())
        self._lanes[key].append(group, tuple(itertools.chain.from_iterable(spec.bundles)))

    def discard(self, group: Group) -> bool:
        """Returns whether the group was pending."""
        if group not in self._entries:
            return False
        key = self._entries.pop(group)[1]
        lanes = self._lanes if key in self._lanes else self._infeasible
        lanes[key].remove(group)
        if not lanes[key]:
            del lanes[key]
        return True

    def on_node_added(self) -> None:
        self._lanes |= self._infeasible
        self._infeasible.clear()

    def plan(self, group: Group, ignoring: Ignoring, amounts: Amounts = ()) -> Plan | None:
        """Find nodes for the group, or with `amounts` for a group like it that asks for those."""
        spec = group.spec
        if amounts:
            rest = iter(amounts)
            bundles = [tuple(itertools.islice(rest, len(bundle))) for bundle in spec.bundles]
            spec = msgspec.structs.replace(spec, bundles=bundles)
        placed = [bundle.node if bundle else None for bundle in group.bundles]
        return bundle_placement.plan(spec, placed, self._nodes.values(), ignoring)

    def placeable(self) -> Iterator[tuple[Group, Plan]]:
        """The groups that fit now, oldest first. The caller must place each before the next."""
        firsts: list[tuple[int, Group, Lane[Group]]] = []

        def look_in(lane: Lane[Group]) -> None:
            if group := self._oldest_that_fits(lane, "nothing"):
                heapq.heappush(firsts, (self._entries[group][0], group, lane))

        for lane in self._lanes.values():
            look_in(lane)
        while firsts:
            _, group, lane = heapq.heappop(firsts)
            if plan := self.plan(group, "nothing"):  # An older group may have taken its place.
                yield group, plan
            look_in(lane)

    def claims(self) -> dict[ResourcePool, list[Amounts]]:
        """What the oldest group of each lane needs, of those that would fit if all tasks ended."""
        claims: dict[ResourcePool, list[Amounts]] = {}
        for key, lane in list(self._lanes.items()):
            if group := self._oldest_that_fits(lane, "tasks"):
                wanted: dict[Node, Counter[str]] = {}
                for index, node in (self.plan(group, "tasks") or {}).items():
                    wanted.setdefault(node, Counter()).update(dict(group.spec.bundles[index]))
                for node, amounts in wanted.items():
                    claims.setdefault(node.resource_pool, []).append(tuple(amounts.items()))
            elif not self._oldest_that_fits(lane, "everything"):
                self._infeasible[key] = self._lanes.pop(key)
        return claims

    def _oldest_that_fits(self, lane: Lane[Group], ignoring: Ignoring) -> Group | None:
        return lane.find(lambda amounts: self.plan(lane.newest, ignoring, amounts))
