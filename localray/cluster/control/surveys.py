"""Answers the questions of tools by asking around. See `rpc/messages/inspection.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import msgspec

from localray.cluster.control import allocation
from localray.core.clock import Clock
from localray.rpc import messages as m
from localray.rpc.connection import Peer

if TYPE_CHECKING:
    from localray.cluster.control.control import Control

T = TypeVar("T")

_NODE_PATIENCE = 5.0  # Seconds.
_CLIENT_PATIENCE = 2.0  # Shorter, since it is no rare thing for a task to hold the GIL.


class Surveys:
    def __init__(self, control: Control, clock: Clock) -> None:
        self._control = control
        self._clock = clock
        self._deadlines: dict[Callable[[], None], float] = {}  # By the way to end each survey.

    def handle(self, asker: Peer, message: m.Message) -> None:
        match message:
            case m.MeasureNodes():
                self._ask_nodes(asker, message)
            case m.ListPins():
                self._ask_nodes(asker, message)
            case m.ForceStacks():
                self._ask_nodes(asker, message)
            case m.ListLogs(node):
                self._ask_nodes(asker, message, only=node)
            case m.ReadLog(node):
                self._ask_nodes(asker, message, only=node)
            case m.ListActivities():
                self._ask_clients(asker, message, self._control.clients)
            case m.ListUses():
                self._ask_clients(asker, message, self._control.clients)
            case m.DumpStacks(clients):
                self._ask_clients(asker, message, clients)
            case m.ReportCoverage(job):
                workers = self._control.workers.all.values()
                ids = [w.id for w in workers if w.job.id == job and w.orders]
                self._ask_clients(asker, message, ids)
            case m.DescribeAllocation():
                asker.reply(message, allocation.describe(self._control))

    def tick(self) -> None:
        for finish, deadline in list(self._deadlines.items()):
            if deadline < self._clock():
                finish()

    def _ask_nodes(self, asker: Peer, request: m.Request[list[T]], only: bytes = b"") -> None:
        nodes = [node.peer for node in self._control.living.values() if only in (b"", node.id)]
        self._gather(nodes, request, _NODE_PATIENCE, partial(asker.reply, request))

    def _ask_clients(self, asker: Peer, request: m.Request[list[T]], ids: Iterable[bytes]) -> None:
        clients = [client.peer for id in ids if (client := self._control.clients.get(id))]
        self._gather(clients, request, _CLIENT_PATIENCE, partial(asker.reply, request))

    def _gather(
        self,
        peers: Iterable[Peer],
        request: m.Request[list[T]],
        patience: float,
        answer: Callable[[list[T]], object],
    ) -> None:
        silent = set(peers)
        items: list[T] = []

        def finish() -> None:
            if self._deadlines.pop(finish, None) is not None:
                answer(items[:])

        def heard(peer: Peer, more: Iterable[T] = ()) -> None:
            items.extend(more)
            silent.remove(peer)
            if not silent:
                finish()

        self._deadlines[finish] = self._clock() + patience
        for peer in list(silent):
            # A copy, since each connection writes its own token into it.
            copy, on_answer = msgspec.structs.replace(request), partial(heard, peer)
            peer.request(copy, on_answer, on_answer)
        if not silent:
            finish()
