"""What a program sees of searchers and schedulers in a whole experiment.

These tests pass on Ray too.
"""

import json
from pathlib import Path

import pytest

from localray import tune
from localray.tune.schedulers import (
    FIFOScheduler,
    PopulationBasedTraining,
    PopulationBasedTrainingReplay,
    ResourceChangingScheduler,
)
from localray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from localray.tune.search.sample import Categorical

GOAL = {"metric": "score", "mode": "max"}


@pytest.fixture
def run(runtime, tmp_path):
    return lambda *args, **options: tune.run(*args, storage_path=tmp_path, verbose=0, **options)


def echo(config):
    return {"score": config["x"]}


class Records(Searcher):
    def __init__(self):
        super().__init__(**GOAL)
        self.suggested, self.heard = 0, []

    def set_search_properties(self, metric, mode, config, **spec):
        self.spec = spec
        return True

    def suggest(self, trial_id):
        self.suggested += 1
        return {"x": self.suggested}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.heard.append(result["score"])

    def save(self, checkpoint_path):
        Path(checkpoint_path).write_text(json.dumps([self.suggested, self.heard]))

    def restore(self, checkpoint_path):
        self.suggested, self.heard = json.loads(Path(checkpoint_path).read_text())


def test_a_searcher_hears_the_budget_and_is_later_loaded_from_the_experiment(run):
    searcher, later = Records(), Records()
    wrapped = ConcurrencyLimiter(Repeater(searcher, 2), 1)

    budget = {"num_samples": 4, "time_budget_s": 999}
    analysis = run(echo, config={"fixed": 1}, search_alg=wrapped, reuse_actors=True, **budget)

    later.restore_from_dir(analysis.experiment_path)
    assert (searcher.spec["num_samples"], searcher.spec["time_budget_s"]) == (4, 999)
    assert [trial.config["__trial_index__"] for trial in analysis.trials] == [0, 1, 0, 1]
    assert searcher.heard == later.heard == [1, 2]


def test_given_points_come_first_and_the_grid_of_a_categorical_is_walked(run):
    space = {"x": Categorical([1, 2]).grid(), "y": tune.sample_from(lambda config: -config["x"])}
    generator = BasicVariantGenerator(points_to_evaluate=[{"x": 2}], max_concurrent=1)

    analysis = run(echo, config=space, search_alg=generator, num_samples=2, reuse_actors=True)

    assert [(t.config["x"], t.config["y"]) for t in analysis.trials] == [(2, -2), (1, -1), (2, -2)]


class Adds(tune.Trainable):
    def setup(self, config):
        self.score = 0

    def step(self):
        self.score += self.config["x"]
        return {"score": self.score, "cpus": self.trial_resources.head_cpus}

    def save_checkpoint(self, directory):
        return {"score": self.score}

    def load_checkpoint(self, state):
        self.score = state["score"]


def test_an_allocation_function_sees_the_cluster_and_the_trial_sees_its_resources(run):
    def everything(tune_controller, trial, result, scheduler):
        cpus = tune_controller._resource_updater.get_num_cpus()
        return tune.PlacementGroupFactory([{"CPU": cpus / len(tune_controller.get_live_trials())}])

    scheduler = ResourceChangingScheduler(FIFOScheduler(), everything)

    (trial,) = run(Adds, config={"x": 1}, scheduler=scheduler, stop={"score": 3}).trials

    assert (trial.last_result["training_iteration"], trial.last_result["cpus"]) == (3, 2)


def test_pbt_writes_a_policy_that_a_replay_follows(run):
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: {"x": config["x"] * 3},
        synch=True,
    )
    options = {"stop": {"training_iteration": 3}, **GOAL}
    analysis = run(Adds, config={"x": tune.grid_search([1, 2])}, scheduler=pbt, **options)
    policy = Path(analysis.experiment_path, f"pbt_policy_{analysis.trials[0].trial_id}.txt")

    (replayed,) = run(Adds, scheduler=PopulationBasedTrainingReplay(str(policy)), **options).trials

    assert json.loads(policy.read_text())[4:] == [{"x": 2}, {"x": 6}]
    assert replayed.config == analysis.trials[0].config == {"x": 6}
