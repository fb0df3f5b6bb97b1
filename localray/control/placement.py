"""Decides which resource pools a demand may use, and which of them suits it best."""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache, partial

import msgspec

from localray.control.records import Demand, Group, Node, ResourcePool
from localray.control.vacancies import Changes, Rank, Vacancies
from localray.core import labels, resources
from localray.core.resources import CPU, GPU, Amounts
from localray.protocol.specs import Needs, Placement
from localray.protocol.values import Failure

_SPREAD_FROM = 0.5  # As in Ray, a node is packed up to this load, and then emptier ones go first.
_KINDS_KEPT = 256  # For any other kind of demand, the first search looks at every node.


class Placer:
    def __init__(self) -> None:
        self.nodes: dict[bytes, Node] = {}  # Only those that take work are here.
        self.draining: dict[bytes, Node] = {}  # The other living ones.
        self.groups: dict[bytes, Group] = {}  # Removed groups are not here.
        self.changes = Changes()  # It covers the nodes' own resource pools, and no bundles.
        self._turns = itertools.count(1)
        self._vacancies_by_kind = lru_cache(_KINDS_KEPT)(self._new_vacancies)

    def forget(self, node: Node) -> None:
        del self.changes.latest[node.resource_pool]
        self._vacancies_by_kind.cache_clear()  # Some may not have seen the node die yet.

    def allowed(self, needs: Needs) -> list[ResourcePool]:
        """The resource pools that could meet these needs if they were empty."""
        resource_pools = self.pinned_to(needs)
        if resource_pools is None:
            everywhere = (node.resource_pool for node in self.nodes.values())
            return [pool for pool in everywhere if _suits(needs, pool)]
        return resource_pools

    def allows(self, needs: Needs, resource_pool: ResourcePool) -> bool:
        resource_pools = self.pinned_to(needs)
        if resource_pools is None:
            return (
                not resource_pool.is_bundle
                and resource_pool.node.takes_work
                and _suits(needs, resource_pool)
            )
        return resource_pool in resource_pools

    def pinned_to(self, needs: Needs) -> list[ResourcePool] | None:
        """The allowed resource pools if the needs name a group or a node, and otherwise None."""
        placement = needs.placement
        if placement.group:
            group = self.groups.get(placement.group)
            bundles, index = group.bundles if group else [], placement.bundle
            chosen = bundles if index < 0 else bundles[index : index + 1]
            return [bundle for bundle in chosen if bundle and _suits(needs, bundle)]
        if placement.insistence == "wish":
            return None
        if resource_pool := self.preferred(needs):
            return [resource_pool]
        return [] if placement.insistence == "hard" else None

    def preferred(self, needs: Needs) -> ResourcePool | None:
        node = self.nodes.get(needs.placement.node)
        return node.resource_pool if node and _suits(needs, node.resource_pool) else None

    def in_effect(self, needs: Needs) -> Placement:
        """The placement, but one that softly insists on a node that cannot do only wishes."""
        if needs.placement.insistence == "soft" and not self.preferred(needs):
            return msgspec.structs.replace(needs.placement, insistence="wish")
        return needs.placement

    def thriftier_than(self, bundle: ResourcePool, needs: Needs) -> list[ResourcePool]:
        """The allowed bundles in which these needs would stand in the way of less."""
        if not (waste := _waste(needs.resources, bundle)) > (False, 0):
            return []
        return [other for other in self.allowed(needs) if _waste(needs.resources, other) < waste]

    def preferred_to(self, found: ResourcePool, needs: Needs) -> list[ResourcePool]:
        """The nodes that these needs would rather have, by an affinity or an earlier selector."""
        if preferred := self.preferred(needs):
            return [] if preferred is found else [preferred]
        if not (needs.placement.fallbacks and (choice := _choice(needs.placement, found.node))):
            return []
        return [p for p in self.allowed(needs) if _choice(needs.placement, p.node) < choice]

    def is_feasible(self, needs: Needs, is_actor: bool) -> bool:
        if (resource_pools := self.pinned_to(needs)) is None:
            return self._vacancies(needs, is_actor).allows_any()
        return bool(resource_pools)

    def has_room_after_tasks(self, needs: Needs) -> bool:
        """Whether an allowed resource pool has room, or will have once its tasks have ended."""
        if (resource_pools := self.pinned_to(needs)) is None:
            return bool(self._vacancies(needs, None).best(lambda _: True))
        return any(_rank_after_tasks(needs.resources, pool) for pool in resource_pools)

    def refusal(self, demand: Demand) -> Failure | None:
        """Why no resource pool will ever be allowed for this demand, if that is certain."""
        placement, kind = demand.needs.placement, "Actor" if demand.is_actor else "Task"
        wanted = f"{demand.name} needs {resources.describe(demand.needs.resources)}"
        if placement.group and placement.group not in self.groups:
            message = f"The placement group corresponding to this {kind.lower()} has been removed."
            return Failure(f"{kind}PlacementGroupRemoved", message)
        if placement.group and all(self.groups[placement.group].bundles):
            return Failure(
                f"{kind}UnschedulableError", f"{wanted}, which fits none of its bundles."
            )
        if placement.insistence == "hard":
            problem = "cannot hold that" if placement.node in self.nodes else "is dead or unknown"
            problem = "is draining" if placement.node in self.draining else problem
            message = f"{wanted} on node {placement.node.hex()}, which {problem}. Try soft=True."
            return Failure(f"{kind}UnschedulableError", message)
        if names_nodes(placement):
            rules = labels.describe(placement.labels)
            message = f"{wanted} on a node with {rules}, but no such node is alive and can hold it."
            if any(has_labels(placement, node) for node in self.draining.values()):
                message = f"{wanted} on a node with {rules}, which is draining."
            return Failure(f"{kind}UnschedulableError", message)
        return None

    def choose(
        self,
        needs: Needs,
        is_actor: bool,
        home: Node | None,
        is_usable: Callable[[ResourcePool], bool],
    ) -> ResourcePool | None:
        """The best of the allowed resource pools that have room. `home` is the asker's node."""
        resource_pools = self.pinned_to(needs)
        if resource_pools is None:
            if not (best := self._vacancies(needs, is_actor).best(is_usable)):
                return None
            # `best` is ranked for all demands of this kind. Only the preferred node and the asker's
            # own node can rank higher for this particular demand.
            special = (self.preferred(needs), home.resource_pool if home else None)
            resource_pools = [
                best,
                *(p for p in special if p and p is not best and self.allows(needs, p)),
            ]
        ranks = {
            resource_pool: rank
            for resource_pool in resource_pools
            if (rank := _rank(needs, is_actor, resource_pool, home)) and is_usable(resource_pool)
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    def on_granted(self, demand: Demand, resource_pool: ResourcePool) -> None:
        if demand.needs.placement.spread:
            resource_pool.last_turn = next(self._turns)

    def _vacancies(self, needs: Needs, is_actor: bool | None) -> Vacancies:
        """With None for `is_actor`, a pool counts as vacant if only tasks fill it."""
        placement = needs.placement
        rules = placement.labels, placement.preferred_labels, placement.fallbacks
        return self._vacancies_by_kind(needs.resources, is_actor, placement.spread, *rules)

    def _new_vacancies(
        self,
        amounts: Amounts,
        is_actor: bool | None,
        spread: bool,
        hard: labels.Rules,
        soft: labels.Rules,
        fallbacks: tuple[labels.Rules, ...],
    ) -> Vacancies:
        placement = Placement(
            spread=spread, labels=hard, preferred_labels=soft, fallbacks=fallbacks
        )
        needs = Needs(amounts, "", placement)
        if is_actor is None:
            rank = partial(_rank_after_tasks, amounts)
        else:
            rank = partial(_rank, needs, is_actor)
        return Vacancies(self.changes, partial(_suits, needs), rank)


def names_nodes(placement: Placement) -> bool:
    """Whether its labels admit only nodes of given ids, so that no new node could help."""
    return bool(placement.labels) and all(
        any(key == labels.NODE_ID and values and not negated for key, values, negated in rules)
        for rules in (placement.labels, *placement.fallbacks)
    )


def has_labels(placement: Placement, node: Node) -> bool:
    return not placement.labels or _choice(placement, node) < math.inf


def _choice(placement: Placement, node: Node) -> float:
    """The position of the first selector that admits the node."""
    selectors = enumerate((placement.labels, *placement.fallbacks))
    return next((n for n, rules in selectors if labels.matches(rules, node.info.labels)), math.inf)


def _suits(needs: Needs, resource_pool: ResourcePool) -> bool:
    fits = resource_pool.ledger.could_ever_fit(needs.resources)
    return fits and has_labels(needs.placement, resource_pool.node)


def _waste(amounts: Amounts, bundle: ResourcePool) -> tuple[bool, int]:
    """What a bundle has beyond the resources asked for: whether GPUs, and how many kinds in all."""
    unasked = bundle.ledger.total.keys() - dict(amounts) if amounts else set()
    return GPU in unasked, len(unasked)


def _rank_after_tasks(amounts: Amounts, resource_pool: ResourcePool) -> Rank | None:
    ledger = resource_pool.ledger
    fits = ledger.would_fit_after_tasks(amounts) or ledger.fits_with_owed_cpus(amounts)
    return (0,) if fits else None


def _rank(
    needs: Needs, is_actor: bool, resource_pool: ResourcePool, home: Node | None = None
) -> Rank | None:
    """Rank a resource pool, or return None if it has no room."""
    placement, node, ledger = needs.placement, resource_pool.node, resource_pool.ledger
    if node.is_short_of_memory:
        return None
    fits = ledger.fits(needs.resources)
    if not fits and (is_actor or not ledger.fits_with_owed_cpus(needs.resources)):
        return None
    rules = placement.preferred_labels
    choice = _choice(placement, node) if placement.fallbacks else 0
    first = not fits, choice, bool(rules) and not labels.matches(rules, node.info.labels)
    if placement.group:
        # The plainest and smallest bundle goes first, since the others are meant for other work.
        sizes = (ledger.total[name] for name, _ in needs.resources)
        return *first, *_waste(needs.resources, resource_pool), *sizes
    if placement.spread:
        return *first, resource_pool.last_turn, node.number
    if is_actor and not needs.resources:
        # Such actors book nothing, so they would pile up on one node unless leases were counted.
        is_elsewhere, has_no_cpus = node.id != placement.node, CPU not in ledger.total
        return *first, is_elsewhere, has_no_cpus, len(resource_pool.leases), node.number
    load = ledger.load()
    return (
        *first,
        node.id != placement.node,
        bool(node.info.gpus),  # Keep GPU nodes' CPUs for what needs their GPUs.
        load if load >= _SPREAD_FROM else 0,
        node is not home,
        node.number,
    )
