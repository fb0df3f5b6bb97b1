"""The settings under which a Dataset runs."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["row", "file", "block"]


@dataclass(frozen=True)
class BadInput:
    """A row, file or block that was skipped. `where` names the step or file; `value` is the row."""

    kind: Kind
    where: str
    error: BaseException
    value: Any = None


@dataclass(frozen=True)
class ExecutionResources:
    """Amounts of CPUs, GPUs, bytes in the object store and bytes of memory. None is not set."""

    cpu: float | None = None
    gpu: float | None = None
    object_store_memory: float | None = None
    memory: float | None = None

    def __post_init__(self) -> None:
        for name, amount in vars(self).items():
            if amount is not None and not amount >= 0:
                raise ValueError(f"{name} cannot be negative, but got {amount}.")

    @classmethod
    def for_limits(
        cls,
        cpu: float | None = None,
        gpu: float | None = None,
        object_store_memory: float | None = None,
        memory: float | None = None,
    ) -> ExecutionResources:
        """Limits, in which an amount that is not given is infinite."""
        amounts = cpu, gpu, object_store_memory, memory
        return cls(*(math.inf if amount is None else amount for amount in amounts))

    @classmethod
    def zero(cls) -> ExecutionResources:
        """None of anything."""
        return cls(0, 0, 0, 0)

    def copy(
        self,
        cpu: float | None = None,
        gpu: float | None = None,
        memory: float | None = None,
        object_store_memory: float | None = None,
    ) -> ExecutionResources:
        """The same amounts, but for those given."""
        pairs = zip((cpu, gpu, object_store_memory, memory), vars(self).values(), strict=True)
        return ExecutionResources(*(old if new is None else new for new, old in pairs))

    def to_resource_dict(self) -> dict[str, float]:
        """The amounts that are set, under the names that `cluster_resources` uses."""
        names = "CPU", "GPU", "object_store_memory", "memory"
        pairs = zip(names, vars(self).values(), strict=True)
        return {name: amount for name, amount in pairs if amount is not None}


@dataclass
class ExecutionOptions:
    """What a Dataset may use: at most `resource_limits`, and none of `exclude_resources`.

    `label_selector` chooses the nodes. Rows always keep their order and there is one progress
    line, so the other options have no effect.
    """

    resource_limits: ExecutionResources = field(default_factory=ExecutionResources.for_limits)
    exclude_resources: ExecutionResources = field(default_factory=ExecutionResources.zero)
    preserve_order: bool = False
    actor_locality_enabled: bool = True
    verbose_progress: bool | None = None
    label_selector: dict[str, str] | None = None

    def __post_init__(self) -> None:
        self.resource_limits = self.resource_limits or ExecutionResources.for_limits()
        self.exclude_resources = self.exclude_resources or ExecutionResources.zero()


def _wants_progress() -> bool:
    return os.environ.get("RAY_DATA_DISABLE_PROGRESS_BARS", "0").lower() in ("", "0", "false")


@dataclass(kw_only=True)
class DataContext:
    """The settings of Data. A Dataset copies the current ones when it is made.

    A run skips up to `max_bad_rows` rows for which a function or a parser raises, `max_bad_files`
    files that cannot be read, and `max_errored_blocks` tasks that fail. -1 is no limit. Each is
    given to `on_bad_input`, in the process that consumes the Dataset.

    Ray's other settings can be assigned, and have no effect.
    """

    target_max_block_size: int | None = 32 * 2**20
    enable_progress_bars: bool = field(default_factory=_wants_progress)
    execution_options: ExecutionOptions = field(default_factory=ExecutionOptions)
    max_errored_blocks: int = 0
    max_bad_rows: int = 0
    max_bad_files: int = 0
    on_bad_input: Callable[[BadInput], object] | None = None
    _config: dict[str, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    def get_current() -> DataContext:
        """This process's settings, or within a step those of its Dataset."""
        return of_task.get() or _default

    def copy(self) -> DataContext:
        """A copy whose settings can be changed apart."""
        other = copy.copy(self)
        other.execution_options = copy.copy(self.execution_options)
        other._config = dict(self._config)
        return other

    def get_config(self, key: str, default: Any = None) -> Any:
        """A value that `set_config` has kept."""
        return self._config.get(key, default)

    def set_config(self, key: str, value: Any) -> None:
        """Keep a value of your own, which steps can read."""
        self._config[key] = value

    def remove_config(self, key: str) -> None:
        """Forget a value that `set_config` has kept."""
        self._config.pop(key, None)

    def _most_bad(self, kind: Kind) -> float:
        limit: int = getattr(self, LIMIT_NAMES[kind])
        return math.inf if limit < 0 else limit


LIMIT_NAMES = {"row": "max_bad_rows", "file": "max_bad_files", "block": "max_errored_blocks"}

of_task: ContextVar[DataContext | None] = ContextVar("data_context", default=None)
_default = DataContext()
