"""How a trial moves from one status to the next.

    PENDING --start--> RUNNING --result, end or stop--> TERMINATED
       ^                |  |  +--failure--------------> ERROR
       +--retry, halt,--+  +--pause, clone--> PAUSED --start--> RUNNING
          drain

This is also the view of the experiment that its scheduler gets.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from localray.exceptions import RayError
from localray.filesystems import files
from localray.filesystems.files import is_disk_full
from localray.filesystems.outages import outlast
from localray.training.nested import flatten
from localray.training.shelf import Draft, Shelf, clear_drafts
from localray.tune.errors import as_tune_error
from localray.tune.execution.evacuation import Evacuation, was_overtaken
from localray.tune.execution.hooks import Hooks
from localray.tune.execution.launcher import Launcher
from localray.tune.execution.ledger import Ledger
from localray.tune.execution.pool import Pool
from localray.tune.execution.resource_managers import ClusterSize
from localray.tune.execution.succession import Succession
from localray.tune.objective import Objective
from localray.tune.schedulers.base import TrialScheduler
from localray.tune.search.source import SearchAlgorithm
from localray.tune.stopper import Stopper
from localray.tune.trainable.runners import Ending, Report
from localray.tune.trial import Trial


class Lifecycle:
    _resource_updater = ClusterSize()  # Ray's documented allocation functions use this name.

    def __init__(
        self,
        ledger: Ledger,
        pool: Pool,
        launcher: Launcher,
        hooks: Hooks,
        search: SearchAlgorithm | None,
        scheduler: TrialScheduler,
        stopper: Stopper,
        objective: Objective | None,
    ) -> None:
        self._ledger = ledger
        self._pool = pool
        self._launcher = launcher
        self._hooks = hooks
        self._search = search
        self._scheduler = scheduler
        self._stopper = stopper
        self._objective = objective
        self.succession = Succession(ledger.writer)
        self.evacuation = Evacuation(pool)
        self._to_pause: dict[Trial, bool] = {}  # At their next result; with a checkpoint?
        self._saved_now: Trial | None = None  # Its latest checkpoint is of the result in hand.
        self.first_error: BaseException | None = None

    def commit(self) -> None:
        """Loggers write first: a crash in between repeats a result rather than losing it."""
        self._hooks.deliver()
        self._ledger.commit()

    def start(self, trial: Trial) -> None:
        """Run a trial that has claimed a process."""
        trial.init_local_path()
        clear_drafts(trial._location)
        self._ledger.update(trial, status=Trial.RUNNING, start_time=trial.start_time or time.time())
        self._hooks.post("on_trial_start", trial=trial)
        if trial.has_checkpoint():
            self._hooks.post("on_trial_restore", trial=trial)
        self.commit()
        assignment = self._launcher.assignment(trial, self.succession.series(trial))
        self._pool.begin(trial, self._launcher.code(trial), assignment)

    def advance(self, trial: Trial) -> None:
        """Act on the outcome of a running trial's step."""
        self._saved_now = None
        try:
            outcome = self._pool.take_outcome(trial)
        except RayError as error:
            self._fail(trial, error)
        else:
            self._take(trial, outcome)
        # The trial waits inside report() until this is done, so no crash loses what it reported.
        self.commit()
        if self._pool.is_between_steps(trial):
            self._pool.go_on(trial)

    def suspend(self, trial: Trial) -> None:
        """Leave a running trial to a later run."""
        self._give_up_step(trial)
        self._ledger.update(trial, status=Trial.PENDING)

    # What a scheduler may do

    @property
    def search_alg(self) -> SearchAlgorithm | None:
        return self._search

    def get_trials(self) -> Sequence[Trial]:
        return self._ledger.trials

    def get_live_trials(self) -> Iterable[Trial]:
        return list(self._ledger.live)

    def save_trial(self, trial: Trial) -> None:
        self._save(trial)

    def pause_trial(self, trial: Trial, should_checkpoint: bool = True) -> None:
        if trial.status == Trial.RUNNING and not self._pool.is_between_steps(trial):
            self._to_pause[trial] = should_checkpoint
        elif not trial.is_finished() and (not should_checkpoint or self._save(trial)):
            self._leave(trial, Trial.PAUSED)

    def stop_trial(self, trial: Trial) -> None:
        if not trial.is_finished() and self._terminate(trial):
            self._scheduler.on_trial_remove(self, trial)

    def clone_trial(self, trial: Trial, source: Trial, config: dict[str, Any]) -> None:
        if self._pool.is_in_step(trial):
            self.succession.give_up(trial)
            self._pool.kill(trial)
        if checkpoint := source.checkpoint:
            home = trial._location
            shelf = Shelf(home, trial.next_checkpoint_index, self.succession.series(trial))
            copy = partial(shelf.add_copy, checkpoint)
            name = (outlast(copy, home) if home.is_remote else copy()).accept()
            self._ledger.add_checkpoint(trial, name, source.saved_checkpoints[-1].metrics)
        values = flatten(config)
        varied = {name: values.get(name, old) for name, old in trial.evaluated_params.items()}
        self._ledger.update(trial, config=config, evaluated_params=varied)
        self._leave(trial, Trial.PAUSED)

    # Outcomes

    def _take(self, trial: Trial, outcome: Report | Ending) -> None:
        try:
            if isinstance(outcome, Report):
                self._take_report(trial, outcome)
            else:
                self._take_ending(trial, outcome)
        except Exception as error:
            if (both := as_tune_error(error)) is error:
                raise
            raise both from error

    def _take_report(self, trial: Trial, report: Report) -> None:
        result = {**report.metrics, "config": trial.config, "experiment_tag": trial.experiment_tag}
        flat = flatten(result)
        if self._objective:
            self._objective.score(flat)
        if self._stopper(trial.trial_id, {**result, **flat}) or trial.should_stop(flat):
            result["done"] = flat["done"] = True
        self._ledger.record(trial, result)
        self._hooks.post("on_trial_result", trial=trial, result=result)
        if report.checkpoint:
            self._keep_checkpoint(trial, report.checkpoint)
        if result["done"]:
            self._hooks.deliver()
            self._complete(trial)
            return
        decision = self._scheduler.on_trial_result(self, trial, flat)
        if self._search and not trial.is_finished():
            self._search.on_trial_result(trial.trial_id, flat)
        if decision == TrialScheduler.STOP:
            result["done"] = True
        self._hooks.deliver()
        self._follow(trial, decision)
        if self._pool.is_between_steps(trial):
            self._evacuate(trial)

    def _evacuate(self, trial: Trial) -> None:
        """A trial leaves only with a checkpoint of the result in hand, so it repeats no step."""
        if not (trial is self._saved_now or self._launcher.saves_when_asked(trial)):
            return
        if self.evacuation.should_leave(trial):
            if self._save(trial):
                self._pool.dismiss(trial, reusable=False)
                self._leave(trial, Trial.PENDING)
        elif self.evacuation.should_save(trial):
            self._save(trial)

    def _take_ending(self, trial: Trial, ending: Ending) -> None:
        if not trial.has_reported_at_least_once:
            if self._objective:
                _warn(
                    f"A trial ended without reporting {self._objective.metric!r}, or anything "
                    "else. Call tune.report() in it, or return a dict of metrics."
                )
            trial.last_result = {**ending.identity, "config": trial.config}
        self._complete(trial)

    def _follow(self, trial: Trial, decision: str) -> None:
        if decision == TrialScheduler.STOP:
            self.stop_trial(trial)
        elif decision == TrialScheduler.PAUSE or trial in self._to_pause:
            self.pause_trial(trial, self._to_pause.pop(trial, True))
        elif decision not in (TrialScheduler.CONTINUE, TrialScheduler.NOOP):
            raise ValueError(
                f"{type(self._scheduler).__name__}.on_trial_result() must return CONTINUE, PAUSE, "
                f"STOP or NOOP, but returned {decision!r}."
            )

    def _complete(self, trial: Trial) -> None:
        if self._terminate(trial):
            self._scheduler.on_trial_complete(self, trial, _last_report(trial))

    def _terminate(self, trial: Trial) -> bool:
        """False if saving it has failed, which will be the trial's next outcome."""
        if trial.checkpoint_config.checkpoint_at_end and not self._save(trial):
            return False
        formats = list(self._launcher.export_formats)
        if formats and self._can_save(trial) and not self._pool.export(trial, formats):
            return False
        last = trial.last_result and {**trial.last_result, "done": True}
        self._leave(trial, Trial.TERMINATED, last_result=last)
        if self._search:
            self._search.on_trial_complete(trial.trial_id, _last_report(trial) or None)
        self._hooks.post("on_trial_complete", trial=trial)
        return True

    def _fail(self, trial: Trial, error: RayError) -> None:
        if is_disk_full(error):  # Not the trial's fault, and the next would fare no better.
            raise error
        self._pool.check_runtime()  # Nor is the runtime's end, so a restore goes on with it.
        if was_overtaken(error):
            self.succession.give_up(trial)
            self._pool.dismiss(trial, reusable=False)
            self._leave(trial, Trial.PENDING)
            self._hooks.post("on_trial_recover", trial=trial)
            return
        failures, path = trial.num_failures + 1, f"{trial.local_path}/error.txt"
        with files.naming(path), open(path, "a", errors="backslashreplace") as file:
            file.write(f"Failure {failures}, at {time.strftime('%Y-%m-%d %H:%M:%S')}\n{error}\n\n")
        self.succession.give_up(trial)
        self._pool.dismiss(trial, reusable=False)
        if failures <= trial.max_failures or trial.max_failures < 0:
            self._leave(trial, Trial.PENDING, num_failures=failures)
            self._hooks.post("on_trial_recover", trial=trial)
            return
        self._leave(trial, Trial.ERROR, num_failures=failures, error=error, error_text=str(error))
        self.first_error = self.first_error or error
        self._scheduler.on_trial_error(self, trial)
        if self._search:
            self._search.on_trial_complete(trial.trial_id, error=True)
        self._hooks.post("on_trial_error", trial=trial)

    def _leave(self, trial: Trial, status: str, **fields: Any) -> None:
        self._to_pause.pop(trial, None)
        self._give_up_step(trial)
        self._pool.dismiss(trial)
        self._ledger.update(trial, status=status, **fields)

    def _give_up_step(self, trial: Trial) -> None:
        if self._pool.is_in_step(trial):
            self.succession.give_up(trial)

    def _save(self, trial: Trial) -> bool:
        """Checkpoint a class trainable at the result in hand. False if that fails."""
        if trial is self._saved_now or not self._can_save(trial):
            return True
        if draft := self._pool.save(trial):
            self._keep_checkpoint(trial, draft)
        return draft is not None

    def _can_save(self, trial: Trial) -> bool:
        return self._pool.is_between_steps(trial) and self._launcher.is_class(trial)

    def _keep_checkpoint(self, trial: Trial, draft: Draft) -> None:
        self._saved_now = trial
        metric = trial.checkpoint_config.checkpoint_score_attribute
        if metric and metric not in flatten(trial.last_result):
            _warn(
                f"A checkpoint came without {metric!r}, the checkpoint_score_attribute, so it "
                "ranks last and may be deleted. Report that metric with each checkpoint."
            )
        self._ledger.add_checkpoint(trial, draft.accept(), trial.last_result)
        self._hooks.post("on_checkpoint", trial=trial, checkpoint=trial.checkpoint)
        self._hooks.post("on_trial_save", trial=trial)


def _last_report(trial: Trial) -> dict[str, Any]:
    """Empty for a silent trial, whose last result says only who it was."""
    return flatten(trial.last_result) if trial.has_reported_at_least_once else {}


def _warn(message: str) -> None:
    """The message names no trial, so that Python shows it once."""
    warnings.warn(message, stacklevel=1)
