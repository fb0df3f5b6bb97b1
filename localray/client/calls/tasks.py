"""Takes each call from its submission to its results: inputs, replies, retries and cancels.

`task.py` has the states. Getting a ready call to a worker is the job of its route. All of this
runs on the reactor's thread, except `wait_until_idle`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from localray.client import errors
from localray.client.calls import timeouts
from localray.client.calls.cancels import CancelsUnderWay
from localray.client.calls.history import History
from localray.client.calls.lineage import Lineage
from localray.client.calls.task import (
    CANCELLED,
    FINISHED,
    OVERDUE,
    READY,
    SENT,
    WAITING,
    CallIds,
    Task,
)
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry, result_id
from localray.core.config import Config
from localray.core.ids import TASK_ID_SIZE
from localray.core.text import byte_size
from localray.protocol.messages import (
    AskRoom,
    Cancel,
    Done,
    FindUnfinished,
    Progress,
    Settle,
    TimeLeft,
    Yielded,
)
from localray.protocol.peer import ignore
from localray.protocol.values import (
    MOST_INLINE,
    Blob,
    Failure,
    Value,
    blob_of,
    inline_size,
    is_escrowed,
)

_MOST_COPIES_NOTED = 8


class Tasks:
    def __init__(
        self,
        control: ControlClient,
        objects: ObjectTable,
        history: History,
        ids: CallIds,
        config: Config,
    ) -> None:
        self.unfinished: dict[bytes, Task] = {}
        self.lineage = Lineage(control, objects, ids, config, self.admit)
        self.on_input_lost: Callable[[Blob, Callable[[Failure], object]], object] = ignore
        self.cancels = CancelsUnderWay(control.reactor, self._hold_back)
        # It is replaced while cancels are under way, so that other calls need no second check.
        self.may_send: Callable[[Task], bool] = objects.may_send
        self._control = control
        self._reactor = control.reactor
        self._objects = objects
        self._history = history
        self._watchdog = timeouts.Watchdog(control.reactor)
        self._children: dict[bytes, dict[bytes, Task]] = {}  # Unfinished, by their parent's id.
        self._dependents: dict[Entry, dict[bytes, int]] = {}  # How often each call takes an input.
        self._when_idle: list[Callable[[None], object]] = []
        control.handle(Cancel, lambda it: self.cancel(it.object, it.force, it.recursive, False))
        control.handle(AskRoom, self._on_ask_room)
        # The answer goes through the queue, behind the calls and the blobs that wait there.
        control.handle(FindUnfinished, partial(control.reactor.call_soon, self._find_unfinished))
        control.on_failure.append(self._fail_all)

    def wait_until_idle(self, timeout: float) -> None:
        """From a calling thread."""

        def start(finish: Callable[[None], object]) -> None:
            self._tell_when_idle(finish)
            self._reactor.call_later(timeout, finish, None)

        self._control.block(start)

    def record_sent(self, task: Task) -> None:
        """Catch up with a call that a calling thread has sent."""
        self.unfinished[task.call.id] = task
        if task.parent:
            self._children.setdefault(task.parent.id, {})[task.call.id] = task
        task.state = SENT
        task.sent_to.channel()[0].unmuter()()  # An interrupt may have left it muted.

    def admit(self, task: Task) -> None:
        self.unfinished[task.call.id] = task
        if task.parent:
            self._children.setdefault(task.parent.id, {})[task.call.id] = task
        if self._control.failure:
            self.fail(task, self._control.failure)
            return
        task.route.admit(task)
        if task.inputs:
            self._await_inputs(task)
        else:
            self._release_to_route(task)

    def _await_inputs(self, task: Task) -> None:
        task.inputs_missing = len(task.inputs)
        id = task.call.id
        for entry in task.inputs:
            if entry.value is not None:
                self._on_input(id, entry)
            elif dependents := self._dependents.get(entry):
                dependents[id] = dependents.get(id, 0) + 1
            else:
                self._dependents[entry] = {id: 1}
                entry.watchers.append(self._on_resolved)
        if task.inputs_missing:
            self._objects.fetch(entry for entry in task.inputs if entry.borrowed)

    def _on_resolved(self, entry: Entry) -> None:
        for id, times in self._dependents.pop(entry, {}).items():
            for _ in range(times):
                self._on_input(id, entry)

    def _stop_awaiting_inputs(self, task: Task) -> None:
        """An input may stay pending for ever, so it must keep nothing of a call that gave up."""
        for entry in task.inputs:
            if (dependents := self._dependents.get(entry)) and entry.value is None:
                dependents.pop(task.call.id, None)
                if not dependents:
                    del self._dependents[entry]
                    entry.watchers.remove(self._on_resolved)

    def _on_input(self, id: bytes, entry: Entry) -> None:
        self._objects.mark_read(entry)
        if (task := self.unfinished.get(id)) is None:
            return
        if isinstance(entry.value, Failure):
            # It fails through the queue, since a long chain would otherwise recurse too deeply.
            failure = errors.input_failed(task.template.name, entry.value)
            self._reactor.call_soon(self.fail, task, failure)
            return
        if (blob := blob_of(entry.value)) and blob.node not in self._control.living:
            # The call waits here. In a worker it would hold resources that the rebuild may need.
            self.lineage.recover(entry, partial(self._on_input, id))
            self.on_input_lost(blob, partial(self._give_up_on_input, id))
            return
        task.inputs_missing -= 1
        if task.inputs_missing or task.state is not WAITING:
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

    def _give_up_on_input(self, id: bytes, failure: Failure) -> None:
        if (task := self.unfinished.get(id)) and task.state is WAITING:
            self.fail(task, errors.input_failed(task.template.name, failure))

    def _release_to_route(self, task: Task, published: bool = False) -> None:
        if task.state is not WAITING:
            return
        if published or self.may_send(task):
            task.state = READY
            task.route.enqueue(task)
        elif self.cancels:
            self.cancels.after_all(partial(self._release_when_published, task))
        else:
            self._release_when_published(task)

    def _release_when_published(self, task: Task) -> None:
        if self._objects.may_send(task):
            self._release_to_route(task, True)
        else:
            self._objects.when_published(partial(self._release_to_route, task, True))

    def _hold_back(self, is_held: bool) -> None:
        self.may_send = (lambda _: False) if is_held else self._objects.may_send

    def on_progress(self, news: Progress, sender: bytes) -> None:
        task = self.unfinished.get(news.id)
        if type(news) is Yielded:
            self._on_yielded(task, news, sender)
        elif type(news) is TimeLeft and task:
            self._watchdog.watch(task, news.seconds)

    def _on_yielded(self, task: Task | None, item: Yielded, sender: bytes) -> None:
        """There is no task if it was cancelled just as it finished."""
        if type(item.value) is bytes:
            if task and task.stream:
                task.stream.on_yielded(item, sender)
            return
        has_escrow, _claims = self._claim((item.value,))
        if task and task.stream and (entry := task.stream.on_yielded(item, sender)):
            self.lineage.on_yielded(task, item.index, entry)
        if has_escrow:
            self._settle(result_id(item.id, item.index), sender)

    def _claim(self, values: Sequence[Value]) -> tuple[bool, list[Entry]]:
        """Whether a worker's values have an escrow, and entries for the blobs that it left to us.

        Keep those until the values are resolved. A blob that no entry has taken is then freed.
        """
        has_escrow, claims = False, []
        for value in values:
            if type(value) is not bytes:
                has_escrow |= is_escrowed(value)
                if (blob := blob_of(value)) and not blob.is_announced:
                    claims.append(self._objects.claim(blob))
        return has_escrow, claims

    def _settle(self, id: bytes, sender: bytes) -> None:
        """End an escrow through the queue, behind the holds that `resolve` has put there."""
        self._reactor.call_soon(self._control.send, Settle(id, sender))

    def _find_unfinished(self, request: FindUnfinished) -> None:
        self._control.reply(request, [call for call in request.calls if call in self.unfinished])

    def _on_ask_room(self, ask: AskRoom) -> None:
        if (task := self.unfinished.get(ask.call)) and task.stream:
            task.stream.on_ask(ask)
        else:
            self._control.reply(ask, 0)

    def drop_stream(self, call: bytes) -> None:
        if (task := self.unfinished.get(call)) and task.stream:
            task.stream.on_dropped()

    def on_done(self, task: Task, done: Done, sender: bytes) -> None:
        values = done.values
        if task.inputs and values and self._control.is_distributed:
            _note_copies(task.call.inputs, task.sent_to.node)
        task.sent_to = None
        task.template.seconds = math.inf if done.blocked else done.seconds
        if not values:
            self.forget_input_places(task)
            self.start_over(task)
            return
        if type(values[0]) is bytes and len(values) == 1 and not task.call.options:
            # The usual case: one result that holds nothing, of a call with no options.
            self._history.on_success(task, sender, done)
            task.state, task.inputs, task.keeps = FINISHED, (), ()
            del self.unfinished[done.id]
            if task.parent:
                self._forget_child(task, task.parent.id)
            self._objects.resolve(task.results[0], values[0])
            if self._when_idle:
                self._tell_if_idle()
            return
        self._history.on_done(task, sender, done)
        if task.stream:
            task.stream.on_reply()
        has_escrow, _claims = self._claim(values)
        if done.retry and task.retries:
            self.retry(task)
        elif len(values) == len(task.results):
            self._finish(task, values)
        else:
            self._finish(task, values * len(task.results))
        if has_escrow:
            self._settle(done.id, sender)
        for entry in task.results if task.stop_reason is CANCELLED else ():
            self._objects.mark_read(entry)  # Whoever cancelled it expects the error.

    def on_attempt_lost(self, task: Task, worker: bytes, failure: Failure) -> None:
        """This attempt will get no reply, usually because its worker has died."""
        self._control.send(Settle(task.call.id, worker))
        if task.state is FINISHED:
            return
        if task.stream:
            task.stream.on_worker_lost(worker)
        may_retry = bool(task.retries)
        if task.stop_reason is OVERDUE and task.template.options:
            failure = timeouts.killed(task)
            may_retry &= task.template.options.retry_timeouts
        if task.stop_reason is CANCELLED:
            failure, may_retry = errors.cancelled(task.call.id), False
        if not may_retry:
            self.fail(task, failure, worker)
            return
        self._history.on_failed(task, worker, failure)
        self.retry(task, is_free="preempted" in failure.facts)

    def retry(self, task: Task, *, is_free: bool = False) -> None:
        task.retries -= task.retries > 0 and not is_free
        task.attempt += 1
        if task.stop_reason is OVERDUE:
            task.stop_reason = None
        if task.inputs and task.template.function and self._control.is_distributed:
            self.start_over(task)  # Its inputs may have died with the node.
        else:
            self.hand_back(task)

    def forget_input_places(self, task: Task) -> None:
        for blob in filter(None, map(blob_of, task.call.inputs)):
            blob.move_to(b"")

    def has_lost_input(self, task: Task) -> bool:
        blobs = filter(None, map(blob_of, task.call.inputs))
        return any(blob.node not in self._control.living for blob in blobs)

    def start_over(self, task: Task) -> None:
        if task.stop_reason is CANCELLED:
            self.hand_back(task)
        else:
            task.state, task.sent_to = WAITING, None
            self._rewind(task)
            go_on = self._await_inputs if task.inputs else self._release_to_route
            self._reactor.call_soon(go_on, task)

    def hand_back(self, task: Task) -> None:
        task.sent_to = None
        if task.stop_reason is CANCELLED:
            self.fail(task, errors.cancelled(task.call.id))
        elif task.state is not FINISHED:
            task.state = READY
            self._rewind(task)
            task.route.enqueue(task, again=True)

    def _rewind(self, task: Task) -> None:
        if task.stream and task.stream.rewind():
            self.lineage.on_rewound(task)

    def fail(self, task: Task, failure: Failure, worker: bytes = b"") -> None:
        if task.state is not FINISHED:
            self._history.on_failed(task, worker, failure)
            self._finish(task, [failure] * len(task.results))
            task.route.skip_finished()

    def _fail_all(self, failure: Failure) -> None:
        for task in list(self.unfinished.values()):
            self.fail(task, failure)

    def _finish(self, task: Task, values: list[Value]) -> None:
        if task.state is WAITING:
            self._stop_awaiting_inputs(task)
        task.state = FINISHED
        del self.unfinished[task.call.id]
        if task.parent:
            self._forget_child(task, task.parent.id)
        if task.call.options:
            self._watchdog.forget(task)
        if stream := task.stream:
            values = [stream.outcome(values[0], cancelled=task.stop_reason is CANCELLED)]
        is_plain = stream is None
        for entry, value in zip(task.results, values, strict=True):
            self._objects.resolve(entry, value)
            is_plain &= type(value) is bytes
        if stream:
            stream.end(values[0])
        if not is_plain:
            self.lineage.on_finished(task)
        task.inputs = task.keeps = ()  # A route's queue may still hold the task for a while.
        self._tell_if_idle()

    def _forget_child(self, task: Task, parent: bytes) -> None:
        siblings = self._children[parent]
        del siblings[task.call.id]
        if not siblings:
            del self._children[parent]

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
            self._control.send(Cancel(object_id, force, recursive))

    def cancel_children(self, parent: bytes, then: Callable[[], object] = ignore) -> None:
        """`then` is called once those of the cancels that later calls wait for have arrived."""
        children = list(self._children.get(parent, {}).values())
        left = len(children) + 1

        def count_down() -> None:
            nonlocal left
            if not (left := left - 1):
                then()

        for task in children:
            self._cancel(task, force=False, recursive=True, then=count_down)
        count_down()

    def _cancel(
        self, task: Task, force: bool, recursive: bool, then: Callable[[], object] = ignore
    ) -> None:
        task.stop_reason = CANCELLED
        if task.state is not SENT:
            self.fail(task, errors.cancelled(task.call.id))
            then()
        else:
            task.route.cancel(task, force, recursive, then)


def _note_copies(inputs: Sequence[Value], node: bytes) -> None:
    """A call has run on this node, which therefore has its inputs now."""
    for blob in filter(None, map(blob_of, inputs)):
        if node != blob.node and node not in blob.copies:
            blob.copies = (*blob.copies, node)[-_MOST_COPIES_NOTED:]
