"""Starts what the fixtures ask for. Here the names from localray are Ray's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from localray import init, shutdown
from localray.cluster_utils import Cluster
from localray.core.additions import refuse
from localray.testing.shapes import STORE


class FixtureCluster(Cluster):
    def __init__(self, directory: str) -> None:
        super().__init__()

    def add_node(self, wait: bool = True, **node_args: Any) -> Any:
        given = {name: value for name, value in node_args.items() if value is not None}
        node = super().add_node(wait, **given)
        for method in ("kill", "freeze", "resume"):
            vars(node)[method] = partial(refuse, f"Node.{method}")
        return node

    def node_of(self, *args: Any, **kwargs: Any) -> Any:
        refuse("Cluster.node_of")

    def shutdown(self) -> None:
        shutdown()  # Ray will not remove the node that its driver is on.
        super().shutdown()


def start_runtime(directory: str, options: Mapping[str, Any]) -> Any:
    return init("local", **{"object_store_memory": STORE, **options})
