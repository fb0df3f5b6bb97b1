"""An experiment with no processes, in which a test sets every score and the order of events."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from localray.tune import saving


def saved_and_loaded(settings):
    return saving.decode(json.loads(json.dumps(saving.encode(settings), allow_nan=False)))


@dataclass(eq=False)
class SimulatedTrial:
    trial_id: str
    config: dict
    status: str = "PENDING"
    step: int = 0
    model: float = 0  # What a checkpoint holds, with the step.
    checkpoint: tuple | None = None
    last_result: dict = field(default_factory=dict)
    search_memo: object = None

    @property
    def has_reported_at_least_once(self):
        return bool(self.last_result)

    def is_finished(self):
        return self.status in ("TERMINATED", "ERROR")


class Simulation:
    """Each running trial takes one step in turn, and scores `train(trial)`."""

    def __init__(self, scheduler, configs, train, *, steps=1000, slots=1, mode="max"):
        self._settings = saved_and_loaded(scheduler)
        self._configs = list(configs)
        self._train, self._steps, self._slots, self._mode = train, steps, slots, mode
        self.scheduler = scheduler
        self.trials = []
        self.history = defaultdict(list)
        self.clones = []
        scheduler.prepare("score", mode)

    def run(self, results=float("inf")):
        """Go on to the end, or for so many results. Returns the step that each trial is at."""
        while results > 0 and self._fill():
            for trial in self._running():
                if trial.status == "RUNNING" and results > 0:
                    self._step(trial)
                    results -= 1
        return [trial.step for trial in self.trials]

    def restore(self):
        """Replace the scheduler with one that has only its settings and the stored results."""
        self.scheduler = saved_and_loaded(self._settings)
        self.scheduler.prepare("score", self._mode)
        self.scheduler.resume(self, self.trials, lambda trial: self.history[trial.trial_id])

    def _running(self):
        return [trial for trial in self.trials if trial.status == "RUNNING"]

    def _fill(self):
        while self.scheduler.needs_population and self._create():
            pass
        while len(self._running()) < self._slots:
            trial = self.scheduler.choose_trial_to_run(self)
            if trial is None and self._create():
                continue
            if trial is None and not self._running() and self.get_live_trials():
                self.scheduler.on_stall(self)
                trial = self.scheduler.choose_trial_to_run(self)
                assert trial or not self.get_live_trials(), "the scheduler is stuck"
            if trial is None:
                break
            assert trial.status in ("PENDING", "PAUSED")
            trial.step, trial.model = trial.checkpoint or (0, 0)
            trial.status = "RUNNING"
        return self._running()

    def _create(self):
        if len(self.trials) == len(self._configs):
            return False
        self.trials.append(SimulatedTrial(str(len(self.trials)), self._configs[len(self.trials)]))
        self.scheduler.on_trial_add(self, self.trials[-1])
        return True

    def _step(self, trial):
        trial.step += 1
        try:
            score = self._train(trial)
        except ArithmeticError:
            trial.status = "ERROR"
            self.scheduler.on_trial_error(self, trial)
            return
        result = {"score": score, "training_iteration": trial.step, "trial_id": trial.trial_id}
        trial.last_result = result
        self.history[trial.trial_id].append(result)
        if trial.step >= self._steps:
            trial.status = "TERMINATED"
            self.scheduler.on_trial_complete(self, trial, result)
            return
        decision = self.scheduler.on_trial_result(self, trial, result)
        if decision == "PAUSE":
            self.pause_trial(trial)
        elif decision == "STOP":
            self.stop_trial(trial)

    def get_trials(self):
        return self.trials

    def get_live_trials(self):
        return [trial for trial in self.trials if not trial.is_finished()]

    def save_trial(self, trial):
        trial.checkpoint = trial.step, trial.model

    def pause_trial(self, trial, should_checkpoint=True):
        self.save_trial(trial)
        trial.status = "PAUSED"

    def stop_trial(self, trial):
        assert not trial.is_finished()
        trial.status = "TERMINATED"
        self.scheduler.on_trial_remove(self, trial)

    def clone_trial(self, trial, source, config):
        self.clones.append((trial.trial_id, source.trial_id, source.config, config))
        trial.checkpoint, trial.config, trial.status = source.checkpoint, config, "PAUSED"
