"""What the commands that look at a cluster share: options, the connection and the output."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from localray.cli.errors import brief_errors
from localray.core import text
from localray.util.state import source
from localray.util.state.query import Row

address_option = click.option(
    "--address", default="auto", help="By default, the cluster that init('auto') finds."
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=30,
    show_default=True,
    help="Seconds to wait for each answer.",
)
format_option = click.option(
    "--format",
    type=click.Choice(["default", "table", "json", "yaml"]),
    default="default",
    help="json and yaml are for programs.",
)
node_id_option = click.option("--node-id", "-id", help="Only this node. Its id's start will do.")
node_ip_option = click.option("--node-ip", "-ip", help="Only the nodes at this address.")


@contextmanager
def connect(address: str, timeout: float) -> Iterator[source.Ask]:
    with brief_errors(), source.connect(address, timeout) as ask:
        yield ask


def choose_nodes(
    nodes: Sequence[Row], node_id: str | None, node_ip: str | None, *, dead_too: bool = False
) -> list[Row]:
    living = [node for node in nodes if node["state"] != "DEAD"]
    chosen = [
        node
        for node in (nodes if dead_too else living)
        if node["node_id"].startswith((node_id or "").lower())
        and node_ip in (None, node["node_ip"])
    ]
    if not chosen and (node_id or node_ip):
        known = ", ".join(f"{node['node_id'][:12]} at {node['node_ip']}" for node in living)
        raise click.ClickException(f"No living node matches. There are: {known or 'none'}.")
    return chosen


def show(format: str, data: object, for_people: Callable[[], str]) -> None:
    if format == "json":
        click.echo(json.dumps(data, indent=2))
    elif format == "yaml":
        import msgspec

        try:
            click.echo(msgspec.yaml.encode(data), nl=False)
        except ImportError:
            raise click.ClickException("YAML needs PyYAML. Install it, or use json.") from None
    else:
        # Names come from programs, and must not drive the terminal.
        click.echo("\n".join(map(text.harmless, for_people().expandtabs().split("\n"))))


def table(rows: Sequence[Row]) -> str:
    """The first row's keys are the columns."""
    headings = [column.upper() for column in rows[0]]
    cells = [[cell(row[column]) for column in rows[0]] for row in rows]
    return "\n".join(text.table([headings, *cells]))


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {cell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(cell, value)) + "]"
    return "-" if value is None or value == "" else str(value)
