"""What the `serve` commands do: find a cluster, deploy on it, stay, and clean up."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import click

from localray import compat
from localray.cli.errors import brief_errors
from localray.driver import session
from localray.exceptions import RayError
from localray.serve import api, client
from localray.serve.config_file import applying, fields, loading, plans
from localray.serve.config_file.fields import ConfigError, Field
from localray.serve.deployment import Application
from localray.serve.exceptions import RayServeException
from localray.serve.specs import NAMESPACE
from localray.transport import discovery

WATCH_INTERVAL = 1.0  # Seconds between looks at whether Serve is still running.


@dataclass(frozen=True)
class Order:
    """What `run` or `deploy` was asked to serve."""

    target: str
    arguments: tuple[str, ...]
    name: str | None
    route_prefix: str | None
    host: str | None
    port: int | None
    app_dir: str
    working_dir: str | None
    runtime_env: str | None
    runtime_env_json: dict[str, Any] | None
    is_for_deploy: bool = False

    @property
    def is_file(self) -> bool:
        return os.path.isfile(self.target) or self.target.lower().endswith((".yaml", ".yml"))

    def plan(self) -> plans.Plan:
        if self.target.endswith(".py"):
            module = self.target.removesuffix(".py").replace(os.sep, ".")
            raise ConfigError(f"Name the application in that file, as in {module}:app.")
        if self.is_file and (self.arguments or self.name or self.route_prefix):
            raise ConfigError(
                f"Arguments, --name and --route-prefix are for an import path. Put them in "
                f"{self.target}."
            )
        root = (
            fields.read(self.target) if self.is_file else Field({"applications": [self._entry()]})
        )
        plan = plans.parse(root)
        return replace(
            plan, http_options=plan.http_options | _given(host=self.host, port=self.port)
        )

    def environment(self) -> dict[str, Any]:
        if self.runtime_env and self.runtime_env_json:
            raise ConfigError("Give either --runtime-env or --runtime-env-json, and not both.")
        given = fields.read(self.runtime_env) if self.runtime_env else Field(self.runtime_env_json)
        return plans.runtime_env(given) | _given(working_dir=self.working_dir)

    def _entry(self) -> dict[str, Any]:
        args = {}
        for argument in self.arguments:
            key, sign, args[key] = argument.partition("=")
            if not (key and sign):
                raise ConfigError(f"An argument must be KEY=VALUE, but got {argument!r}.")
        return _given(
            name=self.name,
            route_prefix=self.route_prefix,
            import_path=self.target,
            args=args or None,
        )


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


@contextmanager
def reporting() -> Iterator[None]:
    """Show a failure without localray's traceback, and leave the runtime afterwards."""
    try:
        with brief_errors():
            yield
    except click.Abort:
        raise
    except (RuntimeError, RayError, RayServeException) as error:
        raise click.ClickException(str(error)) from None
    finally:
        session.shutdown()


def find_cluster(address: str | None) -> str:
    """The runtime of `serve run` is private, which 'auto' does not find."""
    if address and (url := urlsplit(address)).scheme in ("http", "https"):
        if url.hostname not in ("localhost", "127.0.0.1"):
            raise ValueError(
                "--address is the cluster's own HOST:PORT here, not a dashboard's URL."
            )
        address = None  # Ray's scripts give this for the cluster on their own host.
    if address:
        return address
    with suppress(ConnectionError):
        return discovery.resolve_auto()
    if not (running := list(filter(_runs_serve, discovery.all_clusters()))):
        raise ConnectionError(
            "No cluster is running. Start one with `localray start --head`, or use `serve run`."
        )
    if len(running) > 1:
        listed = ", ".join(running)
        raise ValueError(
            f"Serve is running on several runtimes: {listed}. Choose one with --address."
        )
    return running[0]


def _runs_serve(address: str) -> bool:
    with suppress(ConnectionError), session.init(address):
        return client.is_running()
    return False


@contextmanager
def joined(address: str | None) -> Iterator[str]:
    with reporting():
        session.init(found := find_cluster(address))
        yield found


def import_from(directory: str) -> None:
    """Workers get this path too. An application may say `import ray`, with or without the alias."""
    compat.install()
    sys.path.insert(0, directory)


def deploy(order: Order, address: str | None) -> list[str]:
    """Returns the names of the applications, once they run."""
    plan, loaded = _prepare(order, address, {})
    return _apply(order, plan, loaded)


def run(order: Order, address: str | None, init_options: Mapping[str, Any]) -> None:
    plan, loaded = _prepare(order, address, init_options)
    with removing_afterwards(plan) as names:
        names += _apply(order, plan, loaded)
        while client.is_running():
            time.sleep(WATCH_INTERVAL)
        click.echo("Serve was shut down.")


@contextmanager
def removing_afterwards(plan: plans.Plan) -> Iterator[list[str]]:
    """Delete the applications whose names are put in the list, and spare those of others."""
    # One that was there before becomes ours only once it has been replaced.
    names = [each.name for each in plan.applications if each.name not in client.sources()]
    was_running = client.is_running()
    try:
        yield names
    finally:
        if not was_running and set(client.sources()) <= set(names):
            api.shutdown()
        else:
            for name in set(names) & set(client.sources()):
                api.delete(name)


def _prepare(
    order: Order, address: str | None, init_options: Mapping[str, Any]
) -> tuple[plans.Plan, Application | None]:
    plan, environment, loaded = order.plan(), order.environment(), None
    import_from(order.app_dir)
    if address:
        os.environ["RAY_ADDRESS"] = address
    if not (order.is_file or environment):
        # It is imported before init(), as on Ray, since many modules call that themselves.
        loaded = loading.load(plan.applications[0].import_path, plan.applications[0].args)
    session.init(
        namespace=NAMESPACE,
        runtime_env=environment or None,
        ignore_reinit_error=True,
        **init_options,
    )
    return plan, loaded


def _apply(order: Order, plan: plans.Plan, loaded: Application | None) -> list[str]:
    declares = order.is_file or order.is_for_deploy
    applying.apply(plan, applying.Manner(declares, keeps_replicas=order.is_for_deploy), loaded)
    http = client.http_options()
    for application in plan.applications:
        has_url = application.route_prefix and http and http.location != "Disabled"
        where = f" at {api.get_url(application.name)}" if has_url else ", for handles only"
        click.echo(f"Serving {application.name!r}{where}")
    return [application.name for application in plan.applications]
