"""The command group. A subcommand's module is imported only when it is asked for."""

import importlib

import click

from localray.core.version import __version__

# Each subcommand, and the module that defines a click command of that name.
_COMMANDS = {
    "alias": "localray.cli.alias",
    "dashboard": "localray.cli.dashboard",
    "down": "localray.cli.down",
    "drain-node": "localray.cli.drain_node",
    "explain": "localray.cli.explain",
    "job": "localray.cli.job",
    "list": "localray.cli.list",
    "logs": "localray.cli.logs",
    "memory": "localray.cli.memory",
    "run": "localray.cli.run",
    "serve": "localray.cli.serve",
    "slurm": "localray.cli.slurm",
    "stack": "localray.cli.stack",
    "start": "localray.cli.start",
    "status": "localray.cli.status",
    "stop": "localray.cli.stop",
    "summary": "localray.cli.summary",
    "tune": "localray.cli.tune",
    "up": "localray.cli.up",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(_COMMANDS[cmd_name])
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="localray")
def main() -> None:
    """Run Ray programs without Ray."""
