"""`localray down`."""

import click

from localray.cli import launching
from localray.cluster.fleet import ssh


@click.command()
@click.argument("head", required=False)
@click.option("--forget", is_flag=True, help="Only drop its record, as when its head is gone.")
@launching.timeout_option
def down(head: str | None, forget: bool, timeout: float) -> None:
    """End a cluster that `up` started from here: the only one, or the one with this HEAD."""
    with launching.fleet_errors("The records of `localray up` cannot be read."):
        known = ssh.records()
    if not (known or head):
        click.echo("No cluster that `localray up` started from here is known.")
        return
    chosen = [record for record in known if head in (None, record.head, record.address)]
    if len(chosen) != 1:
        listed = ", ".join(f"{record.address} on {record.head}" for record in known) or "none"
        raise click.ClickException(
            f"Name one of the clusters that `localray up` started from here: {listed}. To end "
            "any other, run `localray stop` on its head."
        )
    (record,) = chosen
    with launching.fleet_errors(f"Cannot end {record.address}. If its head is gone, use --forget."):
        if forget:
            record.path.unlink()
            click.echo(f"Forgot the cluster at {record.address}")
        elif ssh.down(record, timeout):
            click.echo(f"Stopped the cluster at {record.address}")
        else:
            click.echo(f"The cluster at {record.address} had ended already.")
