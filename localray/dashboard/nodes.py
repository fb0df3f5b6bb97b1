"""The nodes: what is booked on each, and what is measured."""

from localray.core.text import byte_size
from localray.dashboard.view import Cells, Folded, Meter, Question, State, Table, short
from localray.util.state import live
from localray.util.state.query import Row


def view(question: Question) -> dict[str, Table]:
    nodes = sorted(live.nodes(question.ask), key=lambda node: node["state"] == "DEAD")
    return {"nodes": question.table("nodes", nodes, _row)}


def _row(node: Row) -> tuple[str, Cells]:
    usage, is_dead = node["usage"], node["state"] == "DEAD"
    facts = [
        f"{node['hostname']}, at {node['node_ip']}:{node['port']}",
        *(f"{name}={value}" for name, value in node["labels"].items()),
        *([f"Dead, because {node['state_message']}"] if is_dead else []),
        *([f"Draining: {node['state_message']}"] if node["state"] == "DRAINING" else []),
    ]
    name = short(node["node_id"]) + (" (head)" if node["is_head_node"] else "")
    return node["node_id"], {
        "Node": Folded(name, "\n".join(facts)),
        "State": State(node["state"] if usage or is_dead else "NOT_ANSWERING"),
        "Booked": [
            _booking(name, **booked)
            for name, booked in node["resources"].items()
            if not is_dead and (name != "memory" or booked["used"])
        ],
        "CPU": _percent(usage["cpu_percent"]) if usage else "",
        "Memory": _bytes(usage["memory_used"], usage["memory_total"]) if usage else "",
        "GPUs": list(map(_gpu, usage["gpus"])) if usage else [],
        "Store": _store(usage["store"]) if usage else "",
    }


def _booking(name: str, used: float, total: float) -> Meter:
    if name == "memory":
        return _bytes(used, total, " memory")
    return Meter(f"{used:g} of {total:g} {name}", used / (total or 1))


def _percent(percent: float) -> Meter:
    return Meter(f"{percent:.0f}%", percent / 100)


def _bytes(used: float, total: float, note: str = "") -> Meter:
    return Meter(f"{byte_size(used)} of {byte_size(total)}{note}", used / (total or 1))


def _store(store: Row) -> Meter:
    note = f", {byte_size(store['spilled'])} spilled" if store["spilled"] else ""
    return _bytes(store["used"], store["capacity"], note)


def _gpu(gpu: Row) -> Meter:
    facts = [gpu["name"]]
    if gpu["percent"] is not None:
        facts.append(_percent(gpu["percent"]).text)
    if gpu["memory_total"] and gpu["memory_used"] is not None:
        facts.append(_bytes(gpu["memory_used"], gpu["memory_total"]).text)
    return Meter(", ".join(facts), (gpu["percent"] or 0) / 100)
