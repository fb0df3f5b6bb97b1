"""Functions and classes, behind one way of stepping them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from numbers import Real
from queue import SimpleQueue
from types import GeneratorType
from typing import Any, NamedTuple

from localray.training.checkpoint import Checkpoint
from localray.training.session import Session
from localray.training.shelf import Draft, Shelf
from localray.tune.trainable.base import Trainable

DEFAULT_METRIC = "_metric"  # The name of a bare number that a function returns or yields.


class Report(NamedTuple):
    metrics: dict[str, Any]
    checkpoint: Draft | None  # The one that came with it.


class Ending(NamedTuple):
    """A function has returned with nothing more to report."""

    identity: dict[str, Any]  # The last result of a trial that has had no other.


class ClassRunner:
    def __init__(self, instance: Trainable, shelf: Shelf, checkpoint_frequency: int) -> None:
        self.instance = instance
        self._shelf = shelf
        self._frequency = checkpoint_frequency

    def step(self) -> Report:
        metrics = dict(self.instance.train())
        metrics.pop("config", None)  # The driver has it.
        due = self._frequency and self.instance.iteration % self._frequency == 0
        return Report(metrics, self.save() if due or metrics.get("should_checkpoint") else None)

    def save(self) -> Draft:
        return self._shelf.add(self.instance.save)


class FunctionRunner:
    """Runs the function on a thread, which waits inside `report` until the next step."""

    def __init__(
        self, function: Callable[..., Any], config: dict[str, Any], session: Session, shelf: Shelf
    ) -> None:
        self._session = session
        self._shelf = shelf
        self._reports: SimpleQueue[Report | BaseException | None] = SimpleQueue()
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._one_report = threading.Lock()  # The function may report from several threads.
        self._stopped = False
        session.on_report = self._report
        self._thread = threading.Thread(
            target=self._run, args=(function, config), name="localray-trial", daemon=True
        )
        self._thread.start()

    def step(self) -> Report | None:
        """None once the function has returned."""
        self._go_on.put(True)
        outcome = self._reports.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def stop(self, timeout: float) -> bool:
        """Raise SystemExit in the function, and say whether it has ended."""
        self._go_on.put(False)
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self, function: Callable[..., Any], config: dict[str, Any]) -> None:
        outcome: Report | BaseException | None = None
        try:
            self._await_turn()
            returned = function(config)
            if isinstance(returned, GeneratorType):
                for value in returned:
                    self._report(_as_metrics(value), None)
            elif returned is not None:
                outcome = Report({**_as_metrics(returned), "done": True}, None)
        except SystemExit as stop:
            if stop.code:
                outcome = RuntimeError(f"The trial called sys.exit({stop.code!r}).")
        except BaseException as error:
            outcome = error
        self._reports.put(outcome)

    def _report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        with self._one_report:
            if self._stopped:
                raise SystemExit(0)
            draft = None if checkpoint is None else self._shelf.add_copy(checkpoint)
            if draft:
                metrics["should_checkpoint"] = True
            self._reports.put(Report(metrics, draft))
            try:
                self._await_turn()
            finally:
                if draft:  # The driver has accepted it by now.
                    self._session.checkpoint = self._shelf.locate(draft.name)

    def _await_turn(self) -> None:
        if not self._go_on.get():
            self._stopped = True
            raise SystemExit(0)


def _as_metrics(value: object) -> dict[str, Any]:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, Real):
        return {DEFAULT_METRIC: value}
    raise ValueError(
        f"A trainable function must return or yield a dict of metrics or a number, not {value!r}."
    )
