"""`localray start`."""

import os
import shlex
import signal
from collections.abc import Iterator
from typing import Any

import click

from localray.cli.launching import PORT, node_options
from localray.cluster import hosting
from localray.cluster.launch import Head, Launcher
from localray.transport import directories, tokens


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster.")
@click.option("--address", help="Add a node to the cluster at HOST:PORT.")
@click.option("--port", type=PORT, help="The head's port: 6379 by default, or 0 for any.")
@click.option("--node-ip-address", help="Listen only here. By default, on every interface.")
@click.option("--block", is_flag=True, help="Stay, and end what was started when interrupted.")
@node_options
@click.option("--disable-usage-stats", is_flag=True, expose_value=False, help="None are collected.")
@click.option("--include-dashboard", type=bool, is_flag=False, flag_value=True, help="Serve it.")
@click.option("--dashboard-port", type=PORT, help="By default 8265, or any.")
def start(
    head: bool,
    address: str | None,
    port: int | None,
    node_manager_port: int,
    node_ip_address: str | None,
    block: bool,
    temp_dir: str | None,
    include_dashboard: bool | None,
    dashboard_port: int | None,
    **shape: Any,
) -> None:
    """Start a cluster, or add a node on this host to one."""
    if head == (address is not None):
        raise click.UsageError("Pass --head to start a new cluster, or else --address to join one.")
    if port is not None and not head:
        raise click.UsageError("--port is the head's. For this node's, use --node-manager-port.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up too.
    try:
        temp = None if temp_dir is None else directories.writable("--temp-dir", temp_dir)
        options = hosting.Options(shape, node_ip_address, node_manager_port, temp, not block)
        if address is None:
            launched: Launcher = hosting.start_head(options, 6379 if port is None else port)
        else:
            launched = hosting.join(options, address)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    except FileExistsError as error:
        raise click.ClickException(
            f"{error} Choose another port, or end what is there with `localray stop`."
        ) from None
    except OSError as error:
        raise click.ClickException(str(error)) from None
    if include_dashboard:
        from localray.cli.dashboard import include

        include(launched, dashboard_port)
    if block:
        _stay(launched)
    else:
        _announce(launched, f"`localray stop --address {launched.access.address}`")


def _announce(launched: Launcher, ending: str) -> None:
    address = launched.access.address
    if isinstance(launched, Head):
        lines = [f"Started a cluster at {address}", "", *_joining_steps(address), ""]
    else:
        lines = [f"Added a node to the cluster at {address}"]
    lines.append(f"Programs join it with init({address!r}). End it with {ending}.")
    click.echo("\n".join(lines))


def _joining_steps(address: str) -> Iterator[str]:
    if os.environ.get(tokens.VARIABLE):
        yield f"To add a host, set {tokens.VARIABLE} there as it is set here, and run:"
        yield f"  localray start --address {address}"
        return
    save = "umask 077; mkdir -p .localray; cat > .localray/token"
    yield "To add a host, copy the token to it and start a node there:"
    yield f"  ssh HOST '{save}' < {shlex.quote(tokens.path())}"
    yield f"  ssh HOST localray start --address {address}"


def _stay(launched: Launcher) -> None:
    status = 0
    try:
        _announce(launched, "Ctrl-C")
        status = launched.wait()
    except KeyboardInterrupt:
        pass
    finally:
        last_words = launched.stop()
    if status:
        what = "cluster's control process" if isinstance(launched, Head) else "node"
        raise click.ClickException(f"The {what} has died.\n{last_words}")
