"""What the page asks, and the tables that it is given. `page/tables.js` draws them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

from msgspec import Struct

from localray.cluster.admin import Admin
from localray.core.text import byte_size, without_colours
from localray.dashboard import figures
from localray.dashboard.cache import Cached
from localray.dashboard.history import History
from localray.dashboard.selection import Selection
from localray.dashboard.snapshot import Process, Snapshot
from localray.protocol.messages import ListEvents, ListStatuses
from localray.util.state import memory, tables

T = TypeVar("T")

FIRST_ROWS = 10
_LONGEST_LINE = 120  # A longer text is folded.


class Meter(Struct, tag="meter"):
    text: str
    fraction: float


class State(Struct, tag="state"):
    text: str


class TaskName(Struct, tag="task"):
    """It has the colour of its bars in the timeline."""

    text: str


class Folded(Struct, tag="folded"):
    text: str
    more: str


class Moment(Struct, tag="moment"):
    """The page shows it in the reader's time zone."""

    seconds: float


class FilterLink(Struct, tag="filter"):
    text: str
    filter: str
    section: str = ""  # To scroll to.


class LogLink(Struct, tag="log"):
    text: str
    log: str
    task: str = ""  # To show only its lines.


class Parts(Struct, tag="parts"):
    """A table that is folded below its row."""

    text: str
    rows: dict[str, Cells]
    is_open: bool  # At first.


Cell = (
    str
    | float
    | Meter
    | State
    | TaskName
    | Folded
    | Moment
    | FilterLink
    | LogLink
    | Parts
    | list[Meter]
    | list[LogLink]
)
Cells = dict[str, Cell]  # By the heading of the column.


class Table(Struct):
    rows: dict[str, Cells]  # By a lasting key.
    total: int


class Sources:
    """The answers that cost the cluster's programs something."""

    def __init__(self) -> None:
        self.snapshot = Cached(History().fetch)
        self.events = Cached(lambda ask: ask(ListEvents()))
        self.metrics = Cached(figures.collect)
        self.jobs = Cached(lambda ask: list(tables.jobs(ask)))
        self.objects = Cached(memory.objects)
        self.statuses = Cached(lambda ask: ask(ListStatuses()))


class Question:
    def __init__(self, admin: Admin, sources: Sources, parameters: dict[str, str]) -> None:
        self.address = admin.address
        self.ask = admin.ask
        self.sources = sources
        self.parameters = parameters

    @cached_property
    def snapshot(self) -> Snapshot:
        return self.sources.snapshot.get(self.ask)

    @cached_property
    def selection(self) -> Selection:
        filter = self.parameters.get("filter", "")
        return Selection(filter, self.snapshot, self.sources.jobs.get(self.ask) if filter else [])

    def number(self, name: str, default: int) -> int:
        text = self.parameters.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise ValueError(f"{name} must be a whole number, but got {text!r}.")
        return int(text)

    def table(
        self,
        name: str,
        items: Iterable[T],
        row: Callable[[T], tuple[str, Cells]],
        first: int = FIRST_ROWS,
    ) -> Table:
        """Only as many items become rows as the page has room for."""
        listed = list(items)
        shown = map(row, listed[: self.number(name, first)])
        # A browser would put keys that look like numbers first.
        return Table({f"#{key}": cells for key, cells in shown}, len(listed))


def link_to(process: Process | None, text: str = "") -> Cell:
    return FilterLink(text or process.title, f"pid={process.pid}") if process else ""


def link_to_log(process: Process | None, task: bytes = b"", text: str = "Log") -> list[LogLink]:
    return [LogLink(text, process.log, task.hex())] if process and process.log else []


def fold(text: str) -> Cell:
    """Its first line, with the rest a click away."""
    text = without_colours(text).strip()
    if len(text) <= _LONGEST_LINE and "\n" not in text:
        return text
    return Folded(text.partition("\n")[0][: 2 * _LONGEST_LINE], text)


def short(id: str | None) -> str:
    return (id or "")[:8]


def amounts(resources: dict[str, float]) -> str:
    return ", ".join(
        f"{byte_size(amount) if name == 'memory' else f'{amount:g}'} {name}"
        for name, amount in resources.items()
    )


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= size * 0.9995:  # Whatever rounds to 1.
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.0f} µs"
