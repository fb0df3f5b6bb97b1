"""The functions that start, deploy, inspect and stop."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import localray as ray
from localray.serve import checks, client
from localray.serve.building import build, check_target
from localray.serve.config import HTTPOptions, LoggingConfig, ProxyLocation
from localray.serve.context import current_replica
from localray.serve.deployment import Application
from localray.serve.exceptions import RayServeException
from localray.serve.handle import DeploymentHandle
from localray.serve.logs import logger
from localray.serve.routing.finding import find_controller, running_controller
from localray.serve.specs import DeploymentID, Release
from localray.serve.statuses import ServeStatus
from localray.util.portability import note_unportable

_CPUS_FOR_TESTING = 256  # Replicas that are threads should not wait for CPUs.


@dataclass(frozen=True)
class RunTarget:
    """An application for `run_many`, with the arguments that `run` would take."""

    target: Application
    name: str = "default"
    route_prefix: str | None = "/"
    logging_config: dict[str, Any] | LoggingConfig | None = None
    external_scaler_enabled: bool = False


def start(
    proxy_location: str | ProxyLocation | None = None,
    http_options: dict[str, Any] | HTTPOptions | None = None,
    grpc_options: Any = None,
    logging_config: dict[str, Any] | LoggingConfig | None = None,
    tracing_config: Any = None,
    controller_options: Any = None,
    **kwargs: Any,
) -> None:
    """Start Serve with these options. `run` does so by itself, with the defaults.

    With `http_options={"port": 0}` it takes a free port, which `get_url` tells.
    """
    checks.keys("the arguments of serve.start", kwargs, ["detached"])
    _refuse(grpc_options=grpc_options, tracing_config=tracing_config)
    options = None
    if http_options is not None or proxy_location is not None:
        options = checks.coerce("http_options", http_options or {}, HTTPOptions)
        options = dataclasses.replace(options, location=options.location or proxy_location)  # type: ignore[arg-type]
    if logging_config is not None:
        logging_config = checks.coerce("logging_config", logging_config, LoggingConfig)
    client.start(options, logging_config, _controller_env(controller_options))


def run(
    target: Application,
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = "/",
    logging_config: dict[str, Any] | LoggingConfig | None = None,
    _local_testing_mode: bool = False,
    external_scaler_enabled: bool = False,
    controller_options: Any = None,
) -> DeploymentHandle[Any]:
    """Deploy an application, wait until it runs, and return the handle of its ingress.

    It replaces the application of that name without losing a request. If it cannot start, this
    raises RuntimeError, and the old version goes on serving. `blocking` waits for Ctrl-C.
    """
    (handle,) = run_many(
        [RunTarget(target, name, route_prefix, logging_config, external_scaler_enabled)],
        blocking=blocking,
        _local_testing_mode=_local_testing_mode,
        controller_options=controller_options,
    )
    return handle


def run_many(
    targets: Sequence[RunTarget],
    blocking: bool = False,
    wait_for_ingress_deployment_creation: bool = True,
    wait_for_applications_running: bool = True,
    _local_testing_mode: bool = False,
    controller_options: Any = None,
) -> list[DeploymentHandle[Any]]:
    """As `run`, for several applications at once. If one is refused, none is deployed."""
    for each in targets:
        checks.kind("Each of targets", each, RunTarget)
        check_target(each.target, each.name, each.route_prefix)
        _refuse(external_scaler_enabled=each.external_scaler_enabled)
    if _local_testing_mode and not ray.is_initialized():
        ray.init("local", local_mode=True, num_cpus=_CPUS_FOR_TESTING)
    options = HTTPOptions(host=None) if _local_testing_mode else None
    client.start(options, None, _controller_env(controller_options), wait=False)
    releases = _build_all(targets)
    client.deploy_built(releases, wait=wait_for_applications_running)
    for release in releases if wait_for_applications_running else ():
        url = _url(release.route_prefix)
        logger.info(f"Application {release.name!r} is ready{f' at {url}' if url else ''}.")
    if blocking:
        _wait_for_interrupt()
    return [DeploymentHandle(release.ingress.name, release.name) for release in releases]


def delete(name: str, _blocking: bool = True) -> None:
    """Let an application's requests finish, and stop its replicas."""
    checks.kind("name", name, str)
    client.delete(name, wait=_blocking)


def shutdown() -> None:
    """Delete all applications, and stop the proxies and the controller."""
    client.shutdown()


async def shutdown_async() -> None:
    """As `shutdown`, for an event loop."""
    await asyncio.to_thread(client.shutdown)


def status() -> ServeStatus:
    """The state of each proxy, application and deployment."""
    controller = find_controller()
    return client.ask(controller.status) if controller else ServeStatus()


def get_app_handle(name: str) -> DeploymentHandle[Any]:
    """The handle of an application's ingress."""
    return DeploymentHandle(_release(name).ingress.name, name)


def get_deployment_handle(
    deployment_name: str,
    app_name: str | None = None,
    _check_exists: bool = True,
    _record_telemetry: bool = True,
) -> DeploymentHandle[Any]:
    """The handle of any deployment. Within a replica, `app_name` defaults to its own."""
    if app_name is None:
        if (replica := current_replica()) is None:
            raise RayServeException(
                "Please specify an application name when getting a deployment handle outside of "
                "a Serve application."
            )
        app_name = replica.app_name
    id = DeploymentID(deployment_name, app_name)
    if _check_exists and not client.ask(running_controller().has_deployment, id):
        raise KeyError(f"{id} does not exist.")
    return DeploymentHandle(deployment_name, app_name)


def get_url(app_name: str | None = None) -> str:
    """Where Serve answers on the head's host, or where one application does. Ray lacks this."""
    note_unportable("Ray lacks serve.get_url. Choose the port yourself.", only_direct=True)
    running_controller()
    url = _url("/" if app_name is None else _release(app_name).route_prefix)
    if url is None:
        raise RayServeException("There is no URL: HTTP is disabled, or route_prefix is None.")
    return url.removesuffix("/")


def _build_all(targets: Sequence[RunTarget]) -> list[Release]:
    releases: list[Release] = []
    try:
        for each in targets:
            options = {name: getattr(each, name) for name in ("route_prefix", "logging_config")}
            releases.append(build(each.target, name=each.name, **options))
    except BaseException:
        client.discard(releases)
        raise
    return releases


def _release(name: str) -> Release:
    release: Release | None = client.ask(running_controller().releases).get(name)
    if release is None:
        raise RayServeException(f"Application {name!r} does not exist.")
    return release


def _url(route_prefix: str | None) -> str | None:
    options = client.http_options()
    if not options or options.location is ProxyLocation.Disabled or route_prefix is None:
        return None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(str(options.host), str(options.host))
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{options.port}{route_prefix}"


def _controller_env(options: Any) -> Any:
    if options is None:
        return None
    checks.kind("controller_options", options, Mapping)
    checks.keys("controller_options", options, ["runtime_env"])
    return options.get("runtime_env")


def _refuse(**options: Any) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"{name} is not supported by localray. Leave it out.")


def _wait_for_interrupt() -> None:
    try:
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        logger.info("Got KeyboardInterrupt, so serve.run returns.")
