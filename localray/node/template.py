"""The parent of a node's workers. It has one thread, has imported localray, and runs no user code.

A warm template is forked from another template, and has imported slow libraries too.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from localray.core import gpus, shortages, system
from localray.node import guest
from localray.node.orphans import WORKER_MARK
from localray.protocol import wire
from localray.protocol.messages import (
    KillWorker,
    StartTemplate,
    StartWorker,
    TemplateImporting,
    TemplateReady,
    TemplateUnsafe,
    WorkerExited,
    WorkerStarted,
)
from localray.protocol.specs import WorkerSpec
from localray.shipping import paths, preloading, runtime_env
from localray.transport import processes, sockets
from localray.transport.blocking import BlockingConnection

_IDLE = 0.03  # Seconds without an order, after which the template counts as idle.
_LONGEST_IMPORT = 1800  # Seconds that a warm template may spend on one module before it ends.


class Template:
    def __init__(
        self, daemon: socket.socket, descriptors: socket.socket, run: Callable[[WorkerSpec], object]
    ) -> None:
        self._daemon = BlockingConnection(daemon)
        self._descriptors = descriptors  # This socket brings two for each process to be forked.
        self._run_worker = run
        # Only a parent can kill by pid safely: the pid is not reused until it has reaped.
        self._pids: dict[bytes, int] = {}
        self._workers: dict[int, bytes] = {}
        self._signals, self._signal_sender = socket.socketpair()

    def run(self, when_idle: Callable[[], object] | None = None) -> None:
        """Serve until the daemon closes the connection. `when_idle` runs in the first pause."""
        self._signal_sender.setblocking(False)
        signal.set_wakeup_fd(self._signal_sender.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        gc.freeze()
        while self._serve():
            if when_idle and self._workers and not select.select(self._sockets(), [], [], _IDLE)[0]:
                with suppress(OSError, ImportError, MemoryError):  # Each worker then imports it.
                    when_idle()
                when_idle = None
                gc.freeze()
        signal.set_wakeup_fd(-1)  # A worker's exit would otherwise write to a closed socket.

    def _sockets(self) -> list[socket.socket]:
        return [self._daemon.socket, self._signals]

    def _serve(self) -> bool:
        ready, _, _ = select.select(self._sockets(), [], [])
        if self._signals in ready:
            self._signals.recv(4096)
            self._reap()
        if self._daemon.socket not in ready:
            return True
        orders = self._daemon.read()
        for order in orders or ():
            if isinstance(order, StartWorker):
                self._start(order.spec)
            elif isinstance(order, StartTemplate):
                self._start_template(order.spec)
            elif isinstance(order, KillWorker) and order.worker in self._pids:
                processes.kill(self._pids[order.worker])
        return orders is not None

    def _start(self, spec: WorkerSpec) -> None:
        streams: list[int] = []
        try:
            _, streams = sockets.receive_descriptors(self._descriptors, 1, 2)
            pid = processes.fork(partial(self._become_worker, spec, streams))
        except OSError as error:
            why = shortages.explain(error)
            self._daemon.send([WorkerExited(spec.id, f"could not be forked. {why}")])
        else:
            self._pids[spec.id], self._workers[pid] = pid, spec.id
            self._daemon.send([WorkerStarted(spec.id, pid)])
        for stream in streams:
            os.close(stream)

    def _start_template(self, spec: WorkerSpec) -> None:
        # After a failure, the daemon sees the sockets close, and forks from this template instead.
        with suppress(OSError):
            _, (first, second) = sockets.receive_descriptors(self._descriptors, 1, 2)
            with socket.socket(fileno=first) as a, socket.socket(fileno=second) as b:
                processes.fork(partial(self._become_warm_template, spec, a, b))

    def _become_warm_template(
        self, spec: WorkerSpec, daemon: socket.socket, descriptors: socket.socket
    ) -> None:
        assert spec.preload
        self._release_parent_state()
        original = dict(os.environ)
        _set_variables(spec, runtime_env.variables(spec.env))
        sys.path[:] = paths.for_worker(spec.preload.import_path, spec.job_host == spec.node.host)
        before = dict(os.environ)
        warm = Template(daemon, descriptors, self._run_worker)
        safe_count = warm._preload(spec.preload.modules)
        set_by_libraries = dict(os.environ.items() - before.items())
        os.environ.clear()
        os.environ.update(original | set_by_libraries)  # Each worker expands its own variables.
        if safe_count < len(spec.preload.modules):
            warm._daemon.send([TemplateUnsafe(safe_count)])
        else:
            warm._daemon.send([TemplateReady()])
            warm.run()

    def _preload(self, modules: list[str]) -> int:
        def on_progress(module: str) -> None:
            # A hung import would never notice the daemon hanging up, so SIGALRM ends the process.
            signal.alarm(_LONGEST_IMPORT)
            self._daemon.send([TemplateImporting(module)])

        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        safe_count = preloading.preload(modules, on_progress)
        signal.alarm(0)
        return safe_count

    def _release_parent_state(self) -> None:
        """Close the sockets and undo the signal handling that a child has inherited."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for sock in (self._daemon.socket, self._descriptors, self._signals, self._signal_sender):
            sock.close()

    def _become_worker(self, spec: WorkerSpec, streams: list[int]) -> None:
        self._release_parent_state()
        preloading.reseed()
        for number, stream in enumerate(streams, start=1):
            os.dup2(stream, number)
            os.close(stream)
        if runtime_env.variables(spec.env).get("RAY_worker_niceness") != "0":
            os.nice(max(0, spec.config.worker_niceness - os.nice(0)))

        os.environ[WORKER_MARK] = spec.id.hex()
        try:
            os.chdir(spec.directory)
        except OSError as error:
            if spec.job_host == spec.node.host and "working_dir" not in runtime_env.parse(spec.env):
                print(f"Cannot enter the driver's directory: {error}", file=sys.stderr)

        variables, launcher, is_stale = runtime_env.variables(spec.env), "", False
        if runtime_env.needs_building(spec.env):
            from localray.node import environments

            variables, launcher, is_stale = environments.prepare(spec)
        _set_variables(spec, variables)
        os.environ.update(gpus.worker_variables(spec.gpus, os.environ))
        can_stay = system.CAN_FORK_WORKERS and not is_stale
        if launcher or not can_stay or runtime_env.needs_new_interpreter(variables):
            _exec_worker(spec, launcher)
        else:
            self._run_worker(spec)

    def _reap(self) -> None:
        exits = []
        for pid, status in processes.reap():
            if worker := self._workers.pop(pid, None):
                del self._pids[worker]
                exits.append(WorkerExited(worker, processes.describe_exit(status), not status))
        if exits:
            self._daemon.send(exits)


def _set_variables(spec: WorkerSpec, variables: dict[str, str]) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(spec.threads))
    os.environ.update(variables)


def _exec_worker(spec: WorkerSpec, launcher: str) -> None:
    """`launcher` is shell text that stands in for the interpreter."""
    path = spec.socket + b".spec"
    with open(path, "w+b") as file:
        os.unlink(path)
        try:
            file.write(wire.OPENING + wire.encode([StartWorker(spec)]))
            file.seek(0)
        except OSError as error:
            print(f"{shortages.explain(error, spec.node.directory)}.", file=sys.stderr)
            os._exit(1)
        os.set_inheritable(file.fileno(), True)
        if launcher:
            command, environment = _guest_interpreter(launcher, file.fileno())
        else:
            command, environment = processes.interpreter("worker", file.fileno())
        os.execvpe(command[0], command, environment)


def _guest_interpreter(launcher: str, spec_fd: int) -> tuple[list[str], dict[str, str]]:
    command = ["bash", "-c", f'{launcher} "$@"', "bash", guest.__file__, "worker", str(spec_fd)]
    node = json.dumps([sys.version_info[:2], system.import_path()])
    ours = {guest.NODE: node, runtime_env.IS_GUEST: "1", "PYTHONUNBUFFERED": "1"}
    return command, {**os.environ, **ours}
