"""`localray list`."""

import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import click

from localray.cli import asking
from localray.cli.errors import brief_errors
from localray.core.text import harmless
from localray.util import state
from localray.util.state.query import Filter, Row, columns

_RESOURCES: dict[str, Callable[..., Sequence[Any]]] = {
    "actors": state.list_actors,
    "cluster-events": state.list_cluster_events,
    "jobs": state.list_jobs,
    "nodes": state.list_nodes,
    "objects": state.list_objects,
    "placement-groups": state.list_placement_groups,
    "runtime-envs": state.list_runtime_envs,
    "tasks": state.list_tasks,
    "workers": state.list_workers,
}


@click.command()
@click.argument("resource", type=click.Choice([*_RESOURCES]))
@click.option(
    "--filter", "-f", "filters", multiple=True, help="COLUMN=VALUE or COLUMN!=VALUE. All must hold."
)
@click.option("--limit", type=click.IntRange(min=1), default=100, show_default=True)
@click.option("--detail", is_flag=True, help="All columns, such as error_message.")
@asking.format_option
@asking.address_option
@asking.timeout_option
def list(
    resource: str,
    filters: Sequence[str],
    limit: int,
    detail: bool,
    format: str,
    address: str,
    timeout: float,
) -> None:
    """List a cluster's tasks, actors, nodes and so on."""
    with brief_errors():
        found = _RESOURCES[resource](address, [*map(_parse, filters)], limit + 1, timeout, detail)
    is_log = resource == "cluster-events"
    which, shown = ("latest", found[-limit:]) if is_log else ("first", found[:limit])
    rows = [{name: row[name] for name in columns(type(row), detail)} for row in shown]
    brief = _log if is_log else _narrow_table
    describe = asking.table if format == "table" else _records if detail else brief
    nothing = f"No {resource.replace('-', ' ')}{' match' if filters else ''}."
    asking.show(format, rows, lambda: describe(rows) if rows else nothing)
    if len(found) > limit:
        click.echo(f"These are the {which} {limit}. For others, use --limit or --filter.", err=True)


def _parse(text: str) -> Filter:
    if parts := re.fullmatch(r"(\w+)\s*(!?=)\s*([^=].*)", text):
        return parts[1], parts[2], parts[3]
    message = f"Write COLUMN=VALUE or COLUMN!=VALUE, such as state=FAILED, not {text!r}."
    raise click.BadParameter(message, param_hint="--filter")


def _narrow_table(rows: Sequence[Row]) -> str:
    """A row's own id comes first. Of those that it refers to, the start is enough to tell."""
    # A submission's id is a name, which the commands for jobs need in full.
    others = [name for name in [*rows[0]][1:] if name.endswith("_id") and name != "submission_id"]
    return asking.table([row | {n: row[n] and row[n][:12] for n in others} for row in rows])


def _log(rows: Sequence[Row]) -> str:
    """Further lines of a message, such as a traceback, are indented."""
    entries = (f"{row['time']}  {row['severity']:7}  {row['message']}" for row in rows)
    return "\n".join("\n    ".join(map(harmless, entry.splitlines())) for entry in entries)


def _records(rows: Sequence[Row]) -> str:
    """A block for each row, since a traceback fits in no table."""

    def field(name: str, value: object) -> str:
        text = asking.cell(value).rstrip()
        return f"{name}:\n{textwrap.indent(text, '    ')}" if "\n" in text else f"{name}: {text}"

    return "\n\n".join("\n".join(field(*item) for item in row.items()) for row in rows)
