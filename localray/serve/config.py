"""The settings of deployments, of autoscaling and of HTTP. Each checks itself when it is made."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from localray.serve import checks
from localray.util.portability import note_unportable

__all__ = [
    "AggregationFunction",
    "AutoscalingConfig",
    "AutoscalingContext",
    "AutoscalingPolicy",
    "BackpressureConfig",
    "HTTPOptions",
    "ProxyLocation",
]

DEFAULT_POLICY = "ray.serve.autoscaling_policy:default_autoscaling_policy"
ACTOR_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type"),
    *("runtime_env", "label_selector", "fallback_strategy"),
)


class ProxyLocation(str, Enum):
    """Which hosts listen for HTTP."""

    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


class AggregationFunction(str, Enum):
    """How the samples within `look_back_period_s` become one figure."""

    MEAN = "mean"
    MAX = "max"
    MIN = "min"


class EncodingType(str, Enum):
    """The form of a line of the log."""

    TEXT = "TEXT"
    JSON = "JSON"


@dataclass(frozen=True)
class _Settings:
    def model_dump(self) -> dict[str, Any]:
        """The fields as a dict. In Ray these classes are pydantic's models."""
        return dataclasses.asdict(self)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check(self, check: Callable[[str, Any], object], *names: str) -> None:
        """Apply `check` to these fields. A field may be None only if that is its default."""
        for name in names:
            if (value := getattr(self, name)) is not None or getattr(type(self), name) is not None:
                check(name, value)

    def _choose(self, name: str, choices: type[Enum]) -> None:
        checks.one_of(name, getattr(self, name), choices)
        self._set(name, choices(getattr(self, name)))

    def _nest(self, name: str, cls: type) -> None:
        if (value := getattr(self, name)) is not None:
            self._set(name, checks.coerce(name, value, cls))


@dataclass(frozen=True)
class AutoscalingPolicy(_Settings):
    """A function from an `AutoscalingContext` to the wanted number of replicas and a state.

    It may be given as `"module:name"`. A class is made with `policy_kwargs`, and then called.
    """

    policy_function: str | Callable[..., Any] = DEFAULT_POLICY
    policy_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.policy_function):
            checks.name("policy_function", self.policy_function)
        checks.kind("policy_kwargs", self.policy_kwargs, dict)


@dataclass(frozen=True)
class AutoscalingConfig(_Settings):
    """How the number of replicas follows the number of requests that run or wait."""

    min_replicas: int = 1
    initial_replicas: int | None = None
    max_replicas: int = 1
    target_ongoing_requests: float = 2
    metrics_interval_s: float = 10.0
    look_back_period_s: float = 30.0
    smoothing_factor: float = 1.0
    upscale_smoothing_factor: float | None = None
    downscale_smoothing_factor: float | None = None
    upscaling_factor: float | None = None
    downscaling_factor: float | None = None
    downscale_delay_s: float = 600.0
    downscale_to_zero_delay_s: float | None = None
    upscale_delay_s: float = 30.0
    aggregation_function: AggregationFunction = AggregationFunction.MEAN
    policy: AutoscalingPolicy = AutoscalingPolicy()

    def __post_init__(self) -> None:
        self._check(checks.whole, "min_replicas", "initial_replicas")
        checks.whole("max_replicas", self.max_replicas, 1)
        self._check(
            checks.positive,
            *("target_ongoing_requests", "metrics_interval_s", "look_back_period_s"),
            *("smoothing_factor", "upscale_smoothing_factor", "downscale_smoothing_factor"),
            *("upscaling_factor", "downscaling_factor"),
        )
        self._check(
            checks.number, "downscale_delay_s", "downscale_to_zero_delay_s", "upscale_delay_s"
        )
        self._choose("aggregation_function", AggregationFunction)
        self._set("policy", checks.coerce("policy", self.policy or {}, AutoscalingPolicy))
        for larger, smaller in [
            ("max_replicas", "min_replicas"),
            ("initial_replicas", "min_replicas"),
            ("max_replicas", "initial_replicas"),
        ]:
            high, low = getattr(self, larger), getattr(self, smaller)
            if None not in (high, low) and high < low:
                raise ValueError(
                    f"{larger} ({high}) must be greater than or equal to {smaller} ({low})."
                )

    def get_upscaling_factor(self) -> float:
        """The share of a wanted increase that one decision makes."""
        return self.upscaling_factor or self.upscale_smoothing_factor or self.smoothing_factor

    def get_downscaling_factor(self) -> float:
        """The share of a wanted decrease that one decision makes."""
        return self.downscaling_factor or self.downscale_smoothing_factor or self.smoothing_factor

    def get_target_ongoing_requests(self) -> float:
        """The number of requests that each replica should have."""
        return self.target_ongoing_requests


@dataclass
class AutoscalingContext:
    """What a policy decides on. Both tables of metrics go by name, and then by replica."""

    deployment_id: Any
    deployment_name: str
    app_name: str
    current_num_replicas: int
    target_num_replicas: int
    running_replicas: list[Any]
    total_num_requests: float
    total_queued_requests: float
    aggregated_metrics: dict[str, dict[Any, float]]
    raw_metrics: dict[str, dict[Any, list[Any]]]
    capacity_adjusted_min_replicas: int
    capacity_adjusted_max_replicas: int
    policy_state: Any
    last_scale_up_time: float | None
    last_scale_down_time: float | None
    current_time: float
    config: AutoscalingConfig

    @property
    def total_running_requests(self) -> float:
        """The requests that have reached a replica."""
        return self.total_num_requests - self.total_queued_requests


@dataclass(frozen=True)
class BackpressureConfig(_Settings):
    """The HTTP answer to a request past `max_queued_requests`."""

    status_code: int = 503
    retry_after_s: float | None = None

    def __post_init__(self) -> None:
        checks.one_of("status_code", self.status_code, (503, 429))
        self._check(checks.number, "retry_after_s")


@dataclass(frozen=True)
class LoggingConfig(_Settings):
    """Sets up the logger `ray.serve` in a replica."""

    encoding: EncodingType = EncodingType.TEXT
    log_level: int | str = "INFO"
    logs_dir: str | None = None
    enable_access_log: bool = True
    additional_log_standard_attrs: Sequence[str] = ()

    def __post_init__(self) -> None:
        self._choose("encoding", EncodingType)
        if isinstance(self.log_level, int):
            self._set("log_level", logging.getLevelName(self.log_level))
        levels = ("NOTSET", "DEBUG", "INFO", "WARN", "WARNING", "ERROR", "FATAL", "CRITICAL")
        checks.one_of("log_level", self.log_level, levels)
        self._check(_path, "logs_dir")
        checks.kind("enable_access_log", self.enable_access_log, bool)
        attributes = self.additional_log_standard_attrs
        checks.keys("additional_log_standard_attrs", attributes, vars(logging.makeLogRecord({})))
        self._set("additional_log_standard_attrs", list(attributes))


@dataclass(frozen=True)
class HTTPOptions(_Settings):
    """Where Serve listens, and what it allows a client. Ray lacks the last three fields."""

    host: str | None = "127.0.0.1"
    port: int = 8000
    middlewares: Sequence[Any] = ()
    location: ProxyLocation | None = None
    num_cpus: int = 0
    root_url: str = ""
    root_path: str = ""
    request_timeout_s: float | None = None
    keep_alive_timeout_s: float = 90
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile_password: str | None = field(default=None, repr=False)
    ssl_ca_certs: str | None = None
    max_body_bytes: int = 2**30
    max_header_bytes: int = 2**16
    client_timeout_s: float = 60

    def __post_init__(self) -> None:
        if self.host is None or self.location == "NoServer":
            self._set("location", ProxyLocation.Disabled)
        else:
            checks.name("host", self.host)
        if self.location is not None:
            self._choose("location", ProxyLocation)
        checks.whole("port", self.port, 0, 65535)
        if self.middlewares:
            raise ValueError("middlewares is not supported. Add them to the ingress's own app.")
        if self.num_cpus:
            raise ValueError("num_cpus is not supported: a proxy reserves no CPUs. Leave it out.")
        self._set("middlewares", ())
        self._check(_text, "root_url", "root_path", "ssl_keyfile_password")
        self._check(checks.number, "request_timeout_s", "keep_alive_timeout_s")
        self._check(_path, "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
        if bool(self.ssl_keyfile) != bool(self.ssl_certfile):
            raise ValueError("Both ssl_keyfile and ssl_certfile must be provided together.")
        checks.whole("max_body_bytes", self.max_body_bytes)
        checks.whole("max_header_bytes", self.max_header_bytes, 256)
        checks.positive("client_timeout_s", self.client_timeout_s)
        for name in ("max_body_bytes", "max_header_bytes", "client_timeout_s"):
            if getattr(self, name) != getattr(HTTPOptions, name):
                note_unportable(f"Ray ignores HTTPOptions.{name}. Set it in a proxy before Serve.")


@dataclass(frozen=True)
class DeploymentConfig(_Settings):
    """The options of `serve.deployment`. `given` names those that the user has set."""

    num_replicas: int = 1
    ray_actor_options: dict[str, Any] = field(default_factory=dict)
    placement_group_bundles: list[dict[str, float]] | None = None
    placement_group_strategy: str | None = None
    placement_group_bundle_label_selector: list[dict[str, str]] | None = None
    max_replicas_per_node: int | None = None
    user_config: Any = None
    max_ongoing_requests: int = 5
    max_queued_requests: int = -1
    backpressure_config: BackpressureConfig = BackpressureConfig()
    autoscaling_config: AutoscalingConfig | None = None
    graceful_shutdown_wait_loop_s: float = 2
    graceful_shutdown_timeout_s: float = 20
    health_check_period_s: float = 10
    health_check_timeout_s: float = 30
    logging_config: LoggingConfig | None = None
    max_constructor_retry_count: int = 20
    rolling_update_percentage: float = 0.2
    max_surge_percent: float | None = None
    given: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for name in ("num_replicas", "max_ongoing_requests", "max_constructor_retry_count"):
            checks.whole(name, getattr(self, name), 1)
        if self.max_queued_requests != -1:
            checks.whole("max_queued_requests, unless it is -1,", self.max_queued_requests, 1)
        self._check(checks.number, "graceful_shutdown_wait_loop_s", "graceful_shutdown_timeout_s")
        self._check(checks.positive, "health_check_period_s", "health_check_timeout_s")
        self._check(checks.positive, "rolling_update_percentage")
        self._check(checks.number, "max_surge_percent")
        if self.rolling_update_percentage > 1 or (self.max_surge_percent or 0) > 100:
            raise ValueError(
                "rolling_update_percentage may be at most 1, and max_surge_percent at most 100."
            )
        self._nest("backpressure_config", BackpressureConfig)
        self._nest("autoscaling_config", AutoscalingConfig)
        self._nest("logging_config", LoggingConfig)
        try:
            json.dumps(self.user_config)
        except (TypeError, ValueError) as error:
            raise ValueError(f"user_config is not JSON-serializable: {error}.") from None
        checks.kind("ray_actor_options", self.ray_actor_options, dict)
        checks.keys("ray_actor_options", self.ray_actor_options, ACTOR_OPTIONS)
        options = {k: v for k, v in self.ray_actor_options.items() if v is not None}
        self._set("ray_actor_options", {"num_cpus": 1, **options})
        self._check_placement()

    @property
    def resources(self) -> dict[str, float]:
        """What the replica's own actor reserves."""
        options = self.ray_actor_options
        names = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
        amounts = {name: options.get(option) for option, name in names.items()}
        return {k: v for k, v in {**amounts, **options.get("resources", {})}.items() if v}

    def _check_placement(self) -> None:
        import localray as ray
        from localray.util.placement_group import validate_placement_group

        ray.remote(**self.ray_actor_options)(type("Replica", (), {}))  # The core checks the values.
        if self.max_replicas_per_node is not None:
            checks.whole("max_replicas_per_node", self.max_replicas_per_node, 1, 100)
        bundles = self.placement_group_bundles
        if bundles is None:
            for name in ("placement_group_strategy", "placement_group_bundle_label_selector"):
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} needs placement_group_bundles too.")
            return
        if self.max_replicas_per_node is not None:
            raise ValueError(
                "Setting max_replicas_per_node is not allowed when placement_group_bundles is "
                "provided. Leave one of them out."
            )
        validate_placement_group(
            bundles,
            self.placement_group_strategy or "PACK",
            bundle_label_selector=self.bundle_selectors,
        )
        for name, amount in self.resources.items():
            if bundles[0].get(name, 0) < amount:
                raise ValueError(
                    f"The replica is placed in the first of placement_group_bundles, {bundles[0]}, "
                    f"but its ray_actor_options need {amount} {name}. Enlarge that bundle."
                )

    @property
    def bundle_selectors(self) -> list[dict[str, str]] | None:
        """A label selector for each bundle. A single one is meant for all."""
        selectors = self.placement_group_bundle_label_selector
        if selectors and len(selectors) == 1:
            return selectors * len(self.placement_group_bundles or ())
        return selectors


def _text(name: str, value: object) -> None:
    checks.kind(name, value, str)


def _path(name: str, value: object) -> None:
    if not isinstance(value, os.PathLike):
        checks.name(name, value)
