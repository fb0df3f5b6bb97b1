"""The processes of the trials, and the resources that they hold."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import Any

import localray
from localray.exceptions import RayError, RayTaskError
from localray.tune.errors import TuneError
from localray.tune.execution.resource_managers import Reservation, ResourceManager, why_infeasible
from localray.tune.resources import PlacementGroupFactory
from localray.tune.trainable.runners import Report
from localray.tune.trainable.worker import Assignment, TrialWorker
from localray.tune.trial import Trial

_logger = logging.getLogger("localray.tune")

_LAST_STEP = 1.0  # Seconds that a stopped trial gets to finish the step that it is in.
_CLEANUP = 600.0  # Seconds that it then gets to clean up.
_RECHECK = 5.0  # Seconds between looks at whether the cluster has shrunk too far.


@dataclass(eq=False)
class _Process:
    actor: Any
    reservation: Reservation
    trial: Trial
    call: localray.ObjectRef[Any] | None = None  # None while it waits to hear from the driver.
    # Once it is leaving:
    reusable: bool = False
    cleaning_up: bool = False
    deadline: float = 0.0


class Pool:
    """A process is running a trial, leaving it, or spare. It has at most one call under way.

    One reservation waits at a time. So trials start in the order chosen, and a searcher is asked
    for a config as late as possible.
    """

    def __init__(self, resources: ResourceManager, reuse: bool) -> None:
        self._resources = resources
        self._reuse = reuse
        self._worker = localray.remote(TrialWorker)
        self._running: dict[Trial, _Process] = {}
        self._leaving: list[_Process] = []
        self._spare: list[_Process] = []
        self._wanted: Reservation | None = None
        self._feasible: set[PlacementGroupFactory] = set()
        self._next_recheck = time.monotonic() + _RECHECK
        self._last_warning: str | None = None

    @property
    def busy(self) -> int:
        return len(self._running) + len(self._leaving)

    @property
    def is_waiting_for_resources(self) -> bool:
        if self._wanted is None or self._spare:
            return False
        return self._wanted.signal is not None or not self._wanted.is_granted()

    # Starting

    def claim(self, trial: Trial) -> bool:
        """Give the trial a process if that is possible now, and otherwise ask for resources."""
        needs = trial.placement_group_factory
        assert needs
        for process in self._spare:
            if (
                process.reservation.needs == needs
                and process.trial.trainable_name == trial.trainable_name
            ):
                self._spare.remove(process)
                self._running[trial] = _Process(process.actor, process.reservation, trial)
                return True
        if self._wanted is None or self._wanted.needs != needs:
            self.release_unused()
            self.check_feasible(trial)
            self._wanted = self._resources.reserve(needs)
        self._drop_spares()
        if not self._wanted.is_granted():
            return False
        actor = self._worker.options(**self._wanted.actor_options()).remote(trial.trainable_name)
        self._running[trial], self._wanted = _Process(actor, self._wanted, trial), None
        return True

    def check_feasible(self, trial: Trial) -> None:
        needs = trial.placement_group_factory
        assert needs
        if needs not in self._feasible and (reason := why_infeasible(needs, _node_sizes())):
            raise TuneError(
                f"Trial {trial} can never start, because {reason}. Ask for less with "
                "with_resources(), or give init() more (num_cpus, num_gpus, resources)."
            )
        self._feasible.add(needs)

    def release_unused(self) -> None:
        self._drop_spares()
        if wanted := self._wanted:
            self._wanted = None
            wanted.release()

    # Running

    def begin(self, trial: Trial, trainable: Any, assignment: Assignment) -> None:
        process = self._running[trial]
        process.call = process.actor.begin.remote(trainable, assignment)

    def go_on(self, trial: Trial) -> None:
        process = self._running[trial]
        process.call = process.actor.step.remote()

    def is_between_steps(self, trial: Trial) -> bool:
        return trial in self._running and self._running[trial].call is None

    def save(self, trial: Trial) -> str | None:
        """Wait for a checkpoint. If it fails, the error becomes the trial's next outcome."""
        process = self._running[trial]
        process.call = call = process.actor.save.remote()
        try:
            name: str = localray.get(call)
        except RayError:
            return None
        process.call = None
        return name

    def wait(self, timeout: float) -> list[Trial]:
        """Wait for anything to happen, and return the trials that have an outcome."""
        calls = {p.call: p for p in (*self._running.values(), *self._leaving) if p.call is not None}
        refs = list(calls)
        if self._wanted and self._wanted.signal is not None:
            refs.append(self._wanted.signal)
        ready = _ready(refs, timeout)
        if self._wanted and self._wanted.signal in ready:
            self._wanted.is_granted()
        answered = [calls[ref] for ref in ready if ref in calls]
        trials = [process.trial for process in answered if process not in self._leaving]
        for process in list(self._leaving):
            if process in answered:
                self._see_out(process)
            elif time.monotonic() > process.deadline:
                self._leaving.remove(process)
                _destroy(process)
        self._warn_if_stranded()
        return trials

    def take_outcome(self, trial: Trial) -> Report | None:
        """A result, or None at the trial's end. Raises the trial's error."""
        process = self._running[trial]
        call, process.call = process.call, None
        assert call is not None
        outcome: Report | None = localray.get(call)
        return outcome

    # Ending

    def dismiss(self, trial: Trial, *, reusable: bool = True) -> None:
        """End the trial's process, if it has one, and let it clean up."""
        if (process := self._running.pop(trial, None)) is None:
            return
        self._leaving.append(process)
        process.reusable = self._reuse and reusable and process.call is None
        process.deadline = time.monotonic() + _LAST_STEP
        if process.call is None:
            self._see_out(process)

    def kill(self, trial: Trial) -> None:
        if process := self._running.pop(trial, None):
            _destroy(process)

    def drain(self) -> None:
        """End all processes, and wait until they have cleaned up."""
        self._reuse = False
        for trial in list(self._running):
            self.dismiss(trial)
        self.release_unused()
        while self._leaving:
            self.wait(0.1)
            self.release_unused()

    def kill_all(self) -> None:
        processes = [*self._running.values(), *self._leaving, *self._spare]
        self._running, self._leaving, self._spare = {}, [], []
        if localray.is_initialized():
            for process in processes:
                _destroy(process)
            self.release_unused()

    def _see_out(self, process: _Process) -> None:
        """Take a leaving process, whose last call has ended, one stage further."""
        if not process.cleaning_up:
            process.cleaning_up, process.deadline = True, time.monotonic() + _CLEANUP
            process.call = process.actor.end.remote(process.reusable)
            return
        self._leaving.remove(process)
        assert process.call is not None
        try:
            if localray.get(process.call):
                self._spare.append(process)
                return
        except RayTaskError as error:
            _logger.warning("Trial %s failed to clean up: %s", process.trial, error)
        except RayError:
            pass  # It is dead already.
        _destroy(process)

    def _drop_spares(self) -> None:
        while self._spare:
            process = self._spare.pop()
            process.reusable = process.cleaning_up = False
            self._leaving.append(process)
            self._see_out(process)

    def _warn_if_stranded(self) -> None:
        """Nodes that have died may be replaced, so this is no error."""
        if not self._wanted or time.monotonic() < self._next_recheck:
            return
        self._next_recheck = time.monotonic() + _RECHECK
        reason = why_infeasible(self._wanted.needs, _node_sizes())
        if not reason and not self.busy and not self._wanted.is_granted():
            reason = f"other actors, tasks or groups hold what it needs: {self._wanted.needs}"
        if reason and reason != self._last_warning:
            _logger.warning("The next trial is waiting, because %s.", reason)
        self._last_warning = reason


def _ready(refs: list[localray.ObjectRef[Any]], timeout: float) -> list[localray.ObjectRef[Any]]:
    """All that are ready, so that a quick trial cannot starve the others. Else the next."""
    if not refs:
        time.sleep(timeout)
        return []
    ready = localray.wait(refs, num_returns=len(refs), timeout=0)[0] if len(refs) > 1 else []
    return ready or localray.wait(refs, timeout=timeout)[0]


def _destroy(process: _Process) -> None:
    localray.kill(process.actor)
    process.reservation.release()


def _node_sizes() -> list[dict[str, float]]:
    return [node["Resources"] for node in localray.nodes() if node["Alive"]]
