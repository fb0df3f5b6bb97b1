"""Which worker a thread belongs to, where workers are threads of one process."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

_ATTRIBUTE = "_localray_owner"


class Owner:
    """Stands in for a process."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self.closers: set[weakref.WeakMethod[Callable[[], object]]] = set()

    def adopt(self, thread: threading.Thread) -> None:
        """Call before the thread starts."""
        setattr(thread, _ATTRIBUTE, self)


_process = Owner()


def owner_of(thread: threading.Thread) -> Owner | None:
    return vars(thread).get(_ATTRIBUTE)


def is_in_shared_process() -> bool:
    """Whether the directory, variables and streams that this code sees are also others'."""
    return owner_of(threading.current_thread()) is not None


def close_with_worker(close: Callable[[], object]) -> None:
    """Have a method end its object's threads, which no process's end would. It may be repeated."""
    if owner := owner_of(threading.current_thread()):
        owner.closers.add(weakref.WeakMethod(close, owner.closers.discard))


def process_state() -> dict[str, Any]:
    """A place for what would be a global variable, if every worker had a process."""
    return (owner_of(threading.current_thread()) or _process).state
