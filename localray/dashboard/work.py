"""The totals, and the tables of tasks, actors, placement groups and stored objects."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from localray.client import errors
from localray.core.text import byte_size
from localray.dashboard import failures, pending
from localray.dashboard.history import KEPT, Snapshot
from localray.dashboard.view import (
    Cell,
    Folded,
    Question,
    State,
    Table,
    TaskName,
    amounts,
    duration,
    plain,
    short,
)
from localray.protocol.messages import Inspect
from localray.util.state import tables
from localray.util.state.query import Row

_FORGETTING = f"Only the last {KEPT:,} attempts that ended are counted and shown."


@dataclass
class _Tally:
    running: int = 0
    waiting: int = 0
    finished: int = 0
    failed: int = 0
    seconds: float = 0
    longest: float = 0


def view(question: Question) -> dict[str, Any]:
    snapshot = question.snapshot()
    tallies = _tally(snapshot)
    objects = list(tables.objects(question.ask))
    totals = {
        name: sum(getattr(tally, name) for tally in tallies.values())
        for name in ("running", "waiting", "finished", "failed")
    }
    return {
        "address": question.address,
        "totals": {
            **totals,
            "actors": sum(actor["state"] == "ALIVE" for actor in snapshot.actors),
            "stored": byte_size(sum(stored["object_size"] for stored in objects)),
        },
        "history": _FORGETTING if len(snapshot.ended) == KEPT else "",
        "tables": {
            "pending": pending.table(question, snapshot),
            "failures": failures.table(question, snapshot),
            "tasks": _tasks(question, tallies),
            "actors": _actors(question, snapshot.actors),
            "groups": _groups(question),
            "objects": _objects(question, snapshot, objects),
        },
    }


def _tally(snapshot: Snapshot) -> dict[str, _Tally]:
    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    for record in snapshot.ended:
        tally = tallies[record.label.name]
        if record.failure:
            tally.failed += 1
        else:
            tally.finished += 1
        tally.seconds += record.seconds
        tally.longest = max(tally.longest, record.seconds)
    for record in snapshot.unfinished:
        if record.state == "RUNNING":
            tallies[record.label.name].running += 1
        else:
            tallies[record.label.name].waiting += 1
    return tallies


def _tasks(question: Question, tallies: dict[str, _Tally]) -> Table:
    def row(name: str) -> tuple[str, dict[str, Cell]]:
        tally = tallies[name]
        ended = tally.finished + tally.failed
        return name, {
            "Name": TaskName(name),
            "Running": tally.running,
            "Waiting": tally.waiting,
            "Finished": tally.finished,
            "Failed": tally.failed,
            "Mean": duration(tally.seconds / ended) if tally.seconds else "",
            "Longest": duration(tally.longest) if tally.seconds else "",
            "Total": duration(tally.seconds) if tally.seconds else "",
        }

    def rank(name: str) -> tuple[bool, float]:
        return not (tallies[name].running or tallies[name].waiting), -tallies[name].seconds

    return question.table("tasks", sorted(filter(question.matches, tallies), key=rank), row)


def _actors(question: Question, actors: list[Row]) -> Table:
    def row(actor: Row) -> tuple[str, dict[str, Cell]]:
        failure = tables.death_of(actor)
        death = plain(str(errors.build(failure))) if failure else ""
        return actor["actor_id"], {
            "Class": actor["class_name"],
            "Name": actor["name"],
            "State": State(actor["state"]),
            "Node": short(actor["node_id"]),
            "Process": str(actor["pid"] or ""),
            "Needs": amounts(actor["required_resources"]),
            "Restarts": actor["num_restarts"],
            "Death": death and Folded(death.strip().rpartition("\n")[2], death),
        }

    texts = ("class_name", "name", "state", "actor_id", "node_id")
    found = (actor for actor in actors if question.matches(*map(actor.get, texts)))
    return question.table("actors", sorted(found, key=lambda a: a["state"] == "DEAD"), row)


def _groups(question: Question) -> Table:
    def row(group: Row) -> tuple[str, dict[str, Cell]]:
        bundles = Counter(amounts(bundle["unit_resources"]) for bundle in group["bundles"])
        nodes = dict.fromkeys(short(bundle["node_id"]) for bundle in group["bundles"])
        return group["placement_group_id"], {
            "Group": group["name"] or short(group["placement_group_id"]),
            "State": State(group["state"]),
            "Strategy": group["strategy"],
            "Bundles": "; ".join(f"{count} x ({bundle})" for bundle, count in bundles.items()),
            "Nodes": ", ".join(filter(None, nodes)),
        }

    texts = ("name", "state", "placement_group_id")
    groups = tables.placement_groups(question.ask)
    found = (group for group in groups if question.matches(*map(group.get, texts)))
    return question.table("groups", sorted(found, key=lambda g: g["state"] == "REMOVED"), row)


def _objects(question: Question, snapshot: Snapshot, objects: list[Row]) -> Table:
    classes = {actor["worker_id"]: actor["class_name"] for actor in snapshot.actors}
    names = {
        **{job["driver_id"]: f"driver pid={job['pid']}" for job in question.ask(Inspect("jobs"))},
        **{
            worker["worker_id"]: f"{classes.get(worker['worker_id'], 'worker')} pid={worker['pid']}"
            for worker in snapshot.workers
        },
    }

    def holders(stored: Row) -> str:
        return ", ".join(names.get(id, short(id)) for id in stored["holder_ids"])

    def row(stored: Row) -> tuple[str, dict[str, Cell]]:
        return stored["object_id"], {
            "Object": stored["object_id"],
            "Size": byte_size(stored["object_size"]),
            "Nodes": ", ".join(map(short, stored["node_ids"])),
            "Held by": holders(stored),
            "Made at": "" if stored["call_site"] == "disabled" else stored["call_site"],
        }

    found = (o for o in objects if question.matches(o["object_id"], holders(o)))
    return question.table("objects", sorted(found, key=lambda o: -o["object_size"]), row)
