"""`localray run`."""

import os
import signal
import sys

import click

from localray.compat import environment

# As in a shell.
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...]) -> None:
    """Run COMMAND so that `import ray` gives localray.

    That holds in every Python process below it too, and `ray` on the PATH is this program.
    """
    try:
        environment.check()
    except RuntimeError as error:
        raise click.ClickException(str(error)) from None
    if not command[0]:
        raise click.UsageError("COMMAND is empty.")
    environment.export()
    # Python ignores these, and an ignored signal would stay so in the command.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)  # With no process in between, there is nothing to relay.
    except OSError as error:
        is_script = command[0].endswith(".py")
        hint = f" For a script, use: localray run python {command[0]}" if is_script else ""
        click.echo(f"Error: Cannot run {command[0]!r}: {error.strerror}.{hint}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE)
