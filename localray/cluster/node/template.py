"""The parent of a node's workers: one thread, everything imported, no user code ever run."""

import gc
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial

from localray.cluster import processes
from localray.core import gpus, runtime_env, system
from localray.rpc import sockets, wire
from localray.rpc.blocking import BlockingConnection
from localray.rpc.messages import KillWorker, StartWorker, WorkerExited, WorkerStarted
from localray.rpc.specs import WorkerSpec

_WORKER_MARK = "LOCALRAY_WORKER"  # Inherited by what a worker starts.


class Template:
    def __init__(
        self, daemon: socket.socket, pipes: socket.socket, run: Callable[[WorkerSpec], object]
    ) -> None:
        self._daemon = BlockingConnection(daemon)
        self._pipes = pipes  # Brings the stdout and stderr of each worker to be started.
        self._run_worker = run
        # Only a parent can kill by pid safely: the pid is not reused until it has reaped.
        self._pids: dict[bytes, int] = {}
        self._workers: dict[int, bytes] = {}
        self._signals, self._signal_sender = socket.socketpair()

    def run(self) -> None:
        self._signal_sender.setblocking(False)
        signal.set_wakeup_fd(self._signal_sender.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        gc.freeze()
        try:
            while self._serve():
                pass
        finally:
            processes.kill_session(os.getsid(0))

    def _serve(self) -> bool:
        ready, _, _ = select.select([self._daemon.socket, self._signals], [], [])
        if self._signals in ready:
            self._signals.recv(4096)
            self._reap()
        if self._daemon.socket not in ready:
            return True
        orders = self._daemon.read()
        for order in orders or ():
            if isinstance(order, StartWorker):
                self._start(order.spec)
            elif isinstance(order, KillWorker) and order.worker in self._pids:
                processes.kill(self._pids[order.worker])
        return orders is not None

    def _start(self, spec: WorkerSpec) -> None:
        _, streams = sockets.receive_descriptors(self._pipes, 1, 2)
        try:
            pid = processes.fork(partial(self._become_worker, spec, streams))
        except OSError as error:
            self._daemon.send([WorkerExited(spec.id, f"could not be started: {error}")])
        else:
            self._pids[spec.id], self._workers[pid] = pid, spec.id
            self._daemon.send([WorkerStarted(spec.id, pid)])
        for stream in streams:
            os.close(stream)

    def _become_worker(self, spec: WorkerSpec, streams: list[int]) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for sock in (self._daemon.socket, self._pipes, self._signals, self._signal_sender):
            sock.close()
        for number, stream in enumerate(streams, start=1):
            os.dup2(stream, number)
            os.close(stream)
        os.nice(max(0, spec.config.worker_niceness - os.nice(0)))

        os.environ[_WORKER_MARK] = spec.id.hex()
        try:
            os.chdir(spec.directory)
        except OSError as error:
            print(f"Cannot enter the driver's directory: {error}", file=sys.stderr)

        variables, launcher = runtime_env.variables(spec.env), ""
        if runtime_env.plugin_fields(spec.env):
            from localray.cluster.node import plugins

            built = plugins.build(spec.env, spec.node.directory)
            variables = built.env_vars
            if built.command_prefix or built.py_executable != sys.executable:
                launcher = " ".join([*built.command_prefix, "exec", built.py_executable])
        os.environ.setdefault("OMP_NUM_THREADS", str(spec.threads))
        os.environ.update(variables)
        os.environ.update(gpus.worker_variables(spec.gpus, os.environ))
        if launcher or not system.CAN_FORK_WORKERS or runtime_env.needs_new_interpreter(variables):
            _exec_worker(spec, launcher)
        else:
            self._run_worker(spec)

    def _reap(self) -> None:
        exits = []
        while self._workers:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            worker = self._workers.pop(pid)
            del self._pids[worker]
            exits.append(WorkerExited(worker, processes.describe_exit(status), clean=not status))
        if exits:
            self._daemon.send(exits)
            self._kill_orphans()

    def _kill_orphans(self) -> None:
        """End what dead workers started. A process that began its own session is spared."""
        session = os.getsid(0)
        others = set(system.session_members(session)) - {session, os.getpid(), *self._workers}
        for pid in others:
            if not self._serves_a_living_worker(pid):
                processes.kill(pid)

    def _serves_a_living_worker(self, pid: int) -> bool:
        import psutil

        try:
            process = psutil.Process(pid)
            if any(ancestor.pid in self._workers for ancestor in process.parents()):
                return True
            return bytes.fromhex(process.environ().get(_WORKER_MARK, "")) in self._pids
        except (psutil.Error, ValueError):
            return False


def _exec_worker(spec: WorkerSpec, launcher: str) -> None:
    """`launcher` is shell text that stands in for the interpreter."""
    path = spec.socket + b".spec"
    with open(path, "w+b") as file:
        os.unlink(path)
        file.write(wire.PREAMBLE + wire.encode([StartWorker(spec)]))
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        command, environment = processes.interpreter("worker", file.fileno())
        if launcher:
            command = ["bash", "-c", f'{launcher} "$@"', "bash", *command[1:]]
        os.execvpe(command[0], command, environment)
