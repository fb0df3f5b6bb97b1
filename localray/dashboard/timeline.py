"""The tasks of each worker in a window of time, in no more detail than the page has pixels."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Any

from msgspec import Struct

from localray.dashboard.view import Question, short
from localray.util.state.spans import MICROSECONDS, Span, Track

_FIRST_ROWS = 16
_NARROWEST = 3  # Pixels.
_LATELY = 2 * MICROSECONDS


class Bar(Struct):
    """One attempt, or neighbours that are too narrow to tell apart, named after the longest."""

    start: int
    end: int
    name: str
    task: str
    count: int = 0
    failed: int = 0
    running: int = 0


def view(question: Question) -> dict[str, Any]:
    """The window is from `start` to `end`, or the `last` so much, or else all. In microseconds."""
    snapshot, selection = question.snapshot, question.selection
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
        if selection:
            spans = [span for span in spans if selection.has_call(span.record)]
        if spans:
            found.append((track, spans))
    found.sort(key=lambda item: _rank(item[0], item[1], end))
    shown = found[: question.number("timeline", _FIRST_ROWS)]
    rows = [_row(question, track, bars(spans, pixel)) for track, spans in shown]
    return {"start": start, "end": end, "rows": rows, "total": len(found)}


def _rank(track: Track, spans: list[Span], end: int) -> tuple[bool, int, bool, bool, str]:
    """The busy come first, then the latest to die at work. Rows keep their order within a rank."""
    # A worker of short tasks is seldom caught running one, but it has just ended many.
    lately = len(spans) - bisect_left(spans, end - _LATELY, key=attrgetter("end"))
    is_busy = not spans[-1].record.ended or lately > 2
    is_dead, last = not track.worker.get("is_alive"), spans[-1]
    # An attempt has a start time only if its worker lived to report it.
    died_at = last.end if is_dead and last.record.failure and not last.record.started else 0
    return not is_busy, -died_at, is_dead, not lately, track.worker["node_id"]


def _row(question: Question, track: Track, bars: list[Bar]) -> dict[str, Any]:
    process = question.snapshot.processes.get(bytes.fromhex(track.worker["worker_id"]))
    return {
        "title": process.title if process and process.actor else track.title,
        "node": short(track.worker["node_id"]),
        "log": process.log if process else "",
        "bars": bars,
    }


def bars(spans: list[Span], pixel: float) -> list[Bar]:
    found: list[Bar] = []
    narrow, longest = _NARROWEST * pixel, 0
    for span in spans:
        record, length = span.record, span.end - span.start
        if not found or length > narrow or span.start - found[-1].start > narrow:
            found.append(Bar(span.start, span.end, record.label.name, record.id.hex()))
            longest = length
        bar = found[-1]
        if length > longest:
            bar.name, bar.task, longest = record.label.name, record.id.hex(), length
        bar.end = span.end
        bar.count += 1
        bar.failed += record.failure is not None
        bar.running += not record.ended
    return found
