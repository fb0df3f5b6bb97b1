"""`localray slurm`."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import click

from localray.cli import launching
from localray.cluster.fleet import slurm as steps
from localray.cluster.fleet.links import Fleet, Link, Plan
from localray.compat import environment
from localray.transport import tokens

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_LOOK = 0.1  # Seconds between two looks for a warning that has gone to the nodes.


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--port", type=launching.PORT, default=0, help="The head's. By default, any.")
@launching.node_options
@launching.interface_option
@launching.timeout_option
def slurm(
    command: tuple[str, ...],
    port: int,
    node_manager_port: int,
    tls: bool,
    temp_dir: str | None,
    interface: str | None,
    timeout: float,
    **shape: Any,
) -> None:
    """In a Slurm allocation, run COMMAND with a cluster that has a node on every host.

    `import ray` gives localray, as under `localray run`. The exit status is the command's.
    """
    try:
        environment.check()
    except RuntimeError as error:
        raise click.ClickException(str(error)) from None
    environment.export()
    if not shutil.which(command[0]):
        hint = f" For a script, use: python {command[0]}" if command[0].endswith(".py") else ""
        raise click.UsageError(f"{command[0]!r} is no program that can be run.{hint}")

    with Fleet(timeout) as fleet:
        with launching.fleet_errors("No cluster was started."):
            shares = steps.allocation(timeout)
            steps.provide_token()
            fleet.links.extend(map(steps.link, shares))
            fleet.check(steps.REMEDY)
            plan = Plan(None, interface, port, node_manager_port, temp_dir, detached=False, tls=tls)
            given = {name: value for name, value in shape.items() if value is not None}
            shapes = [shape | share.shape() | given for share in shares]
            address = fleet.start(plan, shapes)["address"]
        hosts = ", ".join(share.host for share in shares)
        click.echo(f"Started a cluster at {address}, on {hosts}", err=True)
        if not tls:  # Under `salloc`, the command's own host has no node to tell it so.
            os.environ[tokens.TLS_VARIABLE] = "0"
        status = _run(command, address, fleet.links[0])
    sys.exit(status)


def _run(command: Sequence[str], address: str, head: Link) -> int:
    """From here on no signal ends this process, so the cluster lasts as long as the command."""
    try:
        program = subprocess.Popen(command, env={**os.environ, "RAY_ADDRESS": address})
    except OSError as error:
        raise click.ClickException(f"Cannot run {command[0]!r}: {error.strerror}.") from None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to both.
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _: program.send_signal(received))
    while (status := program.poll()) is None:
        if head.take_warning():
            program.send_signal(signal.SIGUSR1)
        time.sleep(_LOOK)
    return status if status >= 0 else 128 - status  # As in a shell.
