"""How a library's own communication is set up among the workers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class WorkerGroup(Protocol):
    """Runs functions in the workers, in which `get_context()` already works."""

    def __len__(self) -> int: ...

    def execute(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """The result of each rank. It raises as soon as one fails, and explains a long wait."""

    def execute_single(self, rank: int, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """As `execute`, on one rank."""

    def execute_async(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Start the function on every rank without waiting, and return an ObjectRef for each."""

    def execute_single_async(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Start the function on one rank without waiting, and return its ObjectRef."""

    def get_resources_per_worker(self) -> dict[str, float]:
        """What each worker has reserved."""


class Backend:
    """Connects a gang's workers. It runs in the driver, with an instance for each gang."""

    share_cuda_visible_devices = False  # Whether each worker sees the gang's GPUs on its node.
    _preloaded_modules: tuple[str, ...] = ()  # Imported once, before the workers are forked.

    def on_start(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        """Connect the workers to each other."""

    def on_training_start(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        """Called after `on_start`, just before the training function."""

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        """Called however the gang ends, so its workers may be dead. Errors are only logged."""


@dataclass
class BackendConfig:
    """The settings of a Backend. This base class connects nothing."""

    @property
    def backend_cls(self) -> type[Backend]:
        """The Backend that these settings are for."""
        return Backend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Called in each worker. What it returns is entered around the training function."""
        return contextlib.nullcontext
