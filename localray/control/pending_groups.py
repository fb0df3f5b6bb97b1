"""Keeps the groups that wait, and finds those that fit without trying each.

Groups that differ only in their amounts share a lane (see `lanes.py`), whose amounts are those of
all bundles in a row. A group that has lost some of its bundles has a lane to itself.

A few lanes are awake, and are tried whenever anything is freed. Any other sleeps on a waitlist,
under a resource of which its *hosts* together have too little, until some of that is freed.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

import msgspec

from localray.control import bundle_placement
from localray.control.bundle_placement import Plan
from localray.control.lanes import Lane
from localray.control.ledger import Ignoring
from localray.control.records import Group, Node, ResourcePool
from localray.control.waitlists import Waitlist
from localray.core import labels
from localray.core.resources import Amounts

MOST_AWAKE = 8

Hosts = tuple[Node, ...]  # The nodes that could hold one of a lane's bundles.


class _GroupLane(Lane[Group]):
    def __init__(self, key: Hashable) -> None:
        super().__init__()
        self.key = key

    def least_needs(self, nodes: Iterable[Node]) -> tuple[Amounts, Hosts]:
        """What any of its groups needs at least, for all its missing bundles, and from where."""
        group, rest, total = self.newest, iter(self.floor), Counter[str]()
        kinds: set[tuple[Amounts, labels.Rules]] = set()
        for amounts, rules, placed in zip(
            group.spec.bundles, group.spec.labels, group.bundles, strict=True
        ):
            least = tuple(itertools.islice(rest, len(amounts)))
            if not placed:
                total.update(dict(least))
                kinds.add((least, rules))

        def is_host(node: Node) -> bool:
            fits, its_labels = node.resource_pool.ledger.could_ever_fit, node.info.labels
            return any(fits(least) and labels.matches(rules, its_labels) for least, rules in kinds)

        return tuple(total.items()), tuple(filter(is_host, nodes))


class PendingGroups:
    def __init__(self, nodes: dict[bytes, Node]) -> None:
        self._nodes = nodes
        self._arrivals = itertools.count()
        self._entries: dict[Group, tuple[int, _GroupLane]] = {}  # Its arrival and its lane.
        self._lanes: dict[Hashable, _GroupLane] = {}
        self._awake: dict[_GroupLane, None] = {}
        # A sleeper that is woken keeps its place here, unless one of its groups is placed.
        self._sleepers: Waitlist[_GroupLane, Hosts] = Waitlist()
        self._infeasible: dict[_GroupLane, None] = {}  # Only another node can help these.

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
        key = group if any(group.bundles) else (spec.strategy, spec.domain, *spec.labels, *names)
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = _GroupLane(key)
        self._entries[group] = next(self._arrivals), lane
        lane.append(group, tuple(itertools.chain.from_iterable(spec.bundles)))
        self._infeasible.pop(lane, None)
        self._awake[lane] = None

    def discard(self, group: Group) -> bool:
        """Returns whether the group was pending."""
        if group not in self._entries:
            return False
        lane = self._entries.pop(group)[1]
        lane.remove(group)
        if not lane:
            del self._lanes[lane.key]
            self._awake.pop(lane, None)
            self._infeasible.pop(lane, None)
            self._sleepers.discard(lane)
        return True

    def on_node_added(self) -> None:
        self._awake |= dict.fromkeys(self._lanes.values())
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

    def plan_without(self, group: Group, node: Node) -> Plan | None:
        """Find other nodes for the bundles that the group has on this one."""
        placed = [each.node if each and each.node is not node else None for each in group.bundles]
        return bundle_placement.plan(group.spec, placed, self._nodes.values(), "tasks")

    def placeable(self, freed: Iterable[str]) -> Iterator[tuple[Group, Plan]]:
        """The groups that fit now, oldest first. The caller must place each before the next."""
        lines = [line for name in sorted(freed) for line in self._sleepers.lines(name).items()]
        # Each entry has the rest of the line in which its lane was found.
        firsts: list[tuple[int, Group, _GroupLane, Iterator[_GroupLane]]] = []

        def look_in(lane: _GroupLane, rest: Iterator[_GroupLane]) -> bool:
            if group := self._oldest_that_fits(lane, "nothing"):
                heapq.heappush(firsts, (self._entries[group][0], group, lane, rest))
            return bool(group)

        def look_down(line: Iterator[_GroupLane]) -> None:
            for lane in line:
                if lane not in self._awake:
                    self._awake[lane] = None
                    if look_in(lane, line):
                        return

        for lane in self._awake:
            look_in(lane, iter(()))
        for hosts, line in lines:
            look_down(line.scan(partial(_has_enough, hosts, "nothing")))
        while firsts:
            _, group, lane, rest = heapq.heappop(firsts)
            if plan := self.plan(group, "nothing"):  # An older group may have taken its place.
                self._sleepers.discard(lane)
                yield group, plan
            look_in(lane, iter(()))
            look_down(rest)
        for hosts, line in lines:  # The first of each may have a claim.
            if first := line.find(partial(_has_enough, hosts, "tasks")):
                self._awake[first] = None

    def claims(self) -> dict[ResourcePool, list[Amounts]]:
        """What the oldest group of each lane needs, of those that would fit if all tasks ended.

        It covers the lanes that are awake, and then puts most of them to sleep.
        """
        claims: dict[ResourcePool, list[Amounts]] = {}
        awake = 0
        for lane in list(self._awake):
            if group := self._oldest_that_fits(lane, "tasks"):
                wanted: dict[Node, Counter[str]] = {}
                for index, node in (self.plan(group, "tasks") or {}).items():
                    wanted.setdefault(node, Counter()).update(dict(group.spec.bundles[index]))
                for node, amounts in wanted.items():
                    claims.setdefault(node.resource_pool, []).append(tuple(amounts.items()))
            elif not self._oldest_that_fits(lane, "everything"):
                self._infeasible[lane] = self._awake.pop(lane)
                self._sleepers.discard(lane)
                continue
            if lane in self._sleepers or awake >= MOST_AWAKE:
                self._put_to_sleep(lane, has_claim=bool(group))
            else:
                awake += 1
        return claims

    def _put_to_sleep(self, lane: _GroupLane, *, has_claim: bool) -> None:
        """It stays awake if it lacks no one resource, or is first for one that is partly free."""
        amounts, hosts = lane.least_needs(self._nodes.values())
        after_tasks = partial(_has_enough, hosts, "tasks")
        now = partial(_has_enough, hosts, "nothing")
        if not (lack := self._sleepers.first_lack(lane, amounts, after_tasks, now)):
            self._sleepers.discard(lane)
            return
        self._sleepers.file(lane, lack, hosts)
        is_first = has_claim and self._sleepers.lines(lack[0])[hosts].find(after_tasks) is lane
        if not (is_first and now(((lack[0], 1),))):
            del self._awake[lane]

    def _oldest_that_fits(self, lane: Lane[Group], ignoring: Ignoring) -> Group | None:
        return lane.find(lambda amounts: self.plan(lane.newest, ignoring, amounts))


def _has_enough(hosts: Hosts, ignoring: Ignoring, amounts: Amounts) -> bool:
    ledgers = [node.resource_pool.ledger for node in hosts if node.takes_work]
    return all(
        sum(max(0, ledger.room(name, ignoring)) for ledger in ledgers) >= amount
        for name, amount in amounts
    )
