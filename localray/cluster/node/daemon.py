"""A node's daemon: it starts workers for control, forwards their output and keeps the store."""

import os
import signal
import socket
from typing import NamedTuple

from localray.cluster import directories, processes
from localray.cluster.node.forking import Forker
from localray.cluster.node.inspector import Inspector
from localray.cluster.node.orphans import kill_orphans
from localray.cluster.node.output import Lines, OutputPipe
from localray.cluster.node.storage import Storage
from localray.core import gpus, system
from localray.core.background import Background
from localray.core.text import printable
from localray.rpc import sockets
from localray.rpc.connection import Connection, serve
from localray.rpc.messages import (
    FlushOutput,
    Free,
    Heartbeat,
    JoinAsNode,
    KillWorker,
    Launch,
    Leaving,
    Membership,
    MemoryPressure,
    Message,
    Output,
    StartWorker,
    WorkerExited,
    WorkerStarted,
)
from localray.rpc.reactor import Reactor
from localray.rpc.sockets import LOCAL_IP
from localray.rpc.specs import NodeInfo, WorkerSpec

_LEAVING_TIMEOUT = 2
_ORPHAN_DELAY = 0.1


class _Worker(NamedTuple):
    spec: WorkerSpec
    stdout: OutputPipe
    stderr: OutputPipe


class Daemon:
    def __init__(
        self, launch: Launch, template_pid: int, orders: socket.socket, descriptors: socket.socket
    ) -> None:
        system.raise_descriptor_limit()
        self._spec = spec = launch.node
        self._reactor = reactor = Reactor()
        self._port, self._directory = directories.claim_port()
        self._config = launch.config
        self._workers: dict[bytes, _Worker] = {}
        self._chores = Background("chores")
        self._template_pid = template_pid
        self._hunts_orphans = False
        self._forker = Forker(reactor, orders, descriptors, self._on_report)
        control = sockets.connect(sockets.control_socket(launch.directory))
        self._control = Connection(reactor, control, self._on_order, reactor.stop)
        self._storage = Storage(reactor, spec, self._control, self._stop)
        self._inspector = Inspector(
            reactor, spec, self._directory.path, self._control, self._storage.store
        )

    def run(self) -> None:
        """Serve until control or the template is gone, then end the whole node."""
        reactor, path = self._reactor, self._directory.path
        signal.signal(signal.SIGTERM, lambda *_: reactor.call_soon(self._stop, True))
        try:
            with (
                sockets.listen(sockets.node_socket(path)) as clients,
                sockets.listen(sockets.arena_socket(path)) as mappers,
            ):
                serve(reactor, clients, self._storage.accept_client)
                serve(reactor, mappers, self._storage.hand_over_arena)
                self._control.send(JoinAsNode(self._describe()))
                self._chores.submit(self._sweep)
                self._beat()
                if self._config.memory_monitor_refresh_ms:
                    self._watch_memory()
                reactor.run()
        except BaseException:
            import traceback

            traceback.print_exc()  # The kill below would cut the usual report short.
        finally:
            self._storage.remove_files()
            self._directory.remove()
            self._sweep()
            processes.kill_session(os.getpid())

    def _stop(self, graceful: bool) -> None:
        if graceful:
            self._control.send(Leaving())  # Control answers by closing the connection.
            self._reactor.call_later(_LEAVING_TIMEOUT, self._reactor.stop)
        else:
            os.killpg(0, signal.SIGKILL)

    def _beat(self) -> None:
        self._control.send(Heartbeat())
        self._reactor.call_later(max(self._config.health_check_period_ms, 10) / 1000, self._beat)

    def _watch_memory(self) -> None:
        if self._workers:
            used, limit = system.memory_use()
            if used > limit * self._config.memory_usage_threshold:
                self._control.send(MemoryPressure(used, limit))
        self._reactor.call_later(self._config.memory_monitor_refresh_ms / 1000, self._watch_memory)

    def _sweep(self) -> None:
        directories.sweep(directories.socket_root(), self._spec.spill_root)

    def _describe(self) -> NodeInfo:
        return NodeInfo(
            id=self._spec.id,
            ip=LOCAL_IP,
            port=self._port,
            hostname=printable(socket.gethostname()),
            pid=os.getpid(),
            directory=self._directory.path,
            resources=self._spec.resources,
            gpus=self._spec.gpus,
            gpus_are_named=gpus.VISIBLE in os.environ,
            labels=self._spec.labels,
        )

    def _on_order(self, message: Message) -> None:
        match message:
            case Free(id):
                self._storage.store.free(id)
            case StartWorker(spec):
                self._start_worker(spec)
            case Membership(living):
                self._storage.transfers.on_membership(living)
            case KillWorker(id):
                self._forker.kill(id)
            case FlushOutput(job):
                for worker in self._workers.values():
                    if worker.spec.job_id == job:
                        worker.stdout.flush()
                        worker.stderr.flush()
                # Behind the log's writes, so those are done too.
                self._chores.submit(self._reactor.call_soon, self._control.reply, message, None)
            case _:
                self._inspector.handle(message)

    def _start_worker(self, spec: WorkerSpec) -> None:
        pipes: list[OutputPipe] = []
        try:
            for is_stderr in (False, True):
                lines = Lines(spec.job_id, is_stderr=is_stderr)
                pipes.append(OutputPipe(self._reactor, lines, self._forward))
        except OSError as error:
            self._control.send(WorkerExited(spec.id, f"could not be started: {error}"))
            for pipe in pipes:
                pipe.close()
                os.close(pipe.write_end)
        else:
            self._workers[spec.id] = _Worker(spec, *pipes)
            self._forker.start(spec, [pipe.write_end for pipe in pipes])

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
                if os.path.exists(worker.spec.socket):
                    os.unlink(worker.spec.socket)
                if not self._hunts_orphans:  # Once for a whole wave of exits.
                    self._hunts_orphans = True
                    self._reactor.call_later(_ORPHAN_DELAY, self._hunt_orphans)
        self._control.send(message)

    def _hunt_orphans(self) -> None:
        self._hunts_orphans = False
        pids = {self._template_pid, *(w.stdout.lines.pid for w in self._workers.values())}
        self._chores.submit(kill_orphans, {id.hex() for id in self._workers}, pids)

    def _forward(self, output: Output) -> None:
        self._control.send(output)
        self._inspector.output.add(output)
        if output.lines and self._spec.keep_logs:
            self._chores.submit(self._append_to_log, output)

    def _append_to_log(self, output: Output) -> None:
        with open(self._spec.log_directory + b"/workers.log", "a", encoding="utf-8") as log:
            log.writelines(f"({output.source}) {line}\n" for line in output.lines)
