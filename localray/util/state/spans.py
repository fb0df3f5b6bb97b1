"""When each attempt ran, and where: what the trace and the dashboard's timeline both draw.

A worker measures how long a call took, and its caller notes when the reply came. Replies can come
late and in a bunch. So where a worker runs one call at a time, each is moved back until it ends no
later than the next one starts.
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
        calls.sort(key=lambda record: record.ended or moment)
        if actor.get("is_concurrent"):
            rows = _side_by_side([_span(call, call.submitted, moment) for call in calls])
        else:
            rows = [_in_turn(calls, moment - (worker.get("leased_seconds") or moment), moment)]
        yield from (Track(title, worker, spans) for spans in rows)


def _span(record: TaskRecord, earliest: float, moment: float) -> Span:
    """No worker has measured a call that crashed or still runs. It began as soon as it could."""
    end = record.ended or moment
    start = end - record.seconds if record.seconds else max(record.submitted, earliest)
    end_us = int(end * MICROSECONDS)
    return Span(min(int(start * MICROSECONDS), end_us - 1), end_us, record)


def _in_turn(calls: list[TaskRecord], leased: float, moment: float) -> list[Span]:
    spans, free = [], 0.0
    for call in calls:
        spans.append(_span(call, free if call.ended else max(free, leased), moment))
        free = call.ended or moment
    limit = spans[-1].end
    for span in reversed(spans):
        if (late := span.end - limit) > 0:
            span.start, span.end = span.start - late, limit
        limit = span.start
    return spans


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
