"""The record of one call at its caller, be it a task or an actor's method, and its states."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from localray.client.calls.functions import Function
from localray.client.calls.generator_items import GeneratorItems
from localray.client.context import Scope
from localray.client.objects.serializer import Keeps
from localray.client.objects.table import publication_of
from localray.client.refs import Entry, result_id
from localray.protocol.messages import Call
from localray.protocol.specs import CallOptions, TaskLabel
from localray.transport.connection import Connection


class State(Enum):
    WAITING = auto()  # For its inputs, or for control to confirm the refs that it contains.
    READY = auto()  # In its route's queue.
    SENT_UNRECORDED = auto()  # Its calling thread has sent it, and the reactor has yet to know.
    SENT = auto()
    FINISHED = auto()


class StopReason(Enum):
    """Why a call is being ended early. A cancel is final, so it replaces the other reason."""

    CANCELLED = auto()
    OVERDUE = auto()  # Its worker is being killed, because it has run past its timeout.


# Looking a member up on its class is slow, and every call does so several times.
WAITING, READY, SENT_UNRECORDED, SENT, FINISHED = State
CANCELLED, OVERDUE = StopReason

# The simulator checks every assignment to `Task.state` against this table.
TRANSITIONS = {
    WAITING: {READY, SENT_UNRECORDED, FINISHED},
    # It waits again if an input is lost, and is retried in place if its lease's node dies.
    READY: {SENT, WAITING, READY, FINISHED},
    SENT_UNRECORDED: {SENT, FINISHED},  # The shortcut finishes it without the reactor.
    SENT: {READY, WAITING, FINISHED},  # It is retried or handed back, or an input is lost.
    FINISHED: set(),
}


class Destination(Protocol):
    """Where a call was sent: a lease, or the route to an actor."""

    node: bytes

    def channel(self) -> tuple[Connection, bytes]:
        """The connection that its reply comes on, and the id of the worker."""


class Route(Protocol):
    def admit(self, task: Task) -> None:
        """Hear of a call, in the order of submission."""

    def enqueue(self, task: Task, *, again: bool = False) -> None:
        """Send a ready call, when there is somewhere to send it."""

    def send_now(self, task: Task) -> bool:
        """Send a ready call from the calling thread, if nothing is in its way."""

    def cancel(
        self, task: Task, force: bool, recursive: bool, then: Callable[[], object] = ...
    ) -> None:
        """Stop a call that was sent. Call `then` once no later call could overtake that."""

    def status(self, task: Task) -> tuple[str, bytes]:
        """A ready call's state as the state API names it, and its worker if it has one."""

    def skip_finished(self) -> None:
        """A call that was not sent has failed or been cancelled."""

    def for_rebuilds(self, *, fails_if_held: bool = False) -> Route:
        """The route for a call of this one that runs again, to replace lost results."""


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
    group: str = ""  # The actor's concurrency group that runs it.
    streams: bool = False  # Its items come one by one, before its one result.
    publication: int = 0  # Of the refs that its function contains.
    seconds: float = math.inf  # How long its last call ran.
    stand_in: CallTemplate | None = None  # A task that rebuilds its results if its actor is dead.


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
    state: State = WAITING
    stop_reason: StopReason | None = None
    inputs_missing: int = 0  # While it is WAITING.
    sent_to: Any = None  # While it is sent: the `Destination` that has it.
    stream: GeneratorItems | None = None
    stand_in: CallTemplate | None = None  # Its template's, if this run rebuilds lost results.

    def turn_into_stand_in(self) -> bool:
        """For a call that has left the route to its dead actor. Returns whether it has one."""
        if not (template := self.stand_in):
            return False
        options = template.options
        if options and self.call.options:  # A replay has its own limit.
            options = replace(options, backpressure=self.call.options.backpressure)
        self.call = replace(self.call, target=template.target, options=options)
        self.template, self.stand_in = template, None
        # An error is better than a wait for the GPUs of those who read the result.
        self.route = template.route.for_rebuilds(fails_if_held=True)
        return True

    def publication(self) -> int:
        """The number that control must confirm before this call leaves. Its inputs are ready."""
        if not (self.inputs or self.keeps):
            return self.template.publication
        inside = [inner for entry in self.inputs for inner in entry.keeps]
        return max(self.template.publication, publication_of((*self.keeps, *inside)))


class CallIds:
    """Makes ids that no other process makes. Any thread may use it."""

    def __init__(self, job: bytes) -> None:
        self.numbers = itertools.count(int.from_bytes(os.urandom(7), "little"))
        self.suffix = os.urandom(12) + job
        self._object_suffix = result_id(self.suffix, 0)

    def for_call(self) -> bytes:
        return next(self.numbers).to_bytes(8, "little") + self.suffix

    def for_object(self) -> bytes:
        return next(self.numbers).to_bytes(8, "little") + self._object_suffix
