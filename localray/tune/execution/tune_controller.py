"""The loop of an experiment, one step at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from localray.training import codec, variables
from localray.training.errors import TuneError
from localray.training.nested import flatten
from localray.training.records import Json
from localray.training.storage_context import StorageContext
from localray.tune.callback import Callback
from localray.tune.config import ResumeConfig
from localray.tune.execution.hooks import Hooks
from localray.tune.execution.launcher import Launcher
from localray.tune.execution.ledger import Ledger, reopen
from localray.tune.execution.lifecycle import Lifecycle
from localray.tune.execution.lookahead import Lookahead
from localray.tune.execution.pool import Pool
from localray.tune.execution.resource_managers import PlacementGroupResourceManager, ResourceManager
from localray.tune.execution.status import Status
from localray.tune.experiment import Experiment
from localray.tune.objective import Objective
from localray.tune.placeholders import Placeholders
from localray.tune.schedulers.base import FIFOScheduler, TrialScheduler
from localray.tune.search import space
from localray.tune.search.basic_variant import BasicVariantGenerator
from localray.tune.search.source import SearchAlgorithm
from localray.tune.stopper import as_stopper
from localray.tune.storage.mirror import Mirror
from localray.tune.storage.reading import StoredExperiment, read_experiment, read_results
from localray.tune.storage.writing import ExperimentWriter
from localray.tune.trainable.wrappers import resources_of
from localray.tune.trial import Trial

_TICK = 0.1  # The longest that a step waits, in seconds.
_REACH = 16  # How many pending trials may be made in advance, when that cannot harm the search.


class TuneController:
    """Decides which trials exist and when they start. Call `step` until `is_finished`.

    `search_alg` and `scheduler` must have been prepared. A step moves a trial by at most one
    status. The directory is not locked here.
    """

    def __init__(
        self,
        *,
        storage: StorageContext,
        experiment: Experiment | None = None,
        search_alg: SearchAlgorithm | None = None,
        scheduler: TrialScheduler | None = None,
        callbacks: Iterable[Callback] = (),
        metric: str | None = None,
        mode: str | None = None,
        max_concurrent_trials: int | None = None,
        fail_fast: bool = False,
        reuse_actors: bool = False,
        resource_manager_factory: Callable[[], ResourceManager] = PlacementGroupResourceManager,
        placeholder_resolvers: Placeholders | None = None,
        resume_config: ResumeConfig | None = None,
        checkpoint_period: float | None = None,
        settings: Json | None = None,
        mirror: Mirror | None = None,
    ) -> None:
        experiment = experiment or next(iter(getattr(search_alg, "experiments", ())), None)
        self._storage = storage
        self._experiment = experiment
        self._search = search_alg
        self._scheduler = scheduler or FIFOScheduler()
        self._stopper = as_stopper(experiment and experiment.stop)
        limits = max_concurrent_trials, search_alg.max_concurrent if search_alg else None
        self._limit = min(filter(None, limits), default=float("inf"))
        self._fail_fast = fail_fast
        self._header = {"metric": metric, "mode": mode, "settings": settings}
        self._id_prefix = os.urandom(3).hex()[:5]
        self._search_is_over = False
        self._halted = False

        stored, trials = None, []
        if resume_config:
            stored = read_experiment(storage.location, placeholders=placeholder_resolvers)
            trials = [reopen(trial, resume_config) for trial in stored.trials]
            _check_loadable(trials)
            placeholder_resolvers = stored.placeholders
        self._placeholders = placeholder_resolvers or Placeholders()
        if checkpoint_period is None:
            checkpoint_period = variables.seconds("TUNE_GLOBAL_CHECKPOINT_S", None)
        writer = ExperimentWriter(storage, mirror, checkpoint_period)
        self._ledger = Ledger(writer, self._placeholders, trials, stored.elapsed if stored else 0.0)
        self._pool = Pool(resource_manager_factory(), reuse_actors)
        self._launcher = Launcher(experiment)
        self._lookahead = Lookahead(self._ledger, self._pool, self._create_trial, self._reach())
        self._hooks = Hooks(callbacks, trials)
        self._lifecycle = Lifecycle(
            self._ledger,
            self._pool,
            self._launcher,
            self._hooks,
            search_alg,
            self._scheduler,
            self._stopper,
            Objective(metric, mode or "max", "TuneConfig") if metric else None,
        )
        self._status = Status(storage.location.name, self._ledger, metric)
        try:
            self._open(stored)
        except BaseException:
            self.close()
            raise

    @property
    def first_error(self) -> BaseException | None:
        return self._lifecycle.first_error

    def get_trials(self) -> list[Trial]:
        return self._ledger.trials

    def get_trial(self, trial_id: str) -> Trial | None:
        return self._ledger.by_id.get(trial_id)

    def add_trial(self, trial: Trial) -> None:
        trial.storage = self._storage
        if trial.placement_group_factory is None:
            trainable = self._launcher.trainable(trial)
            trial.placement_group_factory = resources_of(trainable, trial.config)
        self._pool.check_feasible(trial)
        self._ledger.add(trial)
        self._scheduler.on_trial_add(self._lifecycle, trial)
        if self._scheduler.needs_population:  # It may have filled in what it mutates.
            self._ledger.update(trial, config=trial.config, evaluated_params=trial.evaluated_params)

    def is_finished(self) -> bool:
        return self._halted or not (self._ledger.live or self._pool.busy or self._has_more())

    def step(self) -> None:
        self._hooks.post("on_step_begin")
        self._hooks.deliver()
        if not self._search_is_over and self._time_is_up():
            self._stop_all()
        started = [] if self._lifecycle.evacuation.is_total else self._start_trials()
        for trial in self._pool.wait(0 if started or self.is_finished() else _TICK):
            # The scheduler may have stopped or cloned it over an earlier trial's result.
            if trial.status == Trial.RUNNING and trial not in started and not self._halted:
                self._lifecycle.advance(trial)
                self._halted = self._halted or (self._fail_fast and self.first_error is not None)
        self._hooks.post("on_step_end")
        self.checkpoint()
        self._hooks.iteration += 1

    def checkpoint(self, force: bool = False, wait: bool = True) -> None:
        """Store all changes, in a snapshot if one is due or forced. It always waits for that."""
        self._lifecycle.commit()
        if force or self._ledger.writer.wants_snapshot():
            self._snapshot()

    def halt(self) -> None:
        """Finish early, and leave the unfinished trials to a restore. For signal handlers too."""
        self._halted = True

    def wind_down(self, is_overdue: bool) -> None:
        """Start no trial, and halt once each has stopped at a checkpoint. Call it at each step.

        When that is overdue, it waits only for trials that have had a checkpoint before.
        """
        self._lifecycle.evacuation.is_total = True
        running = (trial for trial in self._ledger.live if trial.status == Trial.RUNNING)
        if not any(trial.has_checkpoint() or not is_overdue for trial in running):
            self.halt()

    def finish(self) -> None:
        """Store the last state, then let the remaining processes clean up."""
        for trial in self._ledger.live:
            if trial.status == Trial.RUNNING:
                self._lifecycle.suspend(trial)
        self._lifecycle.commit()
        self._snapshot(final=True)
        self._pool.drain()
        self._lifecycle.succession.tidy()

    def close(self) -> None:
        """Let go of everything. Without `finish`, storage is left as a crash would leave it."""
        self._status.close()
        self._ledger.writer.close()
        try:
            self._pool.kill_all()
        finally:
            self._hooks.end()

    # Starting trials

    def _start_trials(self) -> list[Trial]:
        started: list[Trial] = []
        while self._pool.busy < self._limit:
            if self._pool.is_waiting_for_resources:
                return started
            if (trial := self._choose()) is None:
                break
            trial = self._lookahead.choose(trial)
            if not self._pool.claim(trial):
                return started
            self._lifecycle.start(trial)
            started.append(trial)
        self._pool.release_unused()
        return started

    def _reach(self) -> int:
        if type(self._scheduler).choose_trial_to_run is not TrialScheduler.choose_trial_to_run:
            return 1  # The scheduler has an order of its own.
        default = _REACH if isinstance(self._search, BasicVariantGenerator) else 1
        return variables.count("TUNE_MAX_PENDING_TRIALS_PG", default)

    def _choose(self) -> Trial | None:
        while self._scheduler.needs_population and self._create_trial():
            pass
        statuses = {trial.status for trial in self._ledger.live}
        if Trial.PAUSED in statuses and Trial.PENDING not in statuses:
            self._create_trial()  # A pause gives way to new trials, so offer the scheduler one.
        trial = self._choose_or_create()
        if trial is None and self._ledger.live and not self._pool.busy:
            self._scheduler.on_stall(self._lifecycle)
            trial = self._choose_or_create()
            if trial is None and self._ledger.live and not self._pool.busy:
                raise TuneError(
                    f"{type(self._scheduler).__name__} runs none of the {len(self._ledger.live)} "
                    "unfinished trials, and the searcher has no new one, so nothing can go on. "
                    "If there is a ConcurrencyLimiter, raise its limit."
                )
        return trial

    def _choose_or_create(self) -> Trial | None:
        trial = self._scheduler.choose_trial_to_run(self._lifecycle)
        if trial is None and self._create_trial():
            trial = self._scheduler.choose_trial_to_run(self._lifecycle)
        return trial

    def _create_trial(self) -> bool:
        if not self._has_more():
            return False
        assert self._search and self._experiment
        index = len(self._ledger.trials)
        trial_id = f"{self._id_prefix}_{index:05}"
        if (suggestion := self._search.next_config(trial_id)) is None:
            return False
        config = self._placeholders.reveal(suggestion.config)
        if any(space.variables(config)):  # A placeholder stood for a sample_from().
            config = space.resolve(config)
        varied = self._placeholders.reveal(suggestion.varied)
        trial = self._experiment.new_trial(trial_id, index, config, varied)
        trial.search_memo = suggestion.memo
        self.add_trial(trial)
        return True

    def _has_more(self) -> bool:
        return not (self._search is None or self._search_is_over or self._search.is_finished())

    # Stopping

    def _time_is_up(self) -> bool:
        budget = self._experiment.time_budget_s if self._experiment else None
        return bool(budget and self._ledger.elapsed >= budget) or self._stopper.stop_all()

    def _stop_all(self) -> None:
        self._search_is_over = True
        for trial in list(self._ledger.live):
            self._lifecycle.stop_trial(trial)
        self._pool.release_unused()

    # Saving and restoring

    def _open(self, stored: StoredExperiment | None) -> None:
        self._hooks.setup(
            stop=self._experiment and self._experiment.stop,
            num_samples=self._experiment and self._experiment.num_samples,
            time_budget_s=self._experiment and self._experiment.time_budget_s,
            total_num_samples=self._search and self._search.total_samples,
            name=self._storage.experiment_dir_name,
            path=self._storage.experiment_path,
        )
        if stored:
            self._catch_up(stored)
        self._snapshot()

    def _snapshot(self, *, final: bool = False) -> None:
        state = {
            "search": codec.encode(self._search and self._search.get_state()),
            "stopper": codec.encode(self._stopper.get_state()),
            "callbacks": self._hooks.get_state(),
        }
        self._ledger.snapshot({**self._header, "state": state}, final=final)

    def _catch_up(self, stored: StoredExperiment) -> None:
        trials, state = self._ledger.trials, stored.state
        if self._experiment:
            for trial in self._ledger.live:
                self._experiment.equip(trial)
        if self._search:
            self._search.resume(trials, codec.decode(state["search"]))
        self._scheduler.resume(self._lifecycle, trials, _history)
        self._stopper.resume(trials, _history_for_stoppers, codec.decode(state["stopper"]))
        self._hooks.set_state(state["callbacks"])


def _history(trial: Trial) -> Iterator[dict[str, Any]]:
    return map(flatten, read_results(trial))


def _history_for_stoppers(trial: Trial) -> Iterator[dict[str, Any]]:
    """A stopper may look a nested value up either way."""
    return ({**result, **flatten(result)} for result in read_results(trial))


def _check_loadable(trials: list[Trial]) -> None:
    for trial in trials:
        if not trial.is_finished() and (lost := codec.find_unloadable(trial.config)):
            raise TuneError(
                f"Trial {trial} cannot go on, because {lost} in its config cannot be loaded. "
                "Pass param_space to Tuner.restore() to supply it again."
            )
