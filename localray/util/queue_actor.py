"""The actor behind a `Queue`. Its callers need not import asyncio, so neither does this module."""

from __future__ import annotations

import itertools
import select
from collections import OrderedDict, deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from asyncio import Future

    from localray.worker.mailbox import Channel

# An item after its place in the order of arrival, by which it can be put back.
Numbered = tuple[int, Any]

_HANG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)  # Over TCP, only the first shows a death.


class _Waiter(NamedTuple):
    channel: Channel
    answer: Future[Any]  # It gets None if the waiter is turned away.
    item: Any  # What a putter brings.


class QueueActor:
    """Callers that wait are served in turn. Each has a ticket, by which it can be withdrawn."""

    def __init__(self, maxsize: int) -> None:
        from localray.worker.mailbox import current_channel

        self._caller = current_channel.get
        self._maxsize = maxsize if maxsize > 0 else float("inf")
        self._numbers = itertools.count()
        self._items: deque[Numbered] = deque()
        # Invariant: getters wait only while there is no item, and putters while there is no room.
        self._getters: OrderedDict[bytes, _Waiter] = OrderedDict()
        self._putters: OrderedDict[bytes, _Waiter] = OrderedDict()

    def qsize(self) -> int:
        return len(self._items)

    async def put(self, item: Any, timeout: float | None, ticket: bytes) -> bool:
        if self.put_batch([item]) is None:
            return True
        if timeout == 0:
            return False
        waiter = self._putters[ticket] = self._new_waiter(item)
        return bool(await self._wait(waiter, timeout, ticket))

    async def get(self, timeout: float | None, ticket: bytes) -> Numbered | None:
        if self._items:
            taken = self._take(1)
            return taken[0] if taken else None
        if timeout == 0:
            return None
        waiter = self._getters[ticket] = self._new_waiter(None)
        try:
            numbered: Numbered | None = await self._wait(waiter, timeout, ticket)
        except BaseException:  # The call was cancelled, perhaps just after it was served.
            if not waiter.answer.cancelled():
                self.put_back(waiter.answer.result())
            raise
        return numbered

    def put_batch(self, items: list[Any]) -> int | None:
        """Returns the size if they do not fit."""
        if len(self._items) + len(items) > self._maxsize:
            return len(self._items)
        self._items.extend((next(self._numbers), item) for item in items)
        self._serve()
        return None

    def get_batch(self, count: int) -> list[Numbered] | int:
        """Returns the size if there are too few."""
        return len(self._items) if count > len(self._items) else self._take(count)

    def withdraw(self, ticket: bytes) -> None:
        """Turn a caller away, if it still waits."""
        waiter = self._getters.pop(ticket, None) or self._putters.pop(ticket, None)
        if waiter and not waiter.answer.done():
            waiter.answer.set_result(None)

    def put_back(self, answer: Numbered | list[Numbered] | int | None) -> None:
        """Undo a `get` or a `get_batch` whose caller gave up while its answer was on the way."""
        if answer is None or isinstance(answer, int):
            return
        for numbered in reversed(answer) if isinstance(answer, list) else [answer]:
            place = 0
            while place < len(self._items) and self._items[place][0] < numbered[0]:
                place += 1  # It passes only items that were put back too.
            self._items.insert(place, numbered)
        self._serve()

    def _take(self, count: int) -> list[Numbered]:
        if _has_hung_up(self._caller()):
            return []
        taken = [self._items.popleft() for _ in range(count)]
        self._serve()
        return taken

    def _serve(self) -> None:
        while True:
            if self._getters and self._items:
                if getter := _first_if_present(self._getters):
                    getter.answer.set_result(self._items.popleft())
            elif self._putters and len(self._items) < self._maxsize:
                if putter := _first_if_present(self._putters):
                    self._items.append((next(self._numbers), putter.item))
                    putter.answer.set_result(True)
            else:
                return

    def _new_waiter(self, item: Any) -> _Waiter:
        import asyncio

        return _Waiter(self._caller(), asyncio.get_running_loop().create_future(), item)

    async def _wait(self, waiter: _Waiter, timeout: float | None, ticket: bytes) -> Any:
        channel, loop = waiter.channel, waiter.answer.get_loop()

        def on_close() -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(self.withdraw, ticket)

        timer = None if timeout is None else loop.call_later(timeout, self.withdraw, ticket)
        channel.on_close.add(on_close)
        if channel.closed:
            self.withdraw(ticket)
        try:
            return await waiter.answer
        finally:
            self.withdraw(ticket)
            channel.on_close.discard(on_close)
            if timer:
                timer.cancel()


def _first_if_present(waiters: OrderedDict[bytes, _Waiter]) -> _Waiter | None:
    """Remove the first waiter, and return it unless it has been cancelled or has died."""
    _, waiter = waiters.popitem(last=False)
    if waiter.answer.cancelled():
        return None
    if _has_hung_up(waiter.channel):
        waiter.answer.set_result(None)
        return None
    return waiter


def _has_hung_up(channel: Channel) -> bool:
    """Asks the kernel, because a later call can get here before the channel is seen to close."""
    poll = select.poll()
    try:
        poll.register(channel.socket, _HANG_UP)
    except ValueError:  # It has been closed.
        return True
    return bool(poll.poll(0))
