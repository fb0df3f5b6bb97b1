"""Runs one call of user code, and cancels it."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from localray.client import errors
from localray.client.client import Client
from localray.client.packing import InputLost
from localray.core.clock import now
from localray.core.ids import TaskID
from localray.exceptions import RayError, TaskCancelledError
from localray.rpc.messages import Call, Done, Interrupt
from localray.rpc.values import Payload
from localray.worker.replies import Replies

_CANCELS_KEPT = 10_000
# A signal that comes just before a blocking system call does not interrupt it.
_SIGNALS, _SIGNAL_INTERVAL = 20, 0.05


class Target(Protocol):
    def load(self, call: Call) -> Callable[..., Any]: ...


class Executor:
    def __init__(self, client: Client) -> None:
        self.replies = Replies(client)
        # The concurrent calls that have started, each with a way to cancel it.
        self.running = client.context.concurrent_calls
        self._client = client
        self._context = client.context
        self._packer = client.packer
        self._interruptible: Call | None = None
        client.on_interrupt = self._on_interrupt
        signal.signal(signal.SIGINT, self._on_signal)
        client.on_abandon.append(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))

    def run(self, caller: bytes, call: Call, target: Target) -> Done:
        """The call must already show in `main_call` or `running`, where a cancel looks for it."""
        cancelled, is_task = self._context.cancelled, self._context.actor is None
        started = now()
        try:
            function = target.load(call)
            args, kwargs = self.unpack_arguments(call.args, call.inputs)
            if call.id in cancelled:
                return self.cancelled(call)
            try:
                if is_task:
                    self._interruptible = call
                result = function(*args, **kwargs)
            finally:
                self._interruptible = None
        except SystemExit:
            raise
        except InputLost:
            return Done(call.id, [], seconds=0, blocked=True)
        except BaseException as error:
            return self.failed(caller, call, error, now() - started)
        if cancelled and not is_task and call.id in cancelled:
            return self.cancelled(call)
        return self.replies.returned(caller, call, result, now() - started)

    def unpack_arguments(
        self, args: Payload, inputs: Sequence[Payload]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        try:
            # A task must not wait for a rebuild here: it holds resources that this may need.
            return self._packer.unpack_arguments(args, inputs, self._context.actor is not None)
        except (RayError, InputLost):
            raise
        except Exception as error:
            raise errors.unreadable(error) from None

    def failed(self, caller: bytes, call: Call, error: BaseException, seconds: float) -> Done:
        if isinstance(error, KeyboardInterrupt):
            error = TaskCancelledError(TaskID(call.id)).with_traceback(error.__traceback__)
        done = self.replies.raised(caller, call, error, seconds)
        done.retry &= call.id not in self._context.cancelled
        return done

    def cancelled(self, call: Call) -> Done:
        return Done(call.id, [errors.cancelled(call.id)], seconds=0, blocked=True)

    def _on_interrupt(self, request: Interrupt) -> bool:
        """On the reactor's thread. It marks first and looks second; a call does the reverse."""
        context = self._context
        is_new = request.call not in context.cancelled
        context.cancelled[request.call] = None
        if len(context.cancelled) > _CANCELS_KEPT:
            del context.cancelled[next(iter(context.cancelled))]
        if request.recursive:
            self._client.tasks.cancel_children(request.call)
        if (call := context.main_call) and call.id == request.call:
            if is_new and context.actor is None:
                self._signal(call, _SIGNALS)
            return True
        if stop := self.running.get(request.call):
            stop()
        return request.call in self.running

    def _signal(self, call: Call, tries: int) -> None:
        if tries and self._context.main_call is call:
            if self._interruptible is call:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                tries -= 1
            self._client.reactor.call_later(_SIGNAL_INTERVAL, self._signal, call, tries)

    def _on_signal(self, number: int, frame: object) -> None:
        """Raises once, and only inside the user code of a task that was cancelled."""
        call = self._interruptible
        if call and call.id in self._context.cancelled:
            self._interruptible = None
            raise KeyboardInterrupt
