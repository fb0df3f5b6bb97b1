"""`localray status`."""

import click

from localray.autoscaler import requests
from localray.cli import asking
from localray.cli.errors import brief_errors
from localray.cluster.admin import Admin
from localray.core import resources
from localray.util.state import report
from localray.util.state.query import Row


@click.command()
@click.option("--verbose", "-v", is_flag=True, help="Also each node's bookings and labels.")
@asking.format_option
@asking.address_option
def status(verbose: bool, format: str, address: str) -> None:
    """Show a cluster's nodes, the use of its resources, and what is pending and why."""
    with brief_errors(), Admin(address) as admin:
        found = report.status(admin) | {"requested": requests.load(admin.ask)}
    asking.show(format, found, lambda: _describe(found, verbose))


def _describe(found: Row, verbose: bool) -> str:
    lines = [report.describe(found, verbose=verbose)]
    if found["requested"]:
        lines += ["", "Requested with request_resources(), which adds no nodes"]
    for row in found["requested"]:
        amounts = resources.describe(resources.to_fixed(row["resources"]))
        where = f" on nodes with {row['label_selector']}" if row["label_selector"] else ""
        lines.append(f"  {row['count']} of {amounts}{where}")
    return "\n".join(lines)
