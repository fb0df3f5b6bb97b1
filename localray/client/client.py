"""A process's connection to the cluster, and the parts that work through it."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from queue import Empty
from typing import Any, TypeVar

from localray.client import errors, portability
from localray.client.actors import Actors
from localray.client.console import Console
from localray.client.context import Context
from localray.client.history import History
from localray.client.lineage import Lineage
from localray.client.objects import Objects
from localray.client.serializer import Serializer
from localray.client.storage import storage_for
from localray.client.task_queues import TaskQueues
from localray.client.tasks import Tasks
from localray.client.waiting import Waiting
from localray.core.clock import now
from localray.core.wake_queue import WakeQueue
from localray.exceptions import GetTimeoutError
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.values import Failure
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

R = TypeVar("R")

_SHUT_DOWN = Failure("RaySystemError", "shutdown() was called while this was unfinished.")
_CONTROL_LOST = Failure(
    "RaySystemError",
    "The cluster has ended: its control process is gone. Call shutdown(), then init() again.",
)


class Client:
    def __init__(self, reactor: Reactor, control: Connection, context: Context) -> None:
        self.reactor = reactor
        self.control = control
        self.context = context
        self.failure: Failure | None = None  # Once set, everything fails with it.
        self.on_interrupt: Callable[[m.Interrupt], bool] = lambda _: False  # Set by a worker.
        self.on_lost: Callable[[], object] = ignore
        self.handlers: dict[type, Callable[[Any], object]] = {}  # For the messages of tools.
        self.on_abandon: list[Callable[[], object]] = []
        self.after_close: list[Callable[[], object]] = []

        self.living = {context.node.id}  # The nodes.
        self.is_distributed = False  # There is another node, or has been.

        self.console = Console()
        self.objects = Objects(self)
        self.storage = storage_for(self)
        self.serializer = Serializer(self)
        self.waiting = Waiting(self)
        self.history = History(self)
        self.tasks = Tasks(self)
        self.lineage = Lineage(self)
        self.task_queues = TaskQueues(self)
        self.actors = Actors(self)

        control.on_message, control.on_close = self._on_message, self._on_control_closed
        self._thread = threading.Thread(target=self._run, name="localray-reactor", daemon=True)

    # From calling threads

    def start(self) -> None:
        self._thread.start()

    def ask(self, request: m.Request[R]) -> R:
        """Ask control, and wait for the answer."""
        wakeups: WakeQueue[Any] = WakeQueue()
        self.control.request_soon(request, wakeups.put, lambda: wakeups.put(self.failure))
        answer: R = self.hear(wakeups, None)
        return answer

    def ask_briefly(self, request: m.Request[Any], timeout: float) -> None:
        """Wait for the answer, the end of the timeout or the loss of control."""

        def start(finish: Callable[[None], object]) -> None:
            self.control.request(request, finish, lambda: finish(None))
            self.reactor.call_later(timeout, finish, None)

        self.block(start)

    def flush(self, timeout: float) -> None:
        """Hand over our history, and wait for the job's output so far. A node may be frozen."""
        self.reactor.call_soon(self.history.flush)
        self.ask_briefly(m.FlushOutput(self.context.job_id), timeout)

    def collect_coverage(self) -> None:
        """Call before workers are killed: those in mid-call have lines yet to report."""
        if self.context.job.coverage:
            self.ask_briefly(m.ReportCoverage(self.context.job_id), timeout=5)

    def tell(self, request: m.Request[Any]) -> None:
        """Ask control, without waiting. Calls and replies that follow do wait until it is done."""
        self.control.send_soon(request)
        self.objects.mark_published()

    def block(
        self, start: Callable[[Callable[[Any], object]], object], deadline: float | None = None
    ) -> Any:
        """Run `start` on the reactor, and wait for what it passes to its argument."""
        wakeups: WakeQueue[Any] = WakeQueue()
        self.reactor.call_soon(start, wakeups.put)
        return self.hear(wakeups, deadline)

    def hear(self, wakeups: WakeQueue[Any], deadline: float | None) -> Any:
        """Wait for what the reactor puts there. A failure is raised."""
        self.check_can_block()
        try:
            outcome = wakeups.get(None if deadline is None else deadline - now())
        except Empty:
            raise GetTimeoutError("Get timed out: an object is still being fetched.") from None
        if isinstance(outcome, Failure):
            raise errors.build(outcome)
        return outcome

    def check_can_block(self) -> None:
        if self.reactor.stopped:
            raise errors.build(self.failure or _SHUT_DOWN)
        if self.on_reactor():
            raise RuntimeError(
                "A __del__ method or a signal handler cannot wait for localray here: it has "
                "interrupted localray's own work. Wait in an explicit close() method instead."
            )

    def on_reactor(self) -> bool:
        """Whether the reactor would stand still while this thread waited."""
        thread = threading.get_ident()
        return thread == self.reactor.thread_id or thread in self.reactor.lock_holders

    def close(self) -> None:
        try:
            self.reactor.call_soon(self.reactor.stop)
            if not self.on_reactor():
                self._thread.join()
            self.console.close()
            self.waiting.close()
        finally:
            for callback in self.after_close:
                callback()

    def abandon(self) -> None:
        """In a forked child, where no thread of ours exists: drop the parent's descriptors."""
        self.failure = _SHUT_DOWN
        self.reactor.abandon()
        for callback in self.on_abandon:
            callback()

    # From the reactor's thread

    def request(self, request: m.Request[R], on_answer: Callable[[R], object]) -> None:
        """If control is lost there is no answer, but then everything fails anyway."""
        self.control.request(request, on_answer, ignore)

    def on_membership(self, nodes: list[bytes]) -> None:
        self.is_distributed |= self.living != set(nodes)
        self.living = set(nodes)
        self.task_queues.on_membership()
        self.actors.on_membership()
        self.storage.on_membership()

    def own_node_failure(self) -> Failure | None:
        node = self.context.node
        if node.id in self.living:
            return None
        return Failure(
            "LocalRayletDiedError",
            "The worker failed to receive a response from the local raylet: this process's own "
            f"node, {node.address}, has died. Call shutdown(), then init() again.",
        )

    def _describe_tasks(self, request: m.ListTasks) -> None:
        self.history.flush()
        self.control.reply(request, [self.history.unfinished()])

    def _run(self) -> None:
        failure = _SHUT_DOWN
        try:
            self.reactor.run()
        except Exception:
            failure = Failure("RaySystemError", f"localray has a bug.\n{traceback.format_exc()}")
            self.console.notify(failure.message)
        self.reactor.stop()
        self._fail(failure)
        self.reactor.close()
        while self.reactor.calls:  # Whoever queued these before the stop is waiting.
            self.reactor.run_calls()
        self.storage.close()

    def _on_control_closed(self) -> None:
        if self.control.was_cut():
            story = f"The head at {self.context.address} cannot be reached: {self.control.error}."
            self._fail(Failure("RaySystemError", f"{story} Call shutdown(), then init() again."))
        self._fail(_CONTROL_LOST)

    def _fail(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            self.tasks.fail_all(failure)
            self.objects.fail_all(failure)
            self.task_queues.stop_using_leases()
            self.actors.disconnect_all()
            self.on_lost()

    def _on_message(self, message: m.Message) -> None:
        match message:
            case m.Granted():
                self.task_queues.on_granted(message)
            case m.Resolve(id, value):
                self.objects.on_resolved(id, value)
            case m.ActorUp() | m.ActorDown():
                self.actors.on_news(message)
            case m.Output():
                self.console.show(message)
            case m.AwaitShown():
                self.console.when_shown(self.reactor.call_soon, self.control.reply, message, None)
            case m.Notice(text):
                self.console.notify(text)
            case m.Unportable(text):
                portability.on_finding(self, text)
            case m.Refused():
                self.task_queues.on_refused(message)
            case m.Forfeited():
                self.task_queues.on_forfeited(message)
            case m.Membership(nodes):
                self.on_membership(nodes)
            case m.NodeNews():
                self.on_membership(message.applied_to(self.living))
            case m.Rebuild(blob):
                self.lineage.rebuild(blob)
            case m.ForgetLineage(blob):
                self.lineage.forget(blob)
            case m.ListTasks():
                self.reactor.call_soon(self._describe_tasks, message)  # Behind queued submissions.
            case m.WorkerLost(worker):
                self.task_queues.on_worker_lost(worker)
            case m.Cancel(id, force, recursive):
                self.tasks.cancel(id, force, recursive, borrowed=False)
            case m.AskRoom():
                self.tasks.on_ask_room(message)
            case m.Interrupt():
                self.control.reply(message, self.on_interrupt(message))
            case m.Reclaim(_, lease):
                # It marks first and looks second. A task that is about to start does the reverse.
                self.context.reclaimed = max(lease, self.context.reclaimed)
                call = self.context.main_call
                self.control.reply(message, call.id if call else b"")
            case m.ListActivities() | m.ListUses() | m.DumpStacks():
                from localray.client import introspection

                self.reactor.call_soon(introspection.answer, self, message)
            case _ if handler := self.handlers.get(type(message)):
                handler(message)
