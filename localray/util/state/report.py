"""Describes a cluster for people: its nodes, the use of its resources, and what waits and why."""

from collections.abc import Iterator

from localray.cluster.admin import Admin
from localray.core import resources
from localray.core.text import byte_size
from localray.util.state import live
from localray.util.state.query import Row


def status(admin: Admin) -> Row:
    nodes = live.nodes(admin.ask)
    sums: Row = {}
    for node in (node for node in nodes if node["state"] != "DEAD"):
        for name, booking in node["resources"].items():
            so_far = sums.get(name, {})
            sums[name] = {key: round(so_far.get(key, 0) + n, 4) for key, n in booking.items()}
    return {
        "address": admin.address,
        "nodes": nodes,
        "resources": dict(sorted(sums.items())),
        "pending": live.pending(admin.ask),
    }


def status_report(admin: Admin) -> str:
    return describe(status(admin))


def describe(found: Row, *, verbose: bool = False) -> str:
    sections = {
        "Nodes": [line for node in found["nodes"] for line in _describe_node(node, verbose)],
        "Resources in use": list(_bookings(found["resources"])),
        "Pending": [
            row["text"] + (f" ({row['count']} times)" if row["count"] > 1 else "")
            for row in found["pending"]
        ],
    }
    lines = [f"Cluster at {found['address']}"]
    for title, entries in sections.items():
        lines += ["", title, *(f"  {entry}" for entry in entries or ["(none)"])]
    return "\n".join(lines)


def describe_store(store: Row) -> str:
    spilled = f" and {byte_size(store['spilled'])} on disk" if store["spilled"] else ""
    return f"{byte_size(store['used'])} of {byte_size(store['capacity'])}{spilled}"


def _describe_node(node: Row, verbose: bool) -> Iterator[str]:
    name = f"{node['node_id'][:12]} at {node['node_ip']}:{node['port']}"
    name += " (head)" if node["is_head_node"] else ""
    if node["state"] == "DEAD":
        yield f"{name}: dead, because {node['state_message']}"
        return
    totals = resources.to_fixed({key: n["total"] for key, n in node["resources"].items()})
    state = f"draining ({node['state_message']})" if node["state"] == "DRAINING" else "alive"
    yield f"{name}: {state}, with {resources.describe(totals)}"
    details = list(_measurements(node["usage"])) if node["usage"] else ["It does not answer."]
    if verbose:
        labels = ", ".join(f"{key}={value}" for key, value in node["labels"].items())
        details += [f"In use: {', '.join(_bookings(node['resources']))}", f"Labels: {labels}"]
    yield from (f"  {line}" for line in details)


def _measurements(usage: Row) -> Iterator[str]:
    load = f"{usage['cpu_percent']:.0f}% busy"
    yield f"{load}, {_memory(usage)}, object store {describe_store(usage['store'])}"
    for gpu in usage["gpus"]:
        facts = [gpu["name"]]
        facts += [f"{gpu['percent']:.0f}% busy"] if gpu["percent"] is not None else []
        facts += [_memory(gpu)] if None not in (gpu["memory_used"], gpu["memory_total"]) else []
        yield f"GPU {gpu['id']}: {', '.join(facts)}"


def _memory(usage: Row) -> str:
    return f"memory {byte_size(usage['memory_used'])} of {byte_size(usage['memory_total'])}"


def _bookings(bookings: Row) -> Iterator[str]:
    for name, booking in bookings.items():
        show = byte_size if name == resources.MEMORY else "{:g}".format
        yield f"{name}: {show(booking['used'])} of {show(booking['total'])}"
