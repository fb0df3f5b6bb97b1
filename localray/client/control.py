"""A process's connection to control, and what it has learned there of the cluster's health."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from queue import Empty
from typing import Any, TypeVar

from localray.client import errors
from localray.client.context import Context
from localray.core.clock import now
from localray.core.wake_queue import WakeQueue
from localray.exceptions import GetTimeoutError
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.values import Blob, Failure
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

R = TypeVar("R")
M = TypeVar("M", bound=m.Message)

_NO_ANSWER = object()

SHUT_DOWN = Failure("RaySystemError", "shutdown() was called while this was unfinished.")
_CONTROL_LOST = Failure(
    "RaySystemError",
    "The cluster has ended: its control process is gone. Call shutdown(), then init() again.",
)


class ControlClient:
    """The other parts of a client register here for the messages and events that concern them."""

    def __init__(self, reactor: Reactor, connection: Connection, context: Context) -> None:
        self.reactor = reactor
        self.connection = connection
        self.send, self.reply = connection.send, connection.reply
        self.failure: Failure | None = None  # Once it is set, everything fails with it.
        self.living = {context.node.id}  # The nodes.
        self.draining: dict[bytes, float] = {}  # Their deadlines, in seconds since the epoch.
        self.is_distributed = False  # There is another node, or there has been.
        self.on_failure: list[Callable[[Failure], object]] = []
        self.on_membership: list[Callable[[], object]] = []
        self.on_lost: Callable[[], object] = ignore  # A worker sets this, to end its process.
        self._context = context
        self._handlers: dict[type, Callable[[Any], object]] = {}

        connection.on_message, connection.on_close = self._on_message, self._on_closed
        self.handle(m.Membership, lambda news: self.set_living(news.nodes))
        self.handle(m.Draining, self._on_draining)
        self.handle(m.Dismissed, self._on_dismissed)
        self.handle(m.Terminate, self._on_terminate)
        self.handle(m.NodeNews, lambda news: self.set_living(news.applied_to(self.living)))

    def handle(self, kind: type[M], handler: Callable[[M], object]) -> None:
        """Have the reactor call `handler` with each message of this kind."""
        self._handlers[kind] = handler

    # From calling threads

    def ask(self, request: m.Request[R]) -> R:
        """Ask control, and wait for the answer."""
        answers: WakeQueue[Any] = WakeQueue()
        self.connection.request_soon(request, answers.put, lambda: answers.put(self.failure))
        answer: R = self.wait_for(answers, None)
        return answer

    def ask_briefly(self, request: m.Request[Any], timeout: float) -> bool:
        """Wait for the answer, but no longer than the timeout. Returns whether it came."""
        return self.ask_within(request, timeout, default=_NO_ANSWER) is not _NO_ANSWER

    def ask_within(self, request: m.Request[R], timeout: float, default: R) -> R:
        """The answer, or `default` after the timeout or the loss of control."""

        def start(finish: Callable[[R], object]) -> None:
            self.connection.request(request, finish, lambda: finish(default))
            self.reactor.call_later(timeout, finish, default)

        answer: R = self.block(start)
        return answer

    def block(
        self, start: Callable[[Callable[[Any], object]], object], deadline: float | None = None
    ) -> Any:
        """Run `start` on the reactor, and wait for what it passes to its argument."""
        outcomes: WakeQueue[Any] = WakeQueue()
        self.reactor.call_soon(start, outcomes.put)
        return self.wait_for(outcomes, deadline)

    def wait_for(self, outcomes: WakeQueue[Any], deadline: float | None) -> Any:
        """Wait for what the reactor puts in the queue. If that is a failure, raise it."""
        self.check_can_block()
        try:
            outcome = outcomes.get(None if deadline is None else deadline - now())
        except Empty:
            raise GetTimeoutError("Get timed out: an object is still being fetched.") from None
        if isinstance(outcome, Failure):
            raise errors.build(outcome)
        return outcome

    def check_can_block(self) -> None:
        if self.reactor.stopped:
            raise errors.build(self.failure or SHUT_DOWN)
        if self.on_reactor():
            raise RuntimeError(
                "A __del__ method or a signal handler cannot wait for localray here: it has "
                "interrupted localray's own work. Wait in an explicit close() method instead."
            )

    def on_reactor(self) -> bool:
        """Whether the reactor would stand still while this thread waited."""
        thread = threading.get_ident()
        return thread == self.reactor.thread_id or thread in self.reactor.lock_holders

    # From the reactor's thread

    def request(self, request: m.Request[R], on_answer: Callable[[R], object]) -> None:
        """If control is lost there is no answer, but then everything fails anyway."""
        self.connection.request(request, on_answer, ignore)

    def recover(
        self,
        lost: Blob,
        on_answer: Callable[[m.Whereabouts], object],
        on_loss: Callable[[], object] = ignore,
    ) -> None:
        """Ask for a copy or a replacement of a blob.

        A result can be lost by the time that its reply is read. So the request goes through the
        queue, behind the `Origin` from which control learns that the result can be rebuilt.
        """
        request = m.Recover(lost.id, lost.node)
        self.reactor.call_soon(self.connection.request, request, on_answer, on_loss)

    def send_unhurried(self, message: m.Message) -> None:
        """For news of a blob. With several nodes it is urgent, since daemons ask control."""
        if self.is_distributed:
            self.send(message)
        else:
            self.connection.send_unhurried(message)

    def set_living(self, nodes: list[bytes]) -> None:
        self.is_distributed |= self.living != set(nodes)
        self.living = set(nodes)
        for callback in self.on_membership:
            callback()

    def own_node_failure(self) -> Failure | None:
        node = self._context.node
        if node.id in self.living:
            return None
        return Failure(
            "LocalRayletDiedError",
            "The worker failed to receive a response from the local raylet: this process's own "
            f"node, {node.address}, has died. Call shutdown(), then init() again.",
        )

    def fail(self, failure: Failure) -> None:
        """Fail all that is unfinished, and all that follows. Only the first failure counts."""
        if self.failure is None:
            self.failure = failure
            for callback in self.on_failure:
                callback(failure)
            self.on_lost()

    def _on_message(self, message: m.Message) -> None:
        if handler := self._handlers.get(type(message)):
            handler(message)

    def _on_draining(self, news: m.Draining) -> None:
        self.draining = {node: time.time() + seconds for node, seconds in news.nodes.items()}

    def _on_dismissed(self, news: m.Dismissed) -> None:
        self.fail(Failure("RaySystemError", f"{news.text} Call shutdown(), then init() again."))

    def _on_terminate(self, _: m.Terminate) -> None:
        os.kill(os.getpid(), signal.SIGTERM)
        # This matters only to a program that handles the signal.
        self.fail(Failure("RaySystemError", "This job was stopped, as by `localray job stop`."))

    def _on_closed(self) -> None:
        if self.connection.was_cut():
            cause = (
                f"The head at {self._context.address} cannot be reached: {self.connection.error}"
            )
            self.fail(Failure("RaySystemError", f"{cause}. Call shutdown(), then init() again."))
        self.fail(_CONTROL_LOST)
