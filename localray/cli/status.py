"""`localray status`."""

import click

from localray.cluster.admin import Admin
from localray.cluster.report import status_report


@click.command()
@click.option("--address", default="auto", help="By default, the cluster that init('auto') finds.")
def status(address: str) -> None:
    """Show a cluster's nodes, the use of its resources, and what is pending and why."""
    try:
        with Admin(address) as admin:
            report = status_report(admin)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(report)
