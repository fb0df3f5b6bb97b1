"""A call's life at its caller, be it a task or an actor's method.

    submitted ─▶ waiting for inputs ─▶ ready ─▶ sent ─▶ finished
                                         ▲────────┘ retried, or handed back

Getting a ready call to a worker is the job of its route: a task queue, or an actor's route.
"""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from localray.client import errors, streams, timeouts
from localray.client.backlog import STRIDE, Backlog
from localray.client.functions import Function
from localray.client.refs import Entry, creation_site, result_id
from localray.client.serializer import Keeps
from localray.client.streams import GeneratorItems
from localray.core.ids import TASK_ID_SIZE
from localray.core.text import byte_size
from localray.protocol.messages import (
    AskRoom,
    Call,
    Cancel,
    Done,
    Progress,
    Settle,
    TimeLeft,
    Yielded,
)
from localray.protocol.specs import CallOptions, TaskLabel
from localray.protocol.values import MOST_INLINE, Failure, Value, blob_of, contents, inline_size

if TYPE_CHECKING:
    from localray.client.client import Client
    from localray.client.context import Scope

_FIRST = (1).to_bytes(4, "little")


class Route(Protocol):
    def admit(self, task: Task) -> None:
        """Hear of a call, in the order of submission."""

    def enqueue(self, task: Task, *, again: bool = False) -> None:
        """Send a ready call, when there is somewhere to send it."""

    def send_now(self, task: Task) -> bool:
        """Send a ready call from the calling thread, if nothing is in its way."""

    def cancel(self, task: Task, force: bool, recursive: bool) -> None:
        """Stop a call that was sent."""

    def status(self, task: Task) -> tuple[str, bytes]:
        """A ready call's state as the state API names it, and its worker if it has one."""

    def skip_finished(self) -> None:
        """A call that was not sent has failed or been cancelled."""


class CallTemplate(Struct):
    """What all calls of one function or method with one set of options share."""

    scope: Scope | None
    name: str
    target: int | str
    route: Route
    options: CallOptions | None
    returns: int  # At least 1: a call that has no results still finishes.
    retries: int  # Negative for no limit.
    label: TaskLabel | None  # None to leave no history.
    function: Function | None = None
    actor: Entry | None = None  # Keeps the actor alive until its calls are answered.
    streams: bool = False  # Its items come one by one, before its one result.
    seconds: float = math.inf  # How long its last call ran.


class Task(Struct, eq=False):
    call: Call
    template: CallTemplate
    route: Route
    results: tuple[Entry, ...]
    inputs: Keeps
    keeps: Keeps
    retries: int
    parent: Call | None
    submitted: float
    attempt: int = 0
    site: str = ""  # Where it was submitted, if that is recorded.
    recipe: Any = None  # Its lineage, if this run rebuilds lost results.
    missing: int = 0
    ready: bool = False
    sent_to: Any = None  # Whatever the route needs to find it again.
    cancelled: bool = False
    finished: bool = False
    stream: GeneratorItems | None = None
    is_watched: bool = False  # For its timeout.
    is_overdue: bool = False  # Its worker is being killed for that.


class Tasks:
    def __init__(self, client: Client) -> None:
        self.unfinished: dict[bytes, Task] = {}
        self._client = client
        self._reactor = client.reactor
        self._objects = client.objects
        self._serializer = client.serializer
        self._context = client.context
        self._history = client.history
        self._watchdog = timeouts.Watchdog(client.reactor)
        self._records_sites = client.context.config.record_ref_creation_sites
        self._counter = itertools.count(int.from_bytes(os.urandom(7), "little"))
        self._backlog = Backlog(client)
        self._next_weighed = 0
        self._id_suffix = os.urandom(12) + client.context.job_id
        self._when_idle: list[Callable[[None], object]] = []

    # From calling threads

    def new_call_id(self) -> bytes:
        return next(self._counter).to_bytes(8, "little") + self._id_suffix

    def new_object_id(self) -> bytes:
        return next(self._counter).to_bytes(8, "little") + self._id_suffix + _FIRST

    def submit(self, template: CallTemplate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Task:
        client, reactor = self._client, self._reactor
        payload, keeps, inputs = self._serializer.pack_arguments(args, kwargs, template.name)
        for entry in inputs:
            if entry.client is not client:
                inputs = tuple(map(client.objects.borrow, inputs))
                break
        id = (number := next(self._counter)).to_bytes(8, "little") + self._id_suffix
        results: tuple[Entry, ...] = (Entry(id + _FIRST, client),)
        if template.returns > 1:
            results += tuple(Entry(result_id(id, i), client) for i in range(1, template.returns))
        call = Call(id, template.target, payload, template.options)
        parent = self._context.current_call() if self._context.is_worker else None
        task = Task(
            call,
            template,
            template.route,
            results,
            inputs,
            keeps,
            template.retries,
            parent,
            time.time(),
        )
        if number >= self._next_weighed:
            self._backlog.make_room(task)
            self._next_weighed = number + STRIDE
        if self._records_sites:
            task.site = creation_site("actor call" if template.actor else "task call")
        if template.streams and template.options:
            task.stream = GeneratorItems(
                client, id, template.options
            )  # It waits for `start_stream`.
        elif reactor.calls or not reactor.run_if_idle(self._send_now, task):
            reactor.call_soon(self.admit, task)
        return task

    def start_stream(self, task: Task) -> None:
        """Only once its reader exists: an interrupt could leave it waiting for one for ever."""
        if self._reactor.calls or not self._reactor.run_if_idle(self._send_now, task):
            self._reactor.call_soon(self.admit, task)

    def wait_until_idle(self, timeout: float) -> None:
        def start(finish: Callable[[None], object]) -> None:
            self._tell_when_idle(finish)
            self._reactor.call_later(timeout, finish, None)

        self._client.block(start)

    def _send_now(self, task: Task) -> bool:
        """Skip the reactor when it has nothing to do first. This only reads its state."""
        if task.inputs:
            values: Any = tuple(entry.value for entry in task.inputs)
            if len(values) > 16 or any(v is None or type(v) is Failure for v in values):
                return False
            if self._client.is_distributed and any(map(blob_of, values)):
                return False  # Where those are decides where it goes.
            task.call.inputs = values
        is_clear = not self._reactor.calls and self._objects.is_published()
        return is_clear and task.route.send_now(task)

    # From the reactor's thread

    def record_sent(self, task: Task) -> None:
        """Catch up with a call that a calling thread has sent."""
        self.unfinished[task.call.id] = task
        task.ready = True
        task.sent_to.channel()[0].unmuter()()

    def admit(self, task: Task) -> None:
        self.unfinished[task.call.id] = task
        if self._client.failure:
            self.fail(task, self._client.failure)
            return
        task.route.admit(task)
        if task.inputs:
            self._await_inputs(task)
        else:
            self._release_to_route(task)

    def _await_inputs(self, task: Task) -> None:
        task.missing = len(task.inputs)
        on_input = partial(self._on_input, task.call.id)  # An input may outlast the task.
        for entry in task.inputs:
            if entry.value is None:
                entry.watchers.append(on_input)
            else:
                on_input(entry)
        if task.missing:
            self._objects.fetch(entry for entry in task.inputs if entry.borrowed)

    def _on_input(self, id: bytes, entry: Entry) -> None:
        self._objects.mark_read(entry)
        if (task := self.unfinished.get(id)) is None:
            return
        if isinstance(entry.value, Failure):
            # Not at once: a long chain would fail by deep recursion.
            failure = errors.input_failed(task.template.name, entry.value)
            self._reactor.call_soon(self.fail, task, failure)
            return
        if (blob := blob_of(entry.value)) and blob.node not in self._client.living:
            # Here rather than in the worker, which would hold resources that a rebuild may need.
            self._client.lineage.recover(entry, partial(self._on_input, id))
            return
        task.missing -= 1
        if task.missing or task.finished:
            return
        values: Any = tuple([entry.value for entry in task.inputs])
        if len(values) > 1000 and (size := sum(map(inline_size, values))) > MOST_INLINE:
            message = (
                f"The small objects passed to {task.template.name} add up to {byte_size(size)}. "
                "Pass their refs in a list, and get them in the task."
            )
            self.fail(task, Failure("RaySystemError", message))
            return
        task.call.inputs = values
        self._release_to_route(task)

    def _release_to_route(self, task: Task, published: bool = False) -> None:
        if task.finished:
            return
        if published or self._objects.is_published():
            task.ready = True
            task.route.enqueue(task)
        else:
            self._objects.when_published(partial(self._release_to_route, task, True))

    def on_progress(self, news: Progress, sender: bytes) -> None:
        task = self.unfinished.get(news.id)
        if type(news) is Yielded:
            if task and task.stream:
                task.stream.on_yielded(task, news, sender)
            else:
                streams.settle(self._client, news, sender)  # It was cancelled as it finished.
        elif type(news) is TimeLeft and task:
            self._watchdog.watch(task, news.seconds)

    def on_ask_room(self, ask: AskRoom) -> None:
        if (task := self.unfinished.get(ask.call)) and task.stream:
            task.stream.on_ask(ask)
        else:
            self._client.control.reply(ask, 0)

    def drop_stream(self, call: bytes) -> None:
        if (task := self.unfinished.get(call)) and task.stream:
            task.stream.on_dropped()

    def on_done(self, task: Task, done: Done, sender: bytes) -> None:
        values = done.values
        task.sent_to = None
        task.template.seconds = math.inf if done.blocked else done.seconds
        if not values:
            self.doubt_inputs(task)
            self.start_over(task)
            return
        if type(values[0]) is bytes and len(values) == 1 and not task.call.options:
            # The usual case: one result that holds nothing, of a call with no options.
            self._history.on_success(task, sender, done)
            task.finished, task.inputs, task.keeps = True, (), ()
            del self.unfinished[done.id]
            self._objects.resolve(task.results[0], values[0])
            if self._when_idle:
                self._tell_if_idle()
            return
        self._history.on_done(task, sender, done)
        if task.stream:
            task.stream.on_reply()
        if done.retry and task.retries:
            self.retry(task)
        elif len(values) == len(task.results):
            self._finish(task, values)
        else:
            self._finish(task, values * len(task.results))
        for entry in task.results if task.cancelled else ():
            self._objects.mark_read(entry)  # Whoever cancelled it expects the error.
        for value in values:
            if type(value) is not bytes and contents(value):
                # Through the queue, so that it follows the holds that `resolve` has put there.
                self._reactor.call_soon(self._client.control.send, Settle(done.id, sender))
                break

    def on_attempt_lost(self, task: Task, worker: bytes, failure: Failure) -> None:
        """No reply will count. Usually its worker has died, perhaps while running it."""
        self._client.control.send(Settle(task.call.id, worker))
        if task.stream:
            task.stream.on_worker_lost(worker)
        may_retry = bool(task.retries)
        if task.is_overdue and task.template.options:
            failure = timeouts.killed(task)
            may_retry &= task.template.options.retry_timeouts
        if task.cancelled or not may_retry:
            self.fail(task, errors.cancelled(task.call.id) if task.cancelled else failure, worker)
            return
        self._history.on_failed(task, worker, failure)
        self.retry(task)

    def retry(self, task: Task) -> None:
        task.retries -= task.retries > 0
        task.attempt += 1
        task.is_overdue = False
        if task.inputs and task.template.function and self._client.is_distributed:
            self.start_over(task)  # Its inputs may have died with the node.
        else:
            self.hand_back(task)

    def doubt_inputs(self, task: Task) -> None:
        for blob in filter(None, map(blob_of, task.call.inputs)):
            blob.node = b""  # On no living node, so control is asked.

    def has_lost_input(self, task: Task) -> bool:
        blobs = filter(None, map(blob_of, task.call.inputs))
        return any(blob.node not in self._client.living for blob in blobs)

    def start_over(self, task: Task) -> None:
        if task.cancelled:
            self.hand_back(task)
        else:
            task.ready, task.sent_to = False, None
            if task.stream:
                task.stream.rewind(task)
            self._reactor.call_soon(self._await_inputs, task)

    def hand_back(self, task: Task) -> None:
        task.sent_to = None
        if task.cancelled:
            self.fail(task, errors.cancelled(task.call.id))
            return
        if task.stream:
            task.stream.rewind(task)
        task.route.enqueue(task, again=True)

    def fail(self, task: Task, failure: Failure, worker: bytes = b"") -> None:
        if not task.finished:
            self._history.on_failed(task, worker, failure)
            self._finish(task, [failure] * len(task.results))
            task.route.skip_finished()

    def fail_all(self, failure: Failure) -> None:
        for task in list(self.unfinished.values()):
            self.fail(task, failure)

    def _finish(self, task: Task, values: list[Value]) -> None:
        task.finished = True
        del self.unfinished[task.call.id]
        if task.is_watched:
            self._watchdog.forget(task)
        if stream := task.stream:
            values = [stream.outcome(task, values[0])]
        is_plain = stream is None
        for entry, value in zip(task.results, values, strict=True):
            self._objects.resolve(entry, value)
            is_plain &= type(value) is bytes
        if stream:
            stream.end(values[0], cancelled=task.cancelled)
        if not is_plain:
            self._client.lineage.on_finished(task)
        task.inputs = task.keeps = ()  # A route's queue may still hold the task for a while.
        self._tell_if_idle()

    def _tell_if_idle(self) -> None:
        while self._when_idle and not self.unfinished:
            self._when_idle.pop()(None)

    def _tell_when_idle(self, callback: Callable[[None], object]) -> None:
        if self.unfinished:
            self._when_idle.append(callback)
        else:
            callback(None)

    def cancel(self, object_id: bytes, force: bool, recursive: bool, borrowed: bool) -> None:
        if task := self.unfinished.get(object_id[:TASK_ID_SIZE]):
            self._cancel(task, force, recursive)
        elif borrowed:
            self._client.control.send(Cancel(object_id, force, recursive))

    def cancel_children(self, parent: bytes) -> None:
        for task in list(self.unfinished.values()):
            if task.parent and task.parent.id == parent:
                self._cancel(task, force=False, recursive=True)

    def _cancel(self, task: Task, force: bool, recursive: bool) -> None:
        task.cancelled = True
        if task.sent_to is None:
            self.fail(task, errors.cancelled(task.call.id))
        else:
            task.route.cancel(task, force, recursive)
