"""Connects one gang to its controller, and carries out what the controller decides."""

from __future__ import annotations

import logging
import pickle
import time
from collections.abc import Callable, Iterable

from localray.train import messages as m
from localray.train.callback import TrainRunContext
from localray.train.control import controller as c
from localray.train.control.rounds import Round
from localray.train.execution.directory import RunDirectory
from localray.train.execution.gang import Gang
from localray.train.execution.in_process import InProcessGang
from localray.train.execution.lookout import Lookout
from localray.train.execution.progress import Progress
from localray.train.execution.relay import Relay
from localray.training import codec
from localray.training.checkpoint import Checkpoint

_logger = logging.getLogger("localray.train")

# A turn counts for at most so many seconds. While the driver is busy, such as in a callback, it
# does not hear from the ranks, and must not conclude that they lag.
_LONGEST_TURN = 0.5


class Attempt:
    def __init__(
        self,
        gang: Gang | InProcessGang,
        series: str,
        directory: RunDirectory,
        context: TrainRunContext,
        progress: Progress,
        timing: c.Timing,
        lookout: Lookout,
    ) -> None:
        self.controller = c.Controller(len(gang), timing)
        self._gang, self._directory, self._context = gang, directory, context
        self._progress, self._earlier_reports = progress, progress.reports
        self._relay = Relay(directory, series)
        self._callbacks = context._callbacks
        self._lookout = lookout
        self._has_new_checkpoint = False

    def supervise(self, should_pause: Callable[[], bool]) -> None:
        """Go on until the gang is over, or until `should_pause()` says so after a checkpoint."""
        clock, read_at = 0.0, time.monotonic()
        try:
            while not self.controller.is_over:
                deliveries = self._gang.deliveries()
                self._lookout.look()
                now = time.monotonic()
                clock, read_at = clock + min(now - read_at, _LONGEST_TURN), now
                for rank, delivery in deliveries:
                    for event in delivery.events:
                        self._on_event(rank, event, clock)
                    self.controller.on_stillness(rank, delivery.stillness, clock)
                self._has_new_checkpoint = False
                self._perform(self.controller.advance(clock))
                self._directory.flush()
                self._progress.update()
                is_running = self.controller.state is c.State.RUNNING
                if self._has_new_checkpoint and is_running and should_pause():
                    return
        finally:
            self._relay.close()

    def _on_event(self, rank: int, event: m.Event, now: float) -> None:
        if rank == 0 and type(event) is m.Asked and _is_about_preemption(event.question):
            info = pickle.dumps(self._lookout.look())
            event = event._replace(question=m.Meet(m.PREEMPTION, info))
        if type(event) is not m.Asked or isinstance(event.question, m.Settle | m.Meet):
            self._perform(self.controller.on_event(rank, event, now))
        elif isinstance(event.question, m.ListCheckpoints):
            listed = self._directory.listed(event.question.only_latest)
            self._gang.tell(rank, m.Answer(event.id, listed))
        else:
            try:
                answer = m.Answer(event.id, self._relay.answer(rank, event.question))
            except Exception as error:
                # The rank raises the error, in the call that reports or loads the checkpoint.
                answer = m.Answer(event.id, error=error)
            self._gang.tell(rank, answer)

    def _perform(self, actions: Iterable[c.Action]) -> None:
        for action in actions:
            match action:
                case c.Record(rank, report, metrics):
                    self._directory.add_metrics(rank, report, metrics)
                    total = self._earlier_reports + report + 1
                    self._progress.reports = max(self._progress.reports, total)
                case c.Close(round):
                    self._close(round)
                case c.Tell(rank, order):
                    self._gang.tell(rank, order)
                case c.Explain(text, ranks):
                    self._progress.erase()
                    _logger.warning("%s%s", text, self._gang.stacks(ranks) if ranks else "")
                case c.Dismiss(ranks):
                    for rank in ranks:
                        self._gang.dismiss(rank)

    def _close(self, round: Round) -> None:
        checkpoint: Checkpoint | None = None
        if round.is_whole:
            checkpoint = self._directory.keep(round)
            self._has_new_checkpoint = True
        elif round.parts:
            self._directory.discard(round)
        if self._callbacks and not round.is_late and not round.is_abandoned:
            ranks = range(len(self._gang))
            metrics = [codec.decode(round.metrics.get(rank, {})) for rank in ranks]
            for callback in self._callbacks:
                callback.after_report(
                    run_context=self._context, metrics=metrics, checkpoint=checkpoint
                )


def _is_about_preemption(question: m.Question) -> bool:
    return type(question) is m.Meet and question.operation == m.PREEMPTION
