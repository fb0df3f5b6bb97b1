"""`localray stop`."""

import click

from localray.cluster import discovery
from localray.cluster.admin import Admin


@click.command()
@click.option("--address", envvar="RAY_ADDRESS", help="Which cluster. By default, RAY_ADDRESS.")
@click.option("-f", "--force", is_flag=True, expose_value=False, help="Work is never waited for.")
def stop(address: str | None) -> None:
    """End one cluster: the one at the address, or else the only one that `start` made."""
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
    try:
        # The cluster ends its own processes, so nothing here can mistake another for one of them.
        with Admin(address) as admin:
            admin.stop_cluster()
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Stopped the cluster at {address}")
