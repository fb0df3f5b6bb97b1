"""Failed attempts and constructors. Those with one name and one last line are one row."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from localray.dashboard.history import Snapshot
from localray.dashboard.view import Cell, Folded, Question, Table, TaskName, plain
from localray.protocol.values import INPUT_FAILED, Failure
from localray.util.state import tables, tasks

_HEADINGS = {"RayTaskError": "", INPUT_FAILED: "An argument failed"}


class _Kind(NamedTuple):
    name: str
    error: str
    last_line: str


def table(question: Question, snapshot: Snapshot) -> Table:
    counts: Counter[_Kind] = Counter()
    first: dict[_Kind, Failure] = {}  # Not the latest, which would change while it is being read.
    for name, failure in _failures(snapshot):
        if question.matches(name, failure.kind, failure.message):
            kind = _Kind(name, failure.kind, failure.message.rstrip().rpartition("\n")[2])
            counts[kind] += 1
            first.setdefault(kind, failure)

    def row(kind: _Kind) -> tuple[str, dict[str, Cell]]:
        message = tasks.error_columns(first[kind])["error_message"]
        summary = ": ".join(filter(None, (_HEADINGS.get(kind.error, kind.error), kind.last_line)))
        return "\n".join(kind), {
            "Name": TaskName(kind.name),
            "Times": counts[kind],
            "Error": Folded(plain(summary), plain(message).removeprefix("User exception:\n")),
        }

    return question.table("failures", reversed(first), row)


def _failures(snapshot: Snapshot) -> Iterator[tuple[str, Failure]]:
    for actor in snapshot.actors:
        death = None if actor["was_constructed"] else tables.death_of(actor)
        if death and isinstance(death.cause, Failure):
            yield f"{actor['class_name']}.__init__", death.cause
    for record in snapshot.ended:
        if record.failure:
            yield record.label.name, record.failure
