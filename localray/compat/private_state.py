"""`ray._private.state`, whose older name is `ray.state`."""

from typing import Any

from localray.core import resources
from localray.core.ids import JobID
from localray.driver.access import running
from localray.overview import available_resources, cluster_resources, living_nodes, nodes
from localray.util.state import tables
from localray.util.state.trace import timeline

__all__ = [
    "actors",
    "available_resources",
    "available_resources_per_node",
    "cluster_resources",
    "current_node_id",
    "node_ids",
    "nodes",
    "timeline",
    "total_resources_per_node",
]

_ACTOR_STATES = ("DEPENDENCIES_UNREADY", "PENDING_CREATION", "ALIVE", "RESTARTING", "DEAD")


def available_resources_per_node() -> dict[str, dict[str, float]]:
    """What is free on each living node, by the node's id."""
    return {node.info.id.hex(): resources.to_floats(node.available) for node in living_nodes()}


def total_resources_per_node() -> dict[str, dict[str, float]]:
    """What each living node has, by its id."""
    return {node.info.id.hex(): resources.to_floats(node.info.resources) for node in living_nodes()}


def current_node_id() -> str:
    """The name of the resource that only this process's node, or its host, has."""
    return f"node:{running().context.node.ip}"


def node_ids() -> list[str]:
    """As `current_node_id`, for each living node."""
    return [f"node:{node.info.ip}" for node in living_nodes()]


def actors(
    actor_id: str | None = None, job_id: JobID | None = None, actor_state_name: str | None = None
) -> dict[str, Any]:
    """One actor's description, which is empty for an unknown id, or else each one's by its id."""
    if actor_state_name not in (None, *_ACTOR_STATES):
        raise ValueError(
            f"actor_state_name must be one of {', '.join(_ACTOR_STATES)}, but got "
            f"{actor_state_name!r}."
        )
    rows = list(tables.actors(running().control.ask))
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in nodes()}
    if actor_id is not None:
        return next((_describe(row, addresses) for row in rows if row["actor_id"] == actor_id), {})
    return {
        row["actor_id"]: _describe(row, addresses)
        for row in rows
        if (job_id is None or job_id.hex() == row["job_id"])
        and actor_state_name in (None, row["state"])
    }


def _describe(row: dict[str, Any], addresses: dict[str, str]) -> dict[str, Any]:
    node = row["node_id"] or ""
    return {
        "ActorID": row["actor_id"],
        "ActorClassName": row["class_name"],
        "IsDetached": row["is_detached"],
        "Name": row["name"],
        "JobID": row["job_id"],
        "Address": {"IPAddress": addresses.get(node, ""), "NodeID": node},
        "State": row["state"],
        "NumRestarts": row["num_restarts"],
        "Pid": row["pid"],
    }
