"""Which resource pools a demand may use, and which of them suits it best."""

import itertools
from collections.abc import Callable
from functools import lru_cache, partial

from localray.control.records import Demand, Group, Node, ResourcePool
from localray.control.vacancies import Changes, Rank, Vacancies
from localray.core import labels, resources
from localray.core.resources import CPU, Amounts
from localray.protocol.specs import Needs, Placement
from localray.protocol.values import Failure

_KINDS_KEPT = 256  # For any other kind of demand, the first search looks at every node.


class Placer:
    def __init__(self) -> None:
        self.nodes: dict[bytes, Node] = {}  # The living ones.
        self.groups: dict[bytes, Group] = {}  # Those that have not been removed.
        self.changes = Changes()  # Of nodes' own resource pools.
        self._turns = itertools.count(1)
        self._kinds = lru_cache(_KINDS_KEPT)(self._new_vacancies)

    def allowed(self, needs: Needs) -> list[ResourcePool]:
        """The resource pools where this could run, if nothing else did."""
        resource_pools = self.named(needs)
        if resource_pools is None:
            return [
                node.resource_pool
                for node in self.nodes.values()
                if _suits(needs, node.resource_pool)
            ]
        return resource_pools

    def allows(self, needs: Needs, resource_pool: ResourcePool) -> bool:
        resource_pools = self.named(needs)
        if resource_pools is None:
            return (
                resource_pool is resource_pool.node.resource_pool
                and resource_pool.node.alive
                and _suits(needs, resource_pool)
            )
        return resource_pool in resource_pools

    def named(self, needs: Needs) -> list[ResourcePool] | None:
        """The allowed resource pools of what is tied to a group or a node. None if it is not."""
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

    def is_feasible(self, demand: Demand) -> bool:
        resource_pools = self.named(demand.needs)
        return (
            self._vacancies(demand).has_sites() if resource_pools is None else bool(resource_pools)
        )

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
            message = f"{wanted} on node {placement.node.hex()}, which {problem}. Try soft=True."
            return Failure(f"{kind}UnschedulableError", message)
        return None

    def choose(
        self, demand: Demand, is_usable: Callable[[ResourcePool], bool]
    ) -> ResourcePool | None:
        """The best of the allowed resource pools that have room."""
        needs, home = demand.needs, demand.asker.node
        resource_pools = self.named(needs)
        if resource_pools is None:
            if not (best := self._vacancies(demand).best(is_usable)):
                return None
            # Only these two can be better for this demand than for any other of its kind.
            special = (self.preferred(needs), home.resource_pool)
            resource_pools = [
                best,
                *(s for s in special if s and s is not best and self.allows(needs, s)),
            ]
        ranks = {
            resource_pool: rank
            for resource_pool in resource_pools
            if (rank := _rank(needs, demand.is_actor, resource_pool, home))
            and is_usable(resource_pool)
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    def on_granted(self, demand: Demand, resource_pool: ResourcePool) -> None:
        if demand.needs.placement.spread:
            resource_pool.last_turn = next(self._turns)

    def _vacancies(self, demand: Demand) -> Vacancies:
        placement, amounts = demand.needs.placement, demand.needs.resources
        rules = placement.labels, placement.preferred_labels
        return self._kinds(amounts, demand.is_actor, placement.spread, *rules)

    def _new_vacancies(
        self, amounts: Amounts, is_actor: bool, spread: bool, hard: labels.Rules, soft: labels.Rules
    ) -> Vacancies:
        needs = Needs(amounts, "", Placement(spread=spread, labels=hard, preferred_labels=soft))
        return Vacancies(self.changes, partial(_suits, needs), partial(_rank, needs, is_actor))


def _suits(needs: Needs, resource_pool: ResourcePool) -> bool:
    rules = needs.placement.labels
    return resource_pool.ledger.could_ever_fit(needs.resources) and (
        not rules or labels.matches(rules, resource_pool.node.info.labels)
    )


def _rank(
    needs: Needs, is_actor: bool, resource_pool: ResourcePool, home: Node | None = None
) -> Rank | None:
    """None if it has no room. `home` is the node of whoever asks."""
    placement, node, ledger = needs.placement, resource_pool.node, resource_pool.ledger
    fits = ledger.fits(needs.resources)
    if not fits and (is_actor or not ledger.fits_what_is_owed(needs.resources)):
        return None
    rules = placement.preferred_labels
    first = not fits, bool(rules) and not labels.matches(rules, node.info.labels)
    if placement.group:
        return first
    if placement.spread:
        return *first, resource_pool.last_turn, node.number
    if is_actor and not needs.resources:
        # It books nothing, so only their number keeps such actors from piling up.
        is_elsewhere, has_no_cpus = node.id != placement.node, CPU not in ledger.total
        return *first, is_elsewhere, has_no_cpus, len(resource_pool.leases), node.number
    return (
        *first,
        node.id != placement.node,
        bool(node.info.gpus),  # Keep GPU nodes' CPUs for what needs their GPUs.
        node is not home,
        ledger.load(),
        node.number,
    )
