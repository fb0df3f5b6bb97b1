"""Makes a cluster serve a plan. Every application is built before anything is changed."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import localray as ray
from localray.exceptions import RayError
from localray.serve import api, client
from localray.serve.config_file import loading
from localray.serve.config_file.fields import ConfigError
from localray.serve.config_file.plans import ApplicationPlan, Plan
from localray.serve.deployment import Application
from localray.serve.specs import Release


class Manner(NamedTuple):
    # Whether the plan replaces the last declared one, and so is what `serve config` shows.
    declares: bool
    # Whether replicas whose code is unchanged stay, and only take the new options.
    keeps_replicas: bool


def apply(plan: Plan, manner: Manner, loaded: Application | None = None) -> None:
    """Returns when the applications run. `loaded` is the only one, if it is imported already."""
    _check_http(plan)
    if loaded:
        releases = [_build(plan.applications[0], manner, loaded)]
    else:
        releases = _build_in_tasks(plan.applications, manner)
    if not client.is_running():
        try:
            api.start(plan.proxy_location, plan.http_options)
        except BaseException:
            client.discard(releases)
            raise
    names = {application.name for application in plan.applications}
    declared = [name for name, source in client.sources().items() if source is not None]
    unlisted = [name for name in declared if manner.declares and name not in names]
    client.deploy_built(releases, remove=unlisted)


def _check_http(plan: Plan) -> None:
    if (current := client.http_options()) is None:
        return
    wanted = {f"http_options.{key}": (key, value) for key, value in plan.http_options.items()}
    if plan.proxy_location:
        wanted["proxy_location"] = "location", plan.proxy_location
    for field, (key, value) in wanted.items():
        if value and key in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs"):
            value = os.path.abspath(value)
        if value != (actual := loading.plain(getattr(current, key))) and (key, value) != (
            "port",
            0,
        ):
            values = "" if "password" in key else f" It is {actual!r}, and not {value!r}."
            raise ConfigError(
                f"{field} cannot change while Serve is running.{values} Leave it out, or run "
                "`serve shutdown` first."
            )


def _build_in_tasks(applications: list[ApplicationPlan], manner: Manner) -> list[Release]:
    """Build the applications in tasks.

    Each gets a process of its own, with its own environment and freshly imported modules.
    """
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_load_and_build)
    refs = []
    for application in applications:
        with _blaming(application):
            options = task.options(runtime_env=application.runtime_env)
            refs.append(options.remote(application, manner))
    releases: list[Release] = []
    mistakes: list[ConfigError] = []
    for application, ref in zip(applications, refs, strict=True):
        try:
            outcome = ray.get(ref)
        except RayError as error:  # Its environment could not be made, or its process died.
            outcome = ConfigError(f"{application.place}{error}")
        if isinstance(outcome, ConfigError):
            mistakes.append(outcome)
        else:
            releases.append(outcome)
    if mistakes:
        client.discard(releases)
        raise ConfigError("\n".join(map(str, mistakes)))
    return releases


def _load_and_build(plan: ApplicationPlan, manner: Manner) -> Release | ConfigError:
    """Load and build one application.

    A mistake is returned instead of raised, so that its message comes without a task's traceback.
    """
    try:
        with _blaming(plan):
            application = loading.load(plan.import_path, plan.args)
        return _build(plan, manner, application)
    except ConfigError as error:
        return error


def _build(plan: ApplicationPlan, manner: Manner, application: Application) -> Release:
    with _blaming(plan):
        return client.build(
            application,
            name=plan.name,
            route_prefix=plan.route_prefix,
            logging_config=plan.logging_config,
            overrides=plan.overrides,
            code_version=_code_version(plan) if manner.keeps_replicas else None,
            source=plan.entry if manner.declares else None,
        )


def _code_version(plan: ApplicationPlan) -> str:
    environment = ray.get_runtime_context().runtime_env
    parts = plan.import_path, plan.args, environment, loading.source_digest(plan.import_path)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@contextmanager
def _blaming(plan: ApplicationPlan) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"{plan.place}{error}") from None
