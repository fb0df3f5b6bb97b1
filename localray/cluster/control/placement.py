"""Which sites a demand may use, and which of them suits it best."""

import itertools

from localray.cluster.control.records import Demand, Group, Node, Site
from localray.core import labels, resources
from localray.core.resources import CPU
from localray.rpc.specs import Needs
from localray.rpc.values import Failure


class Placer:
    def __init__(self) -> None:
        self.nodes: dict[bytes, Node] = {}  # The living ones.
        self.groups: dict[bytes, Group] = {}  # Those that have not been removed.
        self._turns = itertools.count(1)

    def allowed(self, needs: Needs) -> list[Site]:
        """The sites where this could run, if nothing else did."""
        placement = needs.placement
        sites: list[Site]
        if placement.group:
            group = self.groups.get(placement.group)
            bundles = group.bundles if group else []
            chosen = bundles if placement.bundle < 0 else bundles[placement.bundle :][:1]
            sites = [bundle for bundle in chosen if bundle]
        else:
            sites = [node.site for node in self.nodes.values()]
        sites = [site for site in sites if site.ledger.could_ever_fit(needs.resources)]
        if placement.labels:
            sites = [s for s in sites if labels.matches(placement.labels, s.node.info.labels)]
        if placement.insistence != "wish":
            named = [site for site in sites if site.node.id == placement.node]
            return named if named or placement.insistence == "hard" else sites
        return sites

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

    def choose(self, demand: Demand, sites: list[Site]) -> Site:
        """Of the allowed sites that have room."""
        placement = demand.needs.placement
        if len(sites) > 1 and (rules := placement.preferred_labels):
            sites = [s for s in sites if labels.matches(rules, s.node.info.labels)] or sites
        if len(sites) == 1 or placement.group:
            return sites[0]
        if placement.spread:
            site = min(sites, key=lambda site: site.last_turn)
            site.last_turn = next(self._turns)
            return site
        if not (demand.needs.resources or placement.node) and demand.is_actor:
            # It books nothing, so only their number keeps such actors from piling up.
            return min(sites, key=lambda site: (CPU not in site.ledger.total, len(site.leases)))
        return min(
            sites,
            key=lambda site: (
                site.node.id != placement.node,
                bool(site.node.info.gpus),  # Keep GPU nodes' CPUs for what needs their GPUs.
                site.node is not demand.asker.node,
                site.ledger.load(),
            ),
        )
