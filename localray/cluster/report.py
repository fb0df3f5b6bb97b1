"""Describes a cluster for people: its nodes, the use of its resources, and what waits and why."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from localray.cluster.admin import Admin
from localray.core import resources
from localray.core.text import byte_size
from localray.rpc.messages import Inspect, ListNodes, NodeStatus


def status_report(admin: Admin) -> str:
    nodes = admin.ask(ListNodes())
    sections = {
        "Nodes": map(_describe_node, nodes),
        "Resources in use": _usage([node for node in nodes if not node.info.death]),
        "Pending": _waits(admin.ask(Inspect("pending"))),
    }
    lines = [f"Cluster at {admin.address}"]
    for title, entries in sections.items():
        lines += ["", title, *(f"  {entry}" for entry in list(entries) or ["(none)"])]
    return "\n".join(lines)


def _describe_node(node: NodeStatus) -> str:
    info = node.info
    name = f"{info.id.hex()[:12]} at {info.ip}:{info.port}{' (head)' if node.is_head else ''}"
    if info.death:
        return f"{name}: dead, because {info.death}"
    return f"{name}: alive, with {resources.describe(filter(_is_shown, info.resources))}"


def _usage(living: list[NodeStatus]) -> Iterator[str]:
    total: Counter[str] = Counter()
    free: Counter[str] = Counter()
    for node in living:
        total.update(dict(filter(_is_shown, node.info.resources)))
        free.update(dict(node.available))
    for name, amount in sorted(total.items()):
        # No task books the store, so its books would always say that it is empty.
        if name != resources.STORE_MEMORY:
            yield f"{name}: {_amount(name, amount - free[name])} of {_amount(name, amount)}"


def _waits(pending: list[dict[str, Any]]) -> Iterator[str]:
    for line, count in Counter(map(_describe_wait, pending)).items():
        yield f"{line} ({count} times)" if count > 1 else line


def _describe_wait(row: dict[str, Any]) -> str:
    if row["kind"] == "placement group":
        return str(row["reason"])  # It says what the group needs, too.
    needs = resources.describe(resources.to_fixed(row["resources"]))
    labels = f" and the labels {row['labels']}" if row["labels"] else ""
    return f"The {row['kind']} {row['name']} needs {needs}{labels}, but {row['reason']}"


def _is_shown(resource: tuple[str, int]) -> bool:
    """Those that only name a node would be noise."""
    return not resource[0].startswith("node:")


def _amount(name: str, amount: int) -> str:
    units = amount / resources.UNIT
    return byte_size(units) if name == resources.MEMORY else f"{units:g}"
