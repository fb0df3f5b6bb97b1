"""A first-in, first-out queue that tasks and actors can share."""

from __future__ import annotations

import os
import queue
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import localray
from localray.client.refs import ObjectRef
from localray.core import interrupts
from localray.exceptions import RayError
from localray.util.queue_actor import Numbered, QueueActor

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
        self._returns: list[ObjectRef[None]] = []  # Of items whose getters have given up.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_returns"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _returns=[])

    def __len__(self) -> int:
        return self.size()

    def size(self) -> int:
        """The number of items in it now."""
        self._wait_for_returns()
        size: int = localray.get(self._actor.qsize.remote())
        return size

    def qsize(self) -> int:
        """As `size`."""
        return self.size()

    def empty(self) -> bool:
        """Whether it has no item now."""
        return self.size() == 0

    def full(self) -> bool:
        """Whether it has `maxsize` items now."""
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Raises Full if there is no room in time, or at once without `block`."""
        with _Request(self, block, timeout) as request:
            was_added = localray.get(request.put(item))
        if not was_added:
            raise Full

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """As `put`, for a coroutine."""
        with _Request(self, block, timeout) as request:
            was_added = await request.put(item)
        if not was_added:
            raise Full

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Take the oldest item. Raises Empty if none comes in time, or at once without `block`."""
        self._wait_for_returns()
        with _Request(self, block, timeout) as request:
            found = localray.get(request.get())
        if not found:
            raise Empty
        return found[1]

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """As `get`, for a coroutine."""
        for ref in self._returns.copy():
            with suppress(RayError):  # There was no item to return.
                await ref
            self._forget_return(ref)
        with _Request(self, block, timeout) as request:
            found = await request.get()
        if not found:
            raise Empty
        return found[1]

    def put_nowait(self, item: Any) -> None:
        """Add an item at once, or raise Full."""
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        """Take an item at once, or raise Empty."""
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
        self._wait_for_returns()
        with _Request(self, False, None) as request:
            found = localray.get(request.get_batch(num_items))
        if isinstance(found, int):
            raise Empty(f"Cannot get {num_items} items from queue of size {found}.")
        return [item for _, item in found]

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the actor: by `kill` with `force`, or if it has not ended after the grace period."""
        actor, self.actor = self.actor, None
        if actor is None:
            return
        if not force:
            with suppress(RayError):
                # This call always ends with the actor's death, which tools would show as a failure.
                terminate = actor.__ray_terminate__.options(enable_task_events=False)
                localray.get(terminate.remote(), timeout=grace_period_s)
        with suppress(RayError):  # The runtime has ended, and the actor with it.
            localray.kill(actor)

    @property
    def _actor(self) -> Any:
        if self.actor is None:
            raise RuntimeError("This queue has been shut down. Make a new one.")
        return self.actor

    def _wait_for_returns(self) -> None:
        """Keeps a call from overtaking an item that is on its way back to the front."""
        for ref in self._returns.copy():
            localray.wait([ref])
            self._forget_return(ref)

    def _forget_return(self, ref: ObjectRef[None]) -> None:
        with suppress(ValueError):  # Another caller has waited for it too.
            self._returns.remove(ref)


class _Request:
    """A call that is taken back if its caller is interrupted, so that no item is lost."""

    def __init__(self, queue: Queue, block: bool, timeout: float | None) -> None:
        if block and timeout is not None and not timeout >= 0:
            raise ValueError(f"'timeout' must be a non-negative number, but got {timeout}.")
        self._actor = queue._actor
        self._returns = queue._returns
        self._timeout = timeout if block else 0
        self._ticket = os.urandom(12)
        self._putting: ObjectRef[bool] | None = None
        self._taking: ObjectRef[Any] | None = None

    def put(self, item: Any) -> ObjectRef[bool]:
        ref: ObjectRef[bool] = self._actor.put.remote(item, self._timeout, self._ticket)
        self._putting = ref
        return ref

    def get(self) -> ObjectRef[Numbered | None]:
        return self._take(self._actor.get, self._timeout, self._ticket)

    def get_batch(self, count: int) -> ObjectRef[list[Numbered] | int]:
        return self._take(self._actor.get_batch, count)

    def __enter__(self) -> _Request:
        return self

    def __exit__(self, cls: type[BaseException] | None, *details: object) -> None:
        if cls and not issubclass(cls, RayError):
            with suppress(RayError, ValueError):  # The runtime has been shut down.
                self._take_back()

    def _take(self, method: Any, *args: object) -> ObjectRef[Any]:
        # Without its ref, the answer to a call that has been sent could not be put back.
        with interrupts.put_off(undo=lambda: None):
            ref: ObjectRef[Any] = method.remote(*args)
            self._taking = ref
        return ref

    def _take_back(self) -> None:
        if self._putting:  # It may wait here for a ref in its item, and miss the withdrawal.
            localray.cancel(self._putting)
        # This call contains no ref, so no later call of this process can overtake it.
        self._actor.withdraw.options(num_returns=0).remote(self._ticket)
        if self._taking:
            self._returns.append(self._actor.put_back.remote(self._taking))
