"""Which sites a demand may use, and which of them suits it best."""

import itertools
from collections.abc import Callable
from functools import lru_cache, partial

from localray.cluster.control.records import Demand, Group, Node, Site
from localray.cluster.control.vacancies import Changes, Rank, Vacancies
from localray.core import labels, resources
from localray.core.resources import CPU, Amounts
from localray.rpc.specs import Needs, Placement
from localray.rpc.values import Failure

_KINDS_KEPT = 256  # For any other kind of demand, the first search looks at every node.


class Placer:
    def __init__(self) -> None:
        self.nodes: dict[bytes, Node] = {}  # The living ones.
        self.groups: dict[bytes, Group] = {}  # Those that have not been removed.
        self.changes = Changes()  # Of nodes' own sites.
        self._turns = itertools.count(1)
        self._kinds = lru_cache(_KINDS_KEPT)(self._new_vacancies)

    def allowed(self, needs: Needs) -> list[Site]:
        """The sites where this could run, if nothing else did."""
        sites = self.named(needs)
        if sites is None:
            return [node.site for node in self.nodes.values() if _suits(needs, node.site)]
        return sites

    def allows(self, needs: Needs, site: Site) -> bool:
        sites = self.named(needs)
        if sites is None:
            return site is site.node.site and site.node.alive and _suits(needs, site)
        return site in sites

    def named(self, needs: Needs) -> list[Site] | None:
        """The allowed sites of what is tied to a group or a node. None if it is not."""
        placement = needs.placement
        if placement.group:
            group = self.groups.get(placement.group)
            bundles, index = group.bundles if group else [], placement.bundle
            chosen = bundles if index < 0 else bundles[index : index + 1]
            return [bundle for bundle in chosen if bundle and _suits(needs, bundle)]
        if placement.insistence == "wish":
            return None
        if site := self.preferred(needs):
            return [site]
        return [] if placement.insistence == "hard" else None

    def preferred(self, needs: Needs) -> Site | None:
        node = self.nodes.get(needs.placement.node)
        return node.site if node and _suits(needs, node.site) else None

    def is_feasible(self, demand: Demand) -> bool:
        sites = self.named(demand.needs)
        return self._vacancies(demand).has_sites() if sites is None else bool(sites)

    def refusal(self, demand: Demand) -> Failure | None:
        """For a demand with no allowed site: why there will never be one, if that is certain."""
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

    def choose(self, demand: Demand, is_usable: Callable[[Site], bool]) -> Site | None:
        """The best of the allowed sites that have room."""
        needs, home = demand.needs, demand.asker.node
        sites = self.named(needs)
        if sites is None:
            if not (best := self._vacancies(demand).best(is_usable)):
                return None
            # Only these two can be better for this demand than for any other of its kind.
            special = (self.preferred(needs), home.site)
            sites = [best, *(s for s in special if s and s is not best and self.allows(needs, s))]
        ranks = {
            site: rank
            for site in sites
            if (rank := _rank(needs, demand.is_actor, site, home)) and is_usable(site)
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    def on_granted(self, demand: Demand, site: Site) -> None:
        if demand.needs.placement.spread:
            site.last_turn = next(self._turns)

    def _vacancies(self, demand: Demand) -> Vacancies:
        placement, amounts = demand.needs.placement, demand.needs.resources
        rules = placement.labels, placement.preferred_labels
        return self._kinds(amounts, demand.is_actor, placement.spread, *rules)

    def _new_vacancies(
        self, amounts: Amounts, is_actor: bool, spread: bool, hard: labels.Rules, soft: labels.Rules
    ) -> Vacancies:
        needs = Needs(amounts, "", Placement(spread=spread, labels=hard, preferred_labels=soft))
        return Vacancies(self.changes, partial(_suits, needs), partial(_rank, needs, is_actor))


def _suits(needs: Needs, site: Site) -> bool:
    rules = needs.placement.labels
    return site.ledger.could_ever_fit(needs.resources) and (
        not rules or labels.matches(rules, site.node.info.labels)
    )


def _rank(needs: Needs, is_actor: bool, site: Site, home: Node | None = None) -> Rank | None:
    """None if it has no room. `home` is the node of whoever asks."""
    placement, node, ledger = needs.placement, site.node, site.ledger
    fits = ledger.fits(needs.resources)
    if not fits and (is_actor or not ledger.fits_what_is_owed(needs.resources)):
        return None
    rules = placement.preferred_labels
    first = not fits, bool(rules) and not labels.matches(rules, node.info.labels)
    if placement.group:
        return first
    if placement.spread:
        return *first, site.last_turn, node.number
    if is_actor and not needs.resources:
        # It books nothing, so only their number keeps such actors from piling up.
        is_elsewhere, has_no_cpus = node.id != placement.node, CPU not in ledger.total
        return *first, is_elsewhere, has_no_cpus, len(site.leases), node.number
    return (
        *first,
        node.id != placement.node,
        bool(node.info.gpus),  # Keep GPU nodes' CPUs for what needs their GPUs.
        node is not home,
        ledger.load(),
        node.number,
    )
