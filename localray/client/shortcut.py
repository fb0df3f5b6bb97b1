"""Lets `get` take a quick reply straight from the socket, so that no thread sleeps or wakes.

It applies to a call that its thread has just sent itself, while the reactor has yet to hear of
it: the note of the sending is all that its queue holds. The thread only peeks at the socket. If
a plain reply comes in time, it takes the reply and the note away in one step, and the reactor
never learns of the call. In every other case nothing has changed, and the reactor carries on.
"""

from __future__ import annotations

from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING

from localray.client.refs import Entry
from localray.client.tasks import Task
from localray.core import system
from localray.protocol.messages import Done

if TYPE_CHECKING:
    from localray.client.client import Client

_QUICK = 100e-6  # Seconds. It is tried only when the last such call took less.

_call = methodcaller("__call__")


def take_reply(client: Client, entry: Entry) -> None:
    try:
        if system.CAN_MUTE and client.reactor.calls:
            client.reactor.run_if_idle(_take, client, entry)
    except BaseException:
        client.reactor.wake()  # An interrupt may have left the socket muted.
        raise
    finally:
        if entry.watchers and entry.value is not None:  # Another thread waits for it too.
            client.reactor.call_soon(client.objects.tell_watchers, entry)


def _take(client: Client, entry: Entry) -> bool:
    calls, history = client.reactor.calls, client.history
    task = calls[0][1][0] if len(calls) == 1 and calls[0][1] else None
    if type(task) is not Task or task.ready or not task.sent_to or task.results != (entry,):
        return False
    if task.template.seconds > _QUICK or task.stream or not history.has_room(task):
        return False
    connection, worker = task.sent_to.channel()
    try:
        connection.mute()
        done, consume = connection.peek()
        if type(done) is not Done or done.id != task.call.id:
            return False
        if not done.values or type(done.values[0]) is not bytes:
            return False
        task.template.seconds = done.seconds
        steps = (
            consume,
            partial(setattr, entry, "value", done.values[0]),
            history.deferred_success(task, worker, done),
            connection.unmuter(),
            calls.popleft,
        )
        list(map(_call, steps))  # All are C functions, so no interrupt can come between them.
        return True
    finally:
        if entry.value is None:
            connection.unmuter()()  # If an interrupt skips this, the note's handler does it.
