"""The `localray` command when the engine is Ray. Ray has a command of its own for the rest."""

import click

from localray.cli.run import run
from localray.core.real_ray import ENGINE
from localray.core.version import __version__


class _Group(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name == "run":
            return run
        # Not passed on, since the two differ: `ray stop` ends every Ray on the host.
        raise click.ClickException(
            f"`localray {cmd_name}` does not work on Ray, which is the engine by {ENGINE}. Use "
            "Ray's own command, `ray`, or unset the variable."
        )


@click.group(cls=_Group, commands=[run], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="localray")
def main() -> None:
    """The engine is Ray, by LOCALRAY_ENGINE. Use its own command, `ray`, for all but this."""
