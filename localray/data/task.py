"""What code that runs in a Dataset's task can learn about it, and report from it."""

from __future__ import annotations

import contextlib
import logging
import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

import localray
from localray.data import context
from localray.data.context import BadInput, DataContext, Kind

T = TypeVar("T")

logger = logging.getLogger("localray.data")


class FileTypes(NamedTuple):
    """What a task has found in a file, or has put in one."""

    files: str  # It is the same for all files of one read or write.
    path: str
    schema: pa.Schema
    is_written: bool = False


Report = str | BadInput | FileTypes


@dataclass
class Task:
    index: int  # Its position in its stage, which is the same in a retry.
    origin: Hashable  # The key of the Work that its rows come from.
    context: DataContext
    reports: list[Report] = field(default_factory=list)  # They leave with the next block.
    types: FileTypes | None = None  # Those that it has reported last.
    warned: set[str] = field(default_factory=set)
    skipped: Counter[str] = field(default_factory=Counter)
    describe_input: Callable[[], str] | None = None  # A reader's sentence on its file.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        task, settings = _current.set(self), context.of_task.set(self.context)
        try:
            yield
        finally:
            _current.reset(task)
            context.of_task.reset(settings)


_current: ContextVar[Task | None] = ContextVar("data_task", default=None)


def current_task() -> Task:
    """Outside a task, it is one whose reports go nowhere."""
    return _current.get() or Task(0, None, DataContext.get_current())


def warn_once(text: str) -> None:
    """Have the consumer log a warning, once in a run however many tasks give it."""
    if (task := _current.get()) is None:
        logger.warning(text)
    elif text not in task.warned:
        task.warned.add(text)
        task.reports.append(text)


def note_types(file: FileTypes) -> None:
    """Have the consumer warn if another file's types clash with these."""
    task = current_task()
    if not task.types or task.types._replace(path=file.path) != file:
        task.types = file
        task.reports.append(file)


def tolerates(kind: Kind) -> bool:
    return current_task().context._most_bad(kind) > 0


def skip(kind: Kind, where: str, error: BaseException, value: Any = None) -> None:
    """Report a bad row or file, or raise its error if none may be skipped."""
    task = current_task()
    if task.skipped[kind] > (most := task.context._most_bad(kind)) or not most:
        raise error  # Past the limit, the consumer has heard enough to end the run.
    task.skipped[kind] += 1
    portable_error = _portable(error, RuntimeError(repr(error)))
    task.reports.append(BadInput(kind, where, portable_error, _portable(value, None)))


def _portable(value: T, substitute: T) -> T:
    """A report must not fail over what it quotes."""
    try:
        pickle.loads(localray.cloudpickle.dumps(value))
    except Exception:
        return substitute
    return value
