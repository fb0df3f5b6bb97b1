"""Slows a thread that submits calls faster than they finish, and refuses it if none does.

Counting each call would tax the hot path. So one in every `STRIDE` is weighed, and stands for all
of them until it finishes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from localray.client.calls.task import Task
from localray.client.calls.tasks import Tasks
from localray.client.control import ControlClient
from localray.client.waiting.waits import Waiting
from localray.core import system
from localray.core.clock import now
from localray.core.text import byte_size
from localray.exceptions import PendingCallsLimitExceeded
from localray.protocol.values import inline_size

STRIDE = 251  # A prime, so that a loop over several kinds of call has each kind weighed.

_LEAST_BUDGET = 3 * 2**29
_MEMORY_SHARE = 0.25
_CALL, _REF = 2**10, 2**8  # About what these take up, in bytes.
_HEAVIEST = 2**18  # One odd call must not pass for hundreds like it.
_PATIENCE = 10.0
_NAP = 0.05


class Backlog:
    def __init__(self, control: ControlClient, tasks: Tasks, waiting: Waiting) -> None:
        self._control = control
        self._reactor = control.reactor
        self._tasks = tasks
        self._waiting = waiting
        self._samples: list[tuple[bytes, int]] = []  # A call, and the bytes that it stands for.
        self._weight = 0  # Of the samples, some of which may have finished.
        self._stuck = (0, 0.0)  # How many calls were unfinished, and since when.

    # From calling threads

    def make_room(self, task: Task) -> None:
        """Return when the call may be submitted."""
        if len(self._tasks.unfinished) + len(self._reactor.calls) < STRIDE:
            return
        while self._is_full() and not self._control.on_reactor():
            count, seconds = self._control.block(self._recount)
            if not self._is_full():
                break
            if seconds > _PATIENCE:
                raise PendingCallsLimitExceeded(
                    f"Cannot submit {task.template.name}: this process has {count:,} unfinished "
                    f"calls, which fill the {byte_size(self._budget)} allowed for them, and "
                    f"none has finished in {_PATIENCE:g} seconds. Use wait() to keep fewer under "
                    "way, or put() an argument that many of them share."
                )
            self._waiting.pause(_NAP)
        # A race with another thread may lose a sample, which an estimate can afford.
        self._samples.append((task.call.id, weight := STRIDE * _weigh(task)))
        self._weight += weight

    def _is_full(self) -> bool:
        return self._weight > _LEAST_BUDGET and self._weight > self._budget

    @cached_property
    def _budget(self) -> int:
        return max(_LEAST_BUDGET, int(system.usable_memory() * _MEMORY_SHARE))

    # From the reactor's thread

    def _recount(self, finish: Callable[[tuple[int, float]], object]) -> None:
        unfinished = self._tasks.unfinished
        self._samples = [sample for sample in self._samples if sample[0] in unfinished]
        self._weight = sum(weight for _, weight in self._samples)
        if len(unfinished) != self._stuck[0] or not self._is_full():
            self._stuck = len(unfinished), now()
        finish((len(unfinished), now() - self._stuck[1]))


def _weigh(task: Task) -> int:
    # An input counts in full: it may live for this call alone, and an actor's is copied to be sent.
    inputs = sum(_REF + inline_size(entry.value) for entry in task.inputs)
    results = _REF * (len(task.results) - 1)
    return min(_CALL + inline_size(task.call.args) + inputs + results, _HEAVIEST)
