"""`localray up`."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

import click

from localray.cli import launching
from localray.cluster.fleet import ssh
from localray.cluster.fleet.links import Plan
from localray.transport import discovery, tokens


def _parse_command(_: click.Context, __: click.Parameter, text: str) -> list[str]:
    try:
        if words := shlex.split(text):
            return [os.path.expanduser(word) for word in words]
    except ValueError:
        pass
    raise click.BadParameter(f"Give a command such as 'ssh -p 2222', not {text!r}.")


@click.command()
@click.argument("hosts", nargs=-1, required=True)
@click.option("--ssh", "command", default="ssh", callback=_parse_command, help="As in 'ssh -p 22'.")
@click.option("--python", help="The hosts' interpreter. By default, this one's path, or python3.")
@click.option("--port", type=launching.PORT, default=6379, show_default=True, help="The head's.")
@launching.node_options
@launching.interface_option
@launching.timeout_option
def up(
    hosts: tuple[str, ...],
    command: list[str],
    python: str | None,
    port: int,
    node_manager_port: int,
    tls: bool,
    temp_dir: str | None,
    interface: str | None,
    timeout: float,
    **shape: Any,
) -> None:
    """Start a cluster on HOSTS through ssh. The first is the head."""
    if repeated := sorted({host for host in hosts if hosts.count(host) > 1}):
        raise click.UsageError(f"Name each host once, also {', '.join(repeated)}.")
    with launching.fleet_errors("No cluster was started."):
        token = os.fsdecode(tokens.load_or_create())
        plan = Plan(token, interface, port, node_manager_port, temp_dir, detached=True, tls=tls)
        record = ssh.up(hosts, ssh.Route(command, python), plan, shape, timeout)
    click.echo(f"Started a cluster at {record.address}, on {', '.join(hosts)}\n")
    click.echo("\n".join(_ways_in(record, tls)))


def _ways_in(record: ssh.Record, tls: bool) -> Iterator[str]:
    port = discovery.parse(record.address)[1]
    tunnel = [*record.route.ssh, "-N", "-L", f"{port}:127.0.0.1:{port}", record.head]
    plain = "" if tls else f"{tokens.TLS_VARIABLE}=0 "
    yield "On those hosts, init() joins it. From here, if the head's port can be reached:"
    yield f"  {plain}RAY_ADDRESS={record.address} python program.py"
    yield "Or else through a tunnel:"
    yield f"  {shlex.join(tunnel)} &"
    yield f"  {plain}RAY_ADDRESS=127.0.0.1:{port} python program.py"
    yield "\nEnd it with `localray down`."
