"""What waits, and why. Control knows the reasons, and callers know how many calls share each."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from localray.core import labels, resources
from localray.core.ids import JOB_ID_SIZE
from localray.dashboard.history import Snapshot
from localray.dashboard.view import Cell, Question, Table, amounts
from localray.protocol.specs import Needs
from localray.util.state.query import Row

_ARGUMENTS = "its arguments are not ready."


class _Wait(NamedTuple):
    kind: str
    name: str
    needs: str
    reason: str


def table(question: Question, snapshot: Snapshot) -> Table:
    counts: Counter[_Wait] = Counter()
    for wait, count in (*_of_calls(snapshot), *_of_others(snapshot)):
        counts[wait] += count

    def row(wait: _Wait) -> tuple[str, dict[str, Cell]]:
        return "\n".join(wait), {
            "Name": wait.name,
            "Kind": wait.kind,
            "Count": counts[wait],
            "Needs": wait.needs,
            "Why": wait.reason[:1].upper() + wait.reason[1:],
        }

    found = (wait for wait in counts if question.matches(*wait))
    # Those that wait for arguments only follow from the others.
    ranked = sorted(found, key=lambda wait: (wait.reason == _ARGUMENTS, wait))
    return question.table("pending", ranked, row)


def _of_calls(snapshot: Snapshot) -> Iterator[tuple[_Wait, int]]:
    calls = Counter(
        (r.label.name, r.label.needs, r.label.actor, r.state, r.id[-JOB_ID_SIZE:])
        for r in snapshot.unfinished
        if r.state != "RUNNING"
    )
    states = {actor["actor_id"]: actor["state"] for actor in snapshot.actors}
    for (name, needs, actor, state, job), count in calls.items():
        if state == "PENDING_ARGS_AVAIL":
            reason = _ARGUMENTS
        elif states.get(actor.hex()) == "ALIVE":
            reason = "earlier calls to its actor come first."
        elif needs is None:
            reason = "its actor is not running yet."
        else:
            reason = _reason(snapshot.pending, job.hex(), name, needs)
        wanted = amounts(resources.to_floats(needs.resources)) if needs else ""
        yield _Wait("actor call" if actor else "task", name, wanted, reason), count


def _reason(demands: list[Row], job: str, name: str, needs: Needs) -> str:
    """A caller asks once for all its tasks with equal needs, under the name of one of them."""
    wanted = resources.to_floats(needs.resources), labels.describe(needs.placement.labels)
    reasons = {
        demand["name"]: str(demand["reason"])
        for demand in demands
        if (demand["kind"], demand["job_id"]) == ("task", job)
        and (demand["resources"], demand["labels"]) == wanted
    }
    return reasons.get(name) or next(iter(reasons.values()), "it is next for a worker.")


def _of_others(snapshot: Snapshot) -> Iterator[tuple[_Wait, int]]:
    """Tasks are among them where they leave no records, as with enable_task_events=False."""
    recorded = {(r.id[-JOB_ID_SIZE:], r.label.needs) for r in snapshot.unfinished}
    known = [(job.hex(), resources.to_floats(needs.resources)) for job, needs in recorded if needs]
    for demand in snapshot.pending:
        if demand["kind"] != "task" or (demand["job_id"], demand["resources"]) not in known:
            needs = "" if demand["kind"] == "placement group" else amounts(demand["resources"])
            yield _Wait(demand["kind"], demand["name"], needs, demand["reason"]), demand["count"]
    for actor in snapshot.actors:
        if actor["state"] == "DEPENDENCIES_UNREADY":
            needs = amounts(actor["required_resources"])
            yield _Wait("actor", actor["class_name"], needs, _ARGUMENTS), 1
