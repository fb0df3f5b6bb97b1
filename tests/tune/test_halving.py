"""ASHA, Hyperband and median stopping, on problems whose right decisions are known."""

import math
import random
from collections import Counter

import pytest

from localray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
)
from localray.tune.schedulers.named import as_scheduler
from tests.tune.simulation import SimulatedTrial, Simulation


def quality(trial):
    return trial.config["quality"]


def simulation(scheduler, qualities, train=quality, **options):
    return Simulation(scheduler, [{"quality": q} for q in qualities], train, **options)


def median_rule(**options):
    return MedianStoppingRule("training_iteration", **{"grace_period": 2, **options})


def test_asha_stops_at_the_first_rung_whatever_is_below_the_best_half_so_far():
    scheduler = ASHAScheduler(max_t=16, grace_period=2, reduction_factor=2)

    # 5 and 9 lead when they come. 6 is under the median of those two, and 8 over that of three.
    assert simulation(scheduler, [5, 9, 6, 8, 1]).run() == [16, 16, 2, 16, 2]


def test_asha_stops_a_fast_starter_at_the_rung_where_it_falls_behind():
    curves = {"steady": lambda step: step, "fades": lambda step: 5}
    scheduler = ASHAScheduler(max_t=27, reduction_factor=3)

    steps = simulation(scheduler, curves, lambda t: curves[quality(t)](t.step)).run()

    assert steps == [27, 9]


def test_asha_minimises():
    assert simulation(ASHAScheduler(max_t=8), [2, 3, 1], mode="min").run() == [8, 1, 8]


def test_asha_promotes_one_in_reduction_factor_at_each_rung():
    noise = random.Random(0)
    scheduler = ASHAScheduler(max_t=27, reduction_factor=3)

    steps = simulation(scheduler, range(2700), lambda _: noise.random(), slots=4).run()

    survivors = [sum(step > rung for step in steps) for rung in (1, 3, 9)]
    assert survivors == pytest.approx([900, 300, 100], rel=0.2)


def test_asha_brackets_skip_early_rungs_and_get_fewer_trials():
    scheduler = ASHAScheduler(max_t=27, reduction_factor=3, brackets=3)

    stops = Counter(simulation(scheduler, range(100, 0, -1)).run())

    assert stops[27] == 3  # The first of each bracket.
    assert stops[1] > stops[3] > stops[9] > 0


def test_without_stop_last_trials_the_winner_runs_past_max_t():
    scheduler = ASHAScheduler(max_t=4, stop_last_trials=False)

    assert simulation(scheduler, [2, 1], steps=10).run() == [10, 1]


@pytest.mark.parametrize("slots", [1, 4, 500])
def test_hyperband_follows_the_table_of_its_paper(slots):
    qualities = random.Random(0).sample(range(143), 143)

    steps = simulation(HyperBandScheduler(), qualities, slots=slots).run()

    # For R = 81 and eta = 3: how many trials of a bracket get at least each budget.
    table = [
        {1: 81, 3: 27, 9: 9, 27: 3, 81: 1},
        {3: 34, 9: 11, 27: 3, 81: 1},
        {9: 15, 27: 5, 81: 1},
        {27: 8, 81: 2},
        {81: 5},
    ]
    trials = list(zip(qualities, steps, strict=True))
    for rungs in table:
        size = max(rungs.values())
        bracket, trials = sorted(trials[:size], reverse=True), trials[size:]
        expected = [max(t for t, count in rungs.items() if rank < count) for rank in range(size)]
        assert [step for _, step in bracket] == expected


def test_hyperband_halves_a_last_bracket_that_never_fills():
    assert simulation(HyperBandScheduler(max_t=9), [3, 6, 1, 5, 2, 4]).run() == [1, 9, 1, 3, 1, 1]


def test_hyperband_does_not_wait_for_a_trial_that_failed():
    def train(trial):
        return 1 / 0 if quality(trial) == 8 and trial.step == 2 else quality(trial)

    steps = simulation(HyperBandScheduler(max_t=9), range(9), train, slots=2).run()

    assert steps == [1, 1, 1, 1, 1, 1, 3, 9, 2]


def test_the_median_rule_needs_its_samples_and_its_grace_period():
    assert simulation(median_rule(), [5, 1, 3, 2, 4], steps=6).run() == [6, 6, 6, 2, 6]


def test_the_median_rule_compares_a_best_result_with_running_means_at_the_same_step():
    # The three others score 1, 2, 3...; their mean from step 2 on first exceeds 3 at step 5.
    def train(trial):
        return trial.step if quality(trial) else (3 if trial.step == 1 else 0)

    assert simulation(median_rule(), [1, 1, 1, 0], train, steps=10).run() == [10, 10, 10, 5]


def test_a_soft_median_stop_finishes_the_losers_last():
    run = simulation(median_rule(hard_stop=False), [5, 5, 5, 1, 6], steps=4)

    assert run.run(results=18) == [4, 4, 4, 2, 4]
    assert run.run() == [4] * 5


def test_time_slices_bring_the_median_rule_its_samples_early():
    scheduler = median_rule(min_time_slice=2)

    assert simulation(scheduler, [1, 5, 6, 7], steps=20).run()[0] == 2


SCHEDULERS = {
    "asha": lambda: ASHAScheduler(max_t=9, reduction_factor=3, brackets=2),
    "hyperband": lambda: HyperBandScheduler(max_t=27),
    "median": median_rule,
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_restore_at_any_moment_changes_no_decision(name):
    def start():
        def train(trial):
            return random.Random(f"{trial.trial_id}/{trial.step}").random()

        return simulation(
            SCHEDULERS[name](), range(45), train, steps=10 if name == "median" else 30, slots=3
        )

    whole = start()
    expected = whole.run()
    assert len(set(expected)) > 1

    for moment in range(0, sum(expected), sum(expected) // 25):
        # Both stop there, so that the trials take their turns in the same order.
        interrupted, restored = start(), start()
        interrupted.run(results=moment)
        restored.run(results=moment)
        restored.restore()
        assert restored.run() == interrupted.run(), moment


@pytest.mark.parametrize("name", SCHEDULERS)
def test_nan_ranks_last_with_one_warning(name):
    with pytest.warns(UserWarning, match="Trial 3 reported NaN for 'score'") as warnings:
        steps = simulation(SCHEDULERS[name](), [1, 2, 3, math.nan, math.nan, 4], steps=9).run()

    assert len(warnings) == 1
    assert max(steps[3:5]) <= 3
    assert steps[5] == 9


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_missing_metric_is_named_at_the_first_result(name, monkeypatch):
    scheduler, trial = SCHEDULERS[name](), SimulatedTrial("a", {})
    scheduler.prepare("accuracy", "max")
    scheduler.on_trial_add(None, trial)
    result = {"acuracy": 1, "training_iteration": 1}

    with pytest.raises(ValueError, match=r"'accuracy' .* Did you mean 'acuracy'"):
        scheduler.on_trial_result(None, trial, result)
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")
    assert scheduler.on_trial_result(None, trial, result) == "CONTINUE"


class CountsResults(FIFOScheduler):
    def __init__(self):
        self.heard = Counter()

    def on_trial_result(self, tune_controller, trial, result):
        self.heard[trial.trial_id] += 1
        if self.heard[trial.trial_id] == 2:
            tune_controller.pause_trial(trial)
        return self.STOP if self.heard[trial.trial_id] == 4 else self.NOOP


def test_a_users_scheduler_hears_the_results_again_and_does_not_act_twice():
    run = simulation(CountsResults(), [1, 2])
    run.run(results=7)

    run.restore()

    assert run.scheduler.heard == {"0": 4, "1": 3}
    assert [trial.status for trial in run.trials] == ["TERMINATED", "RUNNING"]
    assert run.run() == [4, 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ASHAScheduler(mode="maximize"), "mode must be 'min' or 'max'"),
        (lambda: ASHAScheduler(max_t=2, grace_period=5), "at least grace_period=5"),
        (lambda: ASHAScheduler(reduction_factor=1), "reduction_factor must be greater than 1"),
        (lambda: ASHAScheduler().prepare("loss", None), "needs a `metric` and a `mode`"),
        (lambda: HyperBandScheduler(max_t=0), "max_t must be greater than 0"),
        (lambda: MedianStoppingRule(min_samples_required=-1), "min_samples_required"),
        (lambda: as_scheduler("hyperbnd"), "Did you mean 'hyperband'"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
