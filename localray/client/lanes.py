"""Gets ready tasks to workers: queues them by what they need, leases workers, and pipelines.

Short tasks are sent ahead, so that a worker never waits for its next. That must not show, so
each carries a deadline. A worker starts a task only after its previous reply has been written,
and it ends the lease rather than start one late. So when the deadline has passed and the socket
is drained, no task behind the first unanswered one has started or ever will. The caller takes
those back without the worker's help, which a task that holds the GIL could not give.

All of this runs on the reactor's thread, except `Lanes.lane` and `Lane.send_now`.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import msgspec

from localray.client.functions import Function
from localray.client.tasks import Task
from localray.core.clock import now
from localray.rpc import messages as m
from localray.rpc import sockets
from localray.rpc.connection import Connection, ignore
from localray.rpc.specs import Needs
from localray.rpc.values import Failure, blob_of

if TYPE_CHECKING:
    from localray.client.client import Client

_DEADLINE = 0.02  # Seconds that a task sent ahead may wait at its worker.
_LONG = 1.0
_MOST_PATIENCE = 60  # Seconds that a worker may be asked to wait for a lease's first task.
_MOST_ASKED = 8  # Leases asked for at a time. Each grant makes room to ask for another.
_MOST_FUNCTIONS, _MOST_FUNCTION_BYTES = 1000, 2**28  # That a worker keeps for one caller.


class Lanes:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._by_key: WeakValueDictionary[tuple[Needs, int], Lane] = WeakValueDictionary()
        self._by_id: WeakValueDictionary[int, Lane] = WeakValueDictionary()
        self._ids = itertools.count(1)
        self._links: dict[bytes, Link] = {}

    def lane(self, needs: Needs, depth: int) -> Lane:
        lane = self._by_key.get((needs, depth))
        if lane is None:
            lane = Lane(self.client, next(self._ids), needs, depth)
            self._by_id[lane.id] = lane
            self._by_key[needs, depth] = lane
        return lane

    def on_granted(self, grant: m.Granted) -> None:
        lane = self._by_id.get(grant.lane)
        if lane:
            lane.on_granted()
        try:
            link = self._links.get(grant.worker) or self._connect(grant)
        except OSError as error:
            if lane and not lane.leases:
                lane.on_refused(Failure("RaySystemError", f"Cannot reach a worker: {error}"))
            return
        if lane:
            lane.leases.append(link.add_lease(grant.lease, lane))
            lane.dispatch()  # Before any later news: this lease has a task from now on.
        else:
            link.send_run(m.Run(grant.lease, []))

    def on_forfeited(self, news: m.Forfeited) -> None:
        if lane := self._by_id.get(news.lane):
            lane.on_forfeited(news.failure)

    def on_membership(self) -> None:
        for link in [link for link in self._links.values() if link.node not in self.client.living]:
            link.connection.hang_up()  # A frozen worker's socket stays open.
        for lane in list(self._by_id.values()):
            lane.wake()

    def _connect(self, grant: m.Granted) -> Link:
        try:
            sock = sockets.connect(grant.socket)
        except (ConnectionError, FileNotFoundError):
            sock = sockets.already_closed()  # The worker has died. Learn how, in the usual way.
        link = self._links[grant.worker] = Link(self.client, grant.worker, grant.node)
        on_close = partial(self._on_closed, link)
        link.connection = Connection(self.client.reactor, sock, link.on_message, on_close)
        link.connection.send(m.JoinAsCaller(self.client.context.id))
        return link

    def on_refused(self, refusal: m.Refused) -> None:
        if lane := self._by_id.get(refusal.lane):
            lane.on_refused(refusal.failure)

    def on_worker_lost(self, worker: bytes) -> None:
        if link := self._links.get(worker):
            link.connection.hang_up()

    def stop_using_leases(self) -> None:
        for link in self._links.values():
            for lease in link.leases.values():
                lease.stop_using()

    def _on_closed(self, link: Link) -> None:
        """A closed socket is only a suspicion. Control says whether and how the worker died."""
        del self._links[link.worker]
        for lease in link.leases.values():
            lease.stop_using()
        if any(lease.sent for lease in link.leases.values()):
            self.client.request(m.AskVerdict(link.worker), link.on_verdict)


class Lane:
    """The tasks of one caller that have the same needs."""

    def __init__(self, client: Client, id: int, needs: Needs, depth: int) -> None:
        self.id = id
        self.leases: list[Lease] = []  # Those that may be sent more.
        self.queue: deque[Task] = deque()
        self.patience = 0.0  # Behind a thread that hogs the GIL, every lease would lapse unused.
        self._client = client
        self._before_sleep = client.reactor.before_sleep
        self._needs = needs
        self._depth = depth
        self._asked = 0

    def admit(self, task: Task) -> None:
        """Tasks keep no order."""

    def enqueue(self, task: Task, *, again: bool = False) -> None:
        if again:
            self.queue.appendleft(task)
        elif task.inputs and self._client.is_distributed and (lane := self._near(task)):
            task.route = lane
            lane.enqueue(task)
        else:
            self.queue.append(task)
        self._before_sleep(self.dispatch)

    def _near(self, task: Task) -> Lane | None:
        """The lane for the node that has most of the task's input, if it may choose."""
        placement = self._needs.placement
        sizes: Counter[bytes] = Counter()
        for blob in filter(None, map(blob_of, task.call.inputs)):
            sizes[blob.node] += sum(blob.sizes)
        if not sizes or placement.group or placement.node or placement.spread:
            return None
        near = msgspec.structs.replace(placement, node=sizes.most_common(1)[0][0])
        return self._client.lanes.lane(
            msgspec.structs.replace(self._needs, placement=near), self._depth
        )

    def status(self, task: Task) -> tuple[str, bytes]:
        lease: Lease | None = task.sent_to
        if lease is None:
            return "PENDING_NODE_ASSIGNMENT", b""
        return "RUNNING" if lease.sent[0] is task else "SUBMITTED_TO_WORKER", lease.link.worker

    def spreads(self) -> bool:
        """Then each task has a lease of its own, so that each is placed."""
        return self._needs.placement.spread and self._client.is_distributed

    def send_now(self, task: Task) -> bool:
        for lease in () if self.queue or self._needs.placement.spread else self.leases:
            if not lease.sent and task.plan.target in lease.link.functions:
                run = m.Run(lease.id, [task.call])
                lease.link.connection.send_now((run,), (lease.record_sent, (task,)))
                return True
        return False

    def cancel(self, task: Task, force: bool, recursive: bool) -> None:
        lease: Lease = task.sent_to
        if force:
            lease.link.connection.drain()  # To know which task is running now.
        if force and lease.sent and lease.sent[0] is task:
            lease.stop_using()
            lease.victim = task
            self._client.control.send(m.KillLease(lease.id))
        elif not task.finished:
            self._client.request(m.Interrupt(lease.link.worker, task.call.id, recursive), ignore)

    def skip_finished(self) -> None:
        self.wake()

    def wake(self) -> None:
        self._before_sleep(self.dispatch)

    def on_granted(self) -> None:
        self._asked = max(0, self._asked - 1)
        self.wake()

    def on_refused(self, failure: Failure) -> None:
        self._asked = 0
        while self.queue:
            self._client.tasks.fail(self.queue.popleft(), failure)

    def on_forfeited(self, failure: Failure) -> None:
        self.on_granted()
        if self._has_next():
            self._client.tasks.on_attempt_lost(self.queue.popleft(), b"", failure)

    def dispatch(self) -> None:
        queue, client = self.queue, self._client
        if client.is_distributed and queue and (failure := client.own_node_failure()):
            self.on_refused(failure)
            client.control.send(m.Withdraw(self.id))
        for lease in self.leases[:]:
            if not lease.sent and self._has_next():
                lease.send([queue.popleft()], more=bool(queue), last=self.spreads())
        for lease in self.leases:
            if self._has_next():
                self._send_ahead(lease)
            elif lease.promised_more and len(lease.sent) <= 1:
                lease.send([], more=False)

        wanted = min(len(queue), _MOST_ASKED) if self._has_next() else 0
        if wanted > self._asked:
            count, first = wanted - self._asked, queue[0]
            wish = m.WantLeases(
                self.id,
                count,
                self._needs,
                self._depth,
                first.plan.name,
                bool(first.retries),
                self.patience,
            )
            self._client.control.send(wish)
            self._asked = wanted
        elif self._asked and not wanted:
            self._client.control.send(m.Withdraw(self.id))
            self._asked = 0

    def _has_next(self) -> bool:
        queue = self.queue
        while queue and queue[0].finished:
            queue.popleft()
        return bool(queue)

    def _send_ahead(self, lease: Lease) -> None:
        queue, sent = self.queue, lease.sent
        depth = min(_function(task).depth for task in (sent[0], sent[-1], queue[0]))
        if len(sent) > depth // 2:
            return  # Refill in batches.
        # Leave a share for the other workers, and for those still to come.
        room = min(depth - len(sent), len(queue) // (len(self.leases) + 1))
        tasks: list[Task] = []
        while len(tasks) < room:
            task = queue[0]
            # One without retries stays, lest a crash of the task before it be taken for its own.
            if _function(task).depth <= len(sent) + len(tasks) or task.finished or not task.retries:
                break
            tasks.append(queue.popleft())
        if tasks:
            lease.send(tasks, more=True, expires=now() + _DEADLINE)


class Lease:
    """The use of one worker, until the worker says that it is over."""

    def __init__(self, client: Client, id: int, lane: Lane, link: Link) -> None:
        self.id = id
        self.lane = lane
        self.link = link
        self.sent: deque[Task] = deque()  # Unanswered. Only the first can be running.
        self.promised_more = True  # The worker holds on to the lease until we say otherwise.
        self.unused_since = now()  # 0 once a task has been answered.
        self.victim: Task | None = None  # For whose sake we had the worker killed.
        self._client = client
        self._expires = 0.0
        self._timer_set = False

    def record_sent(self, task: Task) -> None:
        self._client.tasks.record_sent(task, self)
        self.sent.append(task)
        self.promised_more = False
        self.link.last_written = task.call.id

    def send(
        self, tasks: list[Task], *, more: bool, expires: float = 0, last: bool = False
    ) -> None:
        link = self.link
        for task in tasks:
            task.sent_to = self
            if task.plan.target not in link.functions:
                link.define(_function(task))
        self.sent += tasks
        self.promised_more = more
        link.send_run(m.Run(self.id, [task.call for task in tasks], more, expires, last))
        if last:
            self.stop_using()
        if expires:
            self._expires = expires
            if not self._timer_set:
                self._set_timer()

    def stop_using(self) -> None:
        if self in self.lane.leases:
            self.lane.leases.remove(self)
            self.lane.wake()

    def take_back(self, keep: int = 0) -> None:
        self.stop_using()
        while len(self.sent) > keep:
            self._client.tasks.hand_back(self.sent.pop())

    def _set_timer(self) -> None:
        self._timer_set = True
        self._client.reactor.call_later(self._expires - now(), self._check_deadline)

    def _check_deadline(self) -> None:
        self._timer_set = False
        if len(self.sent) <= 1:
            return
        if now() <= self._expires:
            self._set_timer()
            return
        self.link.connection.drain()
        if len(self.sent) > 1:
            self.take_back(keep=1)


class Link:
    """The connection to one worker. It outlasts leases, and so do the functions sent on it."""

    connection: Connection

    def __init__(self, client: Client, worker: bytes, node: bytes) -> None:
        self.worker = worker
        self.node = node
        self.leases: dict[int, Lease] = {}  # A new one can be granted before the old has ended.
        self.functions: set[int] = set()
        self.last_written = b""  # The task that the last message ended with.
        self._function_bytes = 0
        self._client = client
        self._tasks = client.tasks

    def add_lease(self, id: int, lane: Lane) -> Lease:
        lease = self.leases[id] = Lease(self._client, id, lane, self)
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
                lease.unused_since = 0
                _function(task).observe(_LONG if message.blocked else message.seconds)
                self._tasks.on_done(task, message, self.worker)
                if lease.promised_more or lease.lane.queue:
                    lease.lane.wake()
        elif type(message) is m.LeaseEnded and message.lease in self.leases:
            lease = self.leases.pop(message.lease)
            if lease.unused_since and lease.sent:
                lease.lane.patience = min(3 * (now() - lease.unused_since), _MOST_PATIENCE)
            lease.take_back()

    def on_verdict(self, verdict: m.Verdict) -> None:
        for lease in self.leases.values():
            lease.take_back(keep=1)
            if not lease.sent:
                continue
            task = lease.sent.pop()
            never_read = self.connection.left_unread and self.last_written == task.call.id
            if (
                (never_read and not verdict.counts)
                or lease.id != verdict.lease
                or lease.victim not in (None, task)
            ):
                self._client.control.send(m.Settle(task.call.id, self.worker))
                self._tasks.hand_back(task)  # It is not to blame.
                continue
            story = (
                f"{verdict.failure.message}\nThe worker died unexpectedly while executing this "
                f"task ({task.plan.name}), and max_retries allows no further attempt."
            )
            failure = msgspec.structs.replace(verdict.failure, message=story)
            self._tasks.on_attempt_lost(task, self.worker, failure)


def _function(task: Task) -> Function:
    return task.plan.function  # type: ignore[return-value]
