"""Chooses a node for each bundle of a placement group. It books nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence

from localray.control.ledger import Ignoring, Ledger, Shares
from localray.control.records import Node
from localray.core import labels
from localray.core.resources import CPU, GPU, amount_of
from localray.protocol.specs import GroupSpec

Plan = dict[int, Node]  # By bundle index, in the order in which they were found to fit.

_MOST_BACKTRACKS = 100


def plan(
    spec: GroupSpec, placed: Sequence[Node | None], nodes: Iterable[Node], ignoring: Ignoring
) -> Plan | None:
    """Place the bundles that are not placed yet, all or none."""

    def rank(node: Node) -> tuple[bool, bool, float]:
        """GPU nodes are kept for the bundles that need them."""
        return (
            node.id != spec.preferred_node,
            bool(node.info.gpus),
            node.resource_pool.ledger.load(),
        )

    nodes = sorted(nodes, key=rank)
    if not spec.domain:
        return _plan_among(spec, placed, nodes, ignoring)
    chosen = {node.info.labels[spec.domain] for node in placed if node}
    domains: dict[str, list[Node]] = {}
    for node in nodes:
        value = node.info.labels.get(spec.domain)
        if value is not None and (value in chosen or not chosen):
            domains.setdefault(value, []).append(node)
    plans = (_plan_among(spec, placed, members, ignoring) for members in domains.values())
    return next(filter(None, plans), None)


def _plan_among(
    spec: GroupSpec, placed: Sequence[Node | None], nodes: list[Node], ignoring: Ignoring
) -> Plan | None:
    if len(placed) == 1 and ignoring == "nothing":  # For one bundle, all strategies are alike.
        fit = (n for n in nodes if n.resource_pool.ledger.fits(spec.bundles[0]))
        return next(({0: n} for n in fit if labels.matches(spec.labels[0], n.info.labels)), None)

    def size(index: int) -> tuple[int, ...]:
        bundle = spec.bundles[index]
        rare = sum(name not in (CPU, GPU) for name, _ in bundle)
        return len(spec.labels[index]), amount_of(GPU, bundle), rare, amount_of(CPU, bundle)

    missing = sorted((i for i, node in enumerate(placed) if node is None), key=size, reverse=True)
    used = Counter(node for node in placed if node)

    if spec.strategy == "STRICT_SPREAD":
        return _place_apart(spec, missing, [node for node in nodes if node not in used], ignoring)
    if spec.strategy != "SPREAD":
        for node in [node for node in used if node.takes_work] or nodes:
            if found := _place_greedily(spec, missing, [node], used, ignoring):
                return found
    if spec.strategy == "STRICT_PACK":
        return None
    return _place_greedily(spec, missing, nodes, used, ignoring)


def _copy_ledgers(spec: GroupSpec, nodes: list[Node], ignoring: Ignoring) -> dict[Node, Ledger]:
    names = {name for bundle in spec.bundles for name, _ in bundle}
    return {node: node.resource_pool.ledger.copy(names, ignoring) for node in nodes}


def _place_greedily(
    spec: GroupSpec, missing: list[int], nodes: list[Node], used: Counter[Node], ignoring: Ignoring
) -> Plan | None:
    """Put each bundle on the node that has the most of the group, or for SPREAD the fewest.

    The hardest bundle goes first. The search backtracks from a dead end, but only a limited number
    of times, because a full search for a bin packing could stall control.
    """
    ledgers = _copy_ledgers(spec, nodes, ignoring)
    counts, sign = Counter(used), 1 if spec.strategy == "SPREAD" else -1
    are_alike = len({(spec.bundles[index], spec.labels[index]) for index in missing}) == 1
    backtracks_left = 0 if are_alike or len(nodes) == 1 else _MOST_BACKTRACKS
    chosen: list[tuple[Node, Shares, list[Node]]] = []  # The list has the nodes not yet tried.
    while len(chosen) < len(missing):
        bundle, rules = spec.bundles[missing[len(chosen)]], spec.labels[missing[len(chosen)]]
        fit = [n for n in nodes if ledgers[n].fits(bundle) and labels.matches(rules, n.info.labels)]
        fit.sort(key=lambda node: sign * counts[node])
        while not fit:
            if not (chosen and backtracks_left):
                return None
            backtracks_left -= 1
            node, shares, fit = chosen.pop()
            bundle = spec.bundles[missing[len(chosen)]]
            ledgers[node].give_back(bundle, shares, lasting=True)
            counts[node] -= 1
        chosen.append((fit[0], ledgers[fit[0]].take(bundle, lasting=True), fit[1:]))
        counts[fit[0]] += 1
    return {index: node for index, (node, _, _) in zip(missing, chosen, strict=True)}


def _place_apart(
    spec: GroupSpec, missing: list[int], nodes: list[Node], ignoring: Ignoring
) -> Plan | None:
    """Give each bundle a node of its own. This is bipartite matching by augmenting paths."""
    if len(missing) > len(nodes):
        return None
    ledgers = _copy_ledgers(spec, nodes, ignoring)
    bundle_on: dict[Node, int] = {}

    def assign(index: int, tried: set[Node]) -> bool:
        bundle, rules = spec.bundles[index], spec.labels[index]
        for node in sorted(nodes, key=bundle_on.__contains__):
            if node in tried or not ledgers[node].fits(bundle):
                continue
            if labels.matches(rules, node.info.labels):
                tried.add(node)
                if node not in bundle_on or assign(bundle_on[node], tried):
                    bundle_on[node] = index
                    return True
        return False

    if all(assign(index, set()) for index in missing):
        return {index: node for node, index in bundle_on.items()}
    return None
