"""What a worker needs of its process. In `local_mode`, some threads stand in for one."""

from __future__ import annotations

import atexit
import importlib
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from localray.client import current
from localray.client.client import Client
from localray.core import system
from localray.protocol import stacks
from localray.protocol.peer import ignore
from localray.protocol.specs import Access, JobSpec, WorkerSpec
from localray.shipping import paths, runtime_env
from localray.shipping.choice import Way, choose
from localray.worker.mailbox import HookedChannel, Mailbox
from localray.worker.output import Label, PipeLabel

if TYPE_CHECKING:
    from localray.debugging.measuring import Measurement

EXIT_TIMEOUT = 30  # Seconds for exit hooks.

# Takes a C function, and calls it only if the call that is to be interrupted is still running.
IfRunning = Callable[[Callable[[], object]], bool]


class Process(Protocol):
    label: Label
    is_over: bool  # It has been killed. Only threads live to see that.

    def prepare(self, job: JobSpec, mailbox: Mailbox, access: Access) -> None:
        """Before there is a client."""

    def enter(self, client: Client) -> None:
        """Make it the current one."""

    def on_end(self, stop: Callable[[], object], then: Callable[[], object] = ignore) -> None:
        """These do what a process's end does by itself. `then` waits for its last thread."""

    def on_interrupt(self, handler: Callable[[], None]) -> None:
        """The handler runs on the main thread, and raises if there is reason to."""

    def interrupt(self, if_running: IfRunning) -> bool:
        """Returns whether KeyboardInterrupt is sure to come."""

    def run_exit_hooks(self) -> None: ...

    def exit(self, code: int) -> None:
        """End at once. A thread returns from this, to a worker that is cut off."""


class OwnProcess:
    is_over = False

    def __init__(self, spec: WorkerSpec) -> None:
        self.label: Label = PipeLabel()
        self._env = spec.env
        system.keep_freed_memory()
        self._measurement: Measurement | None = None
        stacks.dump_on_signal(stacks.dump_path(spec.node.directory, spec.id))

    def prepare(self, job: JobSpec, mailbox: Mailbox, access: Access) -> None:
        os.environ.update(job.secrets or {})
        is_with_driver = job.host == access.host
        runtime_env.set_import_path(self._env, paths.for_worker(job.import_path, is_with_driver))
        sys.path_importer_cache.clear()  # The template's view of these directories may be old.
        way = choose(has_packages=bool(runtime_env.sources(self._env)), shares_host=is_with_driver)
        if way is Way.PROJECT and job.project:
            from localray.worker import project

            project.install(job.project, access)
        if sys.breakpointhook is sys.__breakpointhook__:  # An IDE's debugger has its own.
            sys.breakpointhook = _on_breakpoint
        if job.coverage:
            from localray.debugging import measuring

            self._measurement = measuring.start(job.coverage)
        if self._measurement:
            mailbox.new_channel = partial(HookedChannel, self._measurement.report)

    def enter(self, client: Client) -> None:
        current.client = client
        client.depositor.take_charge()
        self.label.context = client.context
        client.on_abandon.append(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
        if self._measurement:
            self._measurement.report_through(client)
        if logging := client.context.job.logging:
            importlib.import_module("localray.client.logging_config").apply(logging)
        if hook := runtime_env.parse(self._env).get(runtime_env.HOOK):
            self.label.set(runtime_env.HOOK)
            _load_hook(hook)()

    def on_end(self, stop: Callable[[], object], then: Callable[[], object] = ignore) -> None:
        """The kernel sees to it."""

    def on_interrupt(self, handler: Callable[[], None]) -> None:
        signal.signal(signal.SIGINT, lambda *_: handler())

    def interrupt(self, if_running: IfRunning) -> bool:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        return False

    def run_exit_hooks(self) -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(EXIT_TIMEOUT)
        atexit._run_exitfuncs()  # There is no public way, short of Python's slow teardown.
        if self._measurement:
            self._measurement.report()

    def exit(self, code: int) -> None:
        os._exit(code)


def _load_hook(hook: str) -> Any:
    if hook.startswith(runtime_env.PICKLED):
        return pickle.loads(bytes.fromhex(hook.removeprefix(runtime_env.PICKLED)))
    module, _, name = hook.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _on_breakpoint(*args: Any, **kwargs: Any) -> Any:
    if os.environ.get("PYTHONBREAKPOINT"):
        return sys.__breakpointhook__(*args, **kwargs)
    from localray.debugging.debugger import stop_in

    return stop_in(sys._getframe(1), *args, **kwargs)
