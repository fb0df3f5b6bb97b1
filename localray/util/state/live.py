"""What the tools show beyond Ray's rows: how busy nodes are, logs, stacks, and what waits.

Each function takes the `ask` of `source.connect`, and returns what JSON can hold. Not public.
"""

from collections import Counter

from msgspec.structs import asdict

from localray.core import resources
from localray.core.ids import NodeID
from localray.protocol import messages as m
from localray.util.state import tables
from localray.util.state.query import Row
from localray.util.state.source import Ask


def nodes(ask: Ask) -> list[Row]:
    """Every node, the head first. Sizes are in bytes.

    `resources` has the `used` and `total` of each resource, as control has booked them. `usage` is
    measured: `cpu_percent`, `memory_used`, `memory_total`, `gpus` and `store`, as in `NodeUsage`.
    It is None for a node that is dead or does not answer.
    """
    measured = {usage.node: _usage(usage) for usage in ask(m.MeasureNodes())}
    return [
        {
            "node_id": node.info.id.hex(),
            "node_ip": node.info.ip,
            "port": node.info.port,
            "hostname": node.info.hostname,
            "is_head_node": node.is_head,
            **tables.state_of(node),
            "labels": node.info.labels,
            "resources": _bookings(node),
            "usage": measured.get(node.info.id),
        }
        for node in ask(m.ListNodes())
    ]


def pending(ask: Ask) -> list[Row]:
    """The tasks, actors and placement groups that wait for resources.

    Each row has `kind`, `name`, `job_id`, `resources`, `labels` and `reason`, and `text`, a
    sentence made of those. A caller's tasks with equal needs are one wait, and `count` says how
    many waits a row stands for.
    """
    waits = [row | {"text": _describe_wait(row)} for row in ask(m.Inspect("pending"))]
    for row in waits:
        row.pop("placement", None)  # It has bytes, and only the dashboard tells waits apart by it.
    counts = Counter((row["job_id"], row["text"]) for row in waits)
    distinct = {(row["job_id"], row["text"]): row for row in waits}
    return [row | {"count": counts[key]} for key, row in distinct.items()]


def logs(ask: Ask, node_id: str | None = None) -> list[Row]:
    """The `node_id`, `name` and `size` of each log of one living node, or of all."""
    found = ask(m.ListLogs(NodeID.from_hex(node_id).binary() if node_id else b""))
    return [{"node_id": log.node.hex(), "name": log.name, "size": log.size} for log in found]


def processes(ask: Ask) -> list[Row]:
    """The living drivers and workers: `worker_id`, `node_id`, `ip`, `pid`, `is_driver`, `actor`."""
    return ask(m.Inspect("processes"))


def describe_process(process: Row) -> str:
    role = f"actor {process['actor']}" if process["actor"] else "worker"
    return f"the {'driver' if process['is_driver'] else role} ({whereabouts(process)})"


def whereabouts(process: Row) -> str:
    return f"pid {process['pid']}" + (f" at {process['ip']}" if process["ip"] else "")


def stacks(ask: Ask, chosen: list[Row]) -> list[Row]:
    """These processes, each with its `running` calls, its `threads` and a `state`.

    That is "idle" or "busy" if it answered, "forced" if its node had to step in, or "silent".
    """
    ids = [bytes.fromhex(process["worker_id"]) for process in chosen]
    found = {s.process: (s, "busy" if s.threads else "idle") for s in ask(m.DumpStacks(ids))}
    if silent := [id for id in ids if id not in found]:
        found |= {stack.process: (stack, "forced") for stack in ask(m.ForceStacks(silent))}
    rows = []
    for id, process in zip(ids, chosen, strict=True):
        stack, state = found.get(id, (m.ProcessStack(id, [], []), "silent"))
        threads = [{"name": t.name, "frames": list(map(asdict, t.frames))} for t in stack.threads]
        rows.append(process | {"state": state, "running": stack.running, "threads": threads})
    return rows


def _usage(usage: m.NodeUsage) -> Row:
    row = asdict(usage) | {"gpus": list(map(asdict, usage.gpus)), "store": asdict(usage.store)}
    del row["node"]
    return row


def _bookings(node: m.NodeStatus) -> Row:
    free = dict(node.available)
    return {
        name: {
            "used": 0.0 if node.info.death else (total - free.get(name, 0)) / resources.UNIT,
            "total": total / resources.UNIT,
        }
        for name, total in node.info.resources
        # No task books the store, and those that only name a node would be noise.
        if name != resources.STORE_MEMORY and not name.startswith("node:")
    }


def _describe_wait(row: Row) -> str:
    if row["kind"] == "placement group":
        return str(row["reason"])  # It says what the group needs, too.
    needs = resources.describe(resources.to_fixed(row["resources"]))
    labels = f" and the labels {row['labels']}" if row["labels"] else ""
    return f"The {row['kind']} {row['name']} needs {needs}{labels}, but {row['reason']}"
