"""Gets ready tasks to workers: queues them by what they need, and shares them among leases.

All of this runs on the reactor's thread, except `TaskQueues.find` and `TaskQueue.send_now`.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import msgspec

from localray.client.calls.task import FINISHED, SENT_UNRECORDED, Task
from localray.client.calls.tasks import Tasks
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.routes.leases import Lease, WorkerConnection, function_of, slack_for
from localray.core import locks
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.specs import Needs
from localray.protocol.values import Failure, blob_of
from localray.transport import network

_MOST_ASKED = 8  # Leases asked for at a time. Each grant makes room to ask for another.
_HANDFUL, _TRIVIAL = 16, 300e-6  # So few tasks, of so few seconds in all, go to one worker.


class TaskQueues:
    def __init__(
        self, control: ControlClient, tasks: Tasks, context: Context, notify: Callable[[str], None]
    ) -> None:
        self._control = control
        self._reactor = control.reactor
        self._tasks = tasks
        self._context = context
        self._notify = notify
        self._creating = locks.reentrant()
        self._by_key: WeakValueDictionary[tuple[Needs, int], TaskQueue] = WeakValueDictionary()
        self._by_id: WeakValueDictionary[int, TaskQueue] = WeakValueDictionary()
        self._ids = itertools.count(1)
        self._workers: dict[bytes, WorkerConnection] = {}
        control.handle(m.Granted, self._on_granted)
        control.handle(m.Refused, self._on_refused)
        control.handle(m.Forfeited, self._on_forfeited)
        control.handle(m.WorkerLost, lambda news: self._on_worker_lost(news.worker))
        control.on_membership.append(self._on_membership)
        control.on_failure.append(lambda _: self.stop_using_leases())

    def find(self, needs: Needs, depth: int) -> TaskQueue:
        with self._creating:
            task_queue = self._by_key.get((needs, depth))
            if task_queue is None:
                id = next(self._ids)
                task_queue = TaskQueue(self._control, self._tasks, self.find, id, needs, depth)
                self._by_id[id] = self._by_key[needs, depth] = task_queue
        return task_queue

    def _on_granted(self, grant: m.Granted) -> None:
        task_queue = self._by_id.get(grant.task_queue)
        if task_queue:
            task_queue.on_granted()
        try:
            worker = self._workers.get(grant.worker) or self._connect(grant)
        except OSError as error:
            if task_queue and not task_queue.leases:
                task_queue.on_refused(Failure("RaySystemError", f"Cannot reach a worker: {error}"))
            return
        if task_queue:
            task_queue.leases.append(worker.add_lease(grant.lease, task_queue))
            task_queue.dispatch()  # At once, so that any later news finds the lease with a task.
        else:
            worker.send_run(m.Run(grant.lease, []))

    def _on_forfeited(self, news: m.Forfeited) -> None:
        if task_queue := self._by_id.get(news.task_queue):
            task_queue.on_forfeited(news.failure)

    def _on_membership(self) -> None:
        for worker in [
            worker for worker in self._workers.values() if worker.node not in self._control.living
        ]:
            worker.connection.hang_up()  # A frozen worker's socket stays open.
        if self._control.own_node_failure():
            for task_queue in list(self._by_id.values()):
                task_queue.wake()

    def _connect(self, grant: m.Granted) -> WorkerConnection:
        worker = WorkerConnection(self._control, self._tasks, grant.worker, grant.endpoint)
        on_close = partial(self._on_closed, worker)
        worker.connection = network.connect(
            self._context.access, self._reactor, grant.endpoint, worker.on_message, on_close
        )
        self._workers[grant.worker] = worker
        worker.connection.send(m.JoinAsCaller(self._context.id))
        return worker

    def _on_refused(self, refusal: m.Refused) -> None:
        if task_queue := self._by_id.get(refusal.task_queue):
            task_queue.on_refused(refusal.failure)

    def _on_worker_lost(self, worker_id: bytes) -> None:
        if worker := self._workers.get(worker_id):
            for lease in worker.leases.values():
                lease.stop_using()
            worker.connection.close_when_heard()

    def stop_using_leases(self) -> None:
        for worker in self._workers.values():
            for lease in worker.leases.values():
                lease.stop_using()

    def _on_closed(self, worker: WorkerConnection) -> None:
        """A closed socket is only a suspicion. Control says whether and how the worker died."""
        del self._workers[worker.worker_id]
        for lease in worker.leases.values():
            lease.stop_using()
        if worker.connection.was_cut():
            worker.on_cut(self._notify)
        elif any(lease.sent for lease in worker.leases.values()):
            self._control.request(m.AskVerdict(worker.worker_id), worker.on_verdict)


class TaskQueue:
    """The tasks of one caller that have the same needs."""

    def __init__(
        self,
        control: ControlClient,
        tasks: Tasks,
        find_queue: Callable[[Needs, int], TaskQueue],
        id: int,
        needs: Needs,
        depth: int,
    ) -> None:
        self.id = id
        self.leases: list[Lease] = []  # Those that may be sent more.
        self.queue: deque[Task] = deque()
        self._control = control
        self._tasks = tasks
        self._reactor = control.reactor
        self._find_queue = find_queue
        self._before_sleep = control.reactor.before_sleep
        self._needs = needs
        self._depth = depth
        self._asked = 0

    def admit(self, task: Task) -> None:
        """Tasks keep no order."""

    def enqueue(self, task: Task, *, again: bool = False) -> None:
        if again:
            self.queue.appendleft(task)
        elif task.inputs and self._control.is_distributed and (task_queue := self._near(task)):
            task.route = task_queue
            task_queue.enqueue(task)
        else:
            self.queue.append(task)
        self._before_sleep(self.dispatch)

    def _near(self, task: Task) -> TaskQueue | None:
        """The task queue for the node that has most of the task's input, if it may choose."""
        placement = self._needs.placement
        sizes: Counter[bytes] = Counter()
        for blob in filter(None, map(blob_of, task.call.inputs)):
            for node in filter(self._control.living.__contains__, (blob.node, *blob.copies)):
                sizes[node] += sum(blob.sizes)
        if not sizes or placement.group or placement.node or placement.spread:
            return None
        near = msgspec.structs.replace(placement, node=sizes.most_common(1)[0][0])
        return self._find_queue(msgspec.structs.replace(self._needs, placement=near), self._depth)

    def status(self, task: Task) -> tuple[str, bytes]:
        lease: Lease | None = task.sent_to
        if lease is None:
            return "PENDING_NODE_ASSIGNMENT", b""
        return "RUNNING" if lease.sent[0] is task else "SUBMITTED_TO_WORKER", lease.worker.worker_id

    def spreads(self) -> bool:
        """Whether each task needs a lease of its own, so that control places each afresh."""
        return self._needs.placement.spread and self._control.is_distributed

    def send_now(self, task: Task) -> bool:
        for lease in () if self.queue or self._needs.placement.spread else self.leases:
            if not lease.sent and task.template.target in lease.worker.functions:
                run = m.Run(lease.id, [task.call], self._reactor.lag)
                task.state, task.sent_to = SENT_UNRECORDED, lease
                lease.worker.connection.send_now((run,), (lease.record_sent, (task,)))
                return True
        return False

    def cancel(
        self, task: Task, force: bool, recursive: bool, then: Callable[[], object] = ignore
    ) -> None:
        then()  # A task may hold the GIL for long, so nothing waits for its worker's answer.
        lease: Lease = task.sent_to
        if force:
            lease.worker.connection.drain()  # To know which task is running now.
        if force and lease.sent and lease.sent[0] is task:
            lease.kill(task)
        elif task.state is not FINISHED:

            def on_answer(is_running: bool) -> None:  # Across hosts, our own view may be old.
                if force and is_running and task.sent_to is lease:
                    lease.kill(task)

            self._control.request(
                m.Interrupt(lease.worker.worker_id, task.call.id, recursive), on_answer
            )

    def skip_finished(self) -> None:
        self.wake()

    def for_rebuilds(self, *, fails_if_held: bool = False) -> TaskQueue:
        """Whoever waits for a lost object may by now hold the CPUs on which it was made."""
        needs = self._needs.overdrawing()
        placement = msgspec.structs.replace(needs.placement, fails_if_held=fails_if_held)
        return self._find_queue(msgspec.structs.replace(needs, placement=placement), self._depth)

    def wake(self) -> None:
        self._before_sleep(self.dispatch)

    def on_granted(self) -> None:
        self._asked = max(0, self._asked - 1)
        self.wake()

    def on_refused(self, failure: Failure) -> None:
        self._asked = 0
        while self.queue:
            self._tasks.fail(self.queue.popleft(), failure)

    def on_forfeited(self, failure: Failure) -> None:
        self.on_granted()
        if self._has_next():
            self._tasks.on_attempt_lost(self.queue.popleft(), b"", failure)

    def dispatch(self) -> None:
        queue = self.queue
        if self._control.is_distributed and queue and (failure := self._control.own_node_failure()):
            self.on_refused(failure)
            self._control.send(m.Withdraw(self.id))
        for lease in self.leases[:]:
            if not lease.sent and self._has_next():
                takes_all = len(self.leases) < len(queue) <= _HANDFUL and self._is_trivial()
                lease.send([queue.popleft()], more=bool(queue), last=self.spreads())
                if takes_all:
                    lease.send_ahead(list(queue), more=False)
                    queue.clear()
        for lease in self.leases:
            if self._has_next():
                self._send_ahead(lease)
            elif lease.promised_more and _may_withdraw_promise(lease):
                lease.send([], more=False)

        wanted = min(len(queue), _MOST_ASKED) if self._has_next() else 0
        if wanted > self._asked:
            count, first = wanted - self._asked, queue[0]
            wish = m.WantLeases(
                self.id,
                count,
                self._needs,
                self._depth,
                first.template.name,
                bool(first.retries),
                self._reactor.lag,
            )
            self._control.send(wish)
            self._asked = wanted
        elif self._asked and not wanted:
            self._control.send(m.Withdraw(self.id))
            self._asked = 0

    def _has_next(self) -> bool:
        queue = self.queue
        while queue and queue[0].state is FINISHED:
            queue.popleft()
        return bool(queue)

    def _is_trivial(self) -> bool:
        """Whether one worker would finish the whole queue sooner than others could be woken."""
        seconds = 0.0
        for task in self.queue:
            if task.state is FINISHED or not task.retries:
                return False
            seconds += function_of(task).run_time.seconds
        return seconds < _TRIVIAL and not self.spreads()

    def _send_ahead(self, lease: Lease) -> None:
        queue, sent = self.queue, lease.sent
        slack = slack_for(self._reactor.lag)
        depth = min(
            function_of(task).run_time.depth(slack) for task in (sent[0], sent[-1], queue[0])
        )
        if len(sent) > depth // 2:
            return  # Refill in batches.
        # Leave a share for the other workers, and for those still to come.
        room = min(depth - len(sent), len(queue) // (len(self.leases) + 1))
        tasks: list[Task] = []
        while len(tasks) < room:
            task = queue[0]
            # A task without retries stays, since it could be blamed for an earlier one's crash.
            is_short = function_of(task).run_time.depth(slack) > len(sent) + len(tasks)
            if task.state is FINISHED or not (is_short and task.retries):
                break
            tasks.append(queue.popleft())
        if tasks:
            lease.send_ahead(tasks, more=True)


def _may_withdraw_promise(lease: Lease) -> bool:
    """Nothing may follow a task without retries until it has been answered.

    A dead worker's socket only tells whether the last message was read, and that is what clears the
    task of blame.
    """
    return not lease.sent or (len(lease.sent) == 1 and bool(lease.sent[0].retries))
