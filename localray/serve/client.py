"""A program's dealings with the controller, for `api.py` and the `serve` commands."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import localray as ray
from localray.core.optional import require
from localray.exceptions import ActorDiedError, RayTaskError
from localray.serve import logs, packing
from localray.serve.building import build
from localray.serve.config import HTTPOptions, LoggingConfig
from localray.serve.control.controller import create_controller
from localray.serve.exceptions import RayServeException
from localray.serve.logs import logger
from localray.serve.routing.finding import find_controller, kill
from localray.serve.specs import Release

__all__ = ["build", "deploy_built", "discard", "http_options", "is_running", "sources"]

_FIRST_NOTICE, _NEXT_NOTICES = 10, 60  # Seconds after which a wait says what it is for.


def ask(call: Any, *args: Any) -> Any:
    """Call the controller. If it refuses, raise its error without a task's traceback."""
    try:
        return ray.get(call.remote(*args))
    except RayTaskError as error:
        if isinstance(error.cause, RayServeException):
            raise error.cause from None
        raise


def is_running() -> bool:
    return find_controller() is not None


def start(
    options: HTTPOptions | None = None,
    logging_config: LoggingConfig | None = None,
    runtime_env: Any = None,
    *,
    wait: bool = True,
) -> Any:
    """The controller, which is started with these settings unless it runs already."""
    if packing.is_importing.get():
        raise RuntimeError(
            "A replica is importing this module, since its deployment cannot be pickled. Put "
            "serve.start and serve.run under `if __name__ == '__main__'`."
        )
    if not logger.handlers:
        logs.configure()
    if not ray.is_initialized():
        ray.init(namespace="serve")
    wanted = _with_absolute_paths(options or HTTPOptions())
    if not (controller := find_controller()):
        _require_extra()
        controller = create_controller(wanted, logging_config, runtime_env)
    if wait:
        _wait_until_listening(controller)
        if options and (ignored := _differences(wanted, ask(controller.http_options))):
            logger.warning(
                f"Serve is already running, so the new {', '.join(ignored)} will be ignored. "
                "To change HTTP options, call serve.shutdown() first."
            )
    return controller


def deploy_built(
    releases: Sequence[Release], *, wait: bool = True, remove: Sequence[str] = ()
) -> None:
    """Deploy all or none, and delete the applications in `remove`."""
    try:
        controller = start(wait=False)  # Replicas start while the proxy does.
        ask(controller.deploy, list(releases), list(remove))
    except Exception:
        discard(releases)
        raise
    _wait_until_listening(controller)
    if wait:
        for name in remove:
            _wait(controller, name, None)
        for release in releases:
            _wait(controller, release.name, release.id)


def discard(releases: Sequence[Release]) -> None:
    """End the launchers of releases that will not be deployed.

    The controller would end them too, but only after several minutes.
    """
    for release in releases:
        kill(release.launcher)


def wait_until_running(names: Sequence[str]) -> None:
    for name in names:
        _wait(start(), name, "")


def delete(name: str, *, wait: bool = True) -> None:
    if controller := find_controller():
        ask(controller.deploy, [], [name])
        if wait:
            _wait(controller, name, None)


def shutdown() -> None:
    if controller := find_controller():
        with suppress(ActorDiedError):  # Another program has been quicker.
            ask(controller.shutdown)
            ray.kill(controller)
            ask(controller.outlive)


def sources() -> dict[str, Any]:
    """The `source` of each application."""
    controller = find_controller()
    return {n: r.source for n, r in ask(controller.releases).items()} if controller else {}


def http_options() -> HTTPOptions | None:
    """Return the HTTP options that are in effect, with the port that is really listened on."""
    controller = find_controller()
    return ask(controller.http_options) if controller else None


def _require_extra() -> None:
    """Proxies and replicas would die without these. The driver need not spend time on importing."""
    for module in ("uvloop", "httptools", "uvicorn", "starlette"):
        if not find_spec(module):
            require(module, "Serve", extra="serve")


def _wait_until_listening(controller: Any) -> None:
    if problem := ask(controller.wait_until_listening):
        shutdown()  # It has never served, and the next attempt may have other options.
        raise RuntimeError(problem)


def _wait(controller: Any, name: str, release: str | None) -> None:
    """Wait until that release of the application runs.

    If `release` is "", any release will do. If it is None, wait until the application is deleted.
    """
    patience = _FIRST_NOTICE
    while True:
        is_over, message = ask(controller.wait, name, release, patience)
        if is_over and message:
            raise RuntimeError(f"Deploying application {name} failed: {message}")
        if is_over:
            return
        logger.warning(f"Still waiting for application {name!r}. {message}")
        patience = _NEXT_NOTICES


def _with_absolute_paths(options: HTTPOptions) -> HTTPOptions:
    names = [n for n in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs") if getattr(options, n)]
    return dataclasses.replace(options, **{n: os.path.abspath(getattr(options, n)) for n in names})


def _differences(wanted: HTTPOptions, actual: HTTPOptions) -> list[str]:
    wanted = dataclasses.replace(
        wanted, port=wanted.port or actual.port, location=wanted.location or actual.location
    )
    return [name for name, value in vars(wanted).items() if value != getattr(actual, name)]
