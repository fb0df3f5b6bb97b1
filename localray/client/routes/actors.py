"""Gets calls to actors: straight to the process, in order, and across restarts.

All of this runs on the reactor's thread, except `Actors.route` and `ActorRoute.send_now`.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import chain, takewhile
from weakref import WeakValueDictionary

import msgspec

from localray.client import errors
from localray.client.calls.task import (
    CANCELLED,
    FINISHED,
    READY,
    SENT,
    SENT_UNRECORDED,
    WAITING,
    Task,
)
from localray.client.calls.tasks import Tasks
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.core import locks
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.values import Failure
from localray.transport import network
from localray.transport.connection import Connection


class Actors:
    def __init__(
        self, control: ControlClient, objects: ObjectTable, tasks: Tasks, context: Context
    ) -> None:
        self._control = control
        self._new_route = partial(ActorRoute, self, control, tasks, context)
        self._creating = locks.reentrant()
        self._routes: WeakValueDictionary[bytes, ActorRoute] = WeakValueDictionary()
        self.watched: dict[bytes, ActorRoute] = {}
        control.handle(m.ActorUp, self.on_news)
        control.handle(m.ActorDown, self.on_news)
        control.on_membership.append(self._on_membership)
        control.on_failure.append(lambda _: self._disconnect_all())
        objects.on_released = self._on_released

    def route(self, actor: bytes, ordered_groups: frozenset[str]) -> ActorRoute:
        """One route for all handles to an actor, since order is per caller."""
        with self._creating:  # A weak dict's `setdefault` is not atomic, and two routes would hang.
            return self._routes.setdefault(actor, self._new_route(actor, ordered_groups))

    def on_news(self, news: m.ActorUp | m.ActorDown) -> None:
        if route := self.watched.get(news.actor):
            route.on_news(news)

    def _on_released(self, id: bytes) -> None:
        route = self.watched.get(id)
        if route and route.is_idle():  # A weak handle may still have calls under way.
            del self.watched[id]
            route.disconnect()
            self._control.send(m.WatchActor(id, wanted=False))

    def _on_membership(self) -> None:
        for route in list(self.watched.values()):
            route.on_membership()

    def _disconnect_all(self) -> None:
        while self.watched:
            self.watched.popitem()[1].disconnect()


class ActorRoute:
    def __init__(
        self,
        actors: Actors,
        control: ControlClient,
        tasks: Tasks,
        context: Context,
        actor: bytes,
        ordered_groups: frozenset[str],
    ) -> None:
        self._actors = actors
        self._control = control
        self._reactor = control.reactor
        self._tasks = tasks
        self._context = context
        self._before_sleep = control.reactor.before_sleep
        self.node = b""
        self._actor = actor
        self._ordered = ordered_groups
        self._is_watching = False
        # Each concurrency group has a queue. If it is ordered, calls wait there for inputs too.
        self._queues: defaultdict[str, deque[Task]] = defaultdict(deque, {"": deque()})
        self._sent: dict[bytes, Task] = {}
        self._answered_cancels: list[bytes] = []  # The actor may forget these.
        self._worker = b""
        self._up: m.ActorUp | None = None
        self._connection: Connection | None = None
        self._down: m.ActorDown | None = None
        self._must_sift = False  # The queue may hold a call that cannot wait while it is down.
        # From another host, an actor's last replies may come after the news of its end. So its
        # connection is read to the end, and the news is held until then.
        self._draining: Connection | None = None
        self._held_news: list[m.ActorUp | m.ActorDown] = []

    def admit(self, task: Task) -> None:
        if not self._is_watching:
            self._watch()
        if (group := task.template.group) in self._ordered and not task.recipe:
            self._queues[group].append(task)
        if self._connection is None:
            self._note_if_doomed(task)
            self._before_sleep(self._dispatch)

    def enqueue(self, task: Task, *, again: bool = False) -> None:
        if not self._is_watching:  # The connection failed while this call waited for its inputs.
            self._watch()
        if task.recipe:  # Rebuilds go first: an earlier call may be waiting for one.
            self._queues[task.template.group].appendleft(task)
        elif again:
            queue = self._queues[task.template.group]
            queue.insert(len(list(takewhile(lambda queued: queued.recipe, queue))), task)
        elif task.template.group not in self._ordered:
            self._queues[task.template.group].append(task)
        if self._connection is None:
            self._note_if_doomed(task)
        self._before_sleep(self._dispatch)

    def send_now(self, task: Task) -> bool:
        if any(self._queues.values()) or self._connection is None:
            return False
        task.state, task.sent_to = SENT_UNRECORDED, self
        self._connection.send_now((task.call,), (self._record_sent, (task,)))
        return True

    def identity(self, task: Task) -> tuple[bytes, bool]:
        """The actor, and whether the call keeps its place in its group."""
        return self._actor, task.template.group in self._ordered

    def channel(self) -> tuple[Connection | None, bytes]:
        return self._connection, self._worker

    def cancel(
        self, task: Task, force: bool, recursive: bool, then: Callable[[], object] = ignore
    ) -> None:
        is_concurrent = task.template.group not in self._ordered
        on_arrived = self._tasks.cancels.add() if is_concurrent else ignore

        def on_answer(is_running: bool) -> None:
            self._on_interrupted(task, is_running)
            on_arrived()
            then()

        self._control.request(m.Interrupt(self._worker, task.call.id, recursive), on_answer)

    def status(self, task: Task) -> tuple[str, bytes]:
        if task.state is READY:
            return "PENDING_NODE_ASSIGNMENT", b""
        is_serial = self._ordered == {""} and len(self._queues) == 1
        is_running = not is_serial or next(iter(self._sent)) == task.call.id
        return "RUNNING" if is_running else "SUBMITTED_TO_WORKER", self._worker

    def for_rebuilds(self, *, fails_if_held: bool = False) -> ActorRoute:
        return self

    def skip_finished(self) -> None:
        self._before_sleep(self._dispatch)

    def on_news(self, news: m.ActorUp | m.ActorDown) -> None:
        self._is_watching, connection = True, self._connection
        if connection and news == self._up:
            return
        if connection and connection.is_remote and self._sent:
            self._draining, self._connection = connection, None
            connection.close_when_heard()
        elif connection:
            connection.hang_up()
        if self._draining:
            self._held_news.append(news)
            return
        if isinstance(news, m.ActorUp):
            self._down = None
            self._connect(news)
        else:
            facts = news.failure.facts | {"actor": self._actor}
            news.failure = msgspec.structs.replace(news.failure, facts=facts)
            self._down, self._must_sift = news, True
            if not news.restarting:
                del self._actors.watched[self._actor]  # There will be no more news.
            while news.moving and self._sent:  # Last first, so that they regain their order.
                self._tasks.hand_back(self._sent.popitem()[1])
            self._lose_sent(news.failure, may_retry=news.restarting)
        self._before_sleep(self._dispatch)

    def on_membership(self) -> None:
        connection = self._connection or self._draining
        if connection and self._up and self._up.endpoint.node not in self._control.living:
            connection.hang_up()
        self._before_sleep(self._dispatch)

    def is_idle(self) -> bool:
        return not self._sent and all(
            task.state is FINISHED for task in chain(*self._queues.values())
        )

    def disconnect(self) -> None:
        self._is_watching, self._down = False, None
        connection = self._connection or self._draining
        self._held_news.clear()
        if connection:
            connection.close()

    def _watch(self) -> None:
        self._is_watching = True
        self._actors.watched[self._actor] = self
        self._control.send(m.WatchActor(self._actor))

    def _connect(self, news: m.ActorUp) -> None:
        self._worker, self._up = news.worker, news
        self.node = news.endpoint.node
        try:
            self._connection = network.connect(
                self._context.access, self._reactor, news.endpoint, self._on_done, self._on_closed
            )
        except OSError as error:
            self._is_watching = False  # So that the next call tries again.
            failure = Failure("RaySystemError", f"Cannot reach the actor: {error}")
            self._fail_queued(failure)
        else:
            self._connection.send(m.JoinAsCaller(self._context.id))

    def _on_closed(self) -> None:
        connection, self._connection, self._draining = self._connection, None, None
        held, self._held_news = self._held_news, []
        for news in held:
            self._actors.on_news(news)
        if not (connection and self._up and self._is_watching):
            return
        if not connection.was_cut():
            # Control sends the news unasked. The request makes it kill an actor that has lost
            # its socket but lives on.
            self._control.request(m.AskVerdict(self._worker), ignore)
            return
        explanation = errors.unreachable(
            self._up.endpoint, connection.error
        )  # Others may still use it.
        failure = Failure("ActorUnavailableError", explanation, facts={"actor": self._actor})
        for task in self._sent.values():
            self._control.send(m.Abandon(task.call.id, self._worker, task.attempt))
        self._lose_sent(failure, may_retry=True)
        self._is_watching = False
        if any(self._queues.values()):
            self._watch()

    def _lose_sent(self, failure: Failure, *, may_retry: bool) -> None:
        while self._sent:  # Last first, so that retries regain their order.
            task = self._sent.popitem()[1]
            if not may_retry and task.turn_into_stand_in():
                task.retries += task.retries >= 0  # The attempt that is lost now costs it nothing.
            elif not may_retry:
                task.retries = 0
            self._tasks.on_attempt_lost(task, self._worker, failure)

    def _dispatch(self) -> None:
        if connection := self._connection:
            for queue in self._queues.values():
                self._send_ready(queue, connection)
            return
        if self._down and self._must_sift:
            self._fail_those_that_cannot_wait(self._down)
        if not self._sent and (failure := self._control.own_node_failure()):
            self._fail_queued(failure)  # With no node of our own, there may never be one for it.

    def _send_ready(self, queue: deque[Task], connection: Connection) -> None:
        while queue and queue[0].state is not WAITING:
            task = queue.popleft()
            if task.inputs and self._tasks.has_lost_input(task):
                # The call waits here, since at the actor it might block the rebuild of its input.
                self._tasks.start_over(task)
                if task.template.group in self._ordered and not task.recipe:
                    queue.appendleft(task)
            elif task.state is not FINISHED:
                task.state, task.sent_to, task.call.attempt = SENT, self, task.attempt
                self._sent[task.call.id] = task
                connection.send(task.call)

    def _note_if_doomed(self, task: Task) -> None:
        if self._down and not _can_wait(task, self._down):
            self._must_sift = True

    def _fail_those_that_cannot_wait(self, down: m.ActorDown) -> None:
        self._must_sift = False
        for queue in self._queues.values():
            for _ in range(len(queue)):
                task = queue.popleft()
                if _can_wait(task, down):
                    queue.append(task)
                elif task.state is READY and task.turn_into_stand_in():
                    self._tasks.start_over(task)
                else:
                    self._tasks.fail(task, down.failure)

    def _fail_queued(self, failure: Failure) -> None:
        for queue in self._queues.values():
            while queue:
                self._tasks.fail(queue.popleft(), failure)

    def _record_sent(self, task: Task) -> None:
        self._tasks.record_sent(task)
        self._sent[task.call.id] = task

    def _on_done(self, done: m.Message) -> None:
        if type(done) is m.Done:
            task = self._sent.pop(done.id, None)
            if not task or task.stop_reason is CANCELLED:
                self._answered_cancels.append(done.id)
                self._before_sleep(self._end_cancels)
            if not task:  # It was cancelled before its turn, or as it finished.
                self._control.send(m.Settle(done.id, self._worker))
            elif done.values:
                self._tasks.on_done(task, done, self._worker)
            else:
                self._tasks.forget_input_places(task)
                self._tasks.hand_back(task)
        elif type(done) is m.SendAgain:
            self._send_again(done)
        elif type(done) is m.Dismissed:
            self._on_refused(done.text)
        else:
            assert isinstance(done, m.Progress)
            self._tasks.on_progress(done, self._worker)

    def _on_refused(self, reason: str) -> None:
        """The actor lives, and has read none of our calls. The next call connects anew."""
        self._is_watching = False  # Or the close would have control take the actor for broken.
        if self._connection:
            self._connection.close()
        failure = Failure("ActorUnavailableError", reason, facts={"actor": self._actor})
        self._lose_sent(failure, may_retry=False)
        self._fail_queued(failure)

    def _send_again(self, refusal: m.SendAgain) -> None:
        """The actor has run none of the group's unanswered calls, so resending costs no retry."""
        if task := self._sent.get(refusal.id):
            self._tasks.forget_input_places(task)
        for task in reversed(list(self._sent.values())):  # Last first, to regain their order.
            if task.template.group == refusal.group:
                self._tasks.hand_back(self._sent.pop(task.call.id))
        if self._connection:
            self._connection.send(m.Resume(refusal.group))

    def _end_cancels(self) -> None:
        calls, self._answered_cancels = self._answered_cancels, []
        self._control.send(m.ForgetCancels(self._worker, calls))

    def _on_interrupted(self, task: Task, is_running: bool) -> None:
        """A call that is not running never will, so there is no need to wait for its turn."""
        if not is_running and self._connection:
            self._connection.drain()  # A call that has finished keeps its result.
        if not is_running and task.call.id in self._sent:
            del self._sent[task.call.id]
            # It may have just finished, and we may hang up before its reply has been read.
            self._tasks.on_attempt_lost(task, self._worker, errors.cancelled(task.call.id))


def _can_wait(task: Task, down: m.ActorDown) -> bool:
    """Only a call that has retries waits for a restart, unless that is a move."""
    may_wait = down.moving or bool(task.template.retries)
    return down.restarting and may_wait and task.state is not FINISHED
