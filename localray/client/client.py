"""Builds the parts through which a process uses the cluster, and closes them."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from localray.client.calls.functions import RunTimes
from localray.client.calls.history import History
from localray.client.calls.task import CallIds
from localray.client.calls.tasks import Tasks
from localray.client.console import Console
from localray.client.context import Context
from localray.client.control import SHUT_DOWN, ControlClient
from localray.client.deposits import Depositor
from localray.client.objects.local_store import LocalStore
from localray.client.objects.serializer import Serializer
from localray.client.objects.store import Store
from localray.client.objects.table import ObjectTable
from localray.client.refs import Waits
from localray.client.routes.actors import Actors
from localray.client.routes.shortcut import Shortcut
from localray.client.routes.task_queues import TaskQueues
from localray.client.submission import Submitter
from localray.client.waiting.awaiting import Awaiting
from localray.client.waiting.backlog import Backlog
from localray.client.waiting.futures import Futures
from localray.client.waiting.lending import CpuLender
from localray.client.waiting.reading import Reader
from localray.client.waiting.recoveries import Recoveries
from localray.client.waiting.waits import Waiting
from localray.protocol import messages as m
from localray.protocol.values import Failure
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

_SURVEYS = (
    m.ListTasks,
    m.CountTasks,
    m.ListActivities,
    m.ListUses,
    m.ListMetrics,
    m.ListStatuses,
    m.DumpStacks,
)


class Client:
    def __init__(self, reactor: Reactor, connection: Connection, context: Context) -> None:
        self.reactor = reactor
        self.context = context
        self.on_abandon: list[Callable[[], object]] = []
        self.after_close: list[Callable[[], object]] = []

        reactor.measure_lag()
        self.console = console = Console()
        self.control = control = ControlClient(reactor, connection, context)
        self.ids = CallIds(context.job_id)
        self.objects = objects = ObjectTable(control, self.ids.suffix, console.notify)
        self.store = self._open_store()
        self.serializer = serializer = Serializer(objects, self.store, context.job.import_path)
        self.run_times = RunTimes()
        self.history = History(control, context)
        self.depositor = Depositor(control, context)
        self.tasks = tasks = Tasks(control, objects, self.history, self.ids, context.config)
        self.task_queues = TaskQueues(control, tasks, context, console.notify)
        self.actors = Actors(control, objects, tasks, context)
        lender = CpuLender(control, context)
        recoveries = Recoveries(control, context, console.notify)
        tasks.on_input_lost = recoveries.watch_input
        self.reader = Reader(control, objects, self.store, lender, recoveries)
        shortcut = Shortcut(reactor, objects, self.history)
        self.waiting = Waiting(control, objects, self.reader, lender, shortcut, context)
        self.awaiting = Awaiting(
            control, objects, self.store, self.reader, self.waiting, lender, shortcut, context
        )
        self.futures = Futures(reactor, objects, self.reader)
        objects.waiting = Waits(self.futures.new, self.awaiting.get_async)
        backlog = Backlog(control, tasks, self.waiting)
        self.submitter = Submitter(control, objects, serializer, tasks, backlog, self.ids, context)

        control.handle(m.Output, console.show)
        control.handle(m.Notice, lambda notice: console.notify(notice.text))
        control.handle(m.AwaitShown, self._answer_when_shown)
        for survey in _SURVEYS:
            # The answer goes through the queue, so that it counts the calls that wait there.
            control.handle(survey, partial(reactor.call_soon, self._answer_survey))
        self._thread = threading.Thread(target=self._run, name="localray-reactor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def release_dropped(self) -> None:
        """Let go now of the refs and arrays that were dropped. A worker does so after calls."""
        self.store.release_dropped()
        if self.reactor.calls:
            self.reactor.wake()

    def collect_coverage(self) -> None:
        """Call before workers are killed: those in mid-call have lines yet to report."""
        if self.context.job.coverage:
            self.control.ask_briefly(m.ReportCoverage(self.context.job_id), timeout=5)

    def close(self) -> None:
        try:
            self.depositor.close()
            self.store.keep_pins_after_close()
            self.reactor.call_soon(self.reactor.stop)
            if not self.control.on_reactor():
                self._thread.join()
            self.console.close()
            self.futures.close()
        finally:
            for callback in self.after_close:
                callback()

    def abandon(self) -> None:
        """In a forked child, where no thread of ours exists: drop the parent's descriptors."""
        self.control.failure = SHUT_DOWN
        self.reactor.abandon()
        self.store.abandon()
        for callback in self.on_abandon:
            callback()

    def _open_store(self) -> Store:
        if self.context.node.host == self.context.access.host:
            return LocalStore(self.control, self.objects, self.context)
        from localray.client.objects.remote_store import RemoteStore

        return RemoteStore(self.control, self.objects, self.context)

    def _answer_when_shown(self, request: m.AwaitShown) -> None:
        self.console.when_shown(self.reactor.call_soon, self.control.reply, request, None)

    def _answer_survey(self, request: m.Request[list[Any]]) -> None:
        try:
            from localray.client.introspection import Introspection
        except OSError:  # No descriptor is free for the import. Control's poll goes on without us.
            return self.control.reply(request, [])
        parts = self.control, self.context, self.tasks, self.history, self.waiting
        Introspection(*parts).answer(request)

    def _run(self) -> None:
        failure = SHUT_DOWN
        try:
            self.reactor.run()
        except Exception:
            failure = Failure("RaySystemError", f"localray has a bug.\n{traceback.format_exc()}")
            self.console.notify(failure.message)
        self.reactor.stop()
        self.control.fail(failure)
        self.reactor.close()
        while self.reactor.calls:  # Whoever queued these before the stop is waiting.
            self.reactor.run_calls()
        self.store.close()
