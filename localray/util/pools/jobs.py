"""The unit of work of a job pool: one call, or one chunk of a `map`."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from types import FunctionType
from typing import Any

from localray.util.pools.copying import PackedCopy, pack, size_of
from localray.util.pools.process import Function

BATCH_SECONDS = 0.004  # The work that a batch should hold. A round trip is a small part of that.
BATCH_BYTES = 256 * 1024  # A batch takes no further job once its arguments are this large.
_MOST_IN_BATCH = 128  # A socket's buffer holds that many small results.

_function_numbers = itertools.count()


class JobFunction:
    """A function, and which of `process.CALL_STYLES` calls it. The jobs of one `map` share one."""

    def __init__(self, function: Function, style: str) -> None:
        self.callable = function
        self.style = style
        self.number = next(_function_numbers)
        # A plain function is sent to each process once. Any other callable may change as it is
        # called, so each job gets a new copy.
        self.is_plain = type(function) is FunctionType
        self.batch_size = 1  # How many of its jobs a process may be given at once.

    def adapt_batch_size(self, jobs_run: int, seconds: float) -> None:
        """The size grows in steps, because one quick job says little about a hundred more."""
        fitting = int(jobs_run * BATCH_SECONDS / seconds) if seconds > 0 else _MOST_IN_BATCH
        self.batch_size = max(1, min(fitting, 4 * jobs_run, _MOST_IN_BATCH))


class Job(ABC):
    __slots__ = ("_arguments", "_is_open", "_packed", "function", "size")

    def __init__(self, function: JobFunction, arguments: object) -> None:
        self.function = function
        self.size = 0  # Of the arguments in bytes, once they are packed.
        self._arguments = arguments
        self._packed: PackedCopy | None = None
        self._is_open = True

    def packed_arguments(self) -> PackedCopy:
        """The arguments as they were at the first call of this method."""
        if self._packed is None:
            self._packed, self._arguments = pack(self._arguments), None
            self.size = size_of(self._packed)
        return self._packed

    def claim(self) -> bool:
        """Whether it is still wanted. The pool asks each time that it is about to send the job."""
        return True

    def finish(self, value: Any, error: BaseException | None) -> None:
        """Give it its outcome, on one of the pool's threads. Only the first outcome counts."""
        try:
            del self._is_open  # Of two threads, only one can do this.
        except AttributeError:
            return
        self._deliver(value, error)

    @abstractmethod
    def _deliver(self, value: Any, error: BaseException | None) -> None:
        """Pass the outcome on to the user. It must not raise."""
