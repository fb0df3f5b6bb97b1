"""One process of a job pool, as the thread that gives it jobs sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType

from localray.exceptions import RayError, RayTaskError
from localray.util import engine
from localray.util.pools import errors
from localray.util.pools.batch_socket import PoolEnd
from localray.util.pools.copying import PackedCopy, pack, unpack
from localray.util.pools.jobs import BATCH_BYTES, BATCH_SECONDS, Job
from localray.util.pools.process import Reply
from localray.util.pools.roster import ActorState
from localray.util.pools.supervisor import ActorSupervisor

_RECALL_AFTER = 2.5 * BATCH_SECONDS  # The longest that a job waits behind a slow one in its batch.


class ProcessHandle:
    """`give_back` takes jobs that did not start. `job_error` is that of `JobPool`."""

    def __init__(
        self,
        supervisor: ActorSupervisor,
        give_back: Callable[[Sequence[Job]], None],
        job_error: Callable[[BaseException, bool], BaseException],
    ) -> None:
        self.jobs_run = 0
        self.takes_batches = True  # Until it turns out to be on another host.
        self._supervisor = supervisor
        self._give_back = give_back
        self._job_error = job_error
        self._actor = supervisor.start()
        self._probe: FunctionType | None = None
        self._function_number: int | None = None  # Of the function that the process has.
        self._socket: PoolEnd | None = None  # It is opened for the first batch.

    @property
    def is_dead(self) -> bool:
        return self._actor.state is not ActorState.READY

    def wait_until_started(self, initialization: object, probe: FunctionType | None) -> None:
        handle = self._actor.handle
        self._supervisor.collect(self._actor, handle.__ray_ready__.remote())
        if initialization and engine.get(handle.initialize.remote(initialization)):
            self._probe = probe

    def run(self, jobs: Sequence[Job]) -> None:
        """Finish each of these jobs of one function, or give it back."""
        batch = self._prepare(jobs)
        if len(batch) > 1 and (socket := self._open_socket()):
            self._run_batch(batch, socket)
        elif batch:
            self._give_back(batch[1:])
            self._run_alone(batch[0])

    def retire(self) -> None:
        if self._socket:
            self._socket.close()
        self._supervisor.retire_and_wait(self._actor)

    def _prepare(self, jobs: Sequence[Job]) -> list[Job]:
        """Leave out the jobs that are cancelled, cannot be pickled or make the batch too large."""
        batch, size = [], 0
        for position, job in enumerate(jobs):
            if size >= BATCH_BYTES:
                self._give_back(jobs[position:])
                break
            if job.claim():
                try:
                    job.packed_arguments()
                except BaseException as error:
                    job.finish(None, error)
                else:
                    batch.append(job)
                    size += job.size
        return batch

    def _open_socket(self) -> PoolEnd | None:
        def connect(address: str, token: bytes) -> bool:
            try:
                return bool(engine.get(self._actor.handle.connect.remote(address, token)))
            except (RayError, ValueError):  # The process or the runtime has ended.
                return False  # The job that runs next fails with the cause.

        if not self._socket:
            self._socket = PoolEnd.open(connect)
            self.takes_batches = self._socket is not None
        return self._socket

    def _run_alone(self, job: Job) -> None:
        try:
            ref = self._send([job])
            self.jobs_run += 1
            result, seconds = self._receive(job, ref)
        except BaseException as error:
            job.function.batch_size = 1
            job.finish(None, self._as_job_error(error))
        else:
            assert result is not None, "only a batch can be recalled"
            job.function.adapt_batch_size(1, seconds)
            _deliver(job, result)

    def _run_batch(self, jobs: list[Job], socket: PoolEnd) -> None:
        first, batch = jobs[0], _Batch(jobs, socket, self._give_back)
        result: PackedCopy | None = None
        error: BaseException | None = None
        seconds = BATCH_SECONDS  # A call that fails gives no time, and then batches do not grow.
        try:
            ref = self._send(jobs)
            if not engine.wait([ref], timeout=_RECALL_AFTER, fetch_local=False)[0]:
                first.function.batch_size = 1
                socket.recall()
                batch.catch_up()
            result, seconds = self._receive(first, ref)
        except BaseException as raised:
            error = self._as_job_error(raised)
            if not isinstance(raised, RayTaskError):
                socket.recall()  # A process that is out of reach may still be running.
        if started := batch.end(result, error):
            self.jobs_run += started
            first.function.adapt_batch_size(started, seconds)
        else:
            # The arguments of any job may have failed the call before it began. Running the first
            # alone makes progress, and in the end gives the error to the job that causes it.
            self._function_number = None
            self._run_alone(first)

    def _send(self, jobs: Sequence[Job]) -> engine.ObjectRef[Reply]:
        function = jobs[0].function
        is_same = function.number == self._function_number
        code = None if is_same and function.is_plain else pack((function.callable, function.style))
        known_code = self._socket.known_code if self._socket else []
        if not is_same:
            known_code.clear()
        self._function_number = None  # The call may fail before it has unpacked the function.
        arguments = [job.packed_arguments() for job in jobs]
        ref: engine.ObjectRef[Reply] = self._actor.handle.run.remote(
            (code, arguments, self._probe, len(known_code))
        )
        return ref

    def _receive(self, job: Job, ref: engine.ObjectRef[Reply]) -> tuple[PackedCopy | None, float]:
        result, seconds, new_code = self._supervisor.collect(self._actor, ref)
        self._function_number = job.function.number
        if self._socket:
            self._socket.known_code += new_code
        return result, seconds

    def _as_job_error(self, error: BaseException) -> BaseException:
        if isinstance(error, RayTaskError):
            return errors.original(error)
        return self._job_error(error, self.is_dead)


class _Batch:
    """Follows the reports of one batch, by the rules in `batch_socket`."""

    def __init__(
        self, jobs: list[Job], socket: PoolEnd, give_back: Callable[[Sequence[Job]], None]
    ) -> None:
        self._jobs = jobs  # Less those that have been given back. The first never is.
        self._socket = socket
        self._give_back = give_back
        self._reports = 0
        self._finished = 0
        socket.begin_batch()

    def catch_up(self) -> None:
        """After a recall or the call's end, give back the unreported jobs and deliver results."""
        results = self._socket.read_reports()
        is_first = self._reports == 0
        self._reports += len(results)
        self._give_back_from(self._reports)
        for result in results[1:] if is_first else results:  # The first report has no result.
            _deliver(self._jobs[self._finished], result)
            self._finished += 1

    def end(self, result: PackedCopy | None, error: BaseException | None) -> int:
        """Take the call's outcome, which is the last reported job's. Returns how many started."""
        self.catch_up()
        if self._finished < min(self._reports, len(self._jobs)):
            job = self._jobs[self._finished]
            if error is not None:
                job.finish(None, error)
                self._finished += 1
            elif result is not None:  # Otherwise the process saw the recall before it started.
                _deliver(job, result)
                self._finished += 1
        self._give_back_from(self._finished)
        return self._finished

    def _give_back_from(self, position: int) -> None:
        position = max(1, position)
        self._give_back(self._jobs[position:])
        del self._jobs[position:]


def _deliver(job: Job, result: PackedCopy) -> None:
    try:
        value = unpack(result)
    except BaseException as error:
        job.finish(None, error)
    else:
        job.finish(value, None)
