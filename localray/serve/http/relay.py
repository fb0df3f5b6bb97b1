"""Carries a request's ASGI messages between the proxy and a replica, through actor calls."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import localray as ray
from localray.exceptions import RayError
from localray.serve.context import RequestContext
from localray.serve.http.answers import INTERNAL_ERROR
from localray.serve.routing.balancer import Seat
from localray.serve.routing.calls import refusal_in
from localray.serve.specs import Refusal, new_request_id

if TYPE_CHECKING:
    from starlette.types import Message, Receive, Scope, Send

_BATCH = 2**16  # Bytes of messages after which the app waits for them to be sent.
_MESSAGE = 64  # Each message counts for this many bytes besides its content.


class Relay:
    """The proxy's end, for one request."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        self._scope, self._receive, self._send, self._context = scope, receive, send, context
        self._first: Message | None = None
        self._has_answered = False

    async def read_first(self) -> None:
        """If it has arrived already, the first message travels with the request."""
        self._first = self._first or await self._receive()

    async def run(self, seat: Seat, is_invited: bool) -> Refusal | None:
        actor, context, key = seat.address.actor, self._context, new_request_id()
        header = (
            *("", context.request_id, context.route, context.multiplexed_model_id),
            *(context.session_id, time.time(), is_invited),
        )
        batches = actor.relay.remote(header, key, self._scope, self._first)
        feeding = None
        try:
            if refusal := await refusal_in(batches):
                return refusal
            if not (self._first and _is_last(self._first)):
                feeding = asyncio.create_task(self._feed(actor, key))
            async for ref in batches:
                for message in await ref:
                    self._has_answered = True
                    await self._send(message)
        except RayError:
            if not self._has_answered:
                await INTERNAL_ERROR.send(self._scope, self._send)
        except BaseException:
            ray.cancel(batches, recursive=False)
            raise
        finally:
            if feeding:
                feeding.cancel()
        return None

    async def _feed(self, actor: Any, key: str) -> None:
        with suppress(RayError):  # `run` hears of it too.
            while True:
                await actor.feed.remote(key, message := await self._receive())
                if _is_last(message):
                    return


def _is_last(message: Message) -> bool:
    if message["type"] == "http.request":
        return not message.get("more_body")
    return bool(message["type"].endswith(".disconnect"))


class RelayedRequests:
    """The replica's end."""

    def __init__(self, answer: Callable[[Scope, Receive, Send, RequestContext], Awaitable[None]]):
        self._answer = answer
        self._requests: dict[str, _Messages] = {}

    async def answer(
        self, key: str, scope: Scope, first: Message | None, context: RequestContext
    ) -> AsyncGenerator[list[Message] | None]:
        """Run the app. Yield None at the start, and then each batch of messages that it sends."""
        messages = self._requests[key] = _Messages(first)
        task = None
        try:
            yield None
            work = self._answer(scope, messages.receive, messages.send, context)
            task = asyncio.ensure_future(work)
            task.add_done_callback(messages.end)
            while batch := await messages.next_batch():
                yield batch
        finally:
            del self._requests[key]
            messages.end()
            if task and task.cancel():
                await asyncio.wait([task])

    async def feed(self, key: str, message: Message) -> None:
        if messages := self._requests.get(key):
            await messages.feed(message)


class _Messages:
    """The ASGI messages of one request, in both directions.

    Whichever side is ahead waits for the other, so that neither queue grows without a bound.
    """

    def __init__(self, first: Message | None) -> None:
        self._inbound = deque([first] if first else [])
        self._outbound: list[Message] = []
        self._size = 0
        self._is_answered = self._has_ended = False
        self._changed = asyncio.Event()

    async def feed(self, message: Message) -> None:
        self._inbound.append(message)
        await self._until(lambda: not self._inbound)

    async def receive(self) -> Message:
        await self._until(lambda: self._inbound or self._is_answered)
        self._notify()
        return self._inbound.popleft() if self._inbound else {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if type(body := message.get("body", b"")) is not bytes:
            message = {**message, "body": bytes(body)}
        self._outbound.append(message)
        self._size += _MESSAGE + len(body or message.get("bytes") or message.get("text") or "")
        self._is_answered = message["type"] == "http.response.body" and not message.get("more_body")
        await self._until(lambda: self._size < _BATCH)

    async def next_batch(self) -> list[Message]:
        await self._until(lambda: self._outbound)
        batch, self._outbound, self._size = self._outbound, [], 0
        self._notify()
        return batch

    def end(self, _: object = None) -> None:
        self._has_ended = True
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _until(self, condition: Callable[[], object]) -> None:
        self._notify()
        while not (condition() or self._has_ended):
            await self._changed.wait()
