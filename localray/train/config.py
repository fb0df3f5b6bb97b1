"""The settings of a run. Each checks itself when it is made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from localray import tune
from localray.runtime_env import RuntimeEnv
from localray.train.errors import refuse_unsupported
from localray.training.checks import check_count, check_number, check_type
from localray.training.resources import PlacementGroupFactory

_LOWER_CASE = {"cpu": "CPU", "gpu": "GPU"}
_ACCELERATOR_SHARE = 0.001  # A node has 1 of its type of accelerator, which many workers share.


@dataclass
class ScalingConfig:
    """How many workers there are, and what each reserves: by default one CPU, or one GPU.

    `num_workers=(least, most)` trains with as many as fit. With 0 the function runs in the caller
    of `fit`. `label_selector` is one for all workers, or a list with one for each.
    """

    trainer_resources: dict[str, float] | None = None
    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None
    placement_strategy: str = "PACK"
    accelerator_type: str | None = None
    label_selector: dict[str, str] | list[dict[str, str]] | None = None
    use_tpu: bool = False
    topology: str | None = None
    elastic_resize_monitor_interval_s: float = 60.0

    def __post_init__(self) -> None:
        refuse_unsupported("TPUs", self.use_tpu or self.topology, "Use CPUs or GPUs.")
        if any(map(is_searched, vars(self).values())):
            # Tune has yet to choose the values. Each trial makes a config of its own, which is
            # checked.
            return
        self._check_workers()
        self._check_resources()
        if isinstance(self.label_selector, list) and len(self.label_selector) != self.max_workers:
            raise ValueError(
                f"label_selector must be one dict, or a list with one for each of the "
                f"{self.max_workers} workers, but has {len(self.label_selector)}."
            )
        interval = self.elastic_resize_monitor_interval_s
        check_number("elastic_resize_monitor_interval_s", interval, at_least=0)

    @property
    def elasticity_enabled(self) -> bool:
        """Whether `num_workers` is a range."""
        return isinstance(self.num_workers, tuple)

    @property
    def min_workers(self) -> int:
        """The fewest workers that train."""
        return self.num_workers[0] if isinstance(self.num_workers, tuple) else self.num_workers

    @property
    def max_workers(self) -> int:
        """The most workers that train."""
        return self.num_workers[1] if isinstance(self.num_workers, tuple) else self.num_workers

    @property
    def num_cpus_per_worker(self) -> float:
        """The CPUs that each worker reserves."""
        return self._bundle.get("CPU", 0)

    @property
    def num_gpus_per_worker(self) -> float:
        """The GPUs that each worker reserves."""
        return self._bundle.get("GPU", 0)

    @property
    def additional_resources_per_worker(self) -> dict[str, float]:
        """What each worker reserves besides CPUs and GPUs."""
        return {name: n for name, n in self._bundle.items() if name not in ("CPU", "GPU")}

    @property
    def total_resources(self) -> dict[str, float]:
        """What `max_workers` workers reserve together."""
        return {name: amount * self.max_workers for name, amount in self._bundle.items()}

    def as_placement_group_factory(self) -> PlacementGroupFactory:
        """What a Tune trial needs for these workers. Its own process reserves nothing."""
        bundles = [{}, *[self._bundle] * self.max_workers]
        if not (self._bundle and (selectors := self._selectors(self.max_workers))):
            return PlacementGroupFactory(bundles, self.placement_strategy)
        return PlacementGroupFactory(
            bundles, self.placement_strategy, bundle_label_selector=selectors
        )

    @property
    def _bundle(self) -> dict[str, float]:
        given = self.resources_per_worker
        bundle = {"CPU": float(not self.use_gpu)} if given is None else dict(given)
        if self.use_gpu:
            bundle.setdefault("GPU", 1)
        if self.accelerator_type:
            bundle.setdefault(f"accelerator_type:{self.accelerator_type}", _ACCELERATOR_SHARE)
        return {name: amount for name, amount in bundle.items() if amount}

    def _selectors(self, size: int) -> list[dict[str, str]] | None:
        if isinstance(self.label_selector, list):
            return self.label_selector[:size]
        return [self.label_selector] * size if self.label_selector else None

    def _check_workers(self) -> None:
        if not isinstance(self.num_workers, tuple | list):
            check_count("num_workers", self.num_workers, at_least=0)
            return
        if len(self.num_workers) != 2:
            raise ValueError(
                f"num_workers must be a number or (least, most), but got {self.num_workers!r}."
            )
        least, most = self.num_workers = self.num_workers[0], self.num_workers[1]
        check_count("The least of num_workers", least, at_least=1)
        check_count("The most of num_workers", most, at_least=least)

    def _check_resources(self) -> None:
        check_type("trainer_resources", self.trainer_resources or {}, dict)
        given = {} if self.resources_per_worker is None else self.resources_per_worker
        check_type("resources_per_worker", given, dict)
        for name in given.keys() & _LOWER_CASE.keys():
            raise ValueError(f"In resources_per_worker, write {_LOWER_CASE[name]!r} for {name!r}.")
        PlacementGroupFactory([given], self.placement_strategy)  # It checks the amounts.
        if given.get("GPU") and not self.use_gpu:
            raise ValueError(
                "`use_gpu` is False but `GPU` was found in `resources_per_worker`. Set use_gpu."
            )


def is_searched(value: object) -> bool:
    """Whether a value is, or holds, a domain or grid of Tune's."""
    if isinstance(value, Mapping):
        return "grid_search" in value or any(map(is_searched, value.values()))
    return hasattr(value, "sample") and hasattr(value, "get_sampler")


@dataclass
class FailureConfig(tune.FailureConfig):
    """How often the workers are started again after a failure (-1: for ever).

    `max_preemption_failures` counts the restarts that drains cause, and `max_failures` all others.
    `fail_fast` is Tune's. The other fields have no effect.
    """

    controller_failure_limit: int = -1
    max_preemption_failures: int = -1
    relax_collectives_on_preemption: bool = False
    preemption_grace_s: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_preemption_failures", self.max_preemption_failures, at_least=-1)


@dataclass
class RunConfig(tune.RunConfig):
    """Where a run is stored, which checkpoints it keeps, and who hears about it.

    A Tuner takes it too. `verbose=0` hides a trainer's progress.
    """

    callbacks: list[Any] | None = None
    worker_runtime_env: dict[str, Any] | None = None
    logging_config: Any = None
    health_config: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is not None:
            check_type("name", self.name, str)
        if self.worker_runtime_env is not None:
            check_type("worker_runtime_env", self.worker_runtime_env, dict)
            RuntimeEnv(**self.worker_runtime_env)  # It checks each field.
        remedy = "Set the level of the logger 'localray.train'."
        refuse_unsupported("logging_config", self.logging_config, remedy)
        refuse_unsupported("health_config", self.health_config, "Stuck ranks are always reported.")
