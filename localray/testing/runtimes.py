"""Starts what the fixtures ask for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from localray.actor import ActorHandle
from localray.client import portability
from localray.client.refs import ObjectRef
from localray.cluster_utils import Cluster, Node
from localray.driver import session
from localray.driver.context import RayContext
from localray.testing.conditions import wait_until_running
from localray.testing.shapes import STORE
from localray.testing.waiting import PATIENCE


class FixtureCluster(Cluster):
    """A `Cluster` that keeps its logs for the report of a failed test."""

    def __init__(self, directory: str) -> None:
        super().__init__()
        self._directory = directory

    def add_node(self, wait: bool = True, **node_args: Any) -> Node:
        return super().add_node(wait, **{"temp_dir": self._directory, **node_args})

    def node_of(self, target: ObjectRef[Any] | ActorHandle[Any], timeout: float = PATIENCE) -> Node:
        """The node that runs a call or an actor, as soon as there is one."""
        portability.note("Cluster.node_of")
        nodes = {node.node_id: node for node in self.list_all_nodes()}
        return nodes[wait_until_running(target, timeout).node_id]


def start_runtime(directory: str, options: Mapping[str, Any]) -> RayContext:
    # A plain init() keeps no lineage, but here an object can be lost.
    settings = {"lineage_pinning_enabled": True, **(options.get("_system_config") or {})}
    defaults = {"object_store_memory": STORE, "_temp_dir": directory}
    return session.init("local", **{**defaults, **options, "_system_config": settings})
