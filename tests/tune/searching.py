"""A search with no processes, in which a test decides when each trial starts and ends."""

import json

from localray import tune
from localray.tune import saving
from localray.tune.search.named import as_algorithm
from tests.tune.simulation import SimulatedTrial

SPACE = {"x": tune.uniform(-10, 10)}


def loss(config):
    return (config["x"] - 3) ** 2


class Search:
    """Drives a searcher as an experiment does."""

    def __init__(self, searcher, space=SPACE, num_samples=-1, mode="min"):
        self._arguments = space, num_samples, "loss", mode
        self._settings = json.dumps(saving.encode(searcher))
        self._prepare(searcher)
        self.trials = []

    def _prepare(self, searcher):
        self.searcher, self.algorithm = searcher, as_algorithm(searcher)
        self.algorithm.prepare(*self._arguments)

    def ask(self):
        trial_id = str(len(self.trials))
        if suggestion := self.algorithm.next_config(trial_id):
            memo = json.loads(json.dumps(suggestion.memo))
            self.trials.append(SimulatedTrial(trial_id, suggestion.config, search_memo=memo))
        return suggestion and self.trials[-1]

    def tell(self, trial, value, **others):
        trial.status, trial.last_result = "TERMINATED", {"loss": value, **others}
        self.algorithm.on_trial_complete(trial.trial_id, trial.last_result)

    def run(self, count, objective=loss):
        for _ in range(count):
            trial = self.ask()
            self.tell(trial, objective(trial.config))
        return [trial.config for trial in self.trials]

    def restore(self, state=None):
        self._prepare(saving.decode(json.loads(self._settings)))
        self.algorithm.resume(self.trials, json.loads(json.dumps(state)))
