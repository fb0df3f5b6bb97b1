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


def cpus_held_for_good(total: float) -> float:
    """Those of actors and placement groups, which may never end. Tasks do, so they do not count."""
    group = _enclosing_group()
    if not group and localray.available_resources().get("CPU", 0) >= total:
        return 0
    from localray.util import state

    group_id = group.id.hex() if group else None
    alive = state.list_actors(filters=[("state", "=", "ALIVE")], limit=sys.maxsize, detail=True)
    held = [
        actor.required_resources or {} for actor in alive if actor.placement_group_id == group_id
    ]
    if not group:
        for each in localray.util.placement_group_table().values():
            held += each["bundles"].values() if each["state"] == "CREATED" else ()
    return sum(amounts.get("CPU", 0) for amounts in held)


def _enclosing_group() -> PlacementGroup | None:
    captures = localray.get_runtime_context().should_capture_child_tasks_in_placement_group
    return localray.util.get_current_placement_group() if captures else None
