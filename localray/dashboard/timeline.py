"""The tasks of each worker in a window of time, in no more detail than the page has pixels."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Any

from msgspec import Struct

from localray.dashboard.view import Question, short
from localray.util.state.spans import MICROSECONDS, Span

_FIRST_ROWS = 16
_NARROWEST = 3  # Pixels.


class Bar(Struct):
    """One attempt, or neighbours that are too narrow to tell apart, named after the longest."""

    start: int
    end: int
    name: str
    count: int = 0
    failed: int = 0
    running: int = 0


def view(question: Question) -> dict[str, Any]:
    """The window is from `start` to `end`, or the `last` so much, or else all. In microseconds."""
    snapshot = question.snapshot()
    moment = int(snapshot.moment * MICROSECONDS)
    start = min((track.spans[0].start for track in snapshot.tracks), default=moment)
    end = max((track.spans[-1].end for track in snapshot.tracks), default=moment)
    if last := question.number("last", 0):
        start, end = max(0, moment - last), moment
    start = question.number("start", start)
    end = max(start + 1, question.number("end", end))
    pixel = (end - start) / max(1, question.number("width", 1000))

    found = []
    for track in snapshot.tracks:
        first = bisect_right(track.spans, start, key=attrgetter("end"))
        spans = track.spans[first : bisect_left(track.spans, end, key=attrgetter("start"))]
        if not question.matches(track.title, track.worker["node_id"]):
            spans = [span for span in spans if question.matches(span.record.label.name)]
        if spans:
            found.append((track, spans))
    rows = [
        {"title": track.title, "node": short(track.worker["node_id"]), "bars": bars(spans, pixel)}
        for track, spans in found[: question.number("timeline", _FIRST_ROWS)]
    ]
    return {"start": start, "end": end, "rows": rows, "total": len(found)}


def bars(spans: list[Span], pixel: float) -> list[Bar]:
    found: list[Bar] = []
    narrow, longest = _NARROWEST * pixel, 0
    for span in spans:
        record, length = span.record, span.end - span.start
        if not found or length > narrow or span.start - found[-1].start > narrow:
            found.append(Bar(span.start, span.end, record.label.name))
            longest = length
        bar = found[-1]
        if length > longest:
            bar.name, longest = record.label.name, length
        bar.end = span.end
        bar.count += 1
        bar.failed += record.failure is not None
        bar.running += not record.ended
    return found
