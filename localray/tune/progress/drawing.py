"""An overview as plain text, as a rich renderable and as HTML. Its strings are never markup."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from localray.core import text
from localray.tune.progress.overview import Overview, cell

if TYPE_CHECKING:
    from rich.console import RenderableType

    from localray.tune.trial import Trial

_GAP = 2  # Between columns.
_SHORTEST_FOLDED_HEADING = 10
_STYLES = {"RUNNING": "cyan", "ERROR": "red", "PAUSED": "yellow", "TERMINATED": "green"}


def as_text(overview: Overview, title: str) -> str:
    lines = text.table([overview.headings, *overview.rows]) if overview.rows else []
    closing = [overview.best] if overview.best else []
    return "\n".join([f"{title}: {overview.headline}", *lines, *overview.notes, *closing])


def as_rich(overview: Overview, title: str, width: int) -> RenderableType:
    from rich import box
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    top = Table.grid(padding=(0, 2))
    bar = ProgressBar(total=overview.total, completed=overview.finished, width=30)
    top.add_row(Text(title, style="bold"), bar)
    rows = [
        [cell(trial.trial_id), *row[1:]] if _is_default_name(trial) else row
        for trial, row in zip(overview.trials, overview.rows, strict=True)
    ]
    widths = _fit(overview, rows, width)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column, room in widths.items():
        heading = Text(overview.headings[column], overflow="fold")
        table.add_column(heading, justify="left" if column < 2 else "right", width=room)
    for row in rows:
        style = _STYLES.get(row[1], "dim")
        table.add_row(*(Text(row[column], style if column == 1 else "") for column in widths))
    notes = list(overview.notes)
    if hidden := [name for column, name in enumerate(overview.headings) if column not in widths]:
        notes.insert(0, f"No room for: {', '.join(hidden)}")
    closing = [Text(note, style="dim") for note in notes]
    if overview.best:
        closing.append(Text(overview.best, style="bold"))
    return Group(top, Text(overview.headline), table, *closing)


def _is_default_name(trial: Trial) -> bool:
    return str(trial) == f"{trial.trainable_name}_{trial.trial_id}"


def _fit(overview: Overview, rows: list[list[str]], room: int) -> dict[int, int]:
    """The widths of the columns that fit whole: a number that is cut short would mislead."""
    widths: dict[int, int] = {}
    for column in overview.precedence:
        heading = min(text.screen_width(overview.headings[column]), _SHORTEST_FOLDED_HEADING)
        width = max([heading, *(text.screen_width(row[column]) for row in rows)])
        if width <= room or not widths:
            widths[column] = width
            room -= width + _GAP
    for column in widths:  # What is left over unfolds headings.
        lacking = text.screen_width(overview.headings[column]) - widths[column]
        if 0 < lacking <= room + _GAP:
            widths[column] += lacking
            room -= lacking
    return dict(sorted(widths.items()))


def as_html(overview: Overview, title: str) -> str:
    amount = (
        "" if overview.total is None else f' max="{overview.total}" value="{overview.finished}"'
    )
    lines = [*overview.notes, *([overview.best] if overview.best else [])]
    # The classes keep a notebook from typesetting whatever stands between dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b> '
        f"<progress{amount}></progress> {escape(overview.headline)}</p>"
        + html_table(overview)
        + "".join(f"<p>{escape(line)}</p>" for line in lines)
        + "</div>"
    )


def html_table(overview: Overview) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in overview.headings)
    body = "".join(
        "<tr>" + "".join(f"<td>{escape(value)}</td>" for value in row) + "</tr>"
        for row in overview.rows
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
