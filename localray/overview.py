"""Questions about the cluster as a whole."""

from __future__ import annotations

from collections import Counter
from typing import Any

from localray.client import current, portability
from localray.core import resources
from localray.driver.access import connected, running
from localray.protocol.addresses import LOCAL_IP
from localray.protocol.messages import ListActorNames, ListNodes, NodeStatus, RenewWorkers


def nodes() -> list[dict[str, Any]]:
    """A description of each node, dead ones too."""
    return [
        {
            "NodeID": info.id.hex(),
            "Alive": not info.death,
            "NodeManagerAddress": info.ip,
            "NodeManagerHostname": info.hostname,
            "NodeManagerPort": info.port,
            "NodeName": info.ip,
            "DeathReasonMessage": info.death,
            "Draining": drain is not None,
            "alive": not info.death,
            "Resources": {} if info.death else resources.to_floats(info.resources),
            "Labels": info.labels,
        }
        for info, drain in ((node.info, node.drain) for node in running().control.ask(ListNodes()))
    ]


def cluster_resources() -> dict[str, float]:
    """The resources of all living nodes together."""
    return _total([status.info.resources for status in living_nodes()])


def available_resources() -> dict[str, float]:
    """The resources that are free now. Those that are used up are left out."""
    return _total([status.available for status in living_nodes() if not status.drain])


def draining_nodes() -> dict[str, float]:
    """The id of each node that drains, and its deadline as `time.time()` counts, or infinity.

    Control tells every process of a change, so this never waits. Ray has no such function.
    """
    portability.note("util.draining_nodes")
    return {node.hex(): deadline for node, deadline in running().control.draining.items()}


def list_named_actors(all_namespaces: bool = False) -> list[str] | list[dict[str, str]]:
    """The names of living actors in this namespace, or the names and namespaces of all."""
    client = connected()
    names = client.control.ask(ListActorNames())
    if all_namespaces:
        return [{"name": name, "namespace": namespace} for namespace, name in names]
    return [name for namespace, name in names if namespace == client.context.job.namespace]


def get_node_ip_address(address: str | None = None) -> str:
    """This host's address in its cluster. Nothing is probed, so `address` has no effect."""
    return current.client.context.access.ip if current.client else LOCAL_IP


def renew_workers() -> None:
    """Run all later tasks in fresh processes, which import edited modules anew.

    Running tasks finish, and actors and objects are left alone. Ray has no such function.
    """
    portability.note("util.renew_workers")
    client = connected()
    client.control.ask(RenewWorkers())
    client.serializer.modules.note_fresh_workers()
    client.reactor.call_soon(client.task_queues.stop_using_leases)


def living_nodes() -> list[NodeStatus]:
    return [status for status in running().control.ask(ListNodes()) if not status.info.death]


def _total(per_node: list[resources.Amounts]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for amounts in per_node:
        total += Counter(dict(amounts))
    return resources.to_floats(total.items())
