"""A fixed number of actors that take jobs from one queue.

Each actor has a thread here, which takes a job only when its actor is free, so a job that has not
started can be cancelled. Once the jobs of a `map` have proved short, the thread takes a batch of
them to save round trips. If that batch takes too long, the thread gives back the jobs that have not
started. So no job waits long behind a slow one while a process is idle.
"""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from localray.core import locks
from localray.core.owners import close_with_worker
from localray.exceptions import RayError, RayTaskError
from localray.util import engine
from localray.util.pools import errors
from localray.util.pools.copying import pack
from localray.util.pools.job_queue import JobQueue
from localray.util.pools.jobs import Job
from localray.util.pools.process import Function, PoolProcess, globals_probe
from localray.util.pools.process_handle import ProcessHandle
from localray.util.pools.roster import ActorState
from localray.util.pools.supervisor import ActorSupervisor
from localray.util.pools.waiters import Waiters

_START_PATIENCE = 30  # Seconds.


def capacity(options: Mapping[str, Any]) -> int:
    """How many workers with these options the cluster has room for, and at most one to a CPU."""
    if not engine.is_initialized():
        engine.init(ignore_reinit_error=True)
    return max(1, _room(_needs(options, default_cpus=1), engine.cluster_resources()))


def _needs(options: Mapping[str, Any], default_cpus: int) -> dict[str, float]:
    needs = {"CPU": options.get("num_cpus") or default_cpus, "GPU": options.get("num_gpus")}
    needs.update(options.get("resources") or {})
    return {name: need for name, need in needs.items() if need}


def _room(needs: dict[str, float], resources: Mapping[str, float]) -> int:
    return min(int(resources.get(name, 0) / need) for name, need in needs.items())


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
        self._with_room = self.size  # How many of the processes can start at once.
        if needs := _needs(options, default_cpus=0):
            self._with_room = min(self.size, _room(needs, engine.available_resources()))
        self._probe = self._initialization = None
        if initializer is not None:
            self._probe = globals_probe(initializer)
            self._initialization = engine.put((pack((initializer, tuple(initargs))), self._probe))
        self.is_terminated = False
        self.failure: BaseException | None = None  # Once set, what every job ends with.
        self.finishes_at_exit = finishes_at_exit
        self._describe_loss = describe_loss
        self._jobs_per_process = jobs_per_process
        self._may_lack_room = bool(options)  # With no options, a process needs no resources.
        self._lock = locks.reentrant()  # No process starts once the pool has failed or finished.
        self._queue = JobQueue(self.size)
        self._threads: list[threading.Thread] = []
        self._starts: list[None] = []  # One for each first process that has started, or failed to.
        self._start_waiters = Waiters()

        _pools.add(self)
        close_with_worker(self.close)
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)  # After the runtime's own hook, so as to run before it.
        try:
            self._start_thread("feeder", self._queue.feed)
            for number in range(self.size):
                self._start_thread(str(number), self._serve)
        except BaseException:
            self.terminate()
            raise

    @property
    def is_closed(self) -> bool:
        return self._queue.is_closed

    def wait_until_started(self) -> None:
        """Wait for the processes that have room, and their initializers, but not for ever.

        An initializer may wait for something that the pool's creator has yet to do.
        """
        deadline = time.monotonic() + _START_PATIENCE
        try:
            self._start_waiters.wait_for(lambda: len(self._starts) >= self._with_room, deadline)
        except BaseException:
            self.terminate()
            raise

    def add(self, jobs: Sequence[Job] | Iterator[Job]) -> bool:
        """Queue jobs, or return False if the pool is closed. An iterator is drawn as needed."""
        return self._queue.add(jobs)

    def close(self) -> None:
        """Let the processes end once the queue is empty."""
        self._queue.close()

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
        """From a callback it returns at once, since the other threads may wait for this one."""
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _start_thread(self, name: str, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name=f"localray-pool-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    # On the threads of the processes

    def _serve(self) -> None:
        process = self._start_process()
        self._starts.append(None)
        self._start_waiters.wake()
        while jobs := self._queue.take(self._most_jobs_for(process)):
            try:
                if not engine.is_initialized():  # On Ray, a call would start a new runtime.
                    self._supervisor.check_runtime()
                self._run(jobs, process)
            except BaseException as error:  # Such as a lack of memory. The jobs must still end.
                self._fail(error)
                self._run(jobs, process)
            self._queue.settle(jobs)
            del jobs  # Their arguments must not live on while this thread waits.
            if process and (process.is_dead or process.jobs_run == self._jobs_per_process):
                process.retire()
                process = self._start_process()
        if self._may_lack_room:
            with self._lock:  # The work is done, so `join` must not wait for room to come.
                self._supervisor.kill_all(ActorState.STARTING)
        if process:
            process.retire()

    def _most_jobs_for(self, process: ProcessHandle | None) -> int | None:
        if not (process and process.takes_batches):
            return 1
        return self._jobs_per_process and self._jobs_per_process - process.jobs_run

    def _run(self, jobs: list[Job], process: ProcessHandle | None) -> None:
        if self.failure:
            for job in jobs:
                if job.claim():
                    job.finish(None, self.failure)
        else:
            assert process, "only a pool that has failed or finished lacks a process"
            process.run(jobs)

    def _start_process(self) -> ProcessHandle | None:
        """Start a process. If that fails so would the next, so the whole pool has failed."""
        process = None
        try:
            with self._lock:
                if self.failure or (self._queue.is_drained and self._may_lack_room):
                    return None
                process = ProcessHandle(self._supervisor, self._queue.give_back, self._job_error)
            process.wait_until_started(self._initialization, self._probe)
            return process
        except BaseException as raised:
            error = errors.original(raised) if isinstance(raised, RayTaskError) else raised
            if not self._queue.is_drained:  # Otherwise no job needed the process.
                self._fail(error)
            if process:
                process.retire()
            return None

    def _job_error(self, cause: BaseException, is_process_lost: bool) -> BaseException:
        """The error of a job whose call failed, though its function did not raise."""
        if isinstance(cause, RayError | ValueError):  # A ref that is stale raises ValueError.
            try:
                self._supervisor.check_runtime()
            except RayError as error:
                self._fail(error)
        return self.failure or (self._describe_loss(cause) if is_process_lost else cause)

    def _fail(self, cause: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or self._describe_loss(cause)


_pools: weakref.WeakSet[JobPool] = weakref.WeakSet()


def _at_exit() -> None:
    for pool in list(_pools):
        if pool.finishes_at_exit:
            pool.close()
            pool.join()
        else:
            pool.terminate()
