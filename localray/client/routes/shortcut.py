"""Lets `get` take a quick reply straight from the socket, so that no thread sleeps or wakes.

It applies to a call that its thread has just sent itself, while the reactor has yet to hear of
it: the note of the sending is all that its queue holds. The thread only peeks at the socket. If
a plain reply comes in time, it takes the reply and the note away in one step, and the reactor
never learns of the call. In every other case nothing has changed, and the reactor carries on.
"""

from __future__ import annotations

from functools import partial

from localray.client.calls.history import History
from localray.client.calls.task import FINISHED, SENT_UNRECORDED, Task
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.core import atomic, system
from localray.protocol.messages import Done
from localray.transport.reactor import Reactor

_QUICK = 100e-6  # Seconds. The shortcut is tried only when the last such call took less.


class Shortcut:
    def __init__(self, reactor: Reactor, objects: ObjectTable, history: History) -> None:
        self._reactor = reactor
        self._objects = objects
        self._history = history

    def take_reply(self, entry: Entry, may_sleep: bool) -> None:
        """Give the entry its value, if the reply to its call comes at once."""
        reactor = self._reactor
        try:
            if system.CAN_MUTE and reactor.calls:
                reactor.run_if_idle(self._take, entry, may_sleep)
        except BaseException:
            reactor.wake()  # An interrupt may have left the socket muted.
            raise
        finally:
            if entry.watchers and entry.value is not None:  # Another thread waits for it too.
                reactor.call_soon(self._objects.tell_watchers, entry)

    def _take(self, entry: Entry, may_sleep: bool) -> bool:
        calls, history = self._reactor.calls, self._history
        task = calls[0][1][0] if len(calls) == 1 and calls[0][1] else None
        if type(task) is not Task or task.state is not SENT_UNRECORDED or task.results != (entry,):
            return False
        if task.template.seconds > _QUICK or task.stream or not history.has_room(task):
            return False
        connection, worker = task.sent_to.channel()
        try:
            connection.mute()
            done, consume = connection.peek(may_sleep=may_sleep)
            if type(done) is not Done or done.id != task.call.id:
                return False
            if not done.values or type(done.values[0]) is not bytes:
                return False
            task.template.seconds = done.seconds
            atomic.run_all(
                consume,
                partial(setattr, entry, "value", done.values[0]),
                history.deferred_success(task, worker, done),
                connection.unmuter(),
                calls.popleft,
            )
            task.state = FINISHED
            return True
        finally:
            if entry.value is None:
                connection.unmuter()()  # If an interrupt skips this, `record_sent` does it.
