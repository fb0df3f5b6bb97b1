"""A client's answers to surveys. See `protocol/messages/inspection.py`. On the reactor's thread."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from localray.client import stacks
from localray.client.actors import ActorRoute
from localray.client.refs import Entry
from localray.client.task_queues import TaskQueue
from localray.client.tasks import Task
from localray.core.background import Background
from localray.core.text import printable
from localray.protocol import messages as m
from localray.protocol.stacks import worth_showing

if TYPE_CHECKING:
    from localray.client.client import Client


def answer(client: Client, request: m.Message) -> None:
    match request:
        case m.ListActivities():
            submitted = list(map(_open_call, client.tasks.unfinished.values()))
            activity = m.Activity(client.context.id, submitted, _running(client), _waits(client))
            client.control.reply(request, [activity])
        case m.ListUses():
            client.control.reply(request, _uses(client))
        case m.DumpStacks():
            thread = Background("stacks")
            thread.submit(_dump_stacks, client, request)
            thread.close(timeout=0)


def _open_call(task: Task) -> m.OpenCall:
    missing = [] if task.ready else [entry.id for entry in task.inputs if entry.value is None]
    call, route, options = (
        m.OpenCall(task.call.id, task.template.name, missing),
        task.route,
        task.call.options,
    )
    if isinstance(route, TaskQueue):
        call.task_queue = route.id
    elif isinstance(route, ActorRoute):
        call.actor, call.in_order = route.identity()
        call.group = options.group if options else ""
    if task.ready:
        call.worker = route.status(task)[1]
    return call


def _running(client: Client) -> list[bytes]:
    main = client.context.main_call
    return [main.id] if main else list(client.context.concurrent_calls)


def _waits(client: Client) -> list[m.Wait]:
    waits = []
    for call, entries, spare, timeout, thread in client.waiting.in_progress.copy().values():
        objects = [entry.id for entry in entries if entry.value is None]
        # A thread that a call has started may wait while the call gets on with something else.
        is_aside = call is client.context.main_call and thread != threading.main_thread().ident
        is_binding = timeout is None and not is_aside
        if (needed := len(objects) - spare) > 0:
            waits.append(
                m.Wait(call.id if call else b"", objects, needed, is_binding, bool(thread))
            )
    return waits


def _uses(client: Client) -> list[m.Use]:
    keepers = [(task, task.inputs, False) for task in client.tasks.unfinished.values()]
    keepers += [(task, inputs, True) for task, inputs in client.lineage.kept()]
    uses = {
        (id, task.template.name, is_lineage)
        for task, inputs, is_lineage in keepers
        for id in _held_through((*inputs, *task.keeps))
    }
    return [m.Use(client.context.id, *use) for use in uses]


def _held_through(entries: Iterable[Entry]) -> Iterator[bytes]:
    """The ids that control counts this process as holding, on account of these entries."""
    unvisited, seen = list(entries), set()
    while unvisited:
        if (entry := unvisited.pop()) not in seen:
            seen.add(entry)
            unvisited += [inner for inner in entry.keeps if isinstance(inner, Entry)]
            if entry.hold:
                yield entry.id


def _dump_stacks(client: Client, request: m.DumpStacks) -> None:
    context = client.context
    names = [printable(context.name_of(call))] if (call := context.main_call) else []
    is_busy = bool(_running(client)) or not context.is_worker
    threads = worth_showing(list(stacks.take()), is_busy=is_busy)
    stack = m.ProcessStack(context.id, names, threads)
    client.reactor.call_soon(client.control.reply, request, [stack])
