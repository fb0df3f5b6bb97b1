"""A fixed number of actors that take jobs from one queue.

Each actor has a thread here, which takes a job only when its actor is free. So no job waits behind
a slow one while a process is idle, and one that has not started can be cancelled.
"""

from __future__ import annotations

import atexit
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from types import FunctionType
from typing import Any

from localray.core import locks
from localray.exceptions import RayTaskError
from localray.util import engine
from localray.util.pools import errors
from localray.util.pools.copying import pack, unpack
from localray.util.pools.process import Function, PoolProcess, globals_probe
from localray.util.pools.roster import ActorState
from localray.util.pools.supervisor import ActorSupervisor

_function_numbers = itertools.count()


class JobFunction:
    """A function, and one of `process.CALL_STYLES` to call it. The jobs of one `map` share one."""

    def __init__(self, function: Function, style: str) -> None:
        self.callable = function
        self.style = style
        # A plain function is sent to each process once. Any other may change as it is called.
        self.number = next(_function_numbers) if type(function) is FunctionType else None


class Job:
    def __init__(self, function: JobFunction, arguments: object) -> None:
        self.function = function
        self.arguments = arguments
        self.future: Future[Any] = Future()


def capacity(options: Mapping[str, Any]) -> int:
    """How many workers with these options the cluster has room for, and at most one to a CPU."""
    if not engine.is_initialized():
        engine.init(ignore_reinit_error=True)
    totals = engine.cluster_resources()
    needs = {"CPU": options.get("num_cpus") or 1, "GPU": options.get("num_gpus")}
    needs.update(options.get("resources") or {})
    return max(1, min(int(totals.get(name, 0) / need) for name, need in needs.items() if need))


class JobPool:
    """`describe_loss` makes the error for a process that died, or could not start."""

    def __init__(
        self,
        size: int | None,
        initializer: Function | None,
        initargs: Iterable[Any],
        jobs_per_process: int | None,
        options: Mapping[str, Any] | None,
        *,
        describe_loss: Callable[[BaseException], BaseException] = lambda error: error,
        finishes_at_exit: bool = False,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, but got {initializer!r}.")
        options = dict(options or {})
        self._supervisor = ActorSupervisor(engine.remote(**{"num_cpus": 0, **options})(PoolProcess))
        room = capacity(options)
        self.size = size or room
        self._probe = self._initialization = None
        if initializer is not None:
            self._probe = globals_probe(initializer)
            self._initialization = engine.put((pack((initializer, tuple(initargs))), self._probe))
        self.is_closed = self.is_terminated = False
        self.failure: BaseException | None = None  # Once set, what every job ends with.
        self.finishes_at_exit = finishes_at_exit
        self._describe_loss = describe_loss
        self._jobs_per_process = jobs_per_process
        self._may_lack_room = bool(options)
        self._lock = locks.reentrant()  # `close` may come from a finalizer.
        self._sources: SimpleQueue[Iterator[Job] | None] = SimpleQueue()
        self._source: Iterator[Job] | None = iter(())
        self._turn = locks.plain()  # To take from `_source`, which may be the user's, and block.
        self._threads: list[threading.Thread] = []

        _pools.add(self)
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)  # After the runtime's own hook, so as to run before it.
        try:
            for number in range(self.size):
                name = f"localray-pool-{number}"
                thread = threading.Thread(target=self._serve, name=name, daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self.terminate()
            raise

    def add(self, jobs: Iterable[Job]) -> bool:
        """Queue jobs, which are drawn as processes become free. False if it is too late."""
        with self._lock:
            if not self.is_closed:
                self._sources.put(iter(jobs))
            return not self.is_closed

    def close(self) -> None:
        """Let the processes end once the queue is empty."""
        with self._lock:
            self.is_closed = True
            self._sources.put(None)

    def terminate(self) -> None:
        with self._lock:
            self.is_terminated = True
            self.failure = self.failure or RuntimeError(
                "The pool was terminated before this result was ready. Collect results inside the "
                "`with` block, or call close() and join()."
            )
            self.close()
        self._supervisor.kill_all()

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    # On the pool's threads

    def _serve(self) -> None:
        process = self._start_process()
        while job := self._next_job():
            if job.future.set_running_or_notify_cancel():
                self._perform(job, process)
            del job
            if process and (process.is_dead or process.jobs_run == self._jobs_per_process):
                process.retire()
                process = self._start_process()
        if self._may_lack_room:
            with self._lock:  # The work is done, so `join` must not wait for room to come.
                self._supervisor.kill_all(ActorState.STARTING)
        if process:
            process.retire()

    def _next_job(self) -> Job | None:
        with self._turn:
            while self._source is not None:
                if job := next(self._source, None):
                    return job
                self._source = self._sources.get()
            return None

    def _perform(self, job: Job, process: _Process | None) -> None:
        error = self.failure
        if not error:
            assert process, "only a pool that has failed or finished lacks a process"
            try:
                result = process.run(job)
            except RayTaskError as raised:
                error = errors.original(raised)
            except BaseException as raised:
                error = (self.failure or self._describe_loss(raised)) if process.is_dead else raised
            else:
                job.future.set_result(result)
                return
        job.future.set_exception(error)

    def _start_process(self) -> _Process | None:
        """Start a process. If that fails so would the next, so the whole pool has failed."""
        process = None
        try:
            with self._lock:
                if self.failure or (self._source is None and self._may_lack_room):
                    return None
                if not engine.is_initialized():  # Starting an actor would start a new runtime.
                    raise RuntimeError("The runtime has been shut down. Make a new pool.")
                process = _Process(self._supervisor)
            process.start(self._initialization, self._probe)
            return process
        except BaseException as raised:
            error = raised
            if isinstance(raised, RayTaskError):
                error = errors.original(raised)
            with self._lock:
                if self._source is not None:  # Otherwise nobody needed it.
                    self.failure = self.failure or self._describe_loss(error)
            if process:
                process.retire()
            return None


class _Process:
    """One actor, as its thread sees it."""

    def __init__(self, supervisor: ActorSupervisor) -> None:
        self.jobs_run = 0
        self._supervisor = supervisor
        self._actor = supervisor.start()
        self._probe: FunctionType | None = None
        self._function: int | None = None  # The number of the function that it has.

    @property
    def is_dead(self) -> bool:
        return self._actor.state is not ActorState.READY

    def start(self, initialization: object, probe: FunctionType | None) -> None:
        handle = self._actor.handle
        self._supervisor.collect(self._actor, handle.__ray_ready__.remote())
        if initialization and engine.get(handle.initialize.remote(initialization)):
            self._probe = probe

    def run(self, job: Job) -> Any:
        function = job.function
        has_function = function.number is not None and function.number == self._function
        code = None if has_function else pack((function.callable, function.style))
        arguments = pack(job.arguments)
        is_plain = has_function and isinstance(arguments, bytes)
        ref = self._actor.handle.run.remote(
            arguments if is_plain else (code, arguments, self._probe)
        )
        self._function = None  # The call may fail before it gets to the function.
        self.jobs_run += 1
        result = self._supervisor.collect(self._actor, ref)
        self._function = function.number
        return unpack(result)

    def retire(self) -> None:
        self._supervisor.retire_and_wait(self._actor)


_pools: weakref.WeakSet[JobPool] = weakref.WeakSet()


def _at_exit() -> None:
    for pool in list(_pools):
        if pool.finishes_at_exit:
            pool.close()
            pool.join()
        else:
            pool.terminate()
