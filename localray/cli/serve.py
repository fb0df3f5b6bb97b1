"""`localray serve`, which is `serve` under the alias. Each command imports Serve when it runs."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import IO, Any

import click

from localray.cli.launching import PORT, F, parse_json
from localray.core.text import suggestion

_address = click.option(
    "--address", "-a", help="By default, the one that init('auto') finds, or that of `serve run`."
)
_app_dir = click.option(
    "--app-dir",
    "-d",
    default=".",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Where to import from. By default, the current directory.",
)


def _what_to_serve(command: F) -> F:
    """The parameters that become an `Order`."""
    parameters: list[Callable[[F], F]] = [
        click.argument("target", metavar="CONFIG_OR_IMPORT_PATH"),
        click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]..."),
        click.option("--name", help="With an import path. By default, 'default'."),
        click.option("--route-prefix", help="With an import path. By default, /."),
        click.option("--host", help="Listen here. By default, on loopback."),
        click.option("--port", type=PORT, help="8000 by default, or 0 for any."),
        _app_dir,
        click.option("--working-dir", help="A directory or an archive to ship, and import from."),
        click.option("--runtime-env", help="A YAML file with a runtime environment."),
        click.option("--runtime-env-json", callback=parse_json, help="The same, as JSON."),
    ]
    for parameter in reversed(parameters):
        command = parameter(command)
    return command


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            if error.name not in ("watchfiles", "yaml"):
                raise
            raise click.ClickException(f"{error}. Install the extra localray[serve].") from None


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
def serve() -> None:
    """Run and inspect Serve applications."""


@serve.command()
@_what_to_serve
@click.option("--reload", "-r", is_flag=True, help="Deploy again whenever the code is saved.")
@click.option("--blocking/--non-blocking", default=True, help="Stay until Ctrl-C, or do not.")
@click.option("--address", "-a", help="By default, as for init().")
@click.option("--metrics-export-port", type=PORT, help="For a runtime that this command starts.")
def run(
    reload: bool, blocking: bool, address: str | None, metrics_export_port: int | None, **asked: Any
) -> None:
    """Serve a YAML file or an import path such as main:app, until Ctrl-C.

    KEY=VALUE pairs go to a function that builds the application.
    """
    from localray.cli import serving

    if reload and not blocking:
        raise click.UsageError("--reload has to stay and watch. Leave out --non-blocking.")
    order = serving.Order(**asked)
    if not blocking:
        with serving.reporting():
            serving.deploy(order, serving.find_cluster(address))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up too.
    options = {"_metrics_export_port": metrics_export_port}
    with suppress(KeyboardInterrupt), serving.reporting():
        if reload:
            from localray.cli.reloading import run_and_reload

            run_and_reload(order, address, options)
        else:
            serving.run(order, address, options)


@serve.command()
@_what_to_serve
@_address
def deploy(address: str | None, **asked: Any) -> None:
    """Make a running cluster serve a YAML file or an import path, and wait until it does.

    Applications of an earlier file that this one does not list are deleted.
    """
    from localray.cli import serving

    with serving.reporting():
        serving.deploy(serving.Order(**asked, is_for_deploy=True), serving.find_cluster(address))


@serve.command()
@click.argument("import_paths", nargs=-1, required=True)
@_app_dir
@click.option("--output-path", "-o", type=click.File("w", "utf-8", atomic=True), help="Or stdout.")
def build(import_paths: tuple[str, ...], app_dir: str, output_path: IO[str] | None) -> None:
    """Write a YAML file for these applications, with the options that their code gives."""
    from localray.cli import serving
    from localray.serve.config_file import loading

    serving.import_from(app_dir)
    applications = []
    with serving.reporting():
        for number, path in enumerate(import_paths, 1):
            with redirect_stdout(sys.stderr):  # What the code prints is no part of the file.
                deployments = loading.describe(loading.load(path, {}))
            applications.append(
                {
                    "name": f"app{number}",
                    "route_prefix": "/" if len(import_paths) == 1 else f"/app{number}",
                    "import_path": path,
                    "runtime_env": {},
                    "deployments": deployments,
                }
            )
    sections = {
        "proxy_location": "EveryNode",
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "applications": applications,
    }
    text = "\n".join(_yaml({key: value}) for key, value in sections.items())
    click.echo(text, output_path, nl=False)


@serve.command()
@click.option("--http-host", default="127.0.0.1", show_default=True)
@click.option("--http-port", type=PORT, default=8000, show_default=True)
@click.option("--proxy-location", type=click.Choice(["Disabled", "HeadOnly", "EveryNode"]))
@_address
def start(http_host: str, http_port: int, proxy_location: str | None, address: str | None) -> None:
    """Start Serve on a running cluster, with no application."""
    from localray.cli import serving
    from localray.serve import api

    with serving.joined(address):
        api.start(proxy_location, {"host": http_host, "port": http_port})


@serve.command()
@click.option("--name", "-n", help="Only this application.")
@_address
def status(name: str | None, address: str | None) -> None:
    """Print the state of proxies, applications and deployments, as YAML."""
    from localray.cli import serving
    from localray.serve import api
    from localray.serve.config_file.loading import plain

    with serving.joined(address):
        found = plain(api.status())
    click.echo(_yaml(found if name is None else _choose(name, found["applications"])), nl=False)


@serve.command()
@click.option("--name", "-n", help="Only this application.")
@_address
def config(name: str | None, address: str | None) -> None:
    """Print the entry of each application that was deployed from a file."""
    from localray.cli import serving
    from localray.serve import client

    with serving.joined(address):
        entries = {key: entry for key, entry in client.sources().items() if entry is not None}
    chosen = list(entries.values()) if name is None else [_choose(name, entries)]
    if not chosen:
        click.echo("No application was deployed from a file.", err=True)
    click.echo("\n---\n\n".join(map(_yaml, chosen)), nl=False)


@serve.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@_address
def shutdown(yes: bool, address: str | None) -> None:
    """Delete every application and stop Serve. The cluster goes on."""
    from localray.cli import serving
    from localray.serve import api, client

    with serving.joined(address) as found:
        if not client.is_running():
            click.echo(f"Serve is not running on the cluster at {found}.")
            return
        if not yes:
            click.confirm(f"Delete every application on the cluster at {found}?", abort=True)
        api.shutdown()
    click.echo("Serve has shut down.")


def _choose(name: str, applications: dict[str, Any]) -> Any:
    if name not in applications:
        hint = suggestion(name, applications) if applications else "There is none at all."
        raise click.ClickException(f"There is no such application as {name!r}. {hint}")
    return applications[name]


def _yaml(data: Any) -> str:
    import yaml

    try:
        return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
    except yaml.YAMLError as error:
        raise click.ClickException(f"YAML cannot hold {error.args[-1]!r}.") from None
