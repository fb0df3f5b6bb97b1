"""When each attempt ran, and where: what the trace and the dashboard's timeline both draw.

A worker's reply says when a call started, how long it took and which thread ran it. An attempt
that crashed or still runs has no reply, so it is taken to have started as soon as it could.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from localray.protocol.specs import TaskRecord
from localray.util.state.query import Row

MICROSECONDS = 1_000_000


class Span(Struct, gc=False):
    """Times are whole microseconds since the epoch, so no rounding makes neighbours overlap."""

    start: int
    end: int
    record: TaskRecord


class Track(NamedTuple):
    """Spans of one worker, in order, that do not overlap. A concurrent actor needs several."""

    title: str
    worker: Row
    spans: list[Span]


def tracks(
    records: Iterable[TaskRecord], workers: list[Row], actors: list[Row], moment: float
) -> Iterator[Track]:
    """An attempt that is still running ends at `moment`."""
    by_worker: defaultdict[bytes, list[TaskRecord]] = defaultdict(list)
    for record in records:
        if record.worker and (record.ended or record.state == "RUNNING"):
            by_worker[record.worker].append(record)
    known_workers = {row["worker_id"]: row for row in workers}
    known_actors = {row["actor_id"]: row for row in actors}
    for id, calls in by_worker.items():
        # Control remembers only so many of the dead.
        worker = known_workers.get(id.hex()) or {"worker_id": id.hex(), "node_id": "", "pid": 0}
        actor = known_actors.get(calls[-1].label.actor.hex(), {})
        name = actor.get("class_name", "worker")
        title = f"{name} pid={worker['pid']}" if worker["pid"] else f"{name} {id.hex()[:8]}"
        calls.sort(key=lambda record: _end(record, moment))
        if actor.get("is_concurrent"):
            rows = _by_thread(calls, moment)
        else:
            rows = [_in_turn(calls, moment - (worker.get("leased_seconds") or moment), moment)]
        yield from (Track(title, worker, spans) for spans in rows)


def _end(record: TaskRecord, moment: float) -> float:
    return record.started + record.seconds if record.started else record.ended or moment


def _span(record: TaskRecord, earliest: float, moment: float) -> Span:
    start = int((record.started or max(record.submitted, earliest)) * MICROSECONDS)
    end = int(_end(record, moment) * MICROSECONDS)
    return Span(min(start, end - 1), end, record)


def _in_turn(calls: list[TaskRecord], leased: float, moment: float) -> list[Span]:
    spans, free = [], 0.0
    for call in calls:
        spans.append(_span(call, free if call.ended else max(free, leased), moment))
        free = _end(call, moment)
    limit = spans[-1].end
    for span in reversed(spans):  # Rounding, or a clock that was set back, can make two overlap.
        if (late := span.end - limit) > 0:
            span.start, span.end = span.start - late, limit
        limit = span.start
    return spans


def _by_thread(calls: list[TaskRecord], moment: float) -> list[list[Span]]:
    """The thread of an event loop needs a row for each call that it ran at once."""
    threads: defaultdict[int, list[Span]] = defaultdict(list)
    for call in calls:
        threads[call.thread].append(_span(call, call.submitted, moment))
    return [row for spans in threads.values() for row in _side_by_side(spans)]


def _side_by_side(spans: list[Span]) -> list[list[Span]]:
    rows: list[list[Span]] = []
    busy: list[tuple[int, int]] = []  # When each row is free again, and its index.
    free: list[int] = []
    for span in sorted(spans, key=attrgetter("start")):
        while busy and busy[0][0] <= span.start:
            heappush(free, heappop(busy)[1])
        if not free:
            free.append(len(rows))
            rows.append([])
        index = heappop(free)
        rows[index].append(span)
        heappush(busy, (span.end, index))
    return rows
