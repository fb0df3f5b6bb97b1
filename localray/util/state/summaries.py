"""Counts rows, in the shapes that Ray's summaries have."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from localray.util.state.query import Row

Summary = dict[str, Any]


def of_tasks(rows: Iterable[Row]) -> Summary:
    groups = _group(rows, "func_or_class_name")
    types = Counter(task["type"] for tasks in groups.values() for task in tasks)
    return {
        "summary": {
            name: {"func_or_class_name": name, "type": tasks[0]["type"], **_states(tasks)}
            for name, tasks in groups.items()
        },
        "total_tasks": types["NORMAL_TASK"],
        "total_actor_tasks": types["ACTOR_TASK"],
        "total_actor_scheduled": types["ACTOR_CREATION_TASK"],
        "summary_by": "func_name",
    }


def of_actors(rows: Iterable[Row]) -> Summary:
    groups = _group(rows, "class_name")
    return {
        "summary": {name: {"class_name": name, **_states(group)} for name, group in groups.items()},
        "total_actors": sum(map(len, groups.values())),
        "summary_by": "class",
    }


def of_objects(rows: Iterable[Row]) -> Summary:
    summary = {
        site: {
            "total_objects": len(objects),
            "total_size_mb": sum(row["object_size"] for row in objects) / 2**20,
            "total_num_workers": len({id for row in objects for id in row["holder_ids"]}),
            "total_num_nodes": len({id for row in objects for id in row["node_ids"]}),
        }
        for site, objects in _group(rows, "call_site").items()
    }
    return {
        "summary": summary,
        "total_objects": sum(site["total_objects"] for site in summary.values()),
        "total_size_mb": sum(site["total_size_mb"] for site in summary.values()),
        "callsite_enabled": bool(summary.keys() - {"disabled"}),
        "summary_by": "callsite",
    }


def _group(rows: Iterable[Row], column: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups


def _states(rows: list[Row]) -> Summary:
    return {"state_counts": dict(Counter(row["state"] for row in rows))}
