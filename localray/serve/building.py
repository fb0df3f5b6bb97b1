"""Turns a tree of bound deployments into a `Release`, whose code waits with a launcher."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import localray as ray
from localray import cloudpickle
from localray.serve import checks, packing
from localray.serve.config import DEFAULT_POLICY, AutoscalingPolicy, DeploymentConfig, LoggingConfig
from localray.serve.control.launcher import create_launcher
from localray.serve.deployment import Application, Deployment, stand_ins
from localray.serve.handle import DeploymentHandle
from localray.serve.methods import batch_concurrency
from localray.serve.specs import DeploymentSpec, Release, new_id


def build(
    app: Application,
    *,
    name: str,
    route_prefix: str | None,
    logging_config: Any = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    code_version: str | None = None,
    source: Any = None,
) -> Release:
    """Check and pickle an application. Its replicas will have this process's job and environment.

    `overrides` has options by the name of a deployment. Replicas of the same `code_version` are
    kept, where the options allow that. `source` is any plain data to keep with the application.
    """
    check_target(app, name, route_prefix)
    names, overrides = _name_all(app), overrides or {}
    checks.keys(f"the deployments of {name!r}", overrides, names.values())
    if logging_config is not None:
        logging_config = checks.coerce("logging_config", logging_config, LoggingConfig)
    id, specs, code, policies = new_id(), {}, {}, {}
    to_fill: dict[Application, int] = {}  # How many requests at once fill all of its batches.
    token = stand_ins.set(lambda child: DeploymentHandle(names[child], name))
    try:
        for part, part_name in names.items():
            config = part.deployment.options(**overrides.get(part_name, {})).config
            _check_fit(part_name, part, config)
            config = dataclasses.replace(
                config, logging_config=config.logging_config or logging_config
            )
            children = _applications_in((part.args, part.kwargs))
            needed = max((to_fill[child] for child in children), default=0)
            if needed > config.max_ongoing_requests and "max_ongoing_requests" not in config.given:
                config = dataclasses.replace(config, max_ongoing_requests=needed)
            own = batch_concurrency(part.deployment.func_or_class) * config.num_replicas
            to_fill[part] = max(needed, own)
            scaling = config.autoscaling_config
            if scaling and scaling.policy.policy_function != DEFAULT_POLICY:
                # The launcher runs it, since the controller may be unable even to unpickle it.
                policies[part_name] = ray.put(scaling.policy)
                scaling = dataclasses.replace(scaling, policy=AutoscalingPolicy("custom"))
                config = dataclasses.replace(config, autoscaling_config=scaling)
            specs[part_name] = DeploymentSpec(config, code_version or id)
            code[part_name] = packing.pack(part)
    finally:
        stand_ins.reset(token)
    release = Release(id, name, route_prefix, specs, source)
    create_launcher(release.launcher, code, policies)
    return release


def check_target(app: object, name: object, route_prefix: object) -> None:
    if not isinstance(app, Application):
        raise TypeError(
            f"`serve.run` expects an `Application` returned by `Deployment.bind()`, "
            f"but got {app!r}."
        )
    checks.name("The application's name", name)
    checks.route_prefix(route_prefix)


def deployments_of(app: Application) -> dict[str, Deployment]:
    """Return the application's deployments by name, each after those that it calls."""
    return {name: part.deployment for part, name in _name_all(app).items()}


def _name_all(app: Application) -> dict[Application, str]:
    names: dict[Application, str] = {}

    def visit(part: Application) -> None:
        if part in names:
            return
        for child in _applications_in((part.args, part.kwargs)):
            visit(child)
        name, number = part.deployment.name, 0
        while name in names.values():
            name = f"{part.deployment.name}_{(number := number + 1)}"
        names[part] = name

    visit(app)
    return names


def _applications_in(value: object) -> list[Application]:
    """Find the applications at any depth in a value, even within objects that can be pickled."""
    found: list[Application] = []
    opaque = (type, FunctionType, ModuleType, ray.ObjectRef, ray.actor.ActorHandle)

    class Scanner(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, Application):
                found.append(obj)
            elif obj is tuple or not isinstance(obj, opaque):
                return NotImplemented
            return tuple, ()

    nowhere = SimpleNamespace(write=lambda _: None)
    with suppress(Exception):  # Packing will say what cannot be pickled.
        Scanner(nowhere, 5, lambda _: None).dump(value)
    return found


def _check_fit(name: str, part: Application, config: DeploymentConfig) -> None:
    target = part.deployment.func_or_class
    if config.user_config is not None and not hasattr(target, "reconfigure"):
        raise ValueError(
            f"user_config specified but deployment {name!r} is missing the reconfigure method. "
            "Give its class `def reconfigure(self, config)`."
        )
    if not inspect.isclass(target) and (part.args or part.kwargs):
        raise ValueError(f"{name} is a function, so its bind() takes no arguments. Use a class.")
