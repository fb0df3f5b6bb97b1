"""`localray logs`."""

import codecs
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import click

from localray.cli import asking
from localray.core.text import byte_size
from localray.protocol.logs import stream_name
from localray.util.state import live, tables, tasks
from localray.util.state.logs import JobLog, Log
from localray.util.state.query import Row
from localray.util.state.source import Ask

_Command = Callable[..., None]

_err_option = click.option("--err", is_flag=True, help="Print stderr instead of stdout.")


class _Logs(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["cluster", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_Logs)
def logs() -> None:
    """List or print the logs of any node. Without a command, the command is `cluster`."""


def _reading_options(command: _Command) -> _Command:
    for option in (
        asking.timeout_option,
        asking.address_option,
        click.option(
            "--interval",
            type=click.FloatRange(min=0, min_open=True),
            default=0.5,
            help="Seconds between looks, with --follow.",
        ),
        click.option("--follow", "-f", is_flag=True, help="Go on printing what is added."),
        click.option(
            "--tail",
            type=click.IntRange(min=-1),
            default=1000,
            show_default=True,
            help="How many of the last lines to print, or -1 for all.",
        ),
    ):
        command = option(command)
    return command


@logs.command()
@click.argument("glob", required=False)
@asking.node_id_option
@asking.node_ip_option
@asking.format_option
@_reading_options
def cluster(
    glob: str | None,
    node_id: str | None,
    node_ip: str | None,
    format: str,
    address: str,
    timeout: float,
    **reading: Any,
) -> None:
    """Print the log that GLOB matches, or list those that do."""
    with asking.connect(address, timeout) as ask:
        nodes = asking.choose_nodes(list(tables.nodes(ask)), node_id, node_ip, dead_too=True)
        order = [node["node_id"] for node in nodes]
        found = [
            log
            for log in live.logs(ask)
            if log["node_id"] in order and fnmatchcase(log["name"], glob or "*")
        ]
        found.sort(key=lambda log: order.index(log["node_id"]))
        if glob and not found:
            raise click.ClickException(f"No log matches {glob!r}. `localray logs` lists them.")
        # Every node has a runtime.log. As in Ray, the head's is meant.
        is_one = len(found) == 1 or (
            len({log["name"] for log in found}) == 1 and found[0]["node_id"] == order[0]
        )
        if glob and is_one and format == "default":
            _print(ask, Log(found[0]["node_id"], found[0]["name"]), **reading)
            return
    rows = [log | {"node_id": log["node_id"][:12], "size": byte_size(log["size"])} for log in found]
    asking.show(format, found, lambda: asking.table(rows) if rows else "No logs.")


@logs.command()
@click.option("--pid", "-pid", type=int, required=True)
@asking.node_id_option
@asking.node_ip_option
@_err_option
@_reading_options
def worker(
    pid: int, node_id: str | None, node_ip: str | None, address: str, timeout: float, **reading: Any
) -> None:
    """Print a worker's latest output."""
    with asking.connect(address, timeout) as ask:
        nodes = _node_ids(ask, node_id, node_ip)
        rows = (row for row in tables.workers(ask) if row["worker_type"] == "WORKER")
        found = [row for row in rows if row["pid"] == pid and row["node_id"] in nodes]
        _print_output(ask, f"worker with the pid {pid}", found, "pid", **reading)


@logs.command()
@click.option("--id", "-a", help="The actor's id.")
@click.option("--pid", "-pid", type=int)
@asking.node_id_option
@asking.node_ip_option
@_err_option
@_reading_options
def actor(
    id: str | None,
    pid: int | None,
    node_id: str | None,
    node_ip: str | None,
    address: str,
    timeout: float,
    **reading: Any,
) -> None:
    """Print the latest output of an actor's latest process."""
    if (id is None) == (pid is None):
        raise click.UsageError("Give either --id or --pid. `localray list actors` shows both.")
    with asking.connect(address, timeout) as ask:
        nodes = _node_ids(ask, node_id, node_ip)
        rows = (row for row in tables.actors(ask) if row["node_id"] in nodes)
        found = [row for row in rows if row["actor_id"] == id or row["pid"] == pid]
        what = f"actor with the {'id' if id else 'pid'} {id or pid}"
        _print_output(ask, what, found, "pid", **reading)


@logs.command()
@click.option("--id", required=True, help="The task's id.")
@click.option("--attempt-number", "-a", type=click.IntRange(min=0), default=0)
@_err_option
@_reading_options
def task(id: str, attempt_number: int, address: str, timeout: float, **reading: Any) -> None:
    """Print the lines that a task has written."""
    with asking.connect(address, timeout) as ask:
        nodes = _node_ids(ask, None, None)
        rows = (row for row in tasks.tasks(ask) if row["node_id"] in nodes)
        found = [r for r in rows if (r["task_id"], r["attempt_number"]) == (id, attempt_number)]
        what = f"attempt {attempt_number} of a task with the id {id}"
        _print_output(ask, what, found, "worker_pid", id, **reading)


@logs.command()
@click.argument("arguments", nargs=-1, metavar="[ID]")
@click.option("--id", help="The job's submission id, in place of the argument.")
@_reading_options
def job(
    arguments: tuple[str, ...], id: str | None, address: str, timeout: float, **reading: Any
) -> None:
    """Print the latest output of a submitted job."""
    ids = [*arguments, id] if id else arguments
    if len(ids) != 1:
        raise click.UsageError("Give one job's submission id. `localray job list` shows them.")
    with asking.connect(address, timeout) as ask:
        _print(ask, JobLog(ids[0]), **reading)


def _node_ids(ask: Ask, node_id: str | None, node_ip: str | None) -> set[str]:
    nodes = asking.choose_nodes(list(tables.nodes(ask)), node_id, node_ip, dead_too=True)
    return {node["node_id"] for node in nodes}


def _print_output(
    ask: Ask,
    what: str,
    found: list[Row],
    pid_column: str,
    task_id: str = "",
    *,
    err: bool,
    **reading: Any,
) -> None:
    if not found:
        raise click.ClickException(f"No {what} has run. See `localray list`.")
    if len({row["node_id"] for row in found}) > 1:
        raise click.ClickException(f"Several nodes have had a {what}. Choose one with --node-id.")
    name = stream_name(found[0][pid_column], is_stderr=err)
    _print(ask, Log(found[0]["node_id"], name, task_id), **reading)


def _print(ask: Ask, log: Log | JobLog, *, tail: int, follow: bool, interval: float) -> None:
    pieces = log.pieces(ask, tail, follow, interval)
    for text in codecs.iterdecode(pieces, "utf-8", "backslashreplace"):
        click.echo(text, nl=False)
