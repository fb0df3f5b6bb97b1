"""What the cluster, or the placement group of this process, has for a Dataset."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping

import localray
from localray.util.placement_group import PlacementGroup
from localray.util.pools.runtime_watch import RuntimeWatch


def capacity() -> Mapping[str, float]:
    """The resources that this process's tasks can use. Starts the runtime, if there is none."""
    RuntimeWatch().check_alive()
    total = localray.cluster_resources()
    if not (group := _enclosing_group()):
        return total
    bundles = sum(map(Counter, group.bundle_specs), Counter[str]())
    return {**bundles, "object_store_memory": total["object_store_memory"]}


def free_cpus(total: float) -> list[float]:
    """What no actor or placement group holds, since those may never end. Tasks do.

    There is a number for each node, unless nothing is held or this process is in a group.
    """
    group = _enclosing_group()
    if not group and localray.available_resources().get("CPU", 0) >= total:
        return [total]
    from localray.util import state

    group_id = group.id.hex() if group else None
    alive = state.list_actors(filters=[("state", "=", "ALIVE")], limit=sys.maxsize, detail=True)
    held = [
        (actor.node_id, (actor.required_resources or {}).get("CPU", 0))
        for actor in alive
        if actor.placement_group_id == group_id
    ]
    if group:
        return [max(0, total - sum(cpus for _, cpus in held))]
    for each in localray.util.placement_group_table().values():
        for index, node in each["bundles_to_node_id"].items() if each["state"] == "CREATED" else ():
            held.append((node, each["bundles"][index].get("CPU", 0)))
    nodes = (node for node in localray.nodes() if node["Alive"] and not node["Draining"])
    free = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes}
    for node, cpus in held:
        free[node] = free.get(node, 0) - cpus
    return [max(0, cpus) for cpus in free.values()]


def _enclosing_group() -> PlacementGroup | None:
    captures = localray.get_runtime_context().should_capture_child_tasks_in_placement_group
    return localray.util.get_current_placement_group() if captures else None
