"""What the page asks, and the tables that it is given. `page/tables.js` draws them."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct

from localray.cluster.admin import Admin
from localray.core.text import byte_size
from localray.dashboard.history import History, Snapshot

T = TypeVar("T")

_FIRST_ROWS = 10
_ESCAPE_CODE = re.compile(r"\033\[[0-9;?]*[A-Za-z]")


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


Cell = str | int | Meter | State | TaskName | Folded | list[Meter]


class Table(Struct):
    rows: dict[str, dict[str, Cell]]  # By a lasting key, and then by the heading of the column.
    total: int


class Question:
    def __init__(self, admin: Admin, history: History, parameters: dict[str, str]) -> None:
        self.address = admin.address
        self.ask = admin.ask
        self.parameters = parameters
        self.filter = parameters.get("filter", "").strip().casefold()
        self._history = history

    def snapshot(self) -> Snapshot:
        return self._history.snapshot(self.ask)

    def number(self, name: str, default: int) -> int:
        text = self.parameters.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise ValueError(f"{name} must be a whole number, but got {text!r}.")
        return int(text)

    def matches(self, *texts: str | None) -> bool:
        return not self.filter or any(self.filter in text.casefold() for text in texts if text)

    def table(
        self, name: str, items: Iterable[T], row: Callable[[T], tuple[str, dict[str, Cell]]]
    ) -> Table:
        """Only as many items become rows as the page has room for."""
        listed = list(items)
        shown = map(row, listed[: self.number(name, _FIRST_ROWS)])
        # A browser would put keys that look like numbers first.
        return Table({f"#{key}": cells for key, cells in shown}, len(listed))


def plain(text: str) -> str:
    """Without a terminal's colours."""
    return _ESCAPE_CODE.sub("", text)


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
