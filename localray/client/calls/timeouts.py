"""The `timeout` of a task: when it is due, and the caller's part in enforcing it.

The worker interrupts a task that is overdue. That fails if the task holds the GIL or ignores the
interrupt. So the worker also tells the caller how much time is left whenever its clock starts or
stops, and the caller has it killed if no reply follows. The two share only durations.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from localray.client import errors
from localray.client.calls.task import OVERDUE, Destination, Task
from localray.core.clock import now
from localray.protocol.values import Failure
from localray.transport.reactor import Reactor

_TICK = 0.02
_GRACE = 1.0  # Seconds for an interrupted task to clean up and reply.


class Alarms:
    """Callbacks on the reactor that any thread may set. Unlike a timer, one can be cleared."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._due: dict[bytes, tuple[float, Callable[[], object]]] = {}
        self._is_ticking = False

    def __contains__(self, key: bytes) -> bool:
        return key in self._due

    def set(self, key: bytes, seconds: float, callback: Callable[[], object]) -> None:
        self._due[key] = (now() + seconds, callback)
        if not self._is_ticking:
            self._reactor.call_soon(self._keep_ticking)

    def clear(self, key: bytes) -> bool:
        """False if it has gone off."""
        return self._due.pop(key, None) is not None

    def _keep_ticking(self) -> None:
        if self._due and not self._is_ticking:
            self._is_ticking = True
            self._reactor.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        moment = now()
        for key, alarm in self._due.copy().items():
            if alarm[0] <= moment and self._due.get(key) is alarm and self.clear(key):
                alarm[1]()
        # Clear the flag before looking for alarms. `set` adds its alarm before it reads the flag,
        # so one of the two always starts the next tick.
        self._is_ticking = False
        self._keep_ticking()


class Watchdog:
    """On the caller's reactor."""

    def __init__(self, reactor: Reactor) -> None:
        self._alarms = Alarms(reactor)

    def watch(self, task: Task, seconds: float) -> None:
        end = partial(self._end, task, task.sent_to, task.attempt)
        self._alarms.set(task.call.id, seconds + _GRACE, end)

    def forget(self, task: Task) -> None:
        self._alarms.clear(task.call.id)

    def _end(self, task: Task, lease: Destination, attempt: int) -> None:
        if task.sent_to is lease:
            lease.channel()[
                0
            ].drain()  # Its reply may be waiting, if this process was the slow one.
        is_same_run = task.sent_to is lease and task.attempt == attempt
        if is_same_run and task.call.id not in self._alarms:
            task.stop_reason = task.stop_reason or OVERDUE
            task.route.cancel(task, force=True, recursive=True)


def killed(task: Task) -> Failure:
    assert task.template.options
    explanation = "It did not stop when it was interrupted, so its worker was killed."
    return errors.timed_out(task.template.name, task.template.options.timeout, explanation)
