"""`localray dashboard`, and `start --include-dashboard` and `--metrics-export-port`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from localray.cli.errors import brief_errors
from localray.cluster.admin import Admin
from localray.cluster.launch import Launcher
from localray.dashboard.server import serve
from localray.driver.dashboard import launch, launch_metrics, listen, location, new_token
from localray.exceptions import RaySystemError
from localray.transport import discovery


@click.command()
@click.option("--address", help="By default, the one that init('auto') finds, or the only one.")
@click.option("--port", type=click.IntRange(0, 65535), help="By default 8265, or any if in use.")
def dashboard(address: str | None, port: int | None) -> None:
    """Serve a live, read-only page about a cluster, until it ends or Ctrl-C."""
    with (
        suppress(KeyboardInterrupt),
        brief_errors(),
        Admin(address or _find_cluster()) as admin,
        listen(port) as listener,
    ):
        token = new_token()
        click.echo(f"The dashboard of {admin.address} is at http://{location(listener, token)}")
        serve(admin, listener, token)
        click.echo("The cluster has ended.")


def include(cluster: Launcher, port: int | None) -> str:
    """Returns the host and port at which it listens."""
    with _stopping_on_error(cluster):
        _, url = launch(cluster.access.address, port, detached=True)
    click.echo(f"The dashboard is at http://{url}")
    return url.partition("/")[0]


def include_metrics(cluster: Launcher, port: int, host: str | None) -> None:
    with _stopping_on_error(cluster):
        _, notice = launch_metrics(cluster.access.address, port, host, detached=True)
    click.echo(notice)


@contextmanager
def _stopping_on_error(cluster: Launcher) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        cluster.stop()
        if isinstance(error, ValueError | RaySystemError):
            raise click.ClickException(str(error)) from None
        raise


def _find_cluster() -> str:
    """The usual thing to look at is a program's private runtime, which 'auto' does not find."""
    try:
        return discovery.resolve_auto()
    except ConnectionError:
        running = discovery.all_clusters()
    if not running:
        raise ConnectionError("No cluster is running. Start your program first, or give --address.")
    if len(running) > 1:
        listed = ", ".join(running)
        raise ValueError(f"Several clusters are running: {listed}. Choose one with --address.")
    return running[0]
