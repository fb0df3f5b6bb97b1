"""Workers that are threads. One is killed by cutting it off, and then raising in its code."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from types import FrameType
from typing import Any

from localray.client import current
from localray.client.client import Client
from localray.core import locks
from localray.core.clock import now
from localray.core.owners import Owner
from localray.core.text import printable
from localray.protocol.messages import Message, WorkerExited, WorkerStarted
from localray.protocol.peer import ignore
from localray.protocol.specs import Access, JobSpec, WorkerSpec
from localray.shipping import runtime_env
from localray.transport.reactor import Reactor
from localray.worker.mailbox import Mailbox
from localray.worker.main import run_worker
from localray.worker.output import Label
from localray.worker.process import IfRunning

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_OURS = "localray-"  # Starts the name of each thread that ends with its worker.
_INSIST = 0.1  # Seconds between two exceptions in code that goes on.

_raise_in = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def check_environment(env: str) -> None:
    fields = runtime_env.parse(env)
    if others := sorted(fields.keys() - {"config", "env_vars", "excludes", "preload_modules"}):
        raise ValueError(
            f"local_mode cannot apply runtime_env[{others[0]!r}], since its workers share this "
            "process. Leave out that field, or local_mode."
        )
    for name, value in runtime_env.variables(env).items():
        if os.environ.get(name) != value:
            raise ValueError(
                f"local_mode cannot set {name} for a worker, since its workers share this "
                f"process. Set os.environ[{name!r}] to the same value first, or leave out "
                "local_mode."
            )


class Threads:
    """What a daemon has in place of its templates."""

    def __init__(self) -> None:
        self._workers: dict[bytes, ThreadWorker] = {}  # Until their threads have ended.
        self._lock = locks.plain()
        self._is_closed = False

    def serve(self, reactor: Reactor, report: Callable[[Message], None]) -> Threads:
        self._report = partial(reactor.call_soon, report)
        return self

    def start(self, spec: WorkerSpec, streams: list[int]) -> None:
        for stream in streams:  # A thread prints to the driver's own.
            os.close(stream)
        with self._lock:
            if not self._is_closed:
                self._start(spec)

    def _start(self, spec: WorkerSpec) -> None:
        self._workers = {id: w for id, w in self._workers.items() if w.keeper.is_alive()}
        try:
            check_environment(spec.env)
            worker = ThreadWorker(spec, self._report_unless_closed)
            worker.keeper.start()
        except (ValueError, RuntimeError) as error:
            self._report(WorkerExited(spec.id, f"could not be started: {error}".rstrip(".")))
        else:
            self._workers[spec.id] = worker

    def _report_unless_closed(self, message: Message) -> None:
        """Workers end in turn, and the last must not take the end of the first for a crash."""
        if not self._is_closed:
            self._report(message)

    def kill(self, id: bytes) -> None:
        if worker := self._workers.get(id):
            worker.end("was cut off")

    def end_all(self, timeout: float) -> list[str]:
        """Returns what each worker runs whose threads have not ended in time."""
        with self._lock:
            self._is_closed = True
        for id in self._workers:
            self.kill(id)
        deadline = now() + timeout
        for worker in self._workers.values():
            worker.keeper.join(max(0, deadline - now()))
        return [w.label.name or "a worker" for w in self._workers.values() if w.keeper.is_alive()]


class ThreadWorker(Owner):
    """A `Process`. Its keeper does what the kernel and a parent would, on a thread of its own."""

    def __init__(self, spec: WorkerSpec, report: Callable[[Message], None]) -> None:
        super().__init__()
        self.label = Label()
        self.is_over = False
        name = f"{_OURS}worker-{spec.id.hex()[:6]}"
        self.keeper = threading.Thread(target=self._keep, name=f"{name}-keeper", daemon=True)
        self._main = threading.Thread(target=self._run, name=name, daemon=True)
        self._spec = spec
        self._report = report
        self._client: Client | None = None
        self._threads: set[weakref.ref[threading.Thread]] = set()  # Those that end with it.
        self._endings: SimpleQueue[WorkerExited] = SimpleQueue()
        self._on_end: list[Callable[[], object]] = []
        self._after_end: list[Callable[[], object]] = []

    # What a worker needs of its process

    def prepare(self, job: JobSpec, mailbox: Mailbox, access: Access) -> None:
        """The import path, the debugger and coverage.py are the driver's."""

    def enter(self, client: Client) -> None:
        self._client = client
        client.serializer.modules.set_shares_process(client.context.job.pid == os.getpid())
        current.neighbours[client.objects] = client
        self.on_end(client.close, then=client.store.close)  # A call may map it late.
        self.on_end(partial(current.neighbours.pop, client.objects, None))

    def on_end(self, stop: Callable[[], object], then: Callable[[], object] = ignore) -> None:
        self._on_end.append(stop)
        self._after_end.append(then)
        if self.is_over:
            self._wind_up()

    def on_interrupt(self, handler: Callable[[], None]) -> None:
        """No signal comes."""

    def interrupt(self, if_running: IfRunning) -> bool:
        assert self._client
        if not if_running(partial(_raise_in, self._main.ident, KeyboardInterrupt)):
            return False
        waits: dict[Any, Any] = self._client.waiting.in_progress.copy()
        for wakeups, (*_, thread) in waits.items():
            if thread == self._main.ident:
                wakeups.put(None)  # The exception waits for the thread's next bytecode.
        return True

    def run_exit_hooks(self) -> None:
        """They are the driver's."""

    def exit(self, code: int) -> None:
        self.end(f"exited with exit code {code}", clean=not code)

    # Its threads

    def adopt(self, thread: threading.Thread) -> None:
        super().adopt(thread)
        if thread.name.startswith(_OURS):
            thread.run = partial(self._run_quietly, thread)  # type: ignore[method-assign]
            self._threads.add(weakref.ref(thread, self._threads.discard))

    def client_of_thread(self, drivers: Client | None) -> Client | None:
        """A thread of the program's, such as a shared pool's, can outlive its worker."""
        is_orphan = self.is_over and weakref.ref(threading.current_thread()) not in self._threads
        return (is_orphan and drivers) or self._client

    def end(self, how: str, *, clean: bool = False) -> None:
        """From any thread. The first call counts."""
        self._endings.put(WorkerExited(self._spec.id, how, clean))
        self.is_over = True

    def _run(self) -> None:
        try:
            run_worker(self._spec, self)
        except Exception:
            self.end(f"failed:\n{printable(traceback.format_exc())}")
        finally:
            self.exit(1)

    def _run_quietly(self, thread: threading.Thread) -> None:
        del thread.run
        try:
            thread.run()
        except BaseException as error:
            if isinstance(error, Exception) and not self.is_over:
                traceback.print_exc()

    def _keep(self) -> None:
        self._report(WorkerStarted(self._spec.id, os.getpid()))
        self.adopt(self._main)
        try:
            self._main.start()
        except RuntimeError as error:
            self.end(f"could not be started: {error}")
        ending = self._endings.get()
        self.is_over = True
        self._stop_user_code()
        self._wind_up()
        self._report(ending)
        while threads := self._living_threads():
            for closer in self.closers.copy():
                _attempt(closer() or ignore)
            threads[0].join(_INSIST)
            self._stop_user_code()
        while self._after_end:  # Only now, or a thread could write to a descriptor that is reused.
            _attempt(self._after_end.pop())

    def _living_threads(self) -> list[threading.Thread]:
        return [thread for ref in self._threads.copy() if (thread := ref()) and thread.is_alive()]

    def _wind_up(self) -> None:
        while True:
            try:
                callback = self._on_end.pop(0)
            except IndexError:
                return
            _attempt(callback)

    def _stop_user_code(self) -> None:
        """Ours ends by itself. An exception in it could strike a lock that others need."""
        for thread in self._living_threads():
            if _is_in_user_code(sys._current_frames().get(thread.ident or 0)):
                _raise_in(thread.ident, SystemExit)


def _attempt(step: Callable[[], object]) -> None:
    try:
        step()
    except Exception:
        traceback.print_exc()  # The worker's end must still be reported, or its callers would wait.


def _is_in_user_code(frame: FrameType | None) -> bool:
    """The standard library counts as whoever has called it."""
    while frame and not (file := frame.f_code.co_filename).startswith(_PACKAGE):
        if "-packages" in file or not file.startswith((_STANDARD, "<frozen ")):
            return True
        frame = frame.f_back
    return False
