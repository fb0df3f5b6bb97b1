"""One call through a handle, from its submission to its end, over however many replicas."""

from __future__ import annotations

import asyncio
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import localray as ray
from localray.exceptions import GetTimeoutError, RayActorError, RayTaskError, TaskCancelledError
from localray.serve.board import NEWEST
from localray.serve.context import RequestContext
from localray.serve.exceptions import RequestCancelledError
from localray.serve.routing.balancer import Seat, Ticket
from localray.serve.routing.router import Router
from localray.serve.specs import Refusal, new_request_id


def is_death(error: BaseException) -> bool:
    """Whether the replica has died, and not some actor that its handler called."""
    return isinstance(error, RayActorError) and not isinstance(error, RayTaskError)


async def refusal_in(items: ray.ObjectRefGenerator[Any]) -> Refusal | None:
    """Read the first item of a replica's generator, which is None unless it is a refusal."""
    try:
        return await (await anext(items))  # type: ignore[no-any-return]
    except RayActorError:
        return Refusal.GONE


class Call(Ticket):
    """One call through a handle.

    `outcome` gets its result. For a stream, it gets the generator of the items once the stream has
    begun.
    """

    def __init__(
        self,
        router: Router,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_stream: bool,
        parent: RequestContext | None,
    ) -> None:
        self.request_id = parent.request_id if parent and parent.request_id else new_request_id()
        self.outcome: Future[Any] = Future()
        self.outcome.set_running_or_notify_cancel()  # Only `cancel` below may end it early.
        self.ref: Any = None  # This becomes the ref of the result.
        self.is_awaited = self.is_cancelled = False
        self._router = router
        self._method = method
        self._arguments = args, kwargs
        self._is_stream = is_stream
        self._parent = parent
        self._seat: Seat
        self._sent: Any = None  # The ref or the generator of the current attempt.
        self._sent_at = 0.0
        self._inputs: list[Call] = []
        if parent:
            parent.children.add(self)

    def submit(self, inputs: dict[int | str, Call]) -> None:
        """`inputs` are the calls whose results are arguments, by position or keyword."""
        if not inputs:
            self._router.submit(self)
            return
        args, kwargs = self._arguments
        self._inputs, lock = list(inputs.values()), threading.Lock()

        def on_input(_: object) -> None:
            with lock:
                if not (self._inputs and all(call.outcome.done() for call in self._inputs)):
                    return
                errors = [error for call in self._inputs if (error := call.outcome.exception())]
                self._inputs = []
            if errors or self.is_cancelled:
                self.fail(
                    RequestCancelledError(self.request_id) if self.is_cancelled else errors[0]
                )
                return
            refs = {key: call.ref for key, call in inputs.items()}
            self._arguments = (
                tuple(refs.get(index, arg) for index, arg in enumerate(args)),
                {name: refs.get(name, arg) for name, arg in kwargs.items()},
            )
            self._router.submit(self)

        for call in inputs.values():
            call.attend()
            call.outcome.add_done_callback(on_input)

    def start(self, seat: Seat, is_invited: bool) -> None:
        self._seat, self._sent_at = seat, time.time()
        route = self._parent.route if self._parent else ""
        header = (
            *(self._method, self.request_id, route, self.model_id, self.session_id),
            *(self._sent_at, is_invited),
        )
        actor, (args, kwargs) = seat.address.actor, self._arguments
        # Where there is no board to say whether a call has started, the replica says so itself.
        method = actor.stream if self._is_stream else actor.call if seat.board else actor.call_far
        try:
            self._sent = method.remote(header, *args, **kwargs)
        except Exception as error:
            self._router.release(seat)
            self.fail(error)
            return
        if self.is_cancelled:
            self._interrupt()
        self.is_awaited |= type(self._sent) is not ray.ObjectRef
        self._router.leave(self)

    def fail(self, error: BaseException) -> None:
        self._let_go()
        self.outcome.set_exception(error)

    def cancel(self) -> None:
        if self.outcome.done() and self._sent is None:
            return
        self.is_cancelled = True
        if self._router.withdraw(self):
            self.fail(RequestCancelledError(self.request_id))
        for call in self._inputs:
            call.cancel()
        self._interrupt()

    def abandon(self) -> None:
        """Cancel a stream that has begun. This takes no lock, so a finalizer may call it."""
        if self._sent is not None:
            self._router.call_soon(self.cancel)

    def attend(self) -> None:
        """Have the router take the reply as soon as there is one."""
        if self._claim():
            self._router.leave(self)

    def result(self, timeout: float | None) -> Any:
        if self._claim():
            try:
                value = ray.get(self._sent, timeout=timeout)
            except Exception as error:
                if type(error) is GetTimeoutError:
                    self._router.leave(self)
                    raise _timeout(timeout) from None
                self._on_error(error)
            except BaseException:
                self._router.leave(self)
                raise
            else:
                self._on_reply(value, self._sent)
        try:
            self.outcome.exception(timeout)
        except Exception:  # Before Python 3.11 this is not the built-in TimeoutError.
            raise _timeout(timeout) from None
        return self.outcome.result()

    async def result_async(self) -> Any:
        try:
            if self._claim():
                await self.follow()
            if not self.outcome.done():
                await asyncio.wrap_future(self.outcome)
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.outcome.result()

    async def follow(self) -> None:
        if type(self._sent) is not ray.ObjectRef:
            await self._follow_generator(self._sent)
            return
        try:
            value = await self._sent
        except Exception as error:
            self._on_error(error)
        except BaseException:
            self._router.leave(self)
            raise
        else:
            self._on_reply(value, self._sent)

    async def _follow_generator(self, items: ray.ObjectRefGenerator[Any]) -> None:
        """Follow a call whose replica answers with a generator.

        Only the router does this, because a stream must release its seat even if nobody reads it.
        """
        value: Any = None
        try:
            if refusal := await refusal_in(items):
                self._retry(refusal)
                return
            if not self._is_stream:
                value = await (ref := await anext(items))
        except Exception as error:
            self._finish(error=error)
            return
        if not self._is_stream:
            self._on_reply(value, ref)
            return
        self.outcome.set_result(items)
        with suppress(Exception):  # Whoever reads the stream gets this error with the last item.
            await items.completed()
        self._router.release(self._seat)
        self._let_go()

    def _claim(self) -> bool:
        self.is_awaited = True
        return type(self._sent) is ray.ObjectRef and self._router.claim(self)

    def _on_reply(self, value: Any, ref: Any) -> None:
        if type(value) is Refusal:
            self._retry(value)
        else:
            self.ref = ref
            self._finish(value)

    def _on_error(self, error: Exception) -> None:
        board = self._seat.board
        if is_death(error) and board and self._sent_at > board.numbers[NEWEST]:
            self._retry(Refusal.GONE)
        else:
            self._finish(error=error)

    def _retry(self, refusal: Refusal) -> None:
        if self.is_cancelled:
            self._finish(error=TaskCancelledError())
        else:
            self._sent = None
            self._router.retry(self, self._seat, refusal)

    def _finish(self, value: Any = None, error: Exception | None = None) -> None:
        if error is not None and is_death(error):
            self._seat.is_gone = True
        self._router.release(self._seat)
        if error is None:
            self._let_go()
            self.outcome.set_result(value)
        else:
            self.fail(self.translate(error))

    def translate(self, error: Exception) -> Exception:
        is_ours = self.is_cancelled and isinstance(error, TaskCancelledError)
        return RequestCancelledError(self.request_id) if is_ours else error

    def _interrupt(self) -> None:
        """Cancel the call in the replica.

        The cancellation is not recursive, because the runtime would take every call that the
        replica's thread has dispatched for a child of this one.
        """
        if (sent := self._sent) is not None:
            with suppress(ValueError):  # The runtime has ended.
                ray.cancel(sent, recursive=False)

    def _let_go(self) -> None:
        self._sent, self._arguments = None, ((), {})
        if self._parent:
            self._parent.children.discard(self)


def _timeout(seconds: float | None) -> TimeoutError:
    return TimeoutError(f"Timed out after {seconds} s waiting for the response. It may still come.")
