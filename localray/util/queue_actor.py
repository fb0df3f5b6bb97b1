"""The actor behind a `Queue`. Its callers need not import asyncio, so neither does this module."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Awaitable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from localray.exceptions import RayError

if TYPE_CHECKING:
    from asyncio import Future


class QueueActor:
    """Callers that wait are served in turn. Each has a ticket, by which it can be withdrawn."""

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize if maxsize > 0 else float("inf")
        self._items: deque[Any] = deque()
        # Invariant: getters wait only while there is no item, and putters while there is no room.
        self._getters: OrderedDict[bytes, Future[Any]] = OrderedDict()
        self._putters: OrderedDict[bytes, tuple[Future[Any], Any]] = OrderedDict()

    def qsize(self) -> int:
        return len(self._items)

    async def put(self, item: Any, timeout: float | None, ticket: bytes) -> bool:
        if self.put_batch([item]) is None:
            return True
        if timeout == 0:
            return False
        answer = _new_future()
        self._putters[ticket] = answer, item
        return bool(await self._wait(answer, timeout, ticket))

    async def get(self, timeout: float | None, ticket: bytes) -> Any:
        """A list of the one item, or None."""
        if self._items:
            return self.get_batch(1)
        if timeout == 0:
            return None
        answer = self._getters[ticket] = _new_future()
        return await self._wait(answer, timeout, ticket)

    def put_batch(self, items: list[Any]) -> int | None:
        """Returns the size if they do not fit."""
        if len(self._items) + len(items) > self._maxsize:
            return len(self._items)
        self._items.extend(items)
        self._serve()
        return None

    def get_batch(self, count: int) -> list[Any] | int:
        """Returns the size if there are too few."""
        if count > len(self._items):
            return len(self._items)
        items = [self._items.popleft() for _ in range(count)]
        self._serve()
        return items

    async def withdraw(self, ticket: bytes, taking: list[Awaitable[Any]]) -> None:
        """The caller has gone. If an item was already on its way there, it goes back in front."""
        self._turn_away(ticket)
        for reply in taking:
            with suppress(RayError):  # It was cancelled along with its caller.
                self._items.extendleft(await reply or ())
            self._serve()

    def _serve(self) -> None:
        while True:
            if self._getters and self._items:
                self._getters.popitem(last=False)[1].set_result([self._items.popleft()])
            elif self._putters and len(self._items) < self._maxsize:
                answer, item = self._putters.popitem(last=False)[1]
                self._items.append(item)
                answer.set_result(True)
            else:
                return

    async def _wait(self, answer: Future[Any], timeout: float | None, ticket: bytes) -> Any:
        import asyncio

        try:
            await asyncio.wait([answer], timeout=timeout)  # It leaves `answer` as it is.
        finally:  # A task's cancellation reaches its calls too.
            self._turn_away(ticket)
        return answer.result()

    def _turn_away(self, ticket: bytes) -> None:
        if ticket in self._getters:
            self._getters.pop(ticket).set_result(None)
        elif ticket in self._putters:
            self._putters.pop(ticket)[0].set_result(False)


def _new_future() -> Future[Any]:
    import asyncio

    return asyncio.get_running_loop().create_future()
