"""`localray status`."""

import click

from localray.cli import asking
from localray.cli.errors import brief_errors
from localray.cluster.admin import Admin
from localray.util.state import report


@click.command()
@click.option("--verbose", "-v", is_flag=True, help="Also each node's bookings and labels.")
@asking.format_option
@asking.address_option
def status(verbose: bool, format: str, address: str) -> None:
    """Show a cluster's nodes, the use of its resources, and what is pending and why."""
    with brief_errors(), Admin(address) as admin:
        found = report.status(admin)
    asking.show(format, found, lambda: report.describe(found, verbose=verbose))
