"""A caller's side of its leases, and of its connections to workers. On the reactor's thread.

Short tasks are sent ahead, so that a worker never waits for its next. Programs must not notice
that, so each carries a deadline. A worker starts a queued task only if it has written the previous
reply and the deadline has not passed. After the deadline, only the first unanswered task can be
running, so the caller may send the others elsewhere. That needs no help from the worker, whose task
may be holding the GIL.

Across hosts there is no shared clock, and silence may mean a reply that is still under way. There
the caller asks the worker's reactor to stop the lease, and which task is running.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Protocol

import msgspec

from localray.client import errors
from localray.client.calls.functions import Function
from localray.client.calls.task import OVERDUE, SENT, Task
from localray.client.calls.tasks import Tasks
from localray.client.control import ControlClient
from localray.core.clock import now
from localray.protocol import messages as m
from localray.protocol.specs import Endpoint
from localray.protocol.values import Failure
from localray.transport.connection import Connection

_DEADLINE = 0.02  # Seconds that a task sent ahead may wait at its worker.
_LONG = 1.0  # The length to assume of a task that has blocked.
_LONGEST_SLACK = 0.06
_MOST_FUNCTIONS, _MOST_FUNCTION_BYTES = 1000, 2**28  # That a worker keeps for one caller.


class Holder(Protocol):
    """What a lease needs of the task queue that it serves."""

    leases: list[Lease]
    queue: deque[Task]

    def wake(self) -> None: ...


class Lease:
    """The use of one worker, until the worker says that it is over."""

    def __init__(
        self,
        control: ControlClient,
        tasks: Tasks,
        id: int,
        task_queue: Holder,
        worker: WorkerConnection,
    ) -> None:
        self.id = id
        self.task_queue = task_queue
        self.worker = worker
        self.node = worker.node
        self.sent: deque[Task] = deque()  # Unanswered. Only the first can be running.
        self.promised_more = True  # The worker holds on to the lease until we say otherwise.
        self.victim: Task | None = None  # For whose sake we had the worker killed.
        self._control = control
        self._reactor = control.reactor
        self._tasks = tasks
        self._expires = 0.0
        self._timer_set = False

    def channel(self) -> tuple[Connection, bytes]:
        return self.worker.connection, self.worker.worker_id

    def record_sent(self, task: Task) -> None:
        self._tasks.record_sent(task)
        self.sent.append(task)
        self.promised_more = False
        self.worker.last_written = task.call.id

    def send(
        self, tasks: list[Task], *, more: bool, expires: float = 0, last: bool = False
    ) -> None:
        worker = self.worker
        for task in tasks:
            task.state, task.sent_to = SENT, self
            if task.template.target not in worker.functions:
                worker.define(function_of(task))
        self.sent += tasks
        self.promised_more = more
        worker.send_run(
            m.Run(self.id, [task.call for task in tasks], self._reactor.lag, more, expires, last)
        )
        if last:
            self.stop_using()

    def send_ahead(self, tasks: list[Task], *, more: bool) -> None:
        connection = self.worker.connection
        wait = _DEADLINE + connection.latency + slack_for(self._reactor.lag)
        # When the lag falls, the deadline must not, or we would take back tasks that may yet start.
        self._expires = max(self._expires, now() + wait)
        self.send(tasks, more=more, expires=0 if connection.is_remote else self._expires)
        if not self._timer_set:
            self._set_timer()

    def kill(self, victim: Task) -> None:
        self.stop_using()
        self.victim = victim
        reason = (
            "ran past its timeout"
            if victim.stop_reason is OVERDUE
            else "was cancelled with force=True"
        )
        self._control.send(m.KillLease(self.id, f"its task {reason}"))

    def stop_using(self) -> None:
        if self in self.task_queue.leases:
            self.task_queue.leases.remove(self)
            self.task_queue.wake()

    def take_back(self, keep: int = 0) -> None:
        self.stop_using()
        while len(self.sent) > keep:
            self._tasks.hand_back(self.sent.pop())

    def _set_timer(self) -> None:
        self._timer_set = True
        self._reactor.call_later(self._expires - now(), self._check_deadline)

    def _check_deadline(self) -> None:
        self._timer_set = False
        if len(self.sent) <= 1:
            return
        if now() <= self._expires:
            self._set_timer()
            return
        self.worker.connection.drain()
        if len(self.sent) > 1 and self.worker.connection.is_remote:
            self.stop_using()
            self._control.request(m.Reclaim(self.worker.worker_id, self.id), self._take_back_behind)
        elif len(self.sent) > 1:
            self.take_back(keep=1)

    def _take_back_behind(self, running: bytes) -> None:
        """If none of ours is running, the worker is about to end the lease by itself."""
        ids = [task.call.id for task in self.sent]
        if running in ids:
            self.take_back(keep=ids.index(running) + 1)


class WorkerConnection:
    """The connection to one worker. It outlasts leases, and so do the functions sent on it."""

    connection: Connection

    def __init__(
        self, control: ControlClient, tasks: Tasks, worker_id: bytes, endpoint: Endpoint
    ) -> None:
        self.worker_id = worker_id
        self.node = endpoint.node
        self._endpoint = endpoint
        self.leases: dict[int, Lease] = {}  # A new one can be granted before the old has ended.
        self.functions: set[int] = set()
        self.last_written = b""  # The task that the last message ended with.
        self._function_bytes = 0
        self._control = control
        self._tasks = tasks

    def add_lease(self, id: int, task_queue: Holder) -> Lease:
        lease = self.leases[id] = Lease(self._control, self._tasks, id, task_queue, self)
        return lease

    def define(self, function: Function) -> None:
        self.functions.add(function.id)
        self._function_bytes += function.size
        self.connection.send(function.definition)

    def send_run(self, run: m.Run) -> None:
        self.connection.send(run)
        self.last_written = run.calls[-1].id if run.calls else b""
        too_many = len(self.functions) > _MOST_FUNCTIONS
        if too_many or (self._function_bytes > _MOST_FUNCTION_BYTES and len(self.functions) > 1):
            self.functions.clear()
            self._function_bytes = 0
            self.connection.send(m.ForgetFunctions())
            self.last_written = b""

    def on_message(self, message: m.Message) -> None:
        if type(message) is m.Done:
            if task := self._tasks.unfinished.get(message.id):
                lease: Lease = task.sent_to
                lease.sent.popleft()
                function_of(task).run_time.observe(_LONG if message.blocked else message.seconds)
                self._tasks.on_done(task, message, self.worker_id)
                if lease.promised_more or lease.task_queue.queue:
                    lease.task_queue.wake()
        elif isinstance(message, m.Progress):
            self._tasks.on_progress(message, self.worker_id)
        elif type(message) is m.LeaseEnded and message.lease in self.leases:
            self.leases.pop(message.lease).take_back()

    def on_cut(self, notify: Callable[[str], None]) -> None:
        """Only our link to the worker is broken.

        Control still sees its node and will report no death, so we must fail these attempts
        ourselves.
        """
        explanation = errors.unreachable(self._endpoint, self.connection.error)
        notify(explanation)
        failure = Failure("WorkerCrashedError", explanation)
        for lease in self.leases.values():
            if lease.sent:
                self._control.send(m.KillLease(lease.id, "its caller could not reach it"))
            while lease.sent:  # Any of them may have run.
                self._tasks.on_attempt_lost(lease.sent.pop(), self.worker_id, failure)

    def on_verdict(self, verdict: m.Verdict) -> None:
        # Replies that are under way die with their host, so there any of the tasks may have run.
        is_all_heard = not self.connection.is_remote or self.node in self._control.living
        for lease in self.leases.values():
            if is_all_heard:
                lease.take_back(keep=1)
            while lease.sent:
                task = lease.sent.pop()
                if self._is_blameless(task, lease, verdict):
                    self._control.send(m.Settle(task.call.id, self.worker_id))
                    self._tasks.hand_back(task)
                    continue
                explanation = (
                    f"The worker died unexpectedly while executing this task "
                    f"({task.template.name}). {verdict.failure.message}\n"
                    "max_retries allows no further attempt."
                )
                failure = msgspec.structs.replace(verdict.failure, message=explanation)
                self._tasks.on_attempt_lost(task, self.worker_id, failure)

    def _is_blameless(self, task: Task, lease: Lease, verdict: m.Verdict) -> bool:
        """Whether the task is certain not to have started, or died for another task's sake.

        An ended lease proves neither, since the reply may have been lost with the worker.
        """
        if lease.id in verdict.lapsed or lease.victim not in (None, task):
            return True
        left_unread = self.connection.left_unread
        if receipt := verdict.receipt:
            left_unread |= receipt[0] <= lease.id and receipt != (lease.id, task.call.id)
        never_read = left_unread and self.last_written == task.call.id
        return never_read and not (verdict.counts and lease.id == verdict.lease)


def slack_for(lag: float) -> float:
    """How many seconds of work a worker needs in hand, so as not to wait for a late caller."""
    return min(4 * lag, _LONGEST_SLACK)


def function_of(task: Task) -> Function:
    return task.template.function  # type: ignore[return-value]
