"""One call of `fit`: gang after gang, until one finishes or the failures are spent."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import localray
from localray.exceptions import RaySystemError
from localray.filesystems.location import Location
from localray.train import messages as m
from localray.train import stored
from localray.train.callback import TrainRunContext
from localray.train.context import Position
from localray.train.control.controller import Controller, State, Timing
from localray.train.data_config import DataConfig, make_shards
from localray.train.errors import (
    ControllerError,
    PreemptionError,
    UnusableRunError,
    WorkerGroupError,
)
from localray.train.execution import directory
from localray.train.execution.attempt import Attempt
from localray.train.execution.gang import Gang
from localray.train.execution.in_process import InProcessGang, launched_position, meet_through_torch
from localray.train.execution.lookout import Lookout
from localray.train.execution.placement import Placement
from localray.train.execution.progress import Progress
from localray.train.execution.status import Status
from localray.train.worker.rank import Program
from localray.train.worker.transfers import discard_downloads
from localray.training import runs, variables
from localray.training import session as trials
from localray.training.checkpoint import Checkpoint
from localray.training.notice import Notice
from localray.training.shelf import new_series
from localray.tune.analysis.result import Result, result_of_run
from localray.util.pools.runtime_watch import no_new_runtime

_logger = logging.getLogger("localray.train")

# Seconds between gangs that keep failing before their first checkpoint.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0


class Plan(NamedTuple):
    context: TrainRunContext
    home: Location
    program: Program
    datasets: dict[str, Any]
    data_config: DataConfig
    first_checkpoint: Checkpoint | None  # For a run that has none of its own yet.
    metadata: dict[str, Any]
    trial: trials.TuneContext
    # These are the trainer's arguments, which are stored for `restore`.
    arguments: dict[str, Any] | None
    borrowed_group: Any = None


def execute(plan: Plan) -> Result:
    timing = Timing(
        variables.seconds("RAY_TRAIN_COLLECTIVE_WARN_INTERVAL_S", Timing().patience),
        _meeting_timeout(),
    )
    scaling, home = plan.context.scaling_config, plan.home
    placement = program = None
    if scaling.max_workers:
        placement = Placement(scaling, plan.borrowed_group, timing.patience)
        program = _put(plan.program)
    elif rank := launched_position().world_rank:
        home /= f"rank_{rank}"  # Under torchrun, each process is its own driver.
    notice = Notice()
    with (
        # A function that runs in this process gets its signals itself.
        notice if placement else contextlib.nullcontext(),
        no_new_runtime() if placement else contextlib.nullcontext(),
        directory.opened(home, plan.context.run_config.checkpoint_config) as opened,
    ):
        run = _Run(plan, opened, timing, notice)
        with run.status, run.recording_failure():
            value = run.on_gangs(placement, program) if placement else run.in_process()
        return run.finish(value)


def _put(program: Program) -> localray.ObjectRef[Program]:
    try:
        return localray.put(program)
    except TypeError as error:
        raise TypeError(
            f"The training function or its config cannot be sent to the workers. {error}"
        ) from None


def _meeting_timeout() -> float:
    name = "RAY_TRAIN_COLLECTIVE_TIMEOUT_S"
    return math.inf if os.environ.get(name) == "-1" else variables.seconds(name, math.inf)


class _Run:
    def __init__(
        self, plan: Plan, opened: directory.RunDirectory, timing: Timing, notice: Notice
    ) -> None:
        self._plan, self._directory, self._timing, self._notice = plan, opened, timing, notice
        self._config = plan.context.run_config
        self._scaling = plan.context.scaling_config
        self._backend_config = plan.context.backend_config
        self._growth_checked_at = time.monotonic()
        # Tune's FailureConfig lacks the field. Below zero, there is no limit.
        self._moves_left = getattr(self._config.failure_config, "max_preemption_failures", -1)
        is_shown = self._config.verbose != 0 and opened.home == plan.home
        # A debugger's prompt would be drawn over.
        redraws = self._scaling.max_workers > 0
        self._progress = Progress(str(self._config.name), opened.record, is_shown, redraws)
        self.status = Status(str(self._config.name), opened, self._progress)
        first = plan.first_checkpoint
        if first and not opened.latest and not first._location.exists():
            raise UnusableRunError(
                f"resume_from_checkpoint is {first._location}, which does not exist."
            )

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            if self._plan.arguments is not None:
                stored.write_trainer(self._directory.home, self._plan.arguments)
            self._directory.clear_unfinished()
            yield
        except BaseException as error:
            has_failed = isinstance(error, Exception) and not isinstance(error, PreemptionError)
            status = "failed" if has_failed else "interrupted"
            self._progress.say(f"{status} after {self._progress.status()}. {self._whereabouts()}")
            try:
                self._directory.end(status, error=stored.encode_error(error))
            except Exception as unsaved:  # The run's own error is the one to raise.
                _logger.warning("Cannot record the run's end: %s", unsaved)
            raise

    def finish(self, value: Any) -> Result:
        self._directory.end("finished", return_value=stored.encode_small(value))
        self._progress.say(f"finished after {self._progress.status()}. {self._whereabouts()}")
        result = result_of_run(self._directory.home, self._directory.record)
        result.return_value = value
        return result

    # On actors

    def on_gangs(self, placement: Placement, program: Any) -> Any:
        allowed, failures = self._config.failure_config.max_failures, 0
        pause = 0.0
        while True:
            checkpoints = self._directory.record.next_checkpoint
            lookout = Lookout(self._notice)
            with _as_controller_error():
                try:
                    controller = self._run_gang(placement, program, lookout)
                    error = controller.error if controller.state is State.FAILED else None
                except WorkerGroupError as failed_start:
                    error = failed_start
                if error:
                    self._tell_callbacks(error)
                elif controller.state is State.FINISHED:
                    return controller.return_value
            if lookout.is_overtaken or (not error and lookout.look()):
                self._count_move(lookout, error)
                continue
            if not error:
                continue  # It has paused, in order to grow.
            failures += 1
            if failures > allowed >= 0:
                raise error
            self.status.on_restart(str(error))
            self._progress.erase()
            limit = "" if allowed < 0 else f" of at most {allowed}"
            _logger.warning(
                "%s\nStarting the workers again (failure %d%s).", error, failures, limit
            )
            has_advanced = self._directory.record.next_checkpoint > checkpoints
            time.sleep(0 if has_advanced else pause)
            pause = 0 if has_advanced else min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)

    def _count_move(self, lookout: Lookout, error: WorkerGroupError | None) -> None:
        if lookout.has_notice or (lookout.is_overtaken and not self._moves_left):
            raise lookout.error() from error
        self._moves_left -= self._moves_left > 0
        cause = "has been drained" if lookout.is_overtaken else "is draining"
        self.status.on_restart(f"A node of the workers {cause}.")
        self._progress.erase()
        _logger.warning("A node of the workers %s, so they start again elsewhere.", cause)

    def _run_gang(self, placement: Placement, program: Any, lookout: Lookout) -> Controller:
        plan, config = self._plan, self._backend_config
        backend, series = config.backend_cls(), new_series()
        if plan.datasets and not plan.borrowed_group:
            from localray.train.execution.lost_blocks import remake_lost_blocks

            remake_lost_blocks(plan.datasets.values())
        gang = Gang(placement, self._scaling._bundle, self._timing.patience, lookout)
        is_connecting = has_finished = False

        def shut_down() -> None:
            if is_connecting:
                backend.on_shutdown(gang, config)

        try:
            attempt = self._begin(gang, series, lookout)
            env = getattr(self._config, "worker_runtime_env", None) or {}
            for_data = ["localray.train.shards"] if plan.datasets else []
            modules = [*backend._preloaded_modules, *for_data]
            gang.spawn(env, modules, keeps_order=isinstance(self._scaling.label_selector, list))
            gang.assign(self._assignment(series), backend.share_cuda_visible_devices)
            shards = make_shards(
                plan.datasets, plan.data_config, len(gang), gang.handles, gang.node_ids, Position()
            )
            is_connecting = True
            backend.on_start(gang, config)
            backend.on_training_start(gang, config)
            gang.start(program, config, shards)
            self.status.on_training(attempt, gang.places)
            attempt.supervise(lambda: self._should_pause(placement, len(gang), lookout))
            has_finished = attempt.controller.state is State.FINISHED
            return attempt.controller
        finally:
            gang.stop(shut_down, has_finished)
            self._directory.clear_unfinished()

    def _should_pause(self, placement: Placement, size: int, lookout: Lookout) -> bool:
        """Whether to stop the gang at this checkpoint, and start another.

        A gang that has nowhere to go trains on, until there is room or its node ends.
        """
        if not (info := lookout.look()):
            return self._is_time_to_grow(placement, size)
        staying = size - len(info.preempted_ranks)
        return lookout.has_notice or bool(self._moves_left and placement.can_move(staying))

    def _is_time_to_grow(self, placement: Placement, size: int) -> bool:
        now = time.monotonic()
        is_due = now >= self._growth_checked_at + self._scaling.elastic_resize_monitor_interval_s
        if size == self._scaling.max_workers or not is_due:
            return False
        self._growth_checked_at = now
        return placement.can_grow(size)

    def _tell_callbacks(self, error: WorkerGroupError) -> None:
        for callback in self._plan.context._callbacks:
            callback.after_exception(
                run_context=self._plan.context, worker_exceptions=error.worker_failures
            )

    # In this process

    def in_process(self) -> Any:
        """The function gets the caller's thread, and raises its own errors, as a debugger needs."""
        plan, config, position = self._plan, self._backend_config, launched_position()
        gang, backend, series = InProcessGang(), config.backend_cls(), new_series()
        attempt, link = self._begin(gang, series, Lookout(self._notice)), gang.worker.link
        errors: list[BaseException] = []

        def supervise() -> None:
            try:
                with _as_controller_error():
                    attempt.supervise(lambda: False)
                if attempt.controller.state is State.FAILED:  # A background upload has failed.
                    raise attempt.controller.error
            except BaseException as error:
                errors.append(error)
                link.close(error)

        with contextlib.ExitStack() as stack:
            stack.callback(self._directory.clear_unfinished)
            stack.callback(discard_downloads, series, position.world_rank)
            stack.callback(trials.enter, trials.current())  # type: ignore[arg-type]
            gang.worker.assign(self._assignment(series)._replace(position=position))
            if position.world_size > 1:
                gang.worker.session.meet = meet_through_torch
            shards = make_shards(plan.datasets, plan.data_config, 1, None, None, position)[0]
            stack.callback(_shut_down, lambda: backend.on_shutdown(gang, config))
            backend.on_start(gang, config)
            backend.on_training_start(gang, config)
            thread = threading.Thread(target=supervise, name="localray-controller", daemon=True)
            thread.start()
            self.status.on_training(attempt, [])
            stack.callback(thread.join)
            stack.callback(link.send, m.Returned(None))
            value = gang.worker.train(lambda: plan.program, config, shards)
        if errors:
            raise errors[0]
        return value

    # On actors or in this process

    def _begin(self, gang: Gang | InProcessGang, series: str, lookout: Lookout) -> Attempt:
        self._directory.begin_attempt(len(gang))
        workers = f"{len(gang)} worker{'s' * (len(gang) != 1)}"
        where = f"on {workers}" if self._scaling.max_workers else "in this process"
        start = f", from {first._location}" if (first := self._checkpoint()) else ""
        self._progress.say(f"training {where}{start}.")
        context, progress = self._plan.context, self._progress
        return Attempt(gang, series, self._directory, context, progress, self._timing, lookout)

    def _checkpoint(self) -> Checkpoint | None:
        home, latest = self._plan.home, self._directory.latest
        if not latest and self._directory.home != home and runs.exists(home):
            # Under torchrun, a rank that has no checkpoints of its own goes on from rank 0's.
            latest = next(reversed(runs.read_record(home).locate(home).values()), None)
        return latest or self._plan.first_checkpoint

    def _assignment(self, series: str) -> m.Assignment:
        return m.Assignment(
            Position(),  # The gang fills in each rank's own position and variables.
            {},
            self._directory.home,
            self._directory.marker,
            self._directory.is_marker_new,
            series,
            self._checkpoint(),
            self._plan.metadata,
            self._plan.trial,
        )

    def _whereabouts(self) -> str:
        return f"The run is in {self._directory.home}"


@contextlib.contextmanager
def _as_controller_error() -> Iterator[None]:
    try:
        yield
    except (PreemptionError, RaySystemError, UnusableRunError):
        raise
    except Exception as error:
        raise ControllerError(error) from error


def _shut_down(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        _logger.warning("The backend did not shut down cleanly: %s", error)
