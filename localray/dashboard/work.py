"""The totals, who is not answering, and all the tables that are made from the snapshot alone."""

from typing import Any

from localray.dashboard import actors, failures, pending, tasks
from localray.dashboard.history import KEPT
from localray.dashboard.view import Question

_FORGETTING = f"Only the last {KEPT:,} attempts that ended are counted and shown."


def view(question: Question) -> dict[str, Any]:
    snapshot = question.snapshot
    running = sum(record.state == "RUNNING" for record in snapshot.unfinished)
    failed = sum(record.failure is not None for record in snapshot.ended)
    return {
        "address": question.address,
        "totals": {
            "running": running,
            "waiting": len(snapshot.unfinished) - running,
            "finished": len(snapshot.ended) - failed,
            "failed": failed,
            "actors": sum(actor["state"] == "ALIVE" for actor in snapshot.actors),
        },
        "history": _FORGETTING if len(snapshot.ended) == KEPT else "",
        "silent": sorted(
            (snapshot.processes[id].title, heard) for id, heard in snapshot.silent.items()
        ),
        "tables": {
            "pending": pending.table(question),
            "failures": failures.table(question),
            "tasks": tasks.by_name(question),
            "slowest": tasks.slowest(question),
            "actors": actors.table(question),
            "groups": actors.groups(question),
        },
    }
