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
from contextlib import suppress
from queue import SimpleQueue
from types import FunctionType
from typing import Any

from localray.core import locks
from localray.exceptions import RayActorError, RayError, RayTaskError
from localray.util import engine
from localray.util.pools import errors
from localray.util.pools.parcel import pack, unpack
from localray.util.pools.process import Function, PoolProcess, window_on

_routine_numbers = itertools.count()


class Routine:
    """A function, and one of `process.WAYS` to apply it. The jobs of one `map` share one."""

    def __init__(self, function: Function, way: str) -> None:
        self.function = function
        self.way = way
        # A plain function is sent to each process once. Any other may change as it is called.
        self.number = next(_routine_numbers) if type(function) is FunctionType else None


class Job:
    def __init__(self, routine: Routine, work: object) -> None:
        self.routine = routine
        self.work = work
        self.future: Future[Any] = Future()


def capacity(options: Mapping[str, Any]) -> int:
    """How many workers with these options the cluster has room for, and at most one to a CPU."""
    if not engine.is_initialized():
        engine.init(ignore_reinit_error=True)
    totals = engine.cluster_resources()
    needs = {"CPU": options.get("num_cpus") or 1, "GPU": options.get("num_gpus")}
    needs.update(options.get("resources") or {})
    return max(1, min(int(totals.get(name, 0) / need) for name, need in needs.items() if need))


class Crew:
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
        self._actor_class = engine.remote(**{"num_cpus": 0, **options})(PoolProcess)
        room = capacity(options)
        self.size = size or room
        self._window = self._initialization = None
        if initializer is not None:
            self._window = window_on(initializer)
            self._initialization = engine.put((pack((initializer, tuple(initargs))), self._window))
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
        self._members: set[_Member] = set()
        self._threads: list[threading.Thread] = []

        _crews.add(self)
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)  # After the runtime's own hook, so as to run before it.
        try:
            for number in range(self.size):
                name = f"localray-pool-{number}"
                thread = threading.Thread(target=self._drive, name=name, daemon=True)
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
            members = list(self._members)
        for member in members:
            member.kill()

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    # On the crew's threads

    def _drive(self) -> None:
        member = self._hire()
        while job := self._next_job():
            if job.future.set_running_or_notify_cancel():
                self._perform(job, member)
            del job
            if member and (member.is_dead or member.jobs_run == self._jobs_per_process):
                self._release(member)
                member = self._hire()
        if self._may_lack_room:
            self._give_up_on_unplaced()
        if member:
            self._release(member)

    def _next_job(self) -> Job | None:
        with self._turn:
            while self._source is not None:
                if job := next(self._source, None):
                    return job
                self._source = self._sources.get()
            return None

    def _perform(self, job: Job, member: _Member | None) -> None:
        error = self.failure
        if not error:
            assert member, "only a crew that has failed or finished lacks a member"
            try:
                result = member.run(job)
            except RayTaskError as raised:
                error = errors.original(raised)
            except BaseException as raised:
                error = (self.failure or self._describe_loss(raised)) if member.is_dead else raised
            else:
                job.future.set_result(result)
                return
        job.future.set_exception(error)

    def _hire(self) -> _Member | None:
        """Start a process. If that fails so would the next, so the whole crew has failed."""
        member = None
        try:
            with self._lock:
                if self.failure or (self._source is None and self._may_lack_room):
                    return None
                if not engine.is_initialized():  # Starting an actor would start a new runtime.
                    raise RuntimeError("The runtime has been shut down. Make a new pool.")
                member = _Member(self._actor_class.remote())
                self._members.add(member)
            member.start(self._initialization, self._window)
            return member
        except BaseException as raised:
            error = raised
            if isinstance(raised, RayTaskError):
                error = errors.original(raised)
            with self._lock:
                if self._source is not None:  # Otherwise nobody needed it.
                    self.failure = self.failure or self._describe_loss(error)
            if member:
                self._release(member)
            return None

    def _release(self, member: _Member) -> None:
        member.retire()
        with self._lock:
            self._members.discard(member)

    def _give_up_on_unplaced(self) -> None:
        """The work is done, so `join` must not wait for room that may never come."""
        with self._lock:
            unplaced = [member for member in self._members if not member.is_placed]
        for member in unplaced:
            member.kill()


class _Member:
    """One actor, as its thread sees it."""

    def __init__(self, actor: Any) -> None:
        self.is_placed = False
        self.is_dead = False
        self.jobs_run = 0
        self._actor = actor
        self._window: FunctionType | None = None
        self._routine: int | None = None  # The one that it has.

    def start(self, initialization: object, window: FunctionType | None) -> None:
        engine.get(self._actor.__ray_ready__.remote())
        self.is_placed = True
        if initialization and engine.get(self._actor.initialize.remote(initialization)):
            self._window = window

    def run(self, job: Job) -> Any:
        routine = job.routine
        has_routine = routine.number is not None and routine.number == self._routine
        code = None if has_routine else pack((routine.function, routine.way))
        work = pack(job.work)
        is_bare = has_routine and isinstance(work, bytes)
        ref = self._actor.run.remote(work if is_bare else (code, work, self._window))
        self._routine = None  # The call may fail before it gets to the routine.
        self.jobs_run += 1
        try:
            result = engine.get(ref)
        except RayActorError as error:
            self.is_dead = not isinstance(error, RayTaskError)
            raise
        self._routine = routine.number
        return unpack(result)

    def retire(self) -> None:
        """Let it run its exit hooks, and wait for its end."""
        with suppress(RayError):
            engine.get(self._actor.__ray_terminate__.remote())

    def kill(self) -> None:
        if engine.is_initialized():
            with suppress(RayError):  # Its runtime has gone, and so has it.
                engine.kill(self._actor)


_crews: weakref.WeakSet[Crew] = weakref.WeakSet()


def _at_exit() -> None:
    for crew in list(_crews):
        if crew.finishes_at_exit:
            crew.close()
            crew.join()
        else:
            crew.terminate()
