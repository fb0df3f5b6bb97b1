"""Gives a fixture's cluster the shape that the test asks for, on either engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from localray.cluster_utils import Cluster

STORE = 150 * 2**20  # As a Cluster's nodes have, so that many tests fit side by side.


def start_nodes(
    cluster: Cluster,
    /,
    *,
    num_nodes: int | None = None,
    nodes: list[Mapping[str, Any]] | None = None,
    do_init: bool = True,
    namespace: str | None = None,
    _system_config: Mapping[str, Any] | None = None,
    **common: Any,
) -> None:
    """`common` are arguments of `add_node` for every node, and `nodes` has those of each."""
    if nodes is None:
        if not isinstance(num_nodes, int) or num_nodes < 0:
            raise ValueError(f"num_nodes must be an int, 0 or more, but got {num_nodes!r}.")
        nodes = [{}] * num_nodes
    elif num_nodes is not None:
        raise ValueError("Give either num_nodes or nodes, not both.")
    if not isinstance(nodes, list | tuple) or not all(isinstance(n, Mapping) for n in nodes):
        raise TypeError(
            f"nodes must be a list of dicts of add_node() arguments, but got {nodes!r}. For a "
            "number of like nodes, use num_nodes."
        )
    for node in nodes:
        settings = {} if cluster.address else {"_system_config": _system_config}
        cluster.add_node(**{**settings, **common, **node})
    if nodes and do_init:
        cluster.connect(namespace)
