"""What one thread sleeps on until others hand it something."""

from collections import deque
from queue import Empty
from threading import TIMEOUT_MAX, Lock
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")


class Bell(Generic[T]):
    """A `SimpleQueue` for one reader at a time, whose timeout can be relied on.

    On older Pythons, `SimpleQueue.get` sleeps for ever if its deadline passes while it is awake: in
    a signal handler, or before it has begun to wait. `Queue` is several times slower.
    """

    __slots__ = ("_items", "_silence")

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._silence = Lock()
        self._silence.acquire()

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._silence.locked():
            try:
                self._silence.release()
            except RuntimeError:
                return  # Another thread has just rung.

    def empty(self) -> bool:
        return not self._items

    def get(self, timeout: float | None = None) -> T:
        """The oldest item. Raises `queue.Empty` if none comes in time."""
        deadline = None if timeout is None else monotonic() + timeout
        while not self._items:
            if deadline is None:
                self._silence.acquire()
            elif (left := deadline - monotonic()) > 0:
                self._silence.acquire(timeout=min(left, TIMEOUT_MAX / 2))
            else:
                raise Empty
        return self._items.popleft()
