"""Starts what the fixtures ask for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from localray.actor import ActorHandle
from localray.client.refs import ObjectRef
from localray.cluster_utils import Cluster, Node
from localray.driver import session
from localray.driver.context import RayContext
from localray.testing.conditions import PATIENCE, wait_until_running

_STORE = 150 * 2**20  # As a Cluster's nodes have, so that many tests fit side by side.


class FixtureCluster(Cluster):
    """A `Cluster` that keeps its logs for the report of a failed test."""

    def __init__(self, directory: str) -> None:
        super().__init__()
        self._directory = directory

    def add_node(self, wait: bool = True, **node_args: Any) -> Node:
        return super().add_node(wait, **{"temp_dir": self._directory, **node_args})

    def node_of(self, target: ObjectRef[Any] | ActorHandle[Any], timeout: float = PATIENCE) -> Node:
        """The node that runs a call or an actor, as soon as there is one."""
        nodes = {node.node_id: node for node in self.list_all_nodes()}
        return nodes[wait_until_running(target, timeout).node_id]


def start_runtime(directory: str, options: Mapping[str, Any]) -> RayContext:
    # A plain init() keeps no lineage, but here an object can be lost.
    settings = {"lineage_pinning_enabled": True, **(options.get("_system_config") or {})}
    defaults = {"object_store_memory": _STORE, "_temp_dir": directory}
    return session.init("local", **{**defaults, **options, "_system_config": settings})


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
