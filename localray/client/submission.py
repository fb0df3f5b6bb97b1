"""Turns `.remote(...)` into a call, and hands that to its route. On the calling thread."""

from __future__ import annotations

import time
from typing import Any

from localray.client.calls.generator_items import GeneratorItems
from localray.client.calls.task import CallIds, CallTemplate, Task
from localray.client.calls.tasks import Tasks
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.serializer import Serializer
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry, creation_site, result_id
from localray.client.waiting.backlog import STRIDE, Backlog
from localray.protocol.messages import Call
from localray.protocol.values import Failure, blob_of

_FIRST_RESULT = result_id(b"", 0)
_MOST_INPUTS_SENT_NOW = 16


class Submitter:
    def __init__(
        self,
        control: ControlClient,
        objects: ObjectTable,
        serializer: Serializer,
        tasks: Tasks,
        backlog: Backlog,
        ids: CallIds,
        context: Context,
    ) -> None:
        self._control = control
        self._reactor = control.reactor
        self._objects = objects
        self._serializer = serializer
        self._tasks = tasks
        self._admit = tasks.admit
        self._backlog = backlog
        self._numbers, self._id_suffix = ids.numbers, ids.suffix
        self._context = context
        self._records_sites = context.config.record_ref_creation_sites
        self._next_weighed = 0

    def submit(self, template: CallTemplate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Task:
        objects, reactor = self._objects, self._reactor
        payload, keeps, inputs = self._serializer.pack_arguments(args, kwargs, template.name)
        for entry in inputs:
            if entry.table is not objects:
                inputs = tuple(map(objects.borrow, inputs))
                break
        id = (number := next(self._numbers)).to_bytes(8, "little") + self._id_suffix
        results: tuple[Entry, ...] = (Entry(id + _FIRST_RESULT, objects),)
        if template.returns > 1:
            results += tuple(Entry(result_id(id, i), objects) for i in range(1, template.returns))
        call = Call(id, template.target, payload, template.options)
        parent = self._context.current_call() if self._context.is_worker else None
        route, retries = template.route, template.retries
        task = Task(call, template, route, results, inputs, keeps, retries, parent, time.time())
        if number >= self._next_weighed:
            self._backlog.make_room(task)
            self._next_weighed = number + STRIDE
        if self._records_sites:
            task.site = creation_site("actor call" if template.actor else "task call")
        if template.streams and template.options:  # It waits for `start_stream`.
            task.stream = GeneratorItems(self._control, objects, id, template.options)
        elif reactor.calls or not reactor.run_if_idle(self._send_now, task):
            reactor.call_soon(self._admit, task)
        return task

    def start_stream(self, task: Task) -> None:
        """Call once the generator has a reader. An interrupt could leave it waiting for one."""
        if self._reactor.calls or not self._reactor.run_if_idle(self._send_now, task):
            self._reactor.call_soon(self._admit, task)

    def _send_now(self, task: Task) -> bool:
        """Skip the reactor when it has nothing to do first. This only reads its state."""
        if task.inputs:
            values: Any = tuple(entry.value for entry in task.inputs)
            if len(values) > _MOST_INPUTS_SENT_NOW:
                return False
            if any(value is None or type(value) is Failure for value in values):
                return False
            if self._control.is_distributed and any(map(blob_of, values)):
                return False  # The reactor must choose a node that is near those blobs.
            task.call.inputs = values
        is_clear = not self._reactor.calls and self._tasks.may_send(task)
        return is_clear and task.route.send_now(task)
