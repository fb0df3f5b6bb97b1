"""An overview as plain text, as a rich renderable and as HTML. Its strings are never markup."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from localray.tune.progress.overview import Overview

if TYPE_CHECKING:
    from rich.console import RenderableType

_STYLES = {"RUNNING": "cyan", "ERROR": "red", "PAUSED": "yellow", "TERMINATED": "green"}


def as_text(overview: Overview, title: str) -> str:
    table = [overview.headings, *overview.rows] if overview.rows else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    closing = [overview.best] if overview.best else []
    return "\n".join([f"{title}: {overview.headline}", *lines, *overview.notes, *closing])


def as_rich(overview: Overview, title: str) -> RenderableType:
    from rich import box
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    top = Table.grid(padding=(0, 2))
    bar = ProgressBar(total=overview.total, completed=overview.finished, width=20)
    top.add_row(Text(title, style="bold"), bar, Text(overview.headline))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, heading in enumerate(overview.headings):
        table.add_column(Text(heading), justify="left" if position < 2 else "right")
    for name, status, *values in overview.rows:
        cells = [Text(name), Text(status, style=_STYLES.get(status, "dim")), *map(Text, values)]
        for text in cells:
            text.no_wrap = True
        table.add_row(*cells)
    notes = [Text(note, style="dim") for note in overview.notes]
    return Group(top, table, *notes, Text(overview.best or "", style="bold"))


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
