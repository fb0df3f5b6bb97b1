"""What waits, and why. Control knows the reasons, and callers know how many calls share each."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import msgspec

from localray.core import labels, resources
from localray.core.ids import JOB_ID_SIZE
from localray.dashboard.view import Cells, Question, Table, amounts, short
from localray.protocol.specs import ANYWHERE, Needs, Placement, TaskRecord
from localray.util.state.query import Row

_ARGUMENTS = "its arguments are not ready."


class _Wait(NamedTuple):
    kind: str
    name: str
    needs: str
    reason: str


def table(question: Question) -> Table:
    counts: Counter[_Wait] = Counter()
    for wait, count, is_chosen in (*_of_calls(question), *_of_others(question)):
        if is_chosen or question.selection.matches(*wait):
            counts[wait] += count

    def row(wait: _Wait) -> tuple[str, Cells]:
        return "\n".join(wait), {
            "Name": wait.name,
            "Kind": wait.kind,
            "Count": counts[wait],
            "Needs": wait.needs,
            "Why": wait.reason[:1].upper() + wait.reason[1:],
        }

    # Those that wait for arguments only follow from the others.
    ranked = sorted(counts, key=lambda wait: (wait.reason == _ARGUMENTS, wait))
    return question.table("pending", ranked, row)


def _of_calls(question: Question) -> Iterator[tuple[_Wait, int, bool]]:
    snapshot, is_chosen = question.snapshot, question.selection.has_call
    calls = Counter(
        (r.label.name, r.label.needs, r.label.actor, r.state, _job_of(r), is_chosen(r))
        for r in snapshot.unfinished
        if r.state != "RUNNING"
    )
    states = {actor["actor_id"]: actor["state"] for actor in snapshot.actors}
    reasons = {_key_of_demand(d): d["reason"] for d in snapshot.demands if d["kind"] == "task"}
    for (name, needs, actor, state, job, chosen), count in calls.items():
        if state == "PENDING_ARGS_AVAIL":
            reason = _ARGUMENTS
        elif states.get(actor.hex()) == "ALIVE":
            reason = "earlier calls to its actor come first."
        elif needs is None:
            reason = "its actor is not running yet."
        else:
            reason = reasons.get(_key_of_needs(job, needs), "it is next for a worker.")
        wanted = ""
        if needs:
            wanted = _describe(question, resources.to_floats(needs.resources), needs.placement)
        yield _Wait("actor call" if actor else "task", name, wanted, reason), count, chosen


def _of_others(question: Question) -> Iterator[tuple[_Wait, int, bool]]:
    """Tasks are among them where they leave no records, as with enable_task_events=False."""
    snapshot, selection = question.snapshot, question.selection
    recorded = {(_job_of(r), r.label.needs) for r in snapshot.unfinished}
    known = {_key_of_needs(job, needs) for job, needs in recorded if needs}
    unplaced = {
        (actor["job_id"], actor["class_name"])
        for actor in snapshot.actors
        if actor["state"] not in ("ALIVE", "DEAD") and selection.has_actor(actor["actor_id"])
    }
    for demand in snapshot.demands:
        kind, name, job = demand["kind"], demand["name"], demand["job_id"]
        if kind != "task" or _key_of_demand(demand) not in known:
            is_group = kind == "placement group"  # Its reason says what it needs.
            needs = "" if is_group else _describe(question, demand["resources"], _place(demand))
            is_chosen = selection.has_job(job) or (kind == "actor" and (job, name) in unplaced)
            yield _Wait(kind, name, needs, demand["reason"]), 1, is_chosen
    for actor in snapshot.actors:
        if actor["state"] == "DEPENDENCIES_UNREADY":
            wait = _Wait(
                "actor", actor["class_name"], amounts(actor["required_resources"]), _ARGUMENTS
            )
            yield wait, 1, selection.has_actor(actor["actor_id"])


def _job_of(record: TaskRecord) -> str:
    return record.id[-JOB_ID_SIZE:].hex()


def _place(demand: Row) -> Placement:
    return msgspec.convert(demand["placement"], Placement)


def _key_of_demand(demand: Row) -> Hashable:
    return _key(demand["job_id"], demand["resources"], _place(demand))


def _key_of_needs(job: str, needs: Needs) -> Hashable:
    return _key(job, resources.to_floats(needs.resources), needs.placement)


def _key(job: str, wanted: dict[str, float], placement: Placement) -> Hashable:
    """Tasks that agree in this wait for the same reason, whatever their names."""
    if placement.insistence == "wish":  # The caller adds this, to run a task near its inputs.
        placement = msgspec.structs.replace(placement, node=ANYWHERE.node)
    placement = msgspec.structs.replace(placement, overdraws=ANYWHERE.overdraws)  # Or to rebuild.
    return job, frozenset(wanted.items()), placement


def _describe(question: Question, wanted: dict[str, float], placement: Placement) -> str:
    parts = [amounts(wanted)]
    if id := placement.group.hex():
        names = (g["name"] for g in question.snapshot.groups if g["placement_group_id"] == id)
        parts.append(f"in the group {next(names, '') or short(id)}")
    if placement.node and placement.insistence != "wish":
        parts.append(f"on the node {short(placement.node.hex())}")
    if placement.labels:
        parts.append(f"with the labels {labels.describe(placement.labels)}")
    return " ".join(filter(None, parts))
