"""Lets a library or a program put rows of its own on the dashboard.

Nothing is sent between a publication's start and its end, unless a page asks.
"""

from __future__ import annotations

import itertools
import numbers
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from localray.client import current, portability
from localray.core.text import check_name, printable
from localray.protocol.messages import ShowStatus

PARTS = "Parts"  # The heading under which a row has rows of its own.
MOST_OPEN = 64  # In one process.
MOST_ROWS, MOST_PARTS, MOST_COLUMNS = 500, 100, 16
MOST_BYTES = 2**17
_LONGEST_HEADING, _LONGEST_TEXT = 60, 2000

Describe = Callable[[], Iterable[Mapping[str, Any]]]

_numbers = itertools.count()


def publish_status(section: str, describe: Describe) -> Publication:
    """Show the rows that `describe` returns in a section of the dashboard, until `close()`.

    A row maps headings to text, numbers or None. `describe` is called now, at `close()`, and on
    another thread whenever a page asks. Without a runtime, it is never called.
    """
    portability.note("util.publish_status")
    check_name("section", section)
    if not callable(describe):
        raise TypeError(f"describe must be a function that returns rows, but got {describe!r}.")
    return Publication(section[:_LONGEST_HEADING], describe)


class Publication:
    """As a context manager, it closes itself."""

    def __init__(self, section: str, describe: Describe) -> None:
        self._section = section
        self._describe = describe
        self._number = next(_numbers)
        self._client = client = current.client
        if client and len(client.context.publications) < MOST_OPEN:
            client.context.publications[self._number] = self._report
            client.reactor.call_soon(client.control.send, self._report())

    def close(self) -> None:
        """Describe the work one last time. The dashboard goes on showing those rows."""
        client, self._client = self._client, None
        if client and client.context.publications.pop(self._number, None):
            last = self._report()
            last.is_last = True
            if not client.control.failure:
                client.reactor.call_soon(client.control.send, last)

    def __enter__(self) -> Publication:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _report(self) -> ShowStatus:
        """A fault in `describe` is shown on the page, and must not stop the work itself."""
        try:
            return ShowStatus(self._number, self._section, _encode(self._describe()))
        except Exception:
            trouble = printable(traceback.format_exc())[-_LONGEST_TEXT:]
            return ShowStatus(self._number, self._section, b"[]", trouble)


def _encode(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """As JSON. A last row says so if any were left out."""
    encoded, size = [], 0
    for index, row in enumerate(rows):
        cells = _cells(row)
        if parts := list(itertools.islice(row.get(PARTS) or (), MOST_PARTS + 1)):
            cells[PARTS] = list(map(_cells, parts[:MOST_PARTS]))
            cells[PARTS] += [_omission(cells[PARTS][0])] * (len(parts) > MOST_PARTS)
        text = msgspec.json.encode(cells)
        if index == MOST_ROWS or (size := size + len(text)) > MOST_BYTES:
            encoded.append(msgspec.json.encode(_omission(cells)))
            break
        encoded.append(text)
    return b"[%b]" % b",".join(encoded)


def _omission(like: Mapping[str, Any]) -> dict[str, str]:
    return {next(iter(like), "Name"): "(More are left out.)"}


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise TypeError(f"describe must return a list of dicts, but gave the row {row!r:.100}.")
    cells = ((heading, value) for heading, value in row.items() if heading != PARTS)
    return {
        printable(str(heading)[:_LONGEST_HEADING]): _cell(value)
        for heading, value in itertools.islice(cells, MOST_COLUMNS)
    }


def _cell(value: Any) -> str | int | float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and abs(value) < 2**53:  # JSON has no NaN, and a browser no larger integer.
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    text = "" if value is None else str(value)
    if len(text) > _LONGEST_TEXT:  # The end of a traceback matters as much as its start.
        text = f"{text[: _LONGEST_TEXT // 2]}\n...\n{text[-_LONGEST_TEXT // 2 :]}"
    return printable(text)
