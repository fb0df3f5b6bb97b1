"""The runtime's own metrics, which are worked out when Prometheus asks for them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from localray.client.metrics import LONGEST_TAG, MOST_SERIES, OVERFLOW
from localray.protocol import messages as m
from localray.util.state import live, samples, tables
from localray.util.state.query import Row
from localray.util.state.samples import Sample
from localray.util.state.source import Ask

_MIB = 2**20

_DESCRIPTIONS = {
    "actors": "Actors in each state.",
    "cluster_active_nodes": "Nodes that are alive.",
    "jobs": "Drivers and submitted jobs in each state.",
    "node_cpu_utilization": "The percentage of the host's processors that is in use.",
    "node_gpus_utilization": "The percentage of a GPU that is in use.",
    "node_gram_available": "MiB of a GPU's memory that are free.",
    "node_gram_used": "MiB of a GPU's memory that are in use.",
    "node_mem_available": "Bytes of the host's memory that are free.",
    "node_mem_total": "Bytes of memory that the host has.",
    "node_mem_used": "Bytes of the host's memory that are in use.",
    "nodes": "Nodes in each state.",
    "object_store_available_memory": "Bytes of the store that are free.",
    "object_store_memory": "Bytes of objects in each location.",
    "object_store_num_local_objects": "Objects in the store.",
    "object_store_used_memory": "Bytes of the store that are in use.",
    "placement_groups": "Placement groups in each state.",
    "resources": "Amounts of each resource that are booked, and that are free.",
    "tasks": "Attempts of tasks and actor calls in each state.",
}


def collect(ask: Ask) -> list[Sample]:
    """All that the endpoint serves."""
    recorded = samples.scrape(ask)  # After this wait, control passes over a client that is stuck.
    nodes = live.nodes(ask)
    return [
        *recorded,
        *(_tasks(ask) if ask(m.Introduce()).config.enable_metrics_collection else ()),
        *_census("actors", ask(m.Inspect("actors")), Name="class_name", State="state"),
        *_census("jobs", tables.jobs(ask), State="status", Type="type"),
        *_census("placement_groups", tables.placement_groups(ask), State="state"),
        *_census("nodes", nodes, State="state"),
        _gauge("cluster_active_nodes", sum(node["state"] != "DEAD" for node in nodes)),
        *(sample for node in nodes if node["state"] != "DEAD" for sample in _of_node(node)),
    ]


def _tasks(ask: Ask) -> Iterator[Sample]:
    for each in ask(m.CountTasks()):
        is_retry = str(int(each.is_retry))
        yield _gauge("tasks", each.count, Name=each.name, State=each.state, IsRetry=is_retry)


def _census(name: str, rows: Iterable[Row], **columns: str) -> Iterator[Sample]:
    """Count the rows by these columns, each of which becomes a label."""
    counts: Counter[tuple[str, ...]] = Counter()
    for row in rows:
        values = tuple(row[column][:LONGEST_TAG] for column in columns.values())
        has_room = values in counts or len(counts) < MOST_SERIES
        counts[values if has_room else (OVERFLOW,) * len(values)] += 1
    for values, count in counts.items():
        yield _gauge(name, count, **dict(zip(columns, values, strict=True)))


def _of_node(node: Row) -> Iterator[Sample]:
    place = {"NodeId": node["node_id"], "NodeAddress": node["node_ip"]}
    for name, booked in list(node["resources"].items())[:MOST_SERIES]:
        labels = {"Name": name[:LONGEST_TAG], **place}
        yield _gauge("resources", booked["used"], State="USED", **labels)
        yield _gauge("resources", booked["total"] - booked["used"], State="AVAILABLE", **labels)
    if not (usage := node["usage"]):  # It has not answered.
        return
    store = usage["store"]
    yield _gauge("node_cpu_utilization", usage["cpu_percent"], **place)
    yield _gauge("node_mem_used", usage["memory_used"], **place)
    yield _gauge("node_mem_available", usage["memory_total"] - usage["memory_used"], **place)
    yield _gauge("node_mem_total", usage["memory_total"], **place)
    yield _gauge("object_store_memory", store["used"], Location="MMAP_SHM", **place)
    yield _gauge("object_store_memory", store["spilled"], Location="SPILLED", **place)
    yield _gauge("object_store_used_memory", store["used"], **place)
    yield _gauge("object_store_available_memory", store["capacity"] - store["used"], **place)
    yield _gauge("object_store_num_local_objects", store["objects"], **place)
    for gpu in usage["gpus"]:
        yield from _of_gpu(gpu, {"GpuIndex": gpu["id"], "GpuDeviceName": gpu["name"], **place})


def _of_gpu(gpu: Row, labels: dict[str, str]) -> Iterator[Sample]:
    used, total = gpu["memory_used"], gpu["memory_total"]
    if gpu["percent"] is not None:
        yield _gauge("node_gpus_utilization", gpu["percent"], **labels)
    if used is not None and total is not None:
        yield _gauge("node_gram_used", used / _MIB, **labels)
        yield _gauge("node_gram_available", (total - used) / _MIB, **labels)


def _gauge(name: str, value: float, **labels: str) -> Sample:
    return Sample(name, "gauge", _DESCRIPTIONS[name], labels, "", float(value))
