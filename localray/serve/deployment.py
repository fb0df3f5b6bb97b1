"""What `@serve.deployment` makes of a class or a function, and what `bind` makes of that."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from enum import Enum
from typing import Any, NoReturn

from localray.serve import checks
from localray.serve.config import AutoscalingConfig, DeploymentConfig, LoggingConfig

__all__ = ["Application", "Deployment"]


class _Default(Enum):
    VALUE = 1


_UNSET: Any = _Default.VALUE
_AUTO = {"min_replicas": 1, "max_replicas": 100}  # What num_replicas="auto" stands for.
_REFUSED = {
    "version": "has been removed. Serve manages versions itself",
    "request_router_config": "is not supported. Route by session_id or multiplexed_model_id",
    "gang_scheduling_config": "is not supported. Give a replica placement_group_bundles",
    "deployment_actors": "is not supported. Create a named actor, and pass its handle to bind()",
}

# While a deployment's arguments are pickled for its replicas, this says what to put in place of
# each application among them.
stand_ins: ContextVar[Callable[[Application], Any] | None] = ContextVar("stand_ins", default=None)


class Deployment:
    """A class or a function with its options. `bind` makes an application of it."""

    def __init__(self, func_or_class: Any, name: str, config: DeploymentConfig) -> None:
        if not (inspect.isclass(func_or_class) or inspect.isroutine(func_or_class)):
            raise TypeError(
                f"@serve.deployment must be called on a class or function, but got "
                f"{func_or_class!r}."
            )
        checks.name("name", name)
        self.func_or_class = func_or_class
        self.name = name
        self.config = config

    @property
    def num_replicas(self) -> int:
        """The number of replicas, unless it autoscales."""
        return self.config.num_replicas

    @property
    def user_config(self) -> Any:
        """What `reconfigure` is called with."""
        return self.config.user_config

    @property
    def max_ongoing_requests(self) -> int:
        """How many requests a replica runs at once."""
        return self.config.max_ongoing_requests

    @property
    def max_queued_requests(self) -> int:
        """How many requests may wait in each caller, or -1."""
        return self.config.max_queued_requests

    @property
    def backpressure_config(self) -> Any:
        """The HTTP answer past `max_queued_requests`."""
        return self.config.backpressure_config

    @property
    def ray_actor_options(self) -> dict[str, Any]:
        """The resources and the environment of each replica."""
        return self.config.ray_actor_options

    @property
    def logging_config(self) -> LoggingConfig | None:
        """Its own settings for the log, if it has any."""
        return self.config.logging_config

    def bind(self, /, *args: Any, **kwargs: Any) -> Application:
        """Give the constructor's arguments. An application among them arrives as its handle."""
        return Application(self, args, kwargs)

    def options(
        self,
        func_or_class: Any = None,
        name: str = _UNSET,
        version: str = _UNSET,
        num_replicas: int | str | None = _UNSET,
        ray_actor_options: dict[str, Any] | None = _UNSET,
        placement_group_bundles: list[dict[str, float]] | None = _UNSET,
        placement_group_strategy: str | None = _UNSET,
        placement_group_bundle_label_selector: list[dict[str, str]] | None = _UNSET,
        max_replicas_per_node: int | None = _UNSET,
        user_config: Any = _UNSET,
        max_ongoing_requests: int = _UNSET,
        max_queued_requests: int = _UNSET,
        backpressure_config: Any = _UNSET,
        autoscaling_config: dict[str, Any] | AutoscalingConfig | None = _UNSET,
        graceful_shutdown_wait_loop_s: float = _UNSET,
        graceful_shutdown_timeout_s: float = _UNSET,
        health_check_period_s: float = _UNSET,
        health_check_timeout_s: float = _UNSET,
        logging_config: dict[str, Any] | LoggingConfig | None = _UNSET,
        request_router_config: Any = _UNSET,
        max_constructor_retry_count: int = _UNSET,
        gang_scheduling_config: Any = _UNSET,
        deployment_actors: Any = _UNSET,
        rolling_update_percentage: float = _UNSET,
        max_surge_percent: float = _UNSET,
    ) -> Deployment:
        """A copy with some options replaced. None brings back an option's default."""
        config = _updated(self.config, _given(locals()))
        return Deployment(
            func_or_class or self.func_or_class,
            self.name if name in (_UNSET, None) else name,
            config,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"Deployments cannot be constructed directly. Use serve.run({self.name}.bind()), or "
            f"{self.name}.func_or_class for the plain one."
        )

    def __repr__(self) -> str:
        return f"Deployment(name={self.name})"


class Application:
    """A deployment with its constructor's arguments, which `serve.run` takes."""

    def __init__(self, deployment: Deployment, args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.deployment = deployment
        self.args = args
        self.kwargs = kwargs

    def __reduce_ex__(self, protocol: Any) -> Any:
        if stand_in := stand_ins.get():
            return stand_in(self).__reduce__()
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"Application({self.deployment.name})"


def deployment(
    _func_or_class: Any = None,
    name: str = _UNSET,
    version: str = _UNSET,
    num_replicas: int | str | None = _UNSET,
    ray_actor_options: dict[str, Any] | None = _UNSET,
    placement_group_bundles: list[dict[str, float]] | None = _UNSET,
    placement_group_strategy: str | None = _UNSET,
    placement_group_bundle_label_selector: list[dict[str, str]] | None = _UNSET,
    max_replicas_per_node: int | None = _UNSET,
    user_config: Any = _UNSET,
    max_ongoing_requests: int = _UNSET,
    max_queued_requests: int = _UNSET,
    backpressure_config: Any = _UNSET,
    autoscaling_config: dict[str, Any] | AutoscalingConfig | None = _UNSET,
    graceful_shutdown_wait_loop_s: float = _UNSET,
    graceful_shutdown_timeout_s: float = _UNSET,
    health_check_period_s: float = _UNSET,
    health_check_timeout_s: float = _UNSET,
    logging_config: dict[str, Any] | LoggingConfig | None = _UNSET,
    request_router_config: Any = _UNSET,
    max_constructor_retry_count: int = _UNSET,
    gang_scheduling_config: Any = _UNSET,
    deployment_actors: Any = _UNSET,
    rolling_update_percentage: float = _UNSET,
    max_surge_percent: float = _UNSET,
) -> Any:
    """Make a `Deployment` of a class or a function. The manual's page on Serve has the options."""
    config = _updated(DeploymentConfig(), _given(locals()))

    def decorate(target: Any) -> Deployment:
        own_name = getattr(target, "__name__", "")
        return Deployment(target, own_name if name in (_UNSET, None) else name, config)

    return decorate if _func_or_class is None else decorate(_func_or_class)


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    for name, problem in _REFUSED.items():
        if arguments[name] is not _UNSET and arguments[name] is not None:
            raise ValueError(f"The option `{name}` {problem}.")
    names = (field.name for field in dataclasses.fields(DeploymentConfig))
    return {name: arguments[name] for name in names if arguments.get(name, _UNSET) is not _UNSET}


def _updated(config: DeploymentConfig, changes: dict[str, Any]) -> DeploymentConfig:
    count, scaling = changes.get("num_replicas"), changes.get("autoscaling_config")
    if count == "auto":
        if isinstance(scaling, AutoscalingConfig):
            default = AutoscalingConfig()
            scaling = {k: v for k, v in vars(scaling).items() if v != getattr(default, k)}
        checks.kind("autoscaling_config", scaling or {}, dict)
        changes.update(num_replicas=None, autoscaling_config={**_AUTO, **(scaling or {})})
    elif count is not None and scaling is not None:
        raise ValueError(
            "Manually setting num_replicas is not allowed when autoscaling_config is provided. "
            'Leave it out, or make it "auto".'
        )
    elif count is not None:
        changes["autoscaling_config"] = None
    values = {name: getattr(config, name) for name in config.given} | changes
    values = {name: value for name, value in values.items() if value is not None}
    checked = DeploymentConfig(**values, given=frozenset(values))
    # The user may go on to change the dict that they gave.
    object.__setattr__(checked, "user_config", copy.deepcopy(checked.user_config))
    return checked
