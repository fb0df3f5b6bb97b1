"""Threads and event loops on the simulated kernel, shaped like those of the standard library."""

import asyncio
import sys
import traceback
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent

from tests.simulation.kernel import Killed, Queue


class Thread:
    """A `threading.Thread`."""

    def __init__(self, process, target, name, daemon):
        self.ident = None
        self._process = process
        self._target = target
        self._has_ended = False
        self._endings = Queue(process)

    def start(self):
        self.ident = id(self._process.start(self._run, self._process.kernel.lag()))

    def is_alive(self):
        return self.ident is not None and not self._has_ended

    def join(self, timeout):
        self._endings.wait(timeout)

    def _run(self):
        self._target()
        self._target, self._has_ended = None, True
        self._endings.put(None)


def wait_for_first(process, futures, return_when):
    """`concurrent.futures.wait`."""
    finished = Queue(process)
    for future in futures:
        future.add_done_callback(finished.put)
    finished.get()


class EventLoop(asyncio.BaseEventLoop):
    """The real loop, with the kernel's time and no sockets."""

    def __init__(self, process):
        super().__init__()
        self._process = process
        self._wakeups = Queue(process)
        self._selector = SimpleNamespace(select=self._sleep)

    def time(self):
        return self._process.kernel.time

    def run_forever(self):
        thread = getcurrent()
        thread.while_away = self._set_aside
        try:
            super().run_forever()
        finally:
            del thread.while_away

    def call_exception_handler(self, context):
        if self._process.alive and self._process.kernel.process is self._process:
            self._process.fail(context.get("exception") or AssertionError(context["message"]))

    def close(self):
        """Its process has died. The collector would end the coroutines at a moment of its own."""
        for task in asyncio.all_tasks(self):
            while task.get_coro().cr_frame:
                with suppress(BaseException):
                    task.get_coro().throw(GreenletExit)
        super().close()

    @contextmanager
    def _set_aside(self, is_blocked):
        """All greenlets share what asyncio keeps for each thread, so take that along."""
        task, hooks = asyncio.current_task(self), sys.get_asyncgen_hooks()
        if is_blocked and task and not self._process.may_block_a_loop():
            where = " < ".join(frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
            self._process.fail(AssertionError(f"an event loop is blocked in {where}"))
        if task:
            asyncio._leave_task(self, task)
        asyncio._set_running_loop(None)
        try:
            yield
        finally:
            asyncio._set_running_loop(self)
            sys.set_asyncgen_hooks(*hooks)
            if task:
                asyncio._enter_task(self, task)

    def _sleep(self, timeout):
        with suppress(Killed):
            self._process.kernel.preempt()
            self._wakeups.wait(timeout)
        if not self._process.alive:
            raise GreenletExit  # An actor's loop outlasts a SystemExit.
        while not self._wakeups.empty():
            self._wakeups.get()

    def _write_to_self(self):
        self._wakeups.put(None)

    def _process_events(self, events):
        pass
