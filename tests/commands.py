"""Runs a command in this process, which is quick. It reaches the cluster as a stranger would."""

import json
from unittest import mock

import click

from localray.cli.main import main


def run(*arguments, status=0):
    """Check the exit status, and return all that it printed."""
    printed, actual = [], 0

    def echo(text, nl=True, err=False):
        printed.append(text + "\n" * nl)

    with mock.patch("click.echo", echo):  # Workers' output goes to sys.stdout meanwhile.
        try:
            main(list(map(str, arguments)), standalone_mode=False)
        except click.ClickException as error:
            echo(error.format_message())
            actual = error.exit_code
    assert actual == status, printed
    return "".join(printed)


def as_json(*arguments):
    """Leaves out any note that follows on stderr."""
    return json.JSONDecoder().raw_decode(run(*arguments, "--format=json"))[0]
