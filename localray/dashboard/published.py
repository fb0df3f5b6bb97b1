"""The sections that libraries and programs fill through `util.publish_status`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from localray.dashboard.view import (
    Cell,
    Cells,
    Parts,
    Question,
    State,
    Table,
    fold,
    link_to,
    link_to_log,
)
from localray.protocol.messages import Status
from localray.util.publishing import PARTS
from localray.util.state.query import Row

_FIRST_ROWS = 5
_MOST_COLUMNS = 24  # Rows of one section may have different headings.
_STANDINGS = {"silent": "NOT_ANSWERING", "orphaned": "PROCESS_ENDED"}


class _Entry(NamedTuple):
    status: Status
    place: int  # Among the rows of its status.
    row: Row


def view(question: Question) -> dict[str, Table]:
    """By the title of the section."""
    sections: defaultdict[str, list[_Entry]] = defaultdict(list)
    for status in question.sources.statuses.get(question.ask):
        sections[status.section] += _entries(status)
    return {
        title: _table(question, title, entries)
        for title, entries in sorted(sections.items())
        if entries
    }


def _entries(status: Status) -> Iterator[_Entry]:
    rows: list[Row] = msgspec.json.decode(status.rows)
    if status.trouble:
        last_line = status.trouble.rstrip().rpartition("\n")[2]
        rows.append({"Error": f"Its status could not be read: {last_line}\n{status.trouble}"})
    for index, row in enumerate(rows):
        if status.standing in _STANDINGS:
            row["State"] = _STANDINGS[status.standing]
        yield _Entry(status, index, row)


def _table(question: Question, title: str, entries: list[_Entry]) -> Table:
    processes, selection = question.snapshot.processes, question.selection

    def is_chosen(entry: _Entry) -> bool:
        rows = (entry.row, *entry.row.get(PARTS, ()))
        texts = (str(value) for row in rows for heading, value in row.items() if heading != PARTS)
        members = filter(None, (question.snapshot.by_pid.get(row.get("Pid")) for row in rows))
        ids = entry.status.client.hex(), *(process.id for process in members)
        return any(map(selection.has_process, ids)) or selection.matches(title, *texts)

    def row(entry: _Entry) -> tuple[str, Cells]:
        status, cells = entry.status, _cells(question, entry.row, headings)
        process = processes.get(status.client)
        cells.setdefault("Process", link_to(process))
        cells.setdefault("Log", link_to_log(process))
        if parts := entry.row.get(PARTS):
            shared = _headings(parts)
            rows = {f"#{index}": _cells(question, part, shared) for index, part in enumerate(parts)}
            cells[PARTS] = Parts(f"Details ({len(parts)})", rows, status.standing == "open")
        return f"{status.client.hex()} {status.number} {entry.place}", cells

    chosen = list(filter(is_chosen, entries))
    headings = _headings([entry.row for entry in chosen])
    return question.table(f"published:{title}", chosen, row, _FIRST_ROWS)


def _headings(rows: list[Row]) -> list[str]:
    found = dict.fromkeys(heading for row in rows for heading in row if heading != PARTS)
    return list(found)[:_MOST_COLUMNS]


def _cells(question: Question, row: Row, headings: list[str]) -> Cells:
    cells = {heading: _cell(heading, row.get(heading, "")) for heading in headings}
    if "Pid" in cells:  # It leads to that process, and to its log.
        process = question.snapshot.by_pid.get(row.get("Pid"))
        cells["Pid"] = link_to(process, str(row.get("Pid"))) or str(row.get("Pid", ""))
        cells.setdefault("Log", link_to_log(process))
    return cells


def _cell(heading: str, value: Any) -> Cell:
    if not isinstance(value, str):
        number: float = value
        return number
    return State(value) if heading == "State" and value else fold(value)
