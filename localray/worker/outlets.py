"""Where the items of a running generator go: to the caller at once, or into the call's reply."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable

from localray.client.client import Client
from localray.client.refs import Entry, result_id
from localray.core.clock import now
from localray.protocol.messages import STRETCH, UNLIMITED, AskRoom, Call, Done, Yielded
from localray.protocol.peer import ignore
from localray.protocol.values import Value, inline_size
from localray.worker.mailbox import Channel
from localray.worker.replies import NOTHING, Replies, check_fit, format_error

_WATCH_AFTER = 0.1  # Seconds. A shorter stream is not worth a message to control.


class Outlet(ABC):
    """Takes items while `count < room`. A room of 0 ends the generator, and any other pauses it."""

    def __init__(self, client: Client, replies: Replies, channel: Channel, call: Call) -> None:
        assert call.options
        self.count = 0
        self.room = UNLIMITED
        self._client = client
        self._replies = replies
        self._channel = channel
        self._call = call
        self._options = call.options

    @abstractmethod
    def add(self, item: object) -> None: ...

    @abstractmethod
    def returned(self, seconds: float) -> Done: ...

    @abstractmethod
    def raised(self, error: BaseException, seconds: float) -> Done: ...

    def ask_for_room(self, then: Callable[[], object], yielded: int) -> None:
        """`then` runs on the reactor's thread, once there is more room or none is needed."""

        def on_answer(room: int) -> None:
            self.room = room
            then()

        ask = AskRoom(self._channel.caller, self._call.id, yielded)
        self._client.control.connection.request_soon(ask, on_answer, ignore)


class Streamed(Outlet):
    def __init__(self, client: Client, replies: Replies, channel: Channel, call: Call) -> None:
        super().__init__(client, replies, channel, call)
        self.room = self._options.backpressure or STRETCH
        # Control ends a task whose caller has died, but an actor must find out for itself.
        self._watch_after = now() + _WATCH_AFTER if client.context.actor else math.inf

    def add(self, item: object) -> None:
        caller, id, index = self._channel.caller, self._call.id, self.count + 1
        value, keeps = self._replies.pack(caller, self._call, item, "a yielded value")
        if keeps or not self._client.objects.may_reply():
            self._replies.confirm(caller, self._call, keeps, result_id(id, index))
        # At once, since the generator's next step may take long, hold the GIL or crash.
        self._replies.send(self._channel, Yielded(id, index, value))
        self.count = index
        if not self._options.backpressure and now() > self._watch_after:
            self._watch_after = math.inf
            self.ask_for_room(ignore, UNLIMITED)

    def returned(self, seconds: float) -> Done:
        return self._marked(self._replies.returned(self._channel.caller, self._call, None, seconds))

    def raised(self, error: BaseException, seconds: float) -> Done:
        return self._marked(self._replies.raised(self._channel.caller, self._call, error, seconds))

    def _marked(self, done: Done) -> Done:
        # Calls that are sent ahead can start out of order. Its reader may be waiting for the
        # earlier one, while the later one has the CPU and waits for that reader.
        done.blocked = self._options.backpressure > 0
        return done


class Counted(Outlet):
    """For a `num_returns` that is a number. Each item is packed before the next is made."""

    def __init__(self, client: Client, replies: Replies, channel: Channel, call: Call) -> None:
        super().__init__(client, replies, channel, call)
        self._values: list[Value] = []
        self._keeps: list[Entry] = []
        self._size = 0

    def add(self, item: object) -> None:
        if self.count == self._options.num_returns:
            raise ValueError(f"Task yielded more than num_returns={self.count} objects.")
        value, keeps = self._replies.pack(self._channel.caller, self._call, item, "a yielded value")
        self._size += inline_size(value)
        check_fit(self.count + 1, self._size)
        self._values.append(value)
        self._keeps += keeps
        self.count += 1

    def returned(self, seconds: float) -> Done:
        if self.count < (expected := self._options.num_returns):
            problem = f"Task yielded {self.count} objects, but num_returns={expected}."
            return self.raised(ValueError(problem), seconds)
        self._replies.confirm(self._channel.caller, self._call, self._keeps)
        return Done(self._call.id, self._values or [NOTHING], seconds)

    def raised(self, error: BaseException, seconds: float) -> Done:
        if not (missing := self._options.num_returns - self.count):
            print(
                f"Ignored, as every result has its value:\n{format_error(error)}", file=sys.stderr
            )
            return self.returned(seconds)
        done = self._replies.raised(self._channel.caller, self._call, error, seconds, self._keeps)
        done.values = self._values + done.values * missing
        return done


def open_outlet(client: Client, replies: Replies, channel: Channel, call: Call) -> Outlet | None:
    if not (call.options and call.options.yields):
        return None
    return (Counted if call.options.yields == "counted" else Streamed)(
        client, replies, channel, call
    )
