"""Settings of a whole cluster, from `_system_config` and from `RAY_<name>` variables."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from localray.core.text import suggestion

# Ray's settings that tune machinery which localray does not have.
WITHOUT_EFFECT = frozenset(
    {
        "automatic_object_spilling_enabled",
        "local_gc_min_interval_s",
        "max_io_workers",
        "min_spilling_size",
        "object_spilling_threshold",
        "object_store_full_delay_ms",
        "object_timeout_milliseconds",
        "task_retry_delay_ms",
    }
)


class Config(msgspec.Struct, frozen=True):
    enable_infeasible_task_early_exit: bool = False
    enable_metrics_collection: bool = False
    health_check_failure_threshold: int = 5
    health_check_initial_delay_ms: float = 5000
    health_check_period_ms: float = 3000
    health_check_timeout_ms: float = 10_000
    idle_worker_killing_time_threshold_ms: float = 1000
    job_history_count: int = 5000
    job_history_days: float = 30
    lineage_pinning_enabled: bool = True
    max_lineage_bytes: int = 2**30
    max_running_jobs: int = 32
    memory_monitor_refresh_ms: float = 250
    memory_usage_threshold: float = 0.95
    object_spilling_directory: str = ""
    prestart_worker_first_driver: bool = True
    raylet_start_wait_time_s: float = 30
    record_ref_creation_sites: bool = False
    testing_asio_delay_us: str = ""
    worker_niceness: int = 15
    worker_register_timeout_seconds: float = 60

    @property
    def health_timeout(self) -> float:
        """Seconds of silence that a node is forgiven."""
        misses = self.health_check_period_ms * self.health_check_failure_threshold
        return (misses + self.health_check_timeout_ms) / 1000

    @property
    def cutoff(self) -> float:
        """The same across a link: it may drop just before a heartbeat, and is slow to return."""
        return self.health_timeout + self.health_check_period_ms / 1000 + 2


def with_metrics(overrides: Any) -> Any:
    """The settings of a cluster that has a metrics endpoint. `load_config` checks them."""
    if not isinstance(overrides, Mapping | None):
        return overrides
    return {"enable_metrics_collection": True, **(overrides or {})}


def load_config(overrides: Mapping[str, object] | None, **defaults: object) -> Config:
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"_system_config must be a dict, but got {overrides!r}.")
    names = Config.__struct_fields__
    values = defaults | {
        name: os.environ[f"RAY_{name}"] for name in names if f"RAY_{name}" in os.environ
    }
    for name, value in (overrides or {}).items():
        if name in names:
            values[name] = value
        elif name not in WITHOUT_EFFECT:
            raise ValueError(f"_system_config has no setting {name!r}. {suggestion(name, names)}")
    try:
        config = msgspec.convert(values, Config, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"Bad value in _system_config or a RAY_ variable: {error}.") from None
    for name, value in msgspec.structs.asdict(config).items():
        if isinstance(value, int | float) and not value >= 0:
            raise ValueError(f"The setting {name} must be 0 or more, but got {value}.")
    return config
