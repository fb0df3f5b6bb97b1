"""A first-in, first-out queue that tasks and actors can share."""

from __future__ import annotations

import os
import queue
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import localray
from localray.util.queue_actor import QueueActor

__all__ = ["Empty", "Full", "Queue"]

# Each caller that waits has a call open. At a limit, those who could release them would wait too.
_CONCURRENCY = 1_000_000


class Empty(queue.Empty):
    """There was no item to get."""


class Full(queue.Full):
    """There was no room for an item."""


class Queue:
    """Holds at most `maxsize` items, if that is above 0, in an actor with `actor_options`."""

    def __init__(self, maxsize: int = 0, actor_options: Mapping[str, Any] | None = None) -> None:
        if not hasattr(maxsize, "__index__"):
            raise TypeError(f"maxsize must be an int, or 0 for no limit, but got {maxsize!r}.")
        options = {"num_cpus": 0, "max_concurrency": _CONCURRENCY, **(actor_options or {})}
        self.maxsize = maxsize
        self.actor: Any = localray.remote(**options)(QueueActor).remote(maxsize)

    def __len__(self) -> int:
        return self.size()

    def size(self) -> int:
        size: int = localray.get(self._actor.qsize.remote())
        return size

    def qsize(self) -> int:
        return self.size()

    def empty(self) -> bool:
        return self.size() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Raises Full if there is no room in time, or at once without `block`."""
        with _Request(self._actor, block, timeout) as request:
            was_added = localray.get(request.put(item))
        if not was_added:
            raise Full

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        with _Request(self._actor, block, timeout) as request:
            was_added = await request.put(item)
        if not was_added:
            raise Full

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Take the oldest item. Raises Empty if none comes in time, or at once without `block`."""
        with _Request(self._actor, block, timeout) as request:
            found = localray.get(request.get())
        if not found:
            raise Empty
        return found[0]

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        with _Request(self._actor, block, timeout) as request:
            found = await request.get()
        if not found:
            raise Empty
        return found[0]

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all of the items, or raise Full and add none."""
        items = list(items)
        size = localray.get(self._actor.put_batch.remote(items))
        if size is not None:
            raise Full(
                f"Cannot add {len(items)} items to queue of size {size} and maxsize {self.maxsize}."
            )

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Take that many items, or raise Empty and take none."""
        if not isinstance(num_items, int):
            raise TypeError(f"Argument 'num_items' must be an int, but got {num_items!r}.")
        if num_items < 0:
            raise ValueError(f"'num_items' must be nonnegative, but got {num_items}.")
        found: list[Any] | int = localray.get(self._actor.get_batch.remote(num_items))
        if isinstance(found, int):
            raise Empty(f"Cannot get {num_items} items from queue of size {found}.")
        return found

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the actor: by `kill` with `force`, or if it has not ended after the grace period."""
        actor, self.actor = self.actor, None
        if actor is None:
            return
        if not force:
            with suppress(localray.exceptions.RayError):
                localray.get(actor.__ray_terminate__.remote(), timeout=grace_period_s)
        localray.kill(actor)

    @property
    def _actor(self) -> Any:
        if self.actor is None:
            raise RuntimeError("This queue has been shut down. Make a new one.")
        return self.actor


class _Request:
    """A call that may wait. It is withdrawn if its caller is interrupted, so as to lose no item."""

    def __init__(self, actor: Any, block: bool, timeout: float | None) -> None:
        if block and timeout is not None and not timeout >= 0:
            raise ValueError(f"'timeout' must be a non-negative number, but got {timeout}.")
        self._actor = actor
        self._timeout = timeout if block else 0
        self._ticket = os.urandom(12)
        self._taking: list[localray.ObjectRef[list[Any]]] = []

    def put(self, item: Any) -> localray.ObjectRef[bool]:
        ref: localray.ObjectRef[bool] = self._actor.put.remote(item, self._timeout, self._ticket)
        return ref

    def get(self) -> localray.ObjectRef[list[Any]]:
        self._taking.append(self._actor.get.remote(self._timeout, self._ticket))
        return self._taking[0]

    def __enter__(self) -> _Request:
        return self

    def __exit__(self, cls: type[BaseException] | None, *details: object) -> None:
        if cls and not issubclass(cls, localray.exceptions.RayError):
            with suppress(localray.exceptions.RayError):  # The runtime has gone.
                self._actor.withdraw.options(num_returns=0).remote(self._ticket, self._taking)
