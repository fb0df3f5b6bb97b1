"""Lets `get` take a quick reply straight from the socket, so that no thread sleeps or wakes.

It applies to a call that its thread has just sent itself, while the reactor has yet to hear of
it: the note of the sending is all that its queue holds. The thread only peeks at the socket. If
a plain reply comes in time, it takes the reply and the note away in one step, and the reactor
never learns of the call. In every other case nothing has changed, and the reactor carries on.
"""

from __future__ import annotations

import os
from functools import partial
from operator import methodcaller
from threading import get_ident
from typing import TYPE_CHECKING

from localray.client.refs import Entry
from localray.client.tasks import Task
from localray.core import system
from localray.rpc.messages import Done

if TYPE_CHECKING:
    from localray.client.client import Client

_QUICK = 100e-6  # Seconds. It is tried only when the last such call took less.
_SPIN = 50e-6 if (os.cpu_count() or 1) > 1 else 0

_call = methodcaller("__call__")


def take_reply(client: Client, entry: Entry) -> None:
    reactor, thread = client.reactor, get_ident()
    if not system.CAN_MUTE or reactor.turn.locked() or thread in reactor.guests:
        return
    try:
        reactor.guests.add(thread)  # The collector may run a __del__ in here.
        with reactor.turn:
            note = reactor.calls[0][1] if len(reactor.calls) == 1 else ()
            task = note[0] if note else None
            if type(task) is Task and task.sent_to and task.results == [entry]:
                _take(client, task, entry)
    finally:
        reactor.guests.discard(thread)
        if entry.watchers and entry.value is not None:  # Another thread waits for it too.
            reactor.call_soon(client.objects.tell_watchers, entry)


def _take(client: Client, task: Task, entry: Entry) -> None:
    plan, history = task.plan, client.history
    if task.ready or plan.seconds > _QUICK or not history.has_room(task):
        return
    connection, worker = task.sent_to.channel()
    try:
        connection.mute()
        done, consume = connection.peek(_SPIN)
        is_ours = type(done) is Done and done.id == task.call.id
        if is_ours and done.values and type(done.values[0]) is bytes:
            plan.seconds = done.seconds
            steps = (
                consume,
                partial(setattr, entry, "value", done.values[0]),
                history.deferred_success(task, worker, done),
                connection.unmuter(),
                client.reactor.calls.popleft,
            )
            list(map(_call, steps))  # All are C functions, so no interrupt can come between them.
    finally:
        if entry.value is None:
            connection.unmuter()()  # If an interrupt skips this, the note's handler does it.
