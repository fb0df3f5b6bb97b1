"""A node's daemon: it starts workers for control, forwards their output and keeps the store."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple, Protocol
from weakref import WeakValueDictionary

from localray.core import gpus, shortages
from localray.core.background import Background
from localray.core.text import printable
from localray.node.heartbeats import HeartbeatSender
from localray.node.inspector import Inspector
from localray.node.logs import append_to_log, limit_runtime_log
from localray.node.output import Lines, OutputPipe
from localray.node.storage import Storage
from localray.node.throttle import Throttle
from localray.node.troubles import Troubles
from localray.protocol import addresses, receipts
from localray.protocol.messages import (
    AuditNow,
    AwaitShown,
    FlushOutput,
    Free,
    IsWritten,
    JoinAsNode,
    KillWorker,
    Launch,
    Leaving,
    Membership,
    Message,
    NodeNews,
    Output,
    StartWorker,
    TakeCopy,
    WorkerExited,
    WorkerStarted,
)
from localray.protocol.peer import ignore
from localray.protocol.specs import NodeInfo, WorkerSpec
from localray.transport import directories, discovery, network, sockets
from localray.transport.connection import serve
from localray.transport.reactor import Reactor
from localray.transport.refusing import Refuser

if TYPE_CHECKING:
    from localray.node.gateway import Gateway

_LOG_CHECK_PERIOD = 10
_LEAVING_TIMEOUT = 2


class Starter(Protocol):
    """Reports one WorkerExited for each worker. It takes over `streams`, stdout and stderr."""

    def start(self, spec: WorkerSpec, streams: list[int]) -> None: ...
    def kill(self, id: bytes) -> None: ...


class _Worker(NamedTuple):
    spec: WorkerSpec
    stdout: OutputPipe
    stderr: OutputPipe


class Daemon:
    def __init__(
        self,
        launch: Launch,
        directory: directories.Directory | None,
        new_starter: Callable[[Reactor, Callable[[Message], None]], Starter],
    ) -> None:
        self._launch = launch
        self._spec = spec = launch.node
        self._reactor = reactor = Reactor()
        self._port = launch.node_port
        if directory is None:
            self._port, directory = _claim_directory(launch)
        self._directory = directory
        self._config = launch.config
        self._workers: dict[bytes, _Worker] = {}
        self._throttles: WeakValueDictionary[bytes, Throttle] = WeakValueDictionary()  # By job.
        self._background = Background("chores")
        self._is_cut_off = False
        self._starter = new_starter(reactor, self._on_report)
        self._control = network.connect(
            launch.access, reactor, launch.access.control, self._on_order, self._on_control_closed
        )
        self._storage = Storage(
            reactor, launch.access, spec, directory.path, self._control, self._stop
        )
        self._troubles = Troubles(reactor, self._control, addresses.address(spec.ip, self._port))
        self._storage.on_trouble = self._troubles.report
        self._storage.check_reserve = shortages.check_reserve
        self._gateway: Gateway | None = None
        self._inspector = Inspector(
            reactor, spec, directory.path, self._control, self._storage.store, self._troubles
        )

    def serve(self) -> None:
        """Until control is gone, or the node is stopped."""
        launch, reactor, path = self._launch, self._reactor, self._directory.path
        with (
            sockets.listen(addresses.node_socket(path)) as clients,
            sockets.listen(addresses.arena_socket(path)) as mappers,
            closing(Refuser("This node's daemon")) as refuser,
        ):
            storage, on_paused = self._storage, self._on_accepting_paused
            serve(reactor, clients, storage.accept_client, on_paused, refuser=refuser)
            serve(reactor, mappers, storage.hand_over_arena, on_paused)
            info = self._describe()
            if launch.node_listeners:
                self._open_gateway(info)
            self._control.send(JoinAsNode(info))
            self._background.submit(self._sweep)
            reactor.call_later(_LOG_CHECK_PERIOD, self._limit_log)
            HeartbeatSender(
                reactor, launch.access, self._config, info.id, self._control, self._give_up
            ).start()
            try:
                reactor.run()
            except Exception as error:
                # The books of the store or of the workers may be wrong now. Control can recover
                # from the loss of a node, but nothing could from a block that two blobs share.
                self._troubles.report_last(error)
                raise

    def stop(self) -> None:
        """From any thread."""
        self._reactor.call_soon(self._reactor.stop)

    def close(self) -> None:
        """Give up all that the end of a process would."""
        for worker in self._workers.values():
            worker.stdout.close()
            worker.stderr.close()
        self._reactor.abandon()
        self._background.close(_LEAVING_TIMEOUT)
        self._inspector.close(_LEAVING_TIMEOUT)
        self._storage.close(_LEAVING_TIMEOUT)
        self._directory.remove()

    def _open_gateway(self, info: NodeInfo) -> None:
        from localray.node.gateway import Gateway

        access, listeners = self._launch.access, self._launch.node_listeners
        self._gateway = Gateway(
            self._reactor, access, info, self._storage, listeners, self._on_accepting_paused
        )

    def _on_accepting_paused(self, error: OSError) -> None:
        self._troubles.report("makes new connections wait", f"{shortages.explain(error)}.")

    def _on_control_closed(self) -> None:
        if self._control.was_cut():
            self._give_up(f"the head cannot be reached ({self._control.error})")
        self._reactor.stop()

    def _give_up(self, because: str) -> None:
        print(f"This node has ended itself, because {because}.", file=sys.stderr)
        self._is_cut_off = True
        self._reactor.stop()

    def _stop(self, graceful: bool) -> None:
        if graceful:
            self._control.send(Leaving())  # Control answers by closing the connection.
            self._reactor.call_later(_LEAVING_TIMEOUT, self._reactor.stop)
        else:
            self._crash()

    def _crash(self) -> None:
        self._reactor.stop()

    def _sweep(self) -> None:
        with self._troubles.surviving("could not delete the files of ended processes"):
            directories.sweep(directories.socket_root(), self._spec.spill_root)

    def _describe(self) -> NodeInfo:
        return NodeInfo(
            id=self._spec.id,
            ip=self._spec.ip,
            port=self._port,
            hostname=printable(socket.gethostname()),
            pid=os.getpid(),
            directory=self._directory.path,
            resources=self._spec.resources,
            gpus=self._spec.gpus,
            gpus_are_named=bool(gpus.limiting_variable(os.environ)),
            labels=self._spec.labels,
            host=self._launch.access.host,
        )

    def _on_order(self, message: Message) -> None:
        match message:
            case Free(id):
                self._storage.free(id)
            case StartWorker(spec):
                self._start_worker(spec)
            case Membership(living):
                self._storage.transfers.on_membership(living)
                if self._gateway:
                    self._gateway.on_membership(living)
            case NodeNews():
                self._on_order(Membership(message.applied_to(self._storage.transfers.living)))
            case IsWritten(id):
                self._control.reply(message, self._storage.is_written(id))
            case TakeCopy():
                self._storage.take_copy(message)
            case AuditNow():
                self._control.reply(message, self._storage.audit_now())
            case KillWorker(id):
                self._starter.kill(id)
            case FlushOutput(job):
                for worker in self._workers.values():
                    if worker.spec.job_id == job:
                        worker.stdout.flush()
                        worker.stderr.flush()
                # The answer queues behind the writes to the log, so that those are done too.
                self._background.submit(self._reactor.call_soon, self._control.reply, message, None)
            case _:
                self._inspector.handle(message)

    def _start_worker(self, spec: WorkerSpec) -> None:
        pipes: list[OutputPipe] = []
        fresh = Throttle(spec.job_id, self._forward, self._confirm_shown)
        throttle = self._throttles.setdefault(spec.job_id, fresh)
        try:
            for is_stderr in (False, True):
                lines = Lines(spec.job_id, is_stderr=is_stderr)
                pipes.append(OutputPipe(self._reactor, lines, throttle))
            shortages.check_reserve(pipes[-1].write_end)
        except OSError as error:
            why = shortages.explain(error)
            self._control.send(WorkerExited(spec.id, f"could not be started by its daemon. {why}"))
            for pipe in pipes:
                pipe.close()
                os.close(pipe.write_end)
        else:
            self._workers[spec.id] = _Worker(spec, *pipes)
            self._starter.start(spec, [pipe.write_end for pipe in pipes])

    def _on_report(self, message: Message) -> None:
        self._inspector.on_report(message)
        match message:
            case WorkerStarted(id, pid):
                self._workers[id].stdout.start(pid)
                self._workers[id].stderr.start(pid)
            case WorkerExited(id):
                worker = self._workers.pop(id)
                worker.stdout.close()
                worker.stderr.close()
                message.last_words = "\n".join(worker.stderr.lines.recent)
                message.receipt = receipts.collect(worker.spec.socket)
                for path in (worker.spec.socket, addresses.handover_socket(worker.spec.socket)):
                    with suppress(OSError):
                        os.unlink(path)
        self._control.send(message)

    def _forward(self, output: Output) -> None:
        self._control.send(output)
        if output.lines and self._spec.keep_logs:
            self._background.submit(self._append_to_log, output)

    def _confirm_shown(self, job: bytes, then: Callable[[], None]) -> None:
        def on_shown(_: None) -> None:
            self._background.submit(self._reactor.call_soon, then)  # Behind the log's writes.

        self._control.request(AwaitShown(job), on_shown, ignore)

    def _limit_log(self) -> None:
        self._background.submit(limit_runtime_log, self._spec.log_directory)
        self._reactor.call_later(_LOG_CHECK_PERIOD, self._limit_log)

    def _append_to_log(self, output: Output) -> None:
        try:
            append_to_log(self._spec.log_directory, output)
        except OSError as error:
            why = shortages.explain(error, self._spec.log_directory)
            self._troubles.report("leaves workers' output out of its log for now", f"{why}.")


def _claim_directory(launch: Launch) -> tuple[int, directories.Directory]:
    try:
        port, directory = directories.claim_port(launch.node_port)
    except FileExistsError:  # By chance, a private runtime has made up this very number.
        port, directory = launch.node_port, directories.claim_port()[1]
    discovery.leave_notes(directory.path, launch.access)
    return port, directory
