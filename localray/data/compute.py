"""Where a step runs: as tasks or on a pool of actors, how many at once, and with what resources."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import localray
from localray.data.checks import check_count, check_optional_count, outside, refuse

# The actors and groups that hold the CPUs may be waiting for the rows.
OVERDRAWING: dict[str, Any] = {"_overdraws_cpus": "always"}
_ONLY_RAYS = {"fallback_strategy", "ray_remote_args_fn"}


@dataclass(frozen=True)
class TaskPoolStrategy:
    """Runs a function as tasks, at most `size` at once."""

    size: int | None = None

    def __post_init__(self) -> None:
        check_optional_count("size", self.size)


@dataclass(init=False)
class ActorPoolStrategy:
    """Runs a callable class on `size` actors, or on a pool that grows while all are busy.

    An actor runs `max_concurrent_calls_per_actor` at once only with `enable_true_multi_threading`.
    """

    min_size: int
    max_size: float
    initial_size: int
    max_tasks_in_flight_per_actor: int | None
    max_concurrent_calls_per_actor: int | None = None
    enable_true_multi_threading: bool = False

    def __init__(
        self,
        *,
        size: int | None = None,
        min_size: int | None = None,
        max_size: float | None = None,
        initial_size: int | None = None,
        max_tasks_in_flight_per_actor: int | None = None,
        max_concurrent_calls_per_actor: int | None = None,
        enable_true_multi_threading: bool | None = None,
        **others: Any,
    ) -> None:
        refuse("ActorPoolStrategy", **others)
        max_size = None if max_size == float("inf") else max_size
        bounds = {"min_size": min_size, "max_size": max_size, "initial_size": initial_size}
        for name, value in {"size": size, **bounds}.items():
            check_optional_count(name, value)
        check_optional_count("max_tasks_in_flight_per_actor", max_tasks_in_flight_per_actor)
        check_optional_count("max_concurrent_calls_per_actor", max_concurrent_calls_per_actor)
        if size and any(bounds.values()):
            raise ValueError("Give either size, or min_size, max_size and initial_size.")
        self.min_size = size or min_size or 1
        self.max_size = size or max_size or float("inf")
        self.initial_size = initial_size or self.min_size
        self.max_tasks_in_flight_per_actor = max_tasks_in_flight_per_actor
        self.max_concurrent_calls_per_actor = max_concurrent_calls_per_actor
        self.enable_true_multi_threading = bool(enable_true_multi_threading)
        if not self.min_size <= self.initial_size <= self.max_size:
            raise ValueError(f"A pool needs min_size <= initial_size <= max_size, but got {self}.")


Strategy = TaskPoolStrategy | ActorPoolStrategy
Concurrency = int | tuple[int, int] | tuple[int, int, int] | None


@dataclass(frozen=True)
class Compute:
    strategy: Strategy
    options: dict[str, Any]  # Those of `remote`.

    @classmethod
    def of(
        cls, function: object, strategy: object, concurrency: Concurrency, options: dict[str, Any]
    ) -> Compute:
        """Checks all that a user can say about it."""
        is_class = isinstance(function, type)
        options = {name: value for name, value in options.items() if value is not None}
        for name in options.keys() & {"num_returns", "lifetime", "get_if_exists"}:
            raise ValueError(f"{name} cannot be set for a Dataset's tasks and actors.")
        for name in options.keys() & _ONLY_RAYS:
            raise ValueError(outside(f"The option {name}"))
        localray.remote(**options)(_Example if is_class else _example)  # Raises for a bad option.
        if strategy is None or strategy == ("actors" if is_class else "tasks"):
            return cls(_pool(concurrency) if is_class else _tasks(concurrency), options)
        if concurrency is not None:
            raise ValueError("Give either compute or concurrency, not both.")
        kind = ActorPoolStrategy if is_class else TaskPoolStrategy
        if not isinstance(strategy, kind):
            raise ValueError(
                f"compute must be {'an' if is_class else 'a'} {kind.__name__} for {function!r}, "
                f"but got {strategy!r}. Functions run as tasks, and callable classes on actors."
            )
        if isinstance(strategy, ActorPoolStrategy) and strategy.enable_true_multi_threading:
            options.setdefault("max_concurrency", strategy.max_concurrent_calls_per_actor or 1)
        return cls(strategy, options)

    @property
    def needs(self) -> dict[str, float]:
        """Of each task or actor. An actor holds no CPU unless asked to, so it starves no task."""
        is_task = isinstance(self.strategy, TaskPoolStrategy)
        amounts = {
            "CPU": self.options.get("num_cpus", int(is_task)),
            "GPU": self.options.get("num_gpus"),
            "memory": self.options.get("memory"),
            **self.options.get("resources", {}),
        }
        return {name: amount for name, amount in amounts.items() if amount}


def _tasks(concurrency: Concurrency) -> TaskPoolStrategy:
    if isinstance(concurrency, tuple):
        raise ValueError(
            f"concurrency={concurrency} describes a pool of actors, which needs a callable class. "
            "For a function, give the largest number of tasks."
        )
    check_optional_count("concurrency", concurrency)
    return TaskPoolStrategy(concurrency)


def _pool(concurrency: Concurrency) -> ActorPoolStrategy:
    match concurrency:
        case None:
            return ActorPoolStrategy()
        case (least, most):
            return ActorPoolStrategy(min_size=least, max_size=most)
        case (least, most, initial):
            return ActorPoolStrategy(min_size=least, max_size=most, initial_size=initial)
    check_count("concurrency", concurrency)
    return ActorPoolStrategy(size=concurrency)


class _Example:
    pass


def _example() -> None:
    pass
