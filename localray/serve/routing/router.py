"""Runs a `Balancer` for any number of threads, and keeps it in step with the controller."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any, Protocol

from localray.exceptions import ActorDiedError, RayError
from localray.serve.board import Board
from localray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from localray.serve.gauge import Gauge
from localray.serve.logs import logger
from localray.serve.routing.balancer import MODEL_PATIENCE, Balancer, Seat, Ticket
from localray.serve.specs import DeploymentID, Refusal, Routing, Summary, new_id

_SWEEP = 0.01  # Seconds that a call's own thread has to ask for its reply.
_RECHECK = 0.05  # Seconds between questions about a deployment that is unavailable.
_REST_AFTER = 60  # Seconds without a request.


class Sent(Protocol):
    """A call whose reply somebody must take, so that its seat is released."""

    is_awaited: bool

    async def follow(self) -> None: ...


class Router:
    """Routes one process's requests to one deployment.

    It is awake while it has requests, and for a minute after. Only then does it have a thread,
    unless it is given a loop to run on.

    The thread that wants a reply takes it straight from the runtime, which is much quicker than
    being woken by ours. So a call is left *unattended* at first, and whoever claims it follows it
    to its end. The router claims those that nobody else has, soon or when requests are waiting.
    """

    def __init__(
        self,
        controller: Any,
        deployment: DeploymentID,
        reader: str = "",
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.deployment = deployment
        self.is_over = False  # Its controller has ended for good.
        self._controller = controller
        self._reader = reader  # The replica that this process is, if it is one.
        self._id = new_id()
        self._given_loop = loop
        self._loop: asyncio.AbstractEventLoop | None = None  # It is None while the router rests.
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = threading.Lock()  # Guards `_loop`, the balancer, its seats and the counts.
        self._balancer = Balancer()
        self._routing = Routing()
        self._unfinished = 0
        self._queued, self._running = Gauge(), Gauge()
        self._used_at = 0.0
        self._unattended: dict[Sent, bool] = {}
        self._is_sweep_due = self._is_retry_due = False
        self._report_due = asyncio.Event()

    # From any thread

    @property
    def replica_count(self) -> int:
        return len(self._balancer.seats)

    def submit(self, ticket: Ticket) -> None:
        ticket.submitted_at = self._used_at = monotonic()
        with self._lock:
            self._unfinished += 1
            self._balancer.queue.append(ticket)
            self._wake()
        self._dispatch()

    def release(self, seat: Seat) -> None:
        with self._lock:
            seat.running -= 1
            self._unfinished -= 1
        if self._balancer.queue or self._routing.report_period:
            self._dispatch()

    def retry(self, ticket: Ticket, seat: Seat, refusal: Refusal) -> None:
        """The request has not started, so it gives up its seat and goes first in the queue."""
        with self._lock:
            seat.running -= 1
            if refusal is Refusal.GONE:
                seat.is_gone = True
            elif not seat.is_full:
                seat.is_full = True
                self.call_soon(self._spawn, self._wait_for_room, seat)
            self._balancer.queue.appendleft(ticket)
        self._dispatch()

    def withdraw(self, ticket: Ticket) -> bool:
        """Take a request out of the queue, and return whether it was still there."""
        with self._lock:
            try:
                self._balancer.queue.remove(ticket)
            except ValueError:
                return False
            self._unfinished -= 1
        self._dispatch()
        return True

    def leave(self, call: Sent) -> None:
        self._unattended[call] = True
        # A thread that sets `is_awaited` or adds to the queue looks at `_unattended` afterwards. So
        # either that thread sees this call, or this check sees its change.
        if call.is_awaited or self._balancer.queue:
            self.call_soon(self._attend)
        elif not self._is_sweep_due:
            self._is_sweep_due = True
            self.call_soon(self._sweep_later)

    def claim(self, call: Sent) -> bool:
        return self._unattended.pop(call, False)

    def _dispatch(self) -> None:
        balancer = self._balancer
        with self._lock:
            assigned = balancer.assign(monotonic())
            dropped = balancer.overflow() if balancer.queue else ()
            if self._routing.report_period:
                self._queued.set(len(balancer.queue))
                self._running.set(self._unfinished - len(dropped) - len(balancer.queue))
            self._unfinished -= len(dropped)
        for ticket, seat, is_invited in assigned:
            ticket.start(seat, is_invited)
        for ticket in dropped:
            limit, answer = balancer.max_queued, self._routing.backpressure
            ticket.fail(BackPressureError(limit, limit, answer.status_code, answer.retry_after_s))
        if balancer.queue and (self._unattended or not self._is_retry_due):
            self.call_soon(self._on_waiting)

    def _wake(self) -> None:
        if self._loop:
            return
        if self._given_loop:
            self._loop = self._given_loop
            self.call_soon(self._spawn, self._follow_controller)
            return
        loop = asyncio.new_event_loop()
        name = f"localray-serve-{self.deployment.name}"
        threading.Thread(target=self._run, args=[loop], name=name, daemon=True).start()
        self._loop = loop

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Run a function on the router's loop.

        It gets an empty context, because the router's tasks would otherwise keep their caller's
        request alive.
        """
        if loop := self._loop:
            # The router has just gone to rest and closed its loop, so nothing is left to do.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(function, *args, context=Context())

    # On the router's loop

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            loop.run_until_complete(self._follow_controller())
            if rest := asyncio.all_tasks(loop):
                for task in rest:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(rest))
        finally:
            loop.close()

    def _spawn(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        self._tasks.add(task := asyncio.create_task(function(*args)))
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error(f"The router of {self.deployment} has met a bug.", exc_info=error)

    def _sweep_later(self) -> None:
        asyncio.get_running_loop().call_later(_SWEEP, self._sweep)

    def _sweep(self) -> None:
        self._is_sweep_due = False
        self._attend()

    def _attend(self) -> None:
        for call in list(self._unattended):
            if self.claim(call):
                self._spawn(call.follow)

    def _on_waiting(self) -> None:
        self._attend()
        if self._routing.report_period and not self._balancer.seats:
            self._report_due.set()  # The deployment has scaled to zero, and must hear of this now.
        if not self._is_retry_due:
            self._is_retry_due = True
            asyncio.get_running_loop().call_later(MODEL_PATIENCE / 10, self._on_time_passed)

    def _on_time_passed(self) -> None:
        """A request may have waited long enough for the replica that has its model."""
        self._is_retry_due = False
        self._dispatch()

    async def _wait_for_room(self, seat: Seat) -> None:
        try:
            seat.is_invited = await seat.address.actor.wait_for_room.remote()
        except RayError:
            seat.is_gone = True
        finally:
            seat.is_full = False
        self._dispatch()

    async def _follow_controller(self) -> None:
        self._report_due = asyncio.Event()  # An event belongs to one loop.
        reports = asyncio.create_task(self._report_load())
        known = None
        try:
            while True:
                asked_at = monotonic()
                routing = await self._ask_for_routing(known)
                if routing.report_period != self._routing.report_period:
                    self._report_due.set()
                with self._lock:
                    self._routing, self._balancer.max_queued = routing, routing.max_queued
                    self._balancer.update(routing.replicas, Board.find)
                self._dispatch()
                # Only requests from before the question fail. A later one may be meant for a
                # deployment that was made after this answer.
                if routing.unavailable and known is None:
                    self._fail_waiting(asked_at, routing.unavailable)
                if self._rest():
                    return
                if routing.unavailable and known is None:
                    await asyncio.sleep(_RECHECK)
                known = None if routing.unavailable else routing.summary
        finally:
            reports.cancel()

    async def _ask_for_routing(self, known: Summary | None) -> Routing:
        try:
            ref = self._controller.routing.remote(self.deployment, self._reader, known)
            return await ref.as_future()  # type: ignore[no-any-return]
        except Exception as error:
            self.is_over = True
            cause = "Serve has been shut down" if isinstance(error, ActorDiedError) else error
            return Routing(unavailable=str(cause).rstrip("."))

    def _fail_waiting(self, before: float, reason: str) -> None:
        with self._lock:
            queue = self._balancer.queue
            doomed = [ticket for ticket in queue if ticket.submitted_at <= before]
            spared = [ticket for ticket in queue if ticket.submitted_at > before]
            queue.clear()
            queue.extend(spared)
            self._unfinished -= len(doomed)
        for ticket in doomed:
            ticket.fail(DeploymentUnavailableError(self.deployment, reason))

    def _rest(self) -> bool:
        with self._lock:
            is_idle = self._routing.unavailable or monotonic() > self._used_at + _REST_AFTER
            if self._unfinished or not is_idle:
                return False
            self._loop, self._balancer, self._routing = None, Balancer(), Routing()
            self._is_sweep_due = self._is_retry_due = False
            return True

    async def _report_load(self) -> None:
        was_busy = False
        while True:
            self._report_due.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._report_due.wait(), self._routing.report_period or None)
            with self._lock:
                queued, running = self._queued.mean(), self._running.mean()
                if not self._balancer.seats:
                    queued = max(queued, self._queued.level)
            if queued or running or was_busy:
                with suppress(Exception):  # `_follow_controller` deals with the controller's end.
                    call = self._controller.report_load
                    await call.remote(self.deployment, self._id, queued, running).as_future()
            was_busy = bool(queued or running)
