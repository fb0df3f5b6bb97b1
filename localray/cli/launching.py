"""What the commands that start nodes share: options, and how they fail."""

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from localray.transport import tokens

F = TypeVar("F", bound=Callable[..., None])

PORT = click.IntRange(0, 65535)


def parse_json(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return json.loads(text) if text else None
    except ValueError as error:
        raise click.BadParameter(f"{text!r} is not JSON: {error}.") from None


def _parse_labels(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if not text or text.lstrip().startswith("{"):
        return parse_json(context, option, text)
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(key.strip() and sign for key, sign, _ in pairs):
        raise click.BadParameter(f"Write zone=a,disk=ssd or a JSON object, not {text!r}.")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _uses_tls(_: click.Context, __: click.Parameter, is_turned_off: bool) -> bool:
    try:
        return not is_turned_off and tokens.wants_tls()
    except ValueError as error:
        raise click.UsageError(str(error)) from None


_NODE_OPTIONS = (
    click.option("--num-cpus", type=int, help="By default, those that the node may use."),
    click.option("--num-gpus", type=int, help="By default, those that the node may use."),
    click.option("--resources", callback=parse_json, help="""Custom ones, as in '{"disk": 2}'."""),
    click.option("--labels", callback=_parse_labels, help="As in zone=a,disk=ssd."),
    click.option("--object-store-memory", type=int, help="In bytes. By default, 30% of memory."),
    click.option("--temp-dir", help="Spill objects here, and keep the logs here afterwards."),
    click.option("--node-manager-port", type=PORT, default=0, help="By default, any."),
    click.option("--no-tls", "tls", is_flag=True, callback=_uses_tls, help="Do not encrypt."),
)

interface_option = click.option(
    "--interface", metavar="NAME", help="Listen only on this network interface, such as ib0."
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0, max=86_400, min_open=True),
    default=120,
    show_default=True,
    help="Seconds to wait for a host at each step.",
)


def node_options(command: F) -> F:
    """All but `temp_dir`, `node_manager_port` and `tls` are the node's shape."""
    for option in reversed(_NODE_OPTIONS):
        command = option(command)
    return command


@contextmanager
def fleet_errors(headline: str) -> Iterator[None]:
    from localray.cluster.fleet.links import FleetError

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up too.
    try:
        yield
    except (FleetError, OSError) as error:
        raise click.ClickException(f"{headline}\n{error}") from None
