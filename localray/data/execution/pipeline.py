"""Runs the stages of one flow, as its scheduler decides.

It has no thread: it advances whenever the consumer asks for a result, and the calls that are under
way carry on in between.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import localray
from localray.data.execution.monitor import Monitor
from localray.data.execution.runners import Actors, Stream, Tasks
from localray.data.execution.scheduler import Call, Lane, Scheduler
from localray.data.execution.worker import Label
from localray.data.flow import Span, Work
from localray.data.stats import StageStats
from localray.exceptions import RayError, RaySystemError
from localray.util.pools.runtime_watch import RuntimeWatch, no_new_runtime

_POLL = 0.1  # Seconds between two looks at whether the consumer has left.
_STALL = 1.0  # Seconds without news, after which the pipeline looks for the cause.


@dataclass
class _Reading:
    call: Call
    block: localray.ObjectRef[Any] | None = None  # It has come, and its label has not.


class Pipeline:
    def __init__(
        self,
        scheduler: Scheduler,
        runners: list[Tasks | Actors],
        monitor: Monitor,
        *,
        most_free_cpus: Callable[[], float],  # On one node.
        keeps_actors: bool,
    ) -> None:
        self._scheduler = scheduler
        self._runners = dict(zip(scheduler.lanes, runners, strict=True))
        self._pools = {lane: it for lane, it in self._runners.items() if isinstance(it, Actors)}
        self._monitor = monitor
        self._stats = {lane: monitor.add_stage(str(lane.stage)) for lane in scheduler.lanes}
        self._most_free_cpus = most_free_cpus
        self._keeps_actors = keeps_actors
        self._runtime = RuntimeWatch()
        self._streams: dict[Stream, _Reading] = {}

    def run(self, work: Iterator[Work | Span]) -> Generator[Span, None, None]:
        scheduler = self._scheduler
        try:
            with no_new_runtime():
                for pool in self._pools.values():
                    pool.start()
            while not scheduler.is_finished:
                self._runtime.check_connected()
                with no_new_runtime():
                    self._start_calls(work)
                if error := scheduler.failure():
                    raise error
                if scheduler.has_result:
                    yield scheduler.take_result()
                    self._runtime.check_connected()
                    with no_new_runtime():
                        self._take_news(timeout=0)
                elif not scheduler.is_finished:
                    with no_new_runtime():
                        self._wait_for_news()
                self._monitor.tick()
        finally:
            # An abandoned iterator may be collected after its runtime has ended, with all its work.
            with contextlib.suppress(ValueError, RayError), no_new_runtime():
                self._abandon(list(self._streams))

    def _start_calls(self, work: Iterator[Work | Span]) -> None:
        """Later stages go first, since their calls free memory."""
        scheduler = self._scheduler
        first, *later = scheduler.lanes
        while True:
            for lane in reversed(later):
                while scheduler.may_start(lane) and self._runners[lane].has_room():
                    self._submit(scheduler.start_next(lane))
            if not scheduler.may_start(first):
                break
            if (item := next(work, None)) is None:
                scheduler.end_work()
            elif call := scheduler.start_work(item):
                self._submit(call)
            elif scheduler.has_result:
                break  # The next span may take long to come, and the consumer is waiting.
        for lane, pool in self._pools.items():
            self._stats[lane].actors = pool.most_started
            if lane.is_closed and not self._keeps_actors:
                pool.retire_idle()

    def _submit(self, call: Call) -> None:
        self._streams[self._runners[call.lane].submit(call)] = _Reading(call)
        stats = self._stats[call.lane]
        stats.submitted += 1
        stats.started = stats.started or time.monotonic()

    def _wait_for_news(self) -> None:
        deadline = time.monotonic() + _STALL
        while not self._take_news(_POLL):
            self._monitor.tick()
            if time.monotonic() >= deadline:
                self._on_stall()
                return

    def _take_news(self, timeout: float) -> bool:
        may_read = self._scheduler.may_read
        starting = {ref: pool for pool in self._pools.values() for ref in pool.starting}
        awaited: list[Any] = [s for s, it in self._streams.items() if it.block or may_read(it.call)]
        awaited += starting
        if not awaited:
            assert not timeout, "The scheduler has nothing to wait for, and has not finished."
            return False
        ready, _ = localray.wait(awaited, timeout=timeout, fetch_local=False)
        if ready and len(awaited) > 1:
            ready, _ = localray.wait(
                awaited, num_returns=len(awaited), timeout=0, fetch_local=False
            )
        for each in ready:
            if each in starting:
                starting[each].on_started(each)
            else:
                self._read(each)
        self._abandon([stream for stream, it in self._streams.items() if it.call.is_done])
        return bool(ready)

    def _read(self, stream: Stream) -> None:
        reading = self._streams[stream]
        call = reading.call
        while not call.is_done and (reading.block or self._scheduler.may_read(call)):
            if not (stream.next_ready() or stream.is_finished()):
                return
            ref = next(stream, None)
            if ref and not reading.block:
                reading.block = ref
                continue
            try:
                # A stream that ends without a last label has failed, and its end holds the error.
                label: Any = localray.get(ref or reading.block or stream.completed())
            except RaySystemError:
                raise
            except RayError as error:
                self._finish(stream, error)
                return
            block, reading.block = reading.block, None
            self._on_label(call, block, label)
            if label.cost:
                self._finish(stream, None)

    def _on_label(self, call: Call, block: Any, label: Label) -> None:
        lane, stats = call.lane, self._stats[call.lane]
        self._monitor.report(label.reports)
        if label.rows is not None:
            span = Span(block, 0, label.rows, label.nbytes, label.note, call.origin)
            self._scheduler.on_output(call, span)
            stats.blocks += 1
            stats.rows += label.rows
            stats.nbytes += label.nbytes
            stats.most_held = max(stats.most_held, lane.held)
        if label.cost:
            _add_cost(stats, lane, *label.cost)
        stats.ended = time.monotonic()

    def _finish(self, stream: Stream, error: BaseException | None) -> None:
        call = self._streams.pop(stream).call
        self._runners[call.lane].on_done(stream, error)
        if error and self._monitor.skip_block(str(call.lane.stage), error):
            error = None
        self._stats[call.lane].tasks += 1
        if not call.is_done:  # Its last result may have reached a limit.
            self._scheduler.on_done(call, error)

    def _abandon(self, streams: list[Stream]) -> None:
        if not streams:
            return
        lanes = {stream: self._streams.pop(stream).call.lane for stream in streams}
        for lane, runner in self._runners.items():
            own = [stream for stream in streams if lanes[stream] is lane]
            self._stats[lane].tasks += len(own)
            runner.abandon(own)

    def _on_stall(self) -> None:
        """Actors or groups that came after the start may have taken the CPUs that a stage needs."""
        from localray.util import state

        self._runtime.check_alive()
        self._scheduler.on_stall()
        for lane, runner in self._runners.items():
            needed = lane.stage.compute.needs.get("CPU", 0)
            is_waiting = runner.is_stuck if isinstance(runner, Actors) else lane.running
            if not (needed and is_waiting and self._most_free_cpus() < needed):
                continue
            runner.give_up_cpus()
            if isinstance(runner, Actors):
                continue
            for stream, reading in list(self._streams.items()):
                task = reading.call.lane is lane and state.get_task(stream.completed())
                if isinstance(task, state.common.TaskState) and task.state.startswith("PENDING"):
                    runner.abandon([stream], grace=0)
                    del self._streams[stream]
                    self._stats[lane].submitted -= 1
                    self._submit(reading.call)


def _add_cost(stats: StageStats, lane: Lane, seconds: list[float], cpu_seconds: float) -> None:
    names = lane.stage.names
    for name, spent in zip(names, seconds[-len(names) :], strict=True):
        stats.seconds[name] += spent
    stats.cpu_seconds += cpu_seconds
