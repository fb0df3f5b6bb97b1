"""A client's answers to surveys. See `protocol/messages/inspection.py`. On the reactor's thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from localray.client import metrics, stacks
from localray.client.calls.history import History
from localray.client.calls.task import WAITING, Task
from localray.client.calls.tasks import Tasks
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.refs import Entry
from localray.client.routes.actors import ActorRoute
from localray.client.routes.task_queues import TaskQueue
from localray.client.waiting.waits import Waiting
from localray.core.background import Background
from localray.core.text import printable
from localray.protocol import messages as m
from localray.protocol.stacks import worth_showing


class Introspection:
    def __init__(
        self,
        control: ControlClient,
        context: Context,
        tasks: Tasks,
        history: History,
        waiting: Waiting,
    ) -> None:
        self._control = control
        self._reactor = control.reactor
        self._context = context
        self._tasks = tasks
        self._history = history
        self._waiting = waiting

    def answer(self, request: m.Message) -> None:
        match request:
            case m.ListTasks():
                self._history.flush()
                unfinished = self._history.describe(self._tasks.unfinished.values())
                unfinished.caller = self._context.id
                self._control.reply(request, [unfinished])
            case m.CountTasks():
                self._history.flush()
                self._control.reply(request, self._history.count(self._tasks.unfinished.values()))
            case m.ListActivities():
                submitted = list(map(_open_call, self._tasks.unfinished.values()))
                activity = m.Activity(self._context.id, submitted, self._running(), self._waits())
                self._control.reply(request, [activity])
            case m.ListUses():
                self._control.reply(request, self._uses())
            case m.ListMetrics():
                self._control.reply(request, metrics.table.report(self._context.id))
            case m.ListStatuses():
                _in_background("statuses", partial(self._describe_statuses, request))
            case m.DumpStacks():
                _in_background("stacks", partial(self._dump_stacks, request))

    def _running(self) -> list[bytes]:
        main = self._context.main_call
        return [main.id] if main else list(self._context.concurrent_calls)

    def _waits(self) -> list[m.Wait]:
        waits = []
        for call, entries, spare, timeout, thread in self._waiting.in_progress.copy().values():
            objects = [entry.id for entry in entries if entry.value is None]
            # A thread that a call has started may wait while the call gets on with something else.
            is_aside = call is self._context.main_call and thread != threading.main_thread().ident
            is_binding = timeout is None and not is_aside
            if (needed := len(objects) - spare) > 0:
                waits.append(
                    m.Wait(call.id if call else b"", objects, needed, is_binding, bool(thread))
                )
        return waits

    def _uses(self) -> list[m.Use]:
        keepers = [(task, task.inputs, False) for task in self._tasks.unfinished.values()]
        keepers += [(task, inputs, True) for task, inputs in self._tasks.lineage.kept()]
        uses = {
            (id, task.template.name, is_lineage)
            for task, inputs, is_lineage in keepers
            for id in _held_through((*inputs, *task.keeps))
        }
        return [m.Use(self._context.id, *use) for use in uses]

    def _describe_statuses(self, request: m.ListStatuses) -> None:
        reports = [describe() for describe in self._context.publications.copy().values()]
        self._reactor.call_soon(self._show_statuses, request, reports)

    def _show_statuses(self, request: m.ListStatuses, reports: list[m.ShowStatus]) -> None:
        for report in reports:
            if report.number in self._context.publications:  # Or its last report is on its way.
                self._control.send(report)
        self._control.reply(request, [])

    def _dump_stacks(self, request: m.DumpStacks) -> None:
        context = self._context
        names = [printable(context.name_of(call))] if (call := context.main_call) else []
        is_busy = bool(self._running()) or not context.is_worker
        threads = worth_showing(list(stacks.take()), is_busy=is_busy)
        stack = m.ProcessStack(context.id, names, threads)
        self._reactor.call_soon(self._control.reply, request, [stack])


def _in_background(name: str, function: Callable[[], object]) -> None:
    thread = Background(name)
    thread.submit(function)
    thread.close(timeout=0)


def _open_call(task: Task) -> m.OpenCall:
    missing = [e.id for e in task.inputs if e.value is None and task.state is WAITING]
    call, route, options = (
        m.OpenCall(task.call.id, task.template.name, missing),
        task.route,
        task.call.options,
    )
    if isinstance(route, TaskQueue):
        call.task_queue = route.id
    elif isinstance(route, ActorRoute):
        call.actor, call.in_order = route.identity(task)
        call.group = options.group if options else ""
    if task.state is not WAITING:
        call.worker = route.status(task)[1]
    return call


def _held_through(entries: Iterable[Entry]) -> Iterator[bytes]:
    """The ids that control counts this process as holding, on account of these entries."""
    unvisited, seen = list(entries), set()
    while unvisited:
        if (entry := unvisited.pop()) not in seen:
            seen.add(entry)
            unvisited += [inner for inner in entry.keeps if isinstance(inner, Entry)]
            if entry.hold:
                yield entry.id
