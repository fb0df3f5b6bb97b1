"""Answers questions by asking nodes or clients. See `protocol/messages/inspection.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import TypeVar

from localray.control import allocation
from localray.control.control import Control
from localray.protocol import logs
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
            case m.ListLogs():
                self._list_logs(asker, message)
            case m.ReadLog(_, name) if logs.pid_of(name) is not None:
                asker.reply(message, [self._control.output.read(message)])
            case m.ReadLog(node):
                self._ask_nodes(asker, message, only=node)
            case m.ListActivities():
                self._ask_clients(asker, message, self._control.clients)
            case m.ListUses():
                self._ask_clients(asker, message, self._control.clients)
            case m.ListMetrics():
                self._ask_clients(asker, message, self._control.clients)
            case m.FlushMetrics(job):
                self._flush_metrics(job, lambda: asker.reply(message, None))
            case m.ScrapeMetrics():
                deposits = self._control.deposits
                self._flush_metrics(b"", lambda: asker.reply(message, deposits.serve()))
            case m.DumpStacks(clients):
                self._ask_clients(asker, message, clients)
            case m.ReportCoverage(job):
                workers = self._control.workers.all.values()
                ids = [w.id for w in workers if w.job.id == job and w.orders]
                self._ask_clients(asker, message, ids)
            case m.ListTasks():
                self._list_tasks(asker, message)
            case m.CountTasks():
                self._count_tasks(asker, message)
            case m.FollowTasks():
                self._follow_tasks(asker, message)
            case m.ListStatuses():
                self._list_statuses(asker, message)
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

    def _list_logs(self, asker: Peer, request: m.ListLogs) -> None:
        def done(files: list[list[m.LogInfo]]) -> None:
            found = chain(*files, self._control.output.listing(request.node))
            asker.reply(request, sorted(found, key=attrgetter("name")))

        self._polls.ask(self._nodes(request.node), request, _NODE_TIMEOUT, done)

    def _list_tasks(self, asker: Peer, request: m.ListTasks) -> None:
        """Each client first sends the rest of its history, then answers with what is unfinished."""

        def done(unfinished: list[list[m.TaskHistory]]) -> None:
            asker.reply(request, [*chain(*unfinished), *self._control.history.since(0)])

        self._polls.ask(self._clients(self._control.clients), request, _CLIENT_TIMEOUT, done)

    def _count_tasks(self, asker: Peer, request: m.CountTasks) -> None:
        def done(unfinished: list[list[m.TaskCount]]) -> None:
            asker.reply(request, self._control.tally.including(chain(*unfinished)))

        self._polls.ask(self._prompt_clients(self._control.clients), request, _CLIENT_TIMEOUT, done)

    def _follow_tasks(self, asker: Peer, request: m.FollowTasks) -> None:
        clients, history = self._control.clients, self._control.history
        asked = set(clients)

        def done(answers: list[list[m.TaskHistory]]) -> None:
            unfinished, ended = list(chain(*answers)), history.since(request.seen)
            silent = (asked & clients.keys()) - {batch.caller for batch in unfinished}
            has_gap = request.seen + len(ended) < history.added
            asker.reply(request, m.TaskNews(history.added, ended, has_gap, unfinished, [*silent]))

        self._polls.ask(self._prompt_clients(asked), m.ListTasks(), _CLIENT_TIMEOUT, done)

    def _list_statuses(self, asker: Peer, request: m.ListStatuses) -> None:
        statuses, clients = self._control.statuses, self._control.clients

        def done(_: object) -> None:
            silent = {id for id in statuses.open if self._polls.is_overdue(clients[id].peer)}
            asker.reply(request, statuses.listing(silent))

        self._polls.ask(self._prompt_clients(statuses.open), request, _CLIENT_TIMEOUT, done)

    def _flush_metrics(self, job: bytes, done: Callable[[], object]) -> None:
        ids = [id for id, client in self._control.clients.items() if job in (b"", client.job.id)]
        peers = self._prompt_clients(ids)
        self._polls.ask(peers, m.FlushMetrics(), _CLIENT_TIMEOUT, lambda _: done())

    def _prompt_clients(self, ids: Iterable[bytes]) -> list[Peer]:
        """A page asks every second, and must not wait each time for a client that is stuck."""
        return [peer for peer in self._clients(ids) if not self._polls.is_overdue(peer)]

    def _nodes(self, only: bytes = b"") -> list[Peer]:
        return [node.peer for node in self._control.living.values() if only in (b"", node.id)]

    def _clients(self, ids: Iterable[bytes]) -> list[Peer]:
        return [client.peer for id in ids if (client := self._control.clients.get(id))]


def _reply_joined(asker: Peer, request: m.Request[list[T]], answers: list[list[T]]) -> None:
    asker.reply(request, list(chain.from_iterable(answers)))
