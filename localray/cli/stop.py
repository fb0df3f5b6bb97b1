"""`localray stop`."""

import click

from localray.cli.errors import brief_errors
from localray.cluster.admin import Admin, stop_node
from localray.protocol import addresses
from localray.transport import discovery, sockets


@click.command()
@click.option("--address", envvar="RAY_ADDRESS", help="Which cluster. By default, RAY_ADDRESS.")
@click.option("-f", "--force", is_flag=True, expose_value=False, help="Work is never waited for.")
def stop(address: str | None) -> None:
    """End what runs here of one cluster: the one at the address, or the only one started here.

    On the head, that ends the cluster. On another host, it ends that host's nodes.
    """
    if address is None or address == "auto":
        started = discovery.started_clusters()
        if not started:
            click.echo("No cluster that `localray start` made is running.")
            return
        if len(started) > 1:
            raise click.ClickException(
                f"Several clusters are running: {', '.join(started)}. Choose one with --address."
            )
        address = started[0]
    with brief_errors():
        click.echo(_stop(address))


def _stop(address: str) -> str:
    """Each part ends its own processes, so nothing here can mistake another for one of them."""
    parts = discovery.parts_here(address)
    if not parts:
        raise ConnectionError(
            f"Nothing of a cluster at {address} is running on this host. To end a cluster, run "
            "this on its head."
        )
    if discovery.is_head(parts[0]):
        with Admin(address) as admin:
            admin.stop_cluster()
        return f"Stopped the cluster at {address}"
    for directory in parts:
        try:
            stop_node(sockets.connect(addresses.node_socket(directory)), graceful=True)
        except (ConnectionError, FileNotFoundError):
            continue  # It has just ended.
    return f"Stopped this host's nodes of the cluster at {address}"
