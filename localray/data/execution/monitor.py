"""What a run tells its user: one line of progress, warnings, and the inputs that it skipped."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable

from localray.data.clashes import Clashes
from localray.data.context import LIMIT_NAMES, BadInput, DataContext
from localray.data.execution.meter import Meter
from localray.data.execution.status import Status
from localray.data.stats import MOST_KEPT, RunStats, StageStats, counted, size
from localray.data.task import FileTypes, Report, logger
from localray.util.metrics import metrics_are_enabled
from localray.util.progress_line import ProgressLine

_DELAY, _REDRAW_PERIOD, _LOG_PERIOD = 2.0, 0.5, 30.0  # Seconds.
_MOST_WARNINGS = 100


class ConsumerLeft(Exception):
    """Ends a run in a thread whose results nobody will take."""


class Monitor:
    def __init__(self, context: DataContext, stats: RunStats, left: threading.Event | None) -> None:
        self.status = Status(stats, left)
        self._meter: Meter | None = None
        self._left = left
        self._context = context
        self._stats = stats
        self._warned: set[str] = set()
        self._clashes = Clashes()
        self._started = time.monotonic()
        self._line = ProgressLine(
            log_period=_LOG_PERIOD, redraw_period=_REDRAW_PERIOD, delay=_DELAY, keeps_line=True
        )

    def add_stage(self, name: str) -> StageStats:
        self._stats.stages.append(stage := StageStats(name))
        self.status.publish()
        if not self._meter and metrics_are_enabled():
            self._meter = Meter(self._stats)
        return stage

    def report(self, reports: Iterable[Report]) -> None:
        for report in reports:
            if isinstance(report, BadInput):
                self._skip(report)
            elif isinstance(report, FileTypes):
                self.report(self._clashes.add(report))
            elif report not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(report)
                logger.warning(report)

    def skip_block(self, where: str, error: BaseException) -> bool:
        """Returns whether the run may go on without the rest of a task that has failed."""
        if may_skip := self._stats.skipped["block"] < self._context._most_bad("block"):
            self._skip(BadInput("block", where, error))
        return may_skip

    def tick(self) -> None:
        if self._left and self._left.is_set():
            raise ConsumerLeft
        if self._meter:
            self._meter.tick()
        if self._line.is_due() and self._context.enable_progress_bars:
            self._show(time.monotonic())

    def close(self) -> None:
        now = time.monotonic()
        self._stats.seconds = now - self._started
        if self._meter:
            self._meter.update(is_running=False)
        if self._line.was_shown:
            self._show(now, is_last=True)
        if bad := self._stats.bad_inputs:
            logger.warning(
                f"Skipped {self._stats.describe_skipped()}, which Dataset.bad_inputs() lists. "
                f"The first was in {bad[0].where}: {bad[0].error!r:.200}"
            )

    def _skip(self, bad: BadInput) -> None:
        stats, most = self._stats, self._context._most_bad(bad.kind)
        if stats.skipped[bad.kind] >= most:
            raise RuntimeError(
                f"There are more bad {bad.kind}s than DataContext.{LIMIT_NAMES[bad.kind]}={most} "
                f"allows. The last was in {bad.where}: {bad.error!r:.200}"
            ) from bad.error
        stats.skipped[bad.kind] += 1
        if len(stats.bad_inputs) < MOST_KEPT:
            stats.bad_inputs.append(bad)
        if self._context.on_bad_input:
            self._context.on_bad_input(bad)

    def _show(self, now: float, *, is_last: bool = False) -> None:
        stages = [stage for stage in self._stats.stages if stage.started]
        if not stages:
            return
        tasks = sum(stage.tasks for stage in stages)
        stage = next((each for each in reversed(stages) if each.rows), stages[-1])
        skipped = f", {self._stats.describe_skipped()}" if self._stats.skipped else ""
        line = (
            f"Dataset {'ran' if is_last else 'running'} {now - self._started:.0f}s: "
            f"{counted(tasks, 'task')} done{skipped}, {counted(stage.rows, 'row')} "
            f"({size(stage.nbytes)}) from {stage.name}"
        )
        self._line.show(line, is_last=is_last)
