"""The tables of actors and of placement groups."""

from collections import Counter

from localray.client import errors
from localray.core.text import without_colours
from localray.dashboard.view import (
    Cells,
    Folded,
    Question,
    State,
    Table,
    amounts,
    link_to,
    link_to_log,
    short,
)
from localray.protocol.values import Failure
from localray.util.state import tables
from localray.util.state.query import Row


def table(question: Question) -> Table:
    snapshot, selection = question.snapshot, question.selection
    calls = Counter((r.label.actor, r.state == "RUNNING") for r in snapshot.unfinished)

    def load(actor: Row) -> tuple[int, int]:
        id = bytes.fromhex(actor["actor_id"])
        return calls[id, True], calls[id, False]

    def row(actor: Row) -> tuple[str, Cells]:
        process = snapshot.processes.get(bytes.fromhex(actor["worker_id"] or ""))
        (running, waiting), death = load(actor), tables.death_of(actor)
        return actor["actor_id"], {
            "Class": actor["class_name"],
            "Name": actor["name"],
            "State": State(actor["state"]),
            "Running": running,
            "Waiting": waiting,
            "Node": short(actor["node_id"]),
            "Process": link_to(process, str(actor["pid"])),
            "Needs": amounts(actor["required_resources"]),
            "Restarts": actor["num_restarts"],
            "Death": _explain(death) if death else "",
            "Log": link_to_log(process),
        }

    def rank(actor: Row) -> tuple[bool, bool, bool]:
        """The busy first, then those that are not up yet, the idle and the dead."""
        return actor["state"] == "DEAD", not any(load(actor)), actor["state"] == "ALIVE"

    found = (
        actor
        for actor in snapshot.actors
        if selection.has_actor(actor["actor_id"]) or selection.matches(actor["state"])
    )
    return question.table("actors", sorted(found, key=rank), row)


def _explain(death: Failure) -> Folded:
    whole = without_colours(str(errors.build(death))).strip()
    raised = death.cause.exception if isinstance(death.cause, Failure) else ""
    headline = without_colours(raised).partition("\n")[0] or whole.rpartition("\n")[2]
    return Folded(headline, whole)


def groups(question: Question) -> Table:
    snapshot, selection = question.snapshot, question.selection
    inhabited = {
        actor["placement_group_id"]
        for actor in snapshot.actors
        if selection.has_actor(actor["actor_id"])
    }

    def is_chosen(group: Row) -> bool:
        return (
            selection.matches(group["name"], group["state"])
            or selection.is_id(group["placement_group_id"])
            or selection.has_job(group["creator_job_id"])
            or group["placement_group_id"] in inhabited
        )

    def row(group: Row) -> tuple[str, Cells]:
        bundles = Counter(amounts(bundle["unit_resources"]) for bundle in group["bundles"])
        nodes = dict.fromkeys(short(bundle["node_id"]) for bundle in group["bundles"])
        return group["placement_group_id"], {
            "Group": group["name"] or short(group["placement_group_id"]),
            "State": State(group["state"]),
            "Strategy": group["strategy"],
            "Bundles": "; ".join(f"{count} x ({bundle})" for bundle, count in bundles.items()),
            "Nodes": ", ".join(filter(None, nodes)),
        }

    found = filter(is_chosen, snapshot.groups)
    return question.table("groups", sorted(found, key=lambda g: g["state"] == "REMOVED"), row)
