"""What one thread sleeps on until others hand it something."""

from collections import deque
from queue import Empty
from threading import TIMEOUT_MAX, Lock
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")


class WakeQueue(Generic[T]):
    """A `SimpleQueue` for one reader at a time, whose timeout can be relied on.

    On older Pythons, `SimpleQueue.get` sleeps for ever if its deadline passes while it is awake: in
    a signal handler, or before it has begun to wait. `Queue` is several times slower.
    """

    __slots__ = ("_items", "_nothing_new")

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._nothing_new = Lock()
        self._nothing_new.acquire()

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._nothing_new.locked():
            try:
                self._nothing_new.release()
            except RuntimeError:
                return  # Another thread has just woken the reader.

    def empty(self) -> bool:
        return not self._items

    def get(self, timeout: float | None = None) -> T:
        """The oldest item. Raises `queue.Empty` if none comes in time."""
        deadline = None if timeout is None else monotonic() + timeout
        while not self._items:
            if deadline is None:
                self._nothing_new.acquire()
            elif (left := deadline - monotonic()) > 0:
                self._nothing_new.acquire(timeout=min(left, TIMEOUT_MAX / 2))
            else:
                raise Empty
        return self._items.popleft()
