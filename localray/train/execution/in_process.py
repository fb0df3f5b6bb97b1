"""A gang of one, in the process that calls `fit`. It needs no runtime."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import localray
from localray.train import messages as m
from localray.train.context import Position
from localray.train.worker.rank import TrainWorker

T = TypeVar("T")


def launched_position() -> Position:
    """The place that torchrun has given this process, or else that of a world of one."""
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"
    if not all(name in os.environ for name in names):
        return Position()
    return Position(*(int(os.environ[name]) for name in names))


def meet_through_torch(operation: str, value: Any) -> Any:
    """Under torchrun the ranks have no driver in common."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_initialized()):
        raise RuntimeError(
            f"Under torchrun, {operation}() needs a process group. Use TorchTrainer."
        )
    distributed.barrier()
    distributed.broadcast_object_list(values := [value])
    return values[0]


class InProcessGang:
    def __init__(self) -> None:
        self.worker = TrainWorker()

    def __len__(self) -> int:
        return 1

    def deliveries(self) -> list[tuple[int, m.Delivery]]:
        return [(0, self.worker.poll())]

    def tell(self, rank: int, order: m.Order) -> None:
        self.worker.obey(order)

    def dismiss(self, rank: int) -> None:
        raise AssertionError("Only a rank that others wait for is dismissed.")

    def stacks(self, ranks: Iterable[int]) -> str:
        return f"\n{self.worker.stack()}"

    def execute(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        return [fn(*args, **kwargs)]

    def execute_single(self, rank: int, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return fn(*args, **kwargs)

    def execute_async(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        return [localray.put(fn(*args, **kwargs))]

    def execute_single_async(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return localray.put(fn(*args, **kwargs))

    def get_resources_per_worker(self) -> dict[str, float]:
        return {}
