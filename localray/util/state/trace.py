"""`timeline`: the history of tasks in the Trace Event Format, which Perfetto and Chrome open."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from localray.client import current
from localray.protocol.messages import Inspect, ListTasks
from localray.util.state import spans, tasks

Event = dict[str, Any]


def timeline(filename: str | os.PathLike[str] | None = None) -> list[Event] | None:
    """Write a trace of the cluster's tasks and actor calls to `filename`, or else return it.

    Each node is a process in it, each worker a thread, and each attempt a slice.
    """
    if not isinstance(filename, str | os.PathLike | None):
        raise TypeError(f"filename must be a path such as 'trace.json', but got {filename!r}.")
    client = current.client
    if client is None:
        raise RuntimeError("localray has not been started yet. Call timeline() after init().")
    records = tasks.attempts(client.control.ask(ListTasks()))
    workers, actors = client.control.ask(Inspect("workers")), client.control.ask(Inspect("actors"))
    events = list(_events(spans.tracks(records, workers, actors, time.time())))
    if filename is None:
        return events
    with open(filename, "wb") as file:
        file.write(msgspec.json.encode(events))
    return None


def _events(tracks: Iterable[spans.Track]) -> Iterator[Event]:
    nodes: dict[str, int] = {}
    for tid, track in enumerate(tracks, 1):
        node = track.worker["node_id"]
        if node not in nodes:
            nodes[node] = len(nodes) + 1
            yield _name("process_name", f"node {node[:8] or 'unknown'}", pid=nodes[node])
        place = {"pid": nodes[node], "tid": 1000 + tid}  # A tid that equals a pid means more.
        yield _name("thread_name", track.title, **place)
        for span in track.spans:
            yield _slice(span) | place


def _name(kind: str, name: str, **place: int) -> Event:
    return {"ph": "M", "cat": "__metadata", "name": kind, "args": {"name": name}, **place}


def _slice(span: spans.Span) -> Event:
    record = span.record
    return {
        "ph": "X",
        "cat": f"task::{record.label.function}",
        "name": record.label.name,
        "ts": span.start,
        "dur": span.end - span.start,
        "args": {
            "name": record.label.name,
            "task_id": record.id.hex(),
            "worker_id": record.worker.hex(),
            "attempt": record.attempt,
            "state": record.state,
        },
    }
