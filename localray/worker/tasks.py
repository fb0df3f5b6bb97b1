"""Serves leases. The worker alone decides when one is over, so no caller can hoard it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from localray.client.client import Client
from localray.core.clock import now
from localray.protocol import messages as m
from localray.protocol.receipts import ReceiptFile
from localray.worker.execution import Executor
from localray.worker.mailbox import Channel, Mailbox
from localray.worker.output import IDLE, Label

_IDLE = 0.02  # Seconds that a lease outlasts its last task.
_AWAITING = 0.5  # The same, when the caller has said that more is coming.
_LAGS = 3  # A caller that runs late gets this many times its lag on top of those two waits.
_LONGEST_IDLE, _LONGEST_AWAITING = 1, 60
_SLICE = 0.05  # How long a busy lease runs before it gives way to a recall.
_LINGER_CHECK = 0.05


class _Function:
    def __init__(self, definition: m.Define, client: Client) -> None:
        self.names = (definition.module, definition.name)
        self.calls = 0
        self._payload = definition.function
        self._reader = client.reader
        self._loaded: Callable[..., Any] | None = None

    def load(self, call: m.Call) -> Callable[..., Any]:
        if self._loaded is None:
            self._loaded = self._reader.unpack(self._payload)
        return self._loaded


def _wait_for_caller(lag: float, expects_more: bool) -> float:
    if expects_more:
        return min(_AWAITING + _LAGS * lag, _LONGEST_AWAITING)
    return min(_IDLE + _LAGS * lag, _LONGEST_IDLE)


class _Lease:
    def __init__(self, id: int, lag: float) -> None:
        self.id = id
        self.channel: Channel | None = None
        self.started = now()
        self.expects_more = True
        self.idle_until = self.started + _wait_for_caller(lag, expects_more=True)
        self.recalled = False


class TaskServer:
    def __init__(self, client: Client, mailbox: Mailbox, executor: Executor, label: Label) -> None:
        self._client = client
        self._context = client.context
        self._mailbox = mailbox
        self._executor = executor
        self._label = label
        self._functions: WeakValueDictionary[int, _Function] = WeakValueDictionary()
        self._lease: _Lease | None = None
        self._last_lease = 0
        self._reclaimed = 0  # A lease whose caller wants its unstarted tasks back.
        self._retiring = False
        client.control.handle(m.Reclaim, self._on_reclaim)

    def serve(self, orders: list[m.Message]) -> None:
        for order in orders:
            self._on_order(order)
        while not self._retiring:
            self._step(max(0, self._lease.idle_until - now()) if self._lease else None)
        # Others may be waiting for tasks that were submitted here. And a stalled caller that
        # missed its reply would run the task again.
        while self._has_own_tasks() or self._mailbox.has_backlog():
            self._step(_LINGER_CHECK)

    def _on_reclaim(self, request: m.Reclaim) -> None:
        """On the reactor's thread."""
        # Record the request before reading `main_call`. A starting task sets `main_call` before it
        # checks for one, so one of the two always sees the other.
        self._reclaimed = max(request.lease, self._reclaimed)
        call = self._context.main_call
        self._client.control.reply(request, call.id if call else b"")

    def _has_own_tasks(self) -> bool:
        return bool(
            self._client.control.block(lambda answer: answer(len(self._client.tasks.unfinished)))
        )

    def _step(self, timeout: float | None) -> None:
        for channel, messages in self._mailbox.receive(timeout):
            for message in messages:
                if type(message) is m.Run:
                    self._on_run(channel, message)
                elif type(message) is m.Define:
                    function = _Function(message, self._client)
                    channel.functions[message.id] = self._functions.setdefault(message.id, function)
                elif type(message) is m.ForgetFunctions:
                    channel.functions.clear()
                else:
                    self._on_order(message)
        if self._mailbox.is_full and self._lease:
            self._retiring = True  # Earlier tasks have left files open, and none will close them.
            self._end_lease()
        elif (lease := self._lease) and self._is_over(lease):
            self._end_lease()
        self._client.release_dropped()

    def _is_over(self, lease: _Lease) -> bool:
        moment = now()
        if moment >= lease.idle_until:
            return True
        if lease.channel is None:
            return False  # Every lease gets to run one task, or nothing might ever run.
        gives_way = lease.recalled and (not lease.expects_more or moment > lease.started + _SLICE)
        return gives_way or lease.channel.closed

    def _on_order(self, order: m.Message) -> None:
        match order:
            case m.Leased(id, needs, depth, lag):
                self._lease, self._last_lease = _Lease(id, lag), id
                self._context.enter_lease(id, needs, depth)
                self._label.set_title(self._label.name or IDLE)  # A task of another name sets it.
            case m.Recall(id) if self._lease and self._lease.id == id:
                self._lease.recalled = True
                if self._is_over(self._lease):
                    self._end_lease()
            case m.Retire():
                self._retiring = True

    def _on_run(self, channel: Channel, run: m.Run) -> None:
        while run.lease > self._last_lease:  # The caller has overtaken control's order.
            for order in self._mailbox.read_orders():
                self._on_order(order)
        lease, context = self._lease, self._context
        if lease is None or lease.id != run.lease:
            channel.reply((m.LeaseEnded(run.lease),))
            return
        lease.channel, lease.expects_more = channel, run.more

        for call in run.calls:
            context.main_call = call
            if self._reclaimed == run.lease or (run.expires and now() > run.expires):
                context.main_call = None
                self._end_lease()  # The caller may have taken these back by now.
                return
            function: _Function = channel.functions[call.target]
            options = call.options
            name = (options and options.name) or function.names[1]
            if name != self._label.name:
                self._label.set(name)
            context.function = function.names
            started = time.time()
            done = self._executor.run(channel, call, function)
            done.started, context.main_call = started, None

            function.calls += 1
            if options and 0 < options.max_calls <= function.calls:
                self._retiring = True
                done.exit_reason = f"worker reached max_calls={options.max_calls} for this method."
            if self._executor.has_broken_import:
                self._retiring = True
            if context.has_blocked or self._retiring or run.last:
                # Its CPUs may have been lent. Control decides afresh who runs next.
                done.blocked = context.has_blocked
                self._end_lease(done)
                return
            if not channel.reply((done,)):
                self._end_lease()
                return
        lease.idle_until = now() + _wait_for_caller(run.lag, run.more)

    def _end_lease(self, *last: m.Done) -> None:
        lease, self._lease = self._lease, None
        assert lease
        self._context.lease = 0
        self._label.set_title(IDLE)
        if self._retiring:
            self._mailbox.report_imports()  # The worker that replaces us can then start warm.
        lingers = self._retiring and self._has_own_tasks()
        ended = m.LeaseEnded(lease.id, self._retiring, lingers, lapsed=not lease.channel)
        if lease.channel:  # The caller hears first: control may then have this worker killed.
            lease.channel.reply((*last, ended))
        self._mailbox.orders.send((ended,))


class NotingTaskServer(TaskServer):
    """Notes each task in a receipt before it runs. It is a subclass, so that Linux pays nothing."""

    def __init__(self, receipts: ReceiptFile, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._receipts = receipts

    def _on_run(self, channel: Channel, run: m.Run) -> None:
        if run.calls and run.lease >= self._last_lease:  # An earlier lease runs nothing.
            self._receipts.note(run.lease, run.calls[-1].id)
        super()._on_run(channel, run)
