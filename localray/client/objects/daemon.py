"""A client's connection to its node's daemon. All of this runs on the reactor's thread."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from localray.client.context import Context
from localray.client.control import ControlClient
from localray.core import shortages
from localray.core.background import Background
from localray.protocol import addresses
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.values import Failure
from localray.transport import sockets
from localray.transport.connection import Connection

if TYPE_CHECKING:
    from localray.store.arena import Arena
    from localray.store.notes import NotePipe

_NODE_GONE = Failure(
    "LocalRayletDiedError", "This node's daemon, which kept its objects, has ended."
)


class DaemonClient:
    """It connects on the first request, since many programs never store anything large."""

    def __init__(self, control: ControlClient, context: Context) -> None:
        # Any thread may read this. It is None until we have joined, and on a node with no arena.
        self.shared: tuple[Arena, NotePipe] | None = None
        self._control = control
        self._reactor = control.reactor
        self._context = context
        self._connection: Connection | None = None
        self._has_joined = False
        self._early: list[tuple[m.Request[Any], Callable[[Any], object]]] = []
        control.on_membership.append(self._on_membership)
        control.on_failure.append(self._on_failure)

    def request(self, request: m.Request[Any], finish: Callable[[Any], object]) -> None:
        """`finish` gets the answer, or a Failure."""
        if failure := self._control.failure or self._control.own_node_failure():
            finish(failure)
        elif self._has_joined:
            self._ask(request, finish)
        else:
            self._early.append((request, finish))
            if len(self._early) == 1:
                self._join()

    def send(self, message: m.Message) -> None:
        assert self._connection, "a request came first"
        self._connection.send(message)

    def stay_connected(self) -> None:
        """Keep the socket open until the last view of the arena is gone, and so our pins."""
        if self.shared and self._connection:
            with suppress(OSError):  # No descriptor is free.
                weakref.finalize(self.shared[0], os.close, os.dup(self._connection.fileno()))

    def close(self) -> None:
        self.shared = None  # Arrays that outlive the runtime keep the mapping itself.

    def on_node_gone(self) -> Failure:
        """From any thread. A worker ends here, so that its task is retried rather than failed."""
        self._control.on_lost()
        return self._control.failure or _NODE_GONE

    def _ask(self, request: m.Request[Any], finish: Callable[[Any], object]) -> None:
        assert self._connection
        self._connection.request(request, finish, lambda: finish(self.on_node_gone()))

    def _join(self) -> None:
        context = self._context
        try:
            if self._connection is None:
                sock = sockets.connect(addresses.node_socket(context.node.directory))
                self._connection = Connection(
                    self._reactor, sock, self._on_message, self._on_closed
                )
        except BlockingIOError:
            self._reactor.call_later(sockets.RETRY_DELAY, self._join_if_wanted)
        except OSError as error:
            self._on_mapped(error)
        else:
            name = f"{'worker' if context.is_worker else 'driver'} {os.getpid()}"
            on_loss = partial(self._on_unanswered, self._connection)
            self._connection.request(m.JoinStore(name, context.id), self._on_welcomed, on_loss)

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.Dismissed):
            self._on_welcomed(Failure("RaySystemError", message.text))

    def _on_unanswered(self, connection: Connection) -> None:
        if connection is self._connection:  # Otherwise we have hung up, after a refusal.
            self._on_closed()

    def _join_if_wanted(self) -> None:
        if self._early:
            self._join()

    def _on_welcomed(self, has_arena: bool | Failure) -> None:
        if has_arena is True:
            thread = Background("arena")  # Getting its descriptor means waiting for the daemon.
            thread.submit(self._map)
            thread.close(timeout=0)
            return
        if has_arena and self._connection:
            # A daemon that has refused us needs its descriptor back.
            refused, self._connection = self._connection, None
            refused.on_close = ignore
            refused.close()
        self._end_joining(has_arena or None)

    def _map(self) -> None:
        """On a thread of its own."""
        open_shared = partial(_open_shared, self._context.node.directory)
        outcomes: list[tuple[Arena, NotePipe] | Exception] = []
        try:
            outcomes.append(shortages.with_descriptors(open_shared))
        except Exception as error:
            outcomes.append(error.with_traceback(None))

        def report() -> None:
            for outcome in outcomes:
                self._on_mapped(outcome)

        self._reactor.call_soon(report)
        if self._reactor.stopped:
            outcomes.clear()  # The call may stay queued for ever, and would keep the arena open.

    def _on_mapped(self, outcome: tuple[Arena, NotePipe] | Exception) -> None:
        if isinstance(outcome, ConnectionError | FileNotFoundError):
            self._end_joining(self.on_node_gone())
        elif isinstance(outcome, Exception):
            self._end_joining(unusable(outcome))
        elif self._connection and not self._connection.closed:
            self.shared = outcome
            self._end_joining(None)

    def _end_joining(self, failure: Failure | None) -> None:
        """After a failure, the next request tries again."""
        self._has_joined = failure is None
        early, self._early = self._early, []
        for request, finish in early:
            if failure:
                finish(failure)
            else:
                self.request(request, finish)

    def _on_closed(self) -> None:
        self.shared = None  # The daemon has taken back our slabs, and reads our notes no more.
        if self._early:
            self._end_joining(self.on_node_gone())

    def _on_failure(self, failure: Failure) -> None:
        if self._early:
            self._end_joining(failure)

    def _on_membership(self) -> None:
        if self._connection and self._control.own_node_failure():
            # The daemon may only be frozen. Closing would end the pins of arrays that we still use.
            self._on_closed()
            self._connection.give_up_on_answers()


def unusable(error: Exception) -> Failure:
    return Failure("RaySystemError", f"Cannot use this node's store. {shortages.explain(error)}.")


def _open_shared(directory: bytes) -> tuple[Arena, NotePipe]:
    from localray.store.arena import Arena
    from localray.store.notes import NotePipe

    return Arena.of_node(directory), NotePipe(addresses.notes_pipe(directory))
