"""What the caller of a generator iterates over. These run on calling threads."""

from __future__ import annotations

from collections import deque
from typing import Any, Generic, NoReturn, TypeVar

from localray.client.calls.generator_items import END, GeneratorItems
from localray.client.owners import client_of
from localray.client.refs import Entry, ObjectRef, ref_to
from localray.protocol.values import Failure
from localray.transport.reactor import Finalizer

R = TypeVar("R", covariant=True)


class ObjectRefGenerator(Generic[R]):
    """The refs of what a task or method yields, as they come. Use `for` or `async for`.

    If the call fails, one more ref follows, which holds the error.
    """

    __module__ = "localray"

    def __init__(self, stream: GeneratorItems, outcome: Entry) -> None:
        client = client_of(outcome)
        self._stream = stream
        self._unread = stream.unread
        self._outcome = outcome
        self._unreported = [outcome]  # A list, so that only one thread can take it.
        self._reactor = client.reactor
        self._finalizer: Finalizer | None = Finalizer(
            self._reactor, client.tasks.drop_stream, stream.call
        )

    def __iter__(self) -> ObjectRefGenerator[R]:
        return self

    def __next__(self) -> ObjectRef[R]:
        while (head := self._unread[0]).value is not END:
            if head.value is None:
                self._make_room()
                client_of(head).waiting.until_ready(head)
            elif self._take(head):
                return ref_to(head)
        return self._error_or(StopIteration)

    def __aiter__(self) -> ObjectRefGenerator[R]:
        return self

    async def __anext__(self) -> ObjectRef[R]:
        while (head := self._unread[0]).value is not END:
            if head.value is None:
                self._make_room()
                await client_of(head).awaiting.until_ready(head)
            elif self._take(head):
                return ref_to(head)
        return self._error_or(StopAsyncIteration)

    def _next_sync(self, timeout_s: float | None = None) -> ObjectRef[R]:
        """As `next`, but gives a nil ref if none comes in time. Libraries use Ray's name."""
        if timeout_s is not None and timeout_s >= 0:
            head = self._head()
            if not client_of(head).waiting.wait([head], 1, timeout_s):
                return ObjectRef.nil()
        return next(self)

    async def _next_async(self, timeout_s: float | None = None) -> ObjectRef[R]:
        """As `_next_sync`, for an event loop."""
        import asyncio

        if timeout_s is not None and timeout_s >= 0 and (head := self._head()).value is None:
            try:
                await asyncio.wait_for(client_of(head).awaiting.until_ready(head), timeout_s)
            except asyncio.TimeoutError:
                return ObjectRef.nil()
        return await anext(self)

    def completed(self) -> ObjectRef[None]:
        """A ref that is ready once the call has ended, with None or with its error."""
        return ref_to(self._outcome)

    def next_ready(self) -> bool:
        """Whether `next` would return a ref without waiting."""
        return not self.is_finished() and (
            self._unread[0].value is not None or self._outcome.value is not None
        )

    def is_finished(self) -> bool:
        """Whether it has been closed, or the call has ended and every ref has been taken."""
        if self._finalizer is None:
            return True
        outcome = self._outcome.value
        if outcome is None or len(self._unread) > 1:
            return False
        return not (isinstance(outcome, Failure) and self._unreported)

    def close(self) -> None:
        """Stop reading. As when it is dropped, the call runs on unless you `cancel` it."""
        self._unreported.clear()
        self._unread = deque([Entry(b"", self._outcome.table, END)])
        self._finalizer = None
        self._reactor.wake()  # A finalizer wakes nobody, and another thread may be in `next`.

    def throw(self, value: BaseException | type[BaseException], *rest: Any) -> NoReturn:
        """Close it, and raise the exception here. The call does not see it."""
        self.close()
        # `yield from` may hand on the older form: a class, its instance and a traceback.
        raise rest[0] if rest and isinstance(rest[0], BaseException) else value

    def send(self, value: object) -> NoReturn:
        """Refused: nothing can be sent to a remote generator."""
        raise NotImplementedError(
            "`gen.send` is not supported. Read with next(), and pass values through an actor."
        )

    async def aclose(self) -> None:
        """As `close`."""
        self.close()

    async def athrow(self, value: BaseException | type[BaseException], *rest: Any) -> NoReturn:
        """As `throw`."""
        self.throw(value, *rest)

    async def asend(self, value: object) -> NoReturn:
        """As `send`."""
        self.send(value)

    def __repr__(self) -> str:
        return f"ObjectRefGenerator({self._stream.call.hex()})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Serializing a ObjectRefGenerator is not allowed: only its caller can read it. Pass "
            'the refs that it gives, or use num_returns="dynamic".'
        )

    def _head(self) -> Entry:
        """Has a value as soon as `next` would not wait."""
        self._make_room()
        return self._unread[0]

    def _take(self, head: Entry) -> bool:
        try:
            self._unread.remove(head)
        except ValueError:
            return False  # Another thread was quicker.
        self._make_room()
        return True

    def _make_room(self) -> None:
        """Also before each wait, as an interrupt may have come right after an item was taken."""
        if self._stream.is_held_up:
            self._reactor.call_soon(self._stream.grant_room)

    def _error_or(self, stop: type[Exception]) -> ObjectRef[Any]:
        try:
            if isinstance(self._outcome.value, Failure):
                return ref_to(self._unreported.pop())
        except IndexError:
            raise stop from None
        raise stop
