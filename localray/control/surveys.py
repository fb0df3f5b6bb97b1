"""Answers questions by asking nodes or clients. See `protocol/messages/inspection.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import TypeVar

from localray.control import allocation
from localray.control.control import Control
from localray.protocol import messages as m
from localray.protocol.peer import Peer

T = TypeVar("T")

_NODE_TIMEOUT = 5.0  # Seconds.
_CLIENT_TIMEOUT = 2.0  # This is shorter, because a task that holds the GIL often cannot answer.


class Surveys:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._polls = control.polls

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
            case m.ListMetrics():
                self._ask_clients(asker, message, self._control.clients)
            case m.DumpStacks(clients):
                self._ask_clients(asker, message, clients)
            case m.ReportCoverage(job):
                workers = self._control.workers.all.values()
                ids = [w.id for w in workers if w.job.id == job and w.orders]
                self._ask_clients(asker, message, ids)
            case m.ListTasks():
                self._collect_tasks(0, partial(asker.reply, message))
            case m.FollowTasks(seen):
                history = self._control.history
                self._collect_tasks(seen, lambda new: asker.reply(message, (history.added, new)))
            case m.FlushOutput(job):
                known = self._control.jobs.get(job)
                used = [
                    node.peer
                    for id, node in self._control.living.items()
                    if not known or id in known.nodes
                ]
                # This poll needs no timeout: the asker has its own, and a silent node soon dies.
                self._polls.ask(used, message, math.inf, lambda _: asker.reply(message, None))
            case m.DescribeAllocation():
                asker.reply(message, allocation.describe(self._control))

    def _ask_nodes(self, asker: Peer, request: m.Request[list[T]], only: bytes = b"") -> None:
        answer = partial(_reply_joined, asker, request)
        self._polls.ask(self._nodes(only), request, _NODE_TIMEOUT, answer)

    def _ask_clients(self, asker: Peer, request: m.Request[list[T]], ids: Iterable[bytes]) -> None:
        answer = partial(_reply_joined, asker, request)
        self._polls.ask(self._clients(ids), request, _CLIENT_TIMEOUT, answer)

    def _collect_tasks(self, seen: int, answer: Callable[[list[m.TaskHistory]], object]) -> None:
        """Each client first sends the rest of its history, then answers with what is unfinished."""

        def done(unfinished: list[list[m.TaskHistory]]) -> None:
            answer([*chain.from_iterable(unfinished), *self._control.history.since(seen)])

        clients = self._clients(self._control.clients)
        self._polls.ask(clients, m.ListTasks(), _CLIENT_TIMEOUT, done)

    def _nodes(self, only: bytes = b"") -> list[Peer]:
        return [node.peer for node in self._control.living.values() if only in (b"", node.id)]

    def _clients(self, ids: Iterable[bytes]) -> list[Peer]:
        return [client.peer for id in ids if (client := self._control.clients.get(id))]


def _reply_joined(asker: Peer, request: m.Request[list[T]], answers: list[list[T]]) -> None:
    asker.reply(request, list(chain.from_iterable(answers)))
