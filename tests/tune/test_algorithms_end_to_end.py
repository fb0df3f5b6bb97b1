"""Searchers and schedulers with real trials, straight through and across an interruption."""

import json
import os
import signal
from pathlib import Path

import pytest

from localray import tune
from localray.tune.schedulers import (
    ASHAScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
)
from localray.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from localray.tune.search.optuna import OptunaSearch
from localray.tune.stopper import ExperimentPlateauStopper
from tests.tune.trainables import content_of, count_up, report_with_checkpoint

GOAL = {"metric": "score", "mode": "max"}


@pytest.fixture(params=["straight", "restored"])
def finish(request, fit, tmp_path):
    """Like `fit`. One variant presses Ctrl-C at result number `at`, moves, and restores."""

    def finish(trainable, space, *, at, **options):
        if request.param == "straight":
            return fit(trainable, space, **GOAL, **options)
        pressed = tmp_path / "pressed"

        class PressesCtrlC(tune.Callback):
            results = 0

            def on_trial_result(self, **info):
                self.results += 1
                if self.results == at and not pressed.exists():
                    pressed.touch()
                    signal.raise_signal(signal.SIGINT)

        fit(trainable, space, callbacks=[PressesCtrlC()], **GOAL, **options)
        assert pressed.exists()
        os.rename(tmp_path / "exp", tmp_path / "moved")
        return tune.Tuner.restore(str(tmp_path / "moved"), trainable).fit()

    return finish


def steps(results):
    assert not results.errors
    return [result.metrics["step"] for result in results]


def accumulator(kind):
    """Adds `x` to its score at each of nine steps."""

    def function(config):
        checkpoint = tune.get_checkpoint()
        step, score = json.loads(content_of(checkpoint)) if checkpoint else (0, 0)
        while step < 9:
            step, score = step + 1, score + config["x"]
            report_with_checkpoint({"step": step, "score": score}, [step, score])

    class Class(tune.Trainable):
        def setup(self, config):
            self.state = {"step": 0, "score": 0}

        def step(self):
            step, score = self.state["step"] + 1, self.state["score"] + self.config["x"]
            self.state = {"step": step, "score": score}
            return {**self.state, "done": step == 9}

        def save_checkpoint(self, directory):
            return self.state

        def load_checkpoint(self, state):
            self.state = state

    return {"function": function, "class": Class}[kind]


def test_asha(finish):
    space = {"x": tune.grid_search([5, 9, 6, 8, 1]), "steps": 100}
    scheduler = ASHAScheduler(max_t=8, grace_period=2, reduction_factor=2)

    results = finish(count_up, space, at=17, scheduler=scheduler, max_concurrent_trials=1)

    assert steps(results) == [8, 8, 2, 8, 2]


def test_median_stopping(finish):
    space = {"x": tune.grid_search([5, 1, 3, 2, 4])}
    scheduler = MedianStoppingRule("training_iteration", grace_period=2)

    results = finish(count_up, space, at=11, scheduler=scheduler, max_concurrent_trials=1)

    assert steps(results) == [4, 4, 4, 2, 4]


@pytest.mark.parametrize("kind", ["function", "class"])
def test_hyperband_resumes_its_winners_from_their_checkpoints(finish, kind):
    xs = [3, 6, 1, 9, 5, 2, 8, 4, 7, 10, 11]

    results = finish(
        accumulator(kind), {"x": tune.grid_search(xs)}, at=12, scheduler=HyperBandScheduler(max_t=9)
    )

    expected = [1, 1, 1, 9, 1, 1, 3, 1, 3, 3, 9]
    assert steps(results) == expected
    assert [r.metrics["score"] for r in results] == [
        x * n for x, n in zip(xs, expected, strict=True)
    ]


def pbt(**options):
    return PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=5,
        hyperparam_mutations={"x": tune.uniform(0, 1)},
        resample_probability=0,
        perturbation_factors=(2, 2),
        **options,
    )


@pytest.mark.parametrize("kind", ["function", "class"])
def test_synchronous_pbt_copies_the_best_checkpoint_and_mutates_its_config(finish, kind):
    space = {"x": tune.grid_search([1, 2, 3, 4])}

    results = finish(accumulator(kind), space, at=17, scheduler=pbt(synch=True))

    assert steps(results) == [9] * 4
    assert [result.config["x"] for result in results] == [8, 2, 3, 4]
    assert [result.metrics["score"] for result in results] == [5 * 4 + 4 * 8, 18, 27, 36]
    assert json.loads(Path(results[0].path, "params.json").read_text()) == {"x": 8}
    (line,) = Path(results.experiment_path, "pbt_global.txt").read_text().splitlines()
    assert json.loads(line)[2:] == [5, 5, {"x": 4}, {"x": 8}]


@pytest.mark.parametrize("kind", ["function", "class"])
def test_asynchronous_pbt_lets_trials_take_turns(finish, kind):
    space = {"x": tune.grid_search([4, 1])}

    results = finish(accumulator(kind), space, at=7, scheduler=pbt(), max_concurrent_trials=1)

    assert [result.metrics["score"] for result in results] == [36, 5 * 4 + 4 * 8]


@pytest.mark.parametrize(
    "make",
    [
        lambda: BasicVariantGenerator(random_state=0),
        lambda: ConcurrencyLimiter(OptunaSearch(seed=0), 1),
    ],
    ids=["random", "optuna"],
)
def test_a_seeded_search_runs_the_same_configs(finish, fit, make):
    def report_x(config):
        tune.report({"score": -abs(config["x"]), "step": 1})

    space = {"x": tune.uniform(-1, 1)}
    expected = fit(report_x, space, name="other", search_alg=make(), num_samples=12, **GOAL)

    results = finish(report_x, space, at=6, search_alg=make(), num_samples=12)

    assert [result.config for result in results] == [result.config for result in expected]
    assert len({result.config["x"] for result in results}) == 12


def test_a_stopper_ends_an_endless_search(finish):
    stop = ExperimentPlateauStopper("score", top=4, mode="max")

    results = finish(
        count_up, {"steps": 1}, at=2, stop=stop, num_samples=-1, max_concurrent_trials=1
    )

    assert sum("score" in (result.metrics or {}) for result in results) == 4


def test_a_metric_that_the_scheduler_misses_ends_the_run_at_the_first_result(fit):
    with pytest.raises(ValueError, match=r"'scor' that AsyncHyperBandScheduler.* mean 'score'"):
        fit(count_up, scheduler=ASHAScheduler(metric="scor", mode="max"), num_samples=1000)
