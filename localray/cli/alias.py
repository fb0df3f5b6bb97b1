"""`localray alias`."""

import re
import sys

import click

from localray.cli.errors import brief_errors
from localray.compat import installation
from localray.compat.alias import RAY_VERSION


@click.group()
def alias() -> None:
    """Make `import ray` give localray in this environment, with no wrapper."""


@alias.command()
@click.option(
    "--as-version",
    default=RAY_VERSION,
    show_default=True,
    metavar="X.Y.Z",
    help="The version of Ray that pip and uv see, for a package that requires another.",
)
def install(as_version: str) -> None:
    """Install `ray`, the module and the command, as second names for localray."""
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)*", as_version):
        raise click.UsageError(f"--as-version must be like {RAY_VERSION}, but is {as_version!r}.")
    with brief_errors():
        try:
            site = installation.install(as_version)
        except PermissionError as error:
            raise ValueError(f"{error}. Use a virtual environment that you can write to.") from None
    click.echo(f"`import ray` now gives localray in {site}. To undo that: localray alias remove")


@alias.command()
def remove() -> None:
    """Remove what `install` added. Ray itself is never removed."""
    with brief_errors():
        outcome = "has been removed from" if installation.remove() else "is not installed in"
    click.echo(f"The alias {outcome} {sys.prefix}.")
