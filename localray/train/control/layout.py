"""How many workers fit, and which rank each gets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from localray.train.context import Position

_SLACK = 1e-6  # Sums of fractions are not exact.

Amounts = Mapping[str, float]


def how_many_fit(bundle: Amounts, nodes: Iterable[Amounts], strategy: str = "PACK") -> float:
    """How many workers fit into these nodes if they are idle.

    The number is infinite for workers that reserve nothing.
    """
    if not bundle:
        return math.inf
    counts = [
        min(int(node.get(name, 0) / amount + _SLACK) for name, amount in bundle.items())
        for node in nodes
    ]
    if strategy == "STRICT_PACK":
        return max(counts, default=0)
    return sum(map(bool, counts) if strategy == "STRICT_SPREAD" else counts)


def rank_order(nodes: Sequence[str], gpus: Sequence[Sequence[str]]) -> list[int]:
    """The workers' indexes, grouped by node and then in the order of their GPUs."""
    first = {node: index for index, node in reversed(list(enumerate(nodes)))}
    return sorted(range(len(nodes)), key=lambda i: (first[nodes[i]], [*map(_natural, gpus[i])]))


def positions(nodes: Sequence[str]) -> list[Position]:
    """Return the position of each rank, given the node that each rank is on."""
    members: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    return sorted(
        Position(rank, len(nodes), local_rank, len(ranks), node_rank)
        for node_rank, ranks in enumerate(members.values())
        for local_rank, rank in enumerate(ranks)
    )


def shared_gpus(nodes: Sequence[str], gpus: Sequence[Sequence[str]]) -> dict[str, str]:
    """For each node, all of the gang's GPUs there, as CUDA_VISIBLE_DEVICES names them."""
    found: dict[str, set[str]] = {}
    for node, ids in zip(nodes, gpus, strict=True):
        found.setdefault(node, set()).update(ids)
    return {node: ",".join(sorted(ids, key=_natural)) for node, ids in found.items() if ids}


def _natural(id: str) -> tuple[int, str]:
    return len(id), id
