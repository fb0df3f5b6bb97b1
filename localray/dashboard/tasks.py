"""The tables of attempts: their counts and times by name, and the slowest of them."""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from operator import itemgetter

from localray.dashboard.view import (
    FIRST_ROWS,
    Cells,
    FilterLink,
    Question,
    State,
    Table,
    TaskName,
    duration,
    link_to,
    link_to_log,
)
from localray.protocol.specs import TaskRecord
from localray.util.state.spans import MICROSECONDS


@dataclass
class _Tally:
    running: int = 0
    waiting: int = 0
    finished: int = 0
    failed: int = 0
    timed: int = 0  # An attempt that crashed, or never started, has no time.
    seconds: float = 0
    longest: float = 0


def by_name(question: Question) -> Table:
    tallies = _tally(question)

    def row(name: str) -> tuple[str, Cells]:
        tally = tallies[name]
        return name, {
            "Name": TaskName(name),
            "Running": tally.running,
            "Waiting": tally.waiting,
            "Finished": tally.finished,
            "Failed": tally.failed,
            "Mean": duration(tally.seconds / tally.timed) if tally.timed else "",
            "Longest": FilterLink(duration(tally.longest), name, "slowest") if tally.timed else "",
            "Total": duration(tally.seconds) if tally.timed else "",
        }

    def rank(name: str) -> tuple[bool, bool, float]:
        return not tallies[name].running, not tallies[name].waiting, -tallies[name].seconds

    return question.table("tasks", sorted(tallies, key=rank), row)


def _tally(question: Question) -> dict[str, _Tally]:
    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    for record in question.selection.calls(question.snapshot.ended):
        tally = tallies[record.label.name]
        if record.failure:
            tally.failed += 1
        else:
            tally.finished += 1
        if record.seconds:
            tally.timed += 1
            tally.seconds += record.seconds
            tally.longest = max(tally.longest, record.seconds)
    for record in question.selection.calls(question.snapshot.unfinished):
        if record.state == "RUNNING":
            tallies[record.label.name].running += 1
        else:
            tallies[record.label.name].waiting += 1
    return tallies


def slowest(question: Question) -> Table:
    """Those that still run are among them, with their time so far."""
    snapshot, selection = question.snapshot, question.selection
    timed = [(r.seconds, r) for r in selection.calls(snapshot.ended) if r.seconds]
    timed += [
        ((span.end - span.start) / MICROSECONDS, span.record)
        for track in snapshot.tracks
        for span in track.spans
        if not span.record.ended and selection.has_call(span.record)
    ]

    def row(item: tuple[float, TaskRecord]) -> tuple[str, Cells]:
        seconds, record = item
        worker = snapshot.processes.get(record.worker)
        return f"{record.id.hex()} {record.attempt}", {
            "Name": TaskName(record.label.name),
            "Time": duration(seconds),
            "State": State(record.state),
            "Task": record.id.hex(),
            "Worker": link_to(worker),
            "Log": link_to_log(worker, record.id),
        }

    longest = heapq.nlargest(question.number("slowest", FIRST_ROWS), timed, key=itemgetter(0))
    return Table(question.table("slowest", longest, row).rows, len(timed))
