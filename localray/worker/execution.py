"""Runs one call of user code, and ends it when it is cancelled or overdue."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from queue import Empty
from types import FrameType
from typing import Any, Protocol

from localray.client import errors
from localray.client.calls.timeouts import Alarms
from localray.client.client import Client
from localray.client.objects.store import Blocks
from localray.client.waiting.lending import CpuLender
from localray.client.waiting.reading import InputLost
from localray.core import atomic
from localray.core.clock import now
from localray.core.ids import TaskID
from localray.core.wake_queue import WakeQueue
from localray.exceptions import RayError, TaskCancelledError
from localray.protocol.messages import Call, Done, ForgetCancels, Interrupt
from localray.protocol.peer import ignore
from localray.protocol.specs import CallOptions
from localray.protocol.values import Payload
from localray.worker.mailbox import Channel
from localray.worker.outlets import Outlet, open_outlet
from localray.worker.process import Process
from localray.worker.replies import Replies, format_error
from localray.worker.stopwatch import Stopwatch

_MOST_CANCELS = 1_000_000  # That an actor keeps for calls which it has yet to answer.
_TASK_CANCELS_KEPT = 10_000  # Far more than are ever sent ahead to one worker.
# A signal that comes just before a blocking system call does not interrupt it.
_SIGNALS, _SIGNAL_INTERVAL = 20, 0.05
_LEND_AFTER = 0.01  # Seconds. A shorter pause is only the question whether there is room.
_EXHAUSTED = object()


class Target(Protocol):
    def load(self, call: Call) -> Callable[..., Any]: ...


class Executor:
    def __init__(self, client: Client, process: Process) -> None:
        self.replies = Replies(client)
        # The concurrent calls that have started, each with a way to cancel it.
        self.running = client.context.concurrent_calls
        self._client = client
        self._process = process
        self._context = client.context
        self._reader = client.reader
        self._interruptible: Call | None = None
        self._overdue: Call | None = None
        self.has_broken_import = False  # A library that was stopped halfway may never load again.
        self._alarms = Alarms(client.reactor)
        self._paused: dict[bytes, Callable[[], object]] = {}  # Generators, and how to wake each.
        control = client.control
        control.handle(Interrupt, self._answer_interrupt)
        control.handle(ForgetCancels, self._forget_cancels)
        process.on_interrupt(self._on_signal)
        process.on_end(self._wake_generators)

    def run(self, channel: Channel, call: Call, target: Target) -> Done:
        """The call must already show in `main_call` or `running`, where a cancel looks for it."""
        cancelled, is_task = self._context.cancelled, self._context.actor is None
        caller, options, started = channel.caller, call.options, now()
        try:
            function = target.load(call)
            writable = options is not None and options.writable_args
            args, kwargs = self.unpack_arguments(call.args, call.inputs, writable)
            if call.id in cancelled:
                return self.cancelled(call)
            if options is not None and (options.yields or options.timeout):
                return self._supervise(channel, call, options, partial(function, *args, **kwargs))
            try:
                if is_task:
                    self._interruptible = call
                result = function(*args, **kwargs)
            finally:
                self._interruptible = None
        except SystemExit:
            raise
        except InputLost:
            return self.not_run(call)
        except BaseException as error:
            return self.failed(caller, call, error, now() - started)
        if cancelled and not is_task and call.id in cancelled:
            return self.cancelled(call, now() - started)
        del args, kwargs  # Control need not confirm the holds of refs that are dropped by now.
        return self.replies.returned(caller, call, result, now() - started)

    def unpack_arguments(
        self,
        args: Payload,
        inputs: Sequence[Payload],
        writable: bool,
        blocks: Blocks | None = None,
        *,
        recover: bool = False,
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call must not wait for a rebuild here: that may need its resources, or its actor."""
        try:
            return self._reader.unpack_arguments(args, inputs, blocks, recover, writable)
        except (RayError, InputLost):
            raise
        except Exception as error:
            raise errors.unreadable(error) from None

    def failed(
        self,
        caller: bytes,
        call: Call,
        error: BaseException,
        seconds: float,
        outlet: Outlet | None = None,
        replies: Replies | None = None,
    ) -> Done:
        if is_interrupted := isinstance(error, KeyboardInterrupt):
            error = TaskCancelledError(TaskID(call.id)).with_traceback(error.__traceback__)
        if outlet:
            done = outlet.raised(error, seconds)
        else:
            done = (replies or self.replies).raised(caller, call, error, seconds)
        done.retry &= not is_interrupted and call.id not in self._context.cancelled
        return done

    def cancelled(self, call: Call, seconds: float = 0) -> Done:
        return Done(call.id, [errors.cancelled(call.id)], seconds, blocked=True)

    def stopped(self, call: Call, seconds: float) -> Done:
        """For an async method that was cancelled after it had started."""
        failure = errors.cancelled(call.id, while_running=self._context.name_of(call))
        return Done(call.id, [failure], seconds, blocked=True)

    def not_run(self, call: Call) -> Done:
        return Done(call.id, [], seconds=0, blocked=True)

    # Generators and timeouts

    def _supervise(
        self, channel: Channel, call: Call, options: CallOptions, function: Callable[[], Any]
    ) -> Done:
        outlet, watch = open_outlet(self._client, self.replies, channel, call), None
        if options.timeout:
            on_overdue = partial(self._on_overdue, call)
            watch = Stopwatch(self._alarms, channel, call.id, options.timeout, on_overdue)
            watch.start()
        started = now()
        try:
            try:
                result = self._step(call, function)
                if outlet:
                    self._drain(call, result, outlet, watch)
            finally:
                if watch:
                    watch.stop()
                    self._overdue = None
        except SystemExit:
            raise
        except BaseException as error:
            if watch and watch.is_overdue():
                explanation = f"This is where it stopped:\n{format_error(error)}"
                return self._timed_out(call, options, now() - started, explanation)
            return self.failed(channel.caller, call, error, now() - started, outlet)
        if watch and watch.is_overdue():
            return self._timed_out(call, options, now() - started, "")
        if outlet:
            return outlet.returned(now() - started)
        return self.replies.returned(channel.caller, call, result, now() - started)

    def _step(self, call: Call, function: Callable[..., Any], *args: Any) -> Any:
        """Run user code, which in a task may be interrupted."""
        try:
            if self._context.actor is None:
                self._interruptible = call
            return function(*args)
        finally:
            self._interruptible = None

    def _drain(
        self, call: Call, generator: Generator[Any], outlet: Outlet, watch: Stopwatch | None
    ) -> None:
        with closing(generator):
            while outlet.room:
                if self._must_stop(call):
                    # Raise at its `yield`, so that it sees what a running generator would see.
                    with suppress(StopIteration):
                        generator.throw(KeyboardInterrupt())
                    raise KeyboardInterrupt
                item = self._step(call, next, generator, _EXHAUSTED)
                if item is _EXHAUSTED:
                    return
                outlet.add(item)
                del item
                if 0 < outlet.room <= outlet.count:
                    self._wait_for_room(call, outlet, watch)

    def _wait_for_room(self, call: Call, outlet: Outlet, watch: Stopwatch | None) -> None:
        """By default it keeps its CPUs, or a thousand that are read in turn would all start."""
        wakeups: WakeQueue[None] = WakeQueue()
        self._paused[call.id] = wake = partial(wakeups.put, None)
        if watch:
            watch.pause()
        if not (self._must_stop(call) or (watch and watch.is_overdue())):
            outlet.ask_for_room(wake, outlet.count)
            if call.options and call.options.lends_when_paused:
                self._wait_lending(wakeups)
            else:
                wakeups.get()
        del self._paused[call.id]
        if watch:
            if watch.is_overdue():
                self._overdue = call
            watch.start()  # The clock runs on, since an overdue call may ignore the interrupt.

    def _wait_lending(self, wakeups: WakeQueue[None]) -> None:
        with suppress(Empty):
            return wakeups.get(_LEND_AFTER)
        lender = CpuLender(self._client.control, self._context)
        lends = lender.lend(wakeups)
        wakeups.get()
        if lends:
            lender.take_back(wakeups)

    def _wake_generators(self) -> None:
        for wake in list(self._paused.values()):
            wake()

    def _timed_out(
        self, call: Call, options: CallOptions, seconds: float, explanation: str
    ) -> Done:
        failure = errors.timed_out(self._context.name_of(call), options.timeout, explanation)
        self.replies.confirm(b"", call, ())
        retry = options.retry_timeouts and call.id not in self._context.cancelled
        return Done(call.id, [failure], seconds, retry)

    # Interrupts

    def _must_stop(self, call: Call) -> bool:
        return call.id in self._context.cancelled or self._overdue is call or self._process.is_over

    def _on_overdue(self, call: Call) -> None:
        """On the reactor's thread."""
        self._client.tasks.cancel_children(call.id)
        if self._context.main_call is call:
            self._overdue = call
            self._signal(call, _SIGNALS)

    def _answer_interrupt(self, request: Interrupt) -> None:
        """On the reactor's thread."""
        answer = partial(self._client.control.reply, request)
        if request.recursive and request.call in self.running:
            # The caller holds back its later calls until it hears, so they cannot release a child.
            # It may have to wait for a reply in any case, so the delay costs it nothing.
            self._on_interrupt(request, partial(answer, True))
        else:
            answer(self._on_interrupt(request, ignore))

    def _on_interrupt(self, request: Interrupt, on_passed_on: Callable[[], object]) -> bool:
        """Returns whether the caller must wait for a reply."""
        # Record the cancel before reading `main_call`. A starting call sets `main_call` before it
        # checks for a cancel, so one of the two always sees the other.
        context = self._context
        is_new = request.call not in context.cancelled
        context.cancelled[request.call] = None
        if context.actor is None and len(context.cancelled) > _TASK_CANCELS_KEPT:
            del context.cancelled[next(iter(context.cancelled))]
        if request.recursive:
            self._client.tasks.cancel_children(request.call, on_passed_on)
        if wake := self._paused.get(request.call):
            wake()
        if (call := context.main_call) and call.id == request.call:
            if is_new and context.actor is None:
                self._signal(call, _SIGNALS)
            return True
        if stop := self.running.get(request.call):
            stop()
        if request.call in self.running:
            return True
        if is_new and len(context.cancelled) > _MOST_CANCELS:
            # Dropping an older cancel would break a promise, so this one is not made.
            context.cancelled.pop(request.call, None)
            return True
        return False

    def _forget_cancels(self, news: ForgetCancels) -> None:
        """An actor forgets a cancel as it replies. This ends those that came after the reply."""
        for call in news.calls:
            self._context.cancelled.pop(call, None)

    def _signal(self, call: Call, tries: int) -> None:
        if tries and self._context.main_call is call:
            if self._interruptible is call:
                if_running = partial(atomic.call_if_still, self, "_interruptible", call)
                if self._process.interrupt(if_running):
                    return
                tries -= 1
            self._client.reactor.call_later(_SIGNAL_INTERVAL, self._signal, call, tries)

    def _on_signal(self) -> None:
        """Raises once, and only inside the user code of a task that must stop."""
        call = self._interruptible
        if call and self._must_stop(call):
            self._interruptible = None
            self.has_broken_import |= _is_importing()
            raise KeyboardInterrupt


def _is_importing() -> bool:
    """Whether the call is importing a library. Ours and the standard one can start over."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Executor.run.__code__:
        if frame.f_code.co_name == "<module>" and (spec := frame.f_globals.get("__spec__")):
            package = spec.name.partition(".")[0]
            if package != "localray" and package not in sys.stdlib_module_names:
                return True
        frame = frame.f_back
    return False
