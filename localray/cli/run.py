"""`localray run`."""

import os
import shutil
import signal
import sys
import sysconfig

import click

from localray.compat import environment

# As in a shell.
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...]) -> None:
    """Run COMMAND so that `import ray` gives localray.

    That holds in every Python process below it too, and for the commands `ray` and `serve`.
    """
    try:
        environment.check()
    except RuntimeError as error:
        raise click.ClickException(str(error)) from None
    if not command[0]:
        raise click.UsageError("COMMAND is empty.")
    environment.export()
    program = _find(command[0])
    # Python ignores these, and an ignored signal would stay so in the command.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # With no process in between, there is nothing to relay.
        os.execvp(program, [program, *command[1:]])
    except OSError as error:
        is_script = command[0].endswith(".py")
        hint = f" For a script, use: localray run python {command[0]}" if is_script else ""
        click.echo(f"Error: Cannot run {command[0]!r}: {error.strerror}.{hint}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE)


def _find(name: str) -> str:
    """The PATH decides, as in a shell, but it may lead away from localray's own environment."""
    scripts = sysconfig.get_path("scripts")
    own = shutil.which(name, path=scripts)
    if own is None or os.sep in name or name in ("ray", "serve"):  # The alias supplies those.
        return name
    found = shutil.which(name)
    if found is None:
        return own
    if not os.path.samefile(os.path.dirname(found) or os.curdir, scripts):
        click.echo(
            f"Note: `{name}` on the PATH is {found}, which is not in the environment of "
            f"{sys.executable}. If you meant {own}, activate that environment or give the path.",
            err=True,
        )
    return name
