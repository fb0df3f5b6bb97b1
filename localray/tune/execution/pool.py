"""The processes of the trials, and the resources that they hold."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import localray
from localray.exceptions import RayError, RayTaskError
from localray.training import variables
from localray.training.errors import TuneError
from localray.training.resources import PlacementGroupFactory
from localray.training.shelf import Draft
from localray.tune.execution.resource_managers import Reservation, ResourceManager, why_infeasible
from localray.tune.trainable.runners import Ending, Report
from localray.tune.trainable.worker import Assignment, TrialWorker
from localray.tune.trial import Trial
from localray.util.pools.roster import PooledActor
from localray.util.pools.supervisor import ActorSupervisor, Retirement

_logger = logging.getLogger("localray.tune")

_LAST_STEP = 1.0  # Seconds that a stopped trial gets to finish the step that it is in.
_CLEANUP = 600.0  # Seconds that it then gets to clean up.
_RECHECK = 5.0  # Seconds between looks at whether the cluster has shrunk too far.


@dataclass(eq=False)
class _Process:
    actor: PooledActor
    needs: PlacementGroupFactory
    trial: Trial  # The one that it runs, or ran last.
    reservation: Reservation

    def suits(self, trial: Trial) -> bool:
        has_same_code = self.trial.trainable_name == trial.trainable_name
        return has_same_code and self.needs == trial.placement_group_factory


class Pool:
    """A process is running a trial, retiring from it, or spare. It has at most one call under way.

    One reservation waits at a time. So trials start in the order chosen, and a searcher is asked
    for a config as late as possible.
    """

    def __init__(self, resources: ResourceManager, reuse: bool) -> None:
        self._resources = resources
        self._reuse = reuse
        self._cleanup = variables.seconds("TUNE_FORCE_TRIAL_CLEANUP_S", _CLEANUP) or math.inf
        self._supervisor = ActorSupervisor(localray.remote(TrialWorker))
        self._roster = self._supervisor.roster
        self._running: dict[Trial, _Process] = {}
        self._spare: list[_Process] = []
        self._wanted: Reservation | None = None
        self._feasible: set[PlacementGroupFactory] = set()
        self._next_recheck = time.monotonic() + _RECHECK
        self._last_warning: str | None = None

    @property
    def busy(self) -> int:
        return len(self._running) + self._supervisor.retiring_count

    @property
    def is_waiting_for_resources(self) -> bool:
        if self._wanted is None or self._spare:
            return False
        return self._wanted.signal is not None or not self._wanted.is_granted()

    # Starting

    @property
    def has_spares(self) -> bool:
        return bool(self._spare)

    def has_spare_for(self, trial: Trial) -> bool:
        return any(process.suits(trial) for process in self._spare)

    def claim(self, trial: Trial) -> bool:
        """Give the trial a process if that is possible now, and otherwise ask for resources."""
        needs = trial.placement_group_factory
        assert needs
        if any(_deadline(process) is not None for process in self._spare):
            self._drop_spares()
        for process in self._spare:
            if process.suits(trial):
                self._spare.remove(process)
                self._running[trial] = _Process(process.actor, needs, trial, process.reservation)
                return True
        if self._wanted is None or self._wanted.needs != needs:
            self.release_unused()
            self.check_feasible(trial)
            self._wanted = self._resources.reserve(needs)
        self._drop_spares()
        if not self._wanted.is_granted():
            return False
        actor = self._supervisor.start(
            trial.trainable_name, options=self._wanted.actor_options(), on_end=self._wanted.release
        )
        self._running[trial], self._wanted = _Process(actor, needs, trial, self._wanted), None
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
        actor = self._running[trial].actor
        self._roster.add_call(actor, actor.handle.begin.remote(trainable, assignment))

    def go_on(self, trial: Trial) -> None:
        actor = self._running[trial].actor
        self._roster.add_call(actor, actor.handle.step.remote())

    def is_between_steps(self, trial: Trial) -> bool:
        return trial in self._running and not self._running[trial].actor.calls

    def is_in_step(self, trial: Trial) -> bool:
        return trial in self._running and bool(self._running[trial].actor.calls)

    def deadline(self, trial: Trial) -> float | None:
        """When the first of a running trial's nodes will end, or None if none drains."""
        return _deadline(self._running[trial])

    def fits_elsewhere(self, trial: Trial) -> bool:
        return not why_infeasible(self._running[trial].needs, _node_sizes(draining_too=False))

    def check_runtime(self) -> None:
        """Raise if the runtime has ended, which fails every call."""
        self._supervisor.check_runtime()

    def save(self, trial: Trial) -> Draft | None:
        """Wait for a checkpoint. If it fails, the error becomes the trial's next outcome."""
        draft: Draft | None = self._call_and_wait(trial, "save")
        return draft

    def export(self, trial: Trial, formats: list[str]) -> bool:
        """Wait for the model to be exported. A failure is treated as in `save`."""
        return bool(self._call_and_wait(trial, "export", formats))

    def _call_and_wait(self, trial: Trial, method: str, *args: Any) -> Any:
        actor = self._running[trial].actor
        self._roster.add_call(actor, call := getattr(actor.handle, method).remote(*args))
        try:
            value = localray.get(call)
        except RayError:
            return None
        self._roster.remove_call(call)
        return value

    def wait(self, timeout: float) -> list[Trial]:
        """Wait for anything to happen, and return the trials that have an outcome."""
        wanted = self._wanted
        signals = [wanted.signal] if wanted and wanted.signal is not None else []
        answered = {actor for actor, _ in self._supervisor.wait(timeout, wake_for=signals)}
        if wanted and signals:
            wanted.is_granted()  # This clears a signal that is ready, or it would end every wait.
        self._warn_if_stranded()
        return [trial for trial, process in self._running.items() if process.actor in answered]

    def take_outcome(self, trial: Trial) -> Report | Ending:
        """A result, or the trial's end. Raises the trial's error."""
        actor = self._running[trial].actor
        (call,) = actor.calls
        outcome: Report | Ending = self._supervisor.collect(actor, call)
        return outcome

    # Ending

    def dismiss(self, trial: Trial, *, reusable: bool = True) -> None:
        """End the trial's process, if it has one, and let it clean up."""
        if process := self._running.pop(trial, None):
            self._retire(process, reusable=self._reuse and reusable and not process.actor.calls)

    def kill(self, trial: Trial) -> None:
        if process := self._running.pop(trial, None):
            self._supervisor.kill(process.actor)

    def drain(self) -> None:
        """End all processes, and wait until they have cleaned up."""
        self._reuse = False
        for trial in list(self._running):
            self.dismiss(trial)
        self.release_unused()
        while self._supervisor.retiring_count:
            self.wait(0.1)
            self.release_unused()

    def kill_all(self) -> None:
        self._running, self._spare = {}, []
        self._supervisor.kill_all()
        if localray.is_initialized():
            with contextlib.suppress(RayError):  # A runtime that has ended holds nothing.
                self.release_unused()

    def _retire(self, process: _Process, *, reusable: bool) -> None:
        retirement = Retirement(
            drain_seconds=_LAST_STEP,
            clean_up=lambda handle: handle.end.remote(reusable),
            clean_up_seconds=self._cleanup,
            keep=partial(self._keep_as_spare, process),
        )
        self._supervisor.retire(process.actor, retirement)

    def _keep_as_spare(self, process: _Process, is_reusable: localray.ObjectRef[bool]) -> bool:
        try:
            if localray.get(is_reusable):
                self._spare.append(process)
                return True
        except RayTaskError as error:
            _logger.warning("Trial %s failed to clean up: %s", process.trial, error)
        except RayError:
            pass  # The process is dead already.
        return False

    def _drop_spares(self) -> None:
        while self._spare:
            self._retire(self._spare.pop(), reusable=False)

    def _warn_if_stranded(self) -> None:
        """Warn if the next trial cannot start. It is no error, as dead nodes may be replaced."""
        if not self._wanted or time.monotonic() < self._next_recheck:
            return
        self._next_recheck = time.monotonic() + _RECHECK
        reason = why_infeasible(self._wanted.needs, _node_sizes(draining_too=False))
        if not reason and not self.busy and not self._wanted.is_granted():
            reason = f"other actors, tasks or groups hold what it needs: {self._wanted.needs}"
        if reason and reason != self._last_warning:
            _logger.warning("The next trial is waiting, because %s.", reason)
        self._last_warning = reason


def _node_sizes(*, draining_too: bool = True) -> list[dict[str, float]]:
    living = (node for node in localray.nodes() if node["Alive"])
    return [node["Resources"] for node in living if draining_too or not node["Draining"]]


def _deadline(process: _Process) -> float | None:
    """It asks control only while some node drains."""
    if not (draining := localray.util.draining_nodes()):
        return None
    if not (nodes := process.reservation.node_ids()):
        from localray.util.state import get_actor

        record = get_actor(process.actor.handle._actor_id.hex())
        nodes = [record.node_id] if record and record.node_id else []
    return min((draining[node] for node in nodes if node in draining), default=None)
