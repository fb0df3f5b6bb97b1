"""What programs written for Ray rely on when they use a scheduler by hand.

These tests pass on Ray too.
"""

import pytest

from localray import tune
from localray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    PopulationBasedTrainingReplay,
    ResourceChangingScheduler,
)

GOAL = {"metric": "score", "mode": "max"}


class Trial:
    trial_id, status = "a", "RUNNING"


def pbt(**options):
    return PopulationBasedTraining(**{"hyperparam_mutations": {"x": [1]}, **options})


@pytest.mark.parametrize("make", [ASHAScheduler, HyperBandScheduler, MedianStoppingRule, pbt])
def test_a_scheduler_says_whether_it_takes_the_experiments_goal(make):
    own, plain = make(metric="own", mode="min"), make()

    assert not own.set_search_properties("score", "max")
    assert plain.set_search_properties("score", "max", num_samples=1)
    assert (own.metric, plain.metric) == ("own", "score")


@pytest.mark.filterwarnings("ignore:A result lacks 'epoch'")
@pytest.mark.parametrize("kind", [ASHAScheduler, MedianStoppingRule])
def test_a_result_without_the_time_attr_is_passed_over(kind):
    scheduler, trial = kind(time_attr="epoch", **GOAL), Trial()
    scheduler.on_trial_add(None, trial)

    assert scheduler.on_trial_result(None, trial, {"score": 1}) == "CONTINUE"


def test_pbt_requires_its_time_attr():
    with pytest.raises(RuntimeError, match="'epoch'"):
        pbt(time_attr="epoch", **GOAL).on_trial_result(None, Trial(), {"score": 1})


def test_asha_is_saved_with_what_it_has_seen(tmp_path):
    def decide(scheduler, name, score):
        trial = Trial()
        trial.trial_id = name
        scheduler.on_trial_add(None, trial)
        return scheduler.on_trial_result(None, trial, {"score": score, "training_iteration": 1})

    original, restored = ASHAScheduler(**GOAL), ASHAScheduler(**GOAL)
    decide(original, "good", 9)
    original.save(str(tmp_path / "asha"))

    restored.restore(str(tmp_path / "asha"))

    assert decide(restored, "bad", 1) == "STOP"


def test_schedulers_describe_themselves():
    assert FIFOScheduler().supports_buffered_results
    assert not HyperBandScheduler().supports_buffered_results
    assert HyperBandScheduler(max_t=0.5).state() == {"num_brackets": 0, "num_stopped": 0}
    assert pbt().debug_string() == "PopulationBasedTraining: 0 checkpoints, 0 perturbs"
    assert pbt().last_scores([]) == []
    assert MedianStoppingRule(min_samples_required=0).metric is None
    assert ResourceChangingScheduler(ASHAScheduler(**GOAL)).metric == "score"
    assert ResourceChangingScheduler().base_trial_resources is None


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: pbt(hyperparam_mutations=None), tune.TuneError),
        (lambda: pbt(hyperparam_mutations={"x": 1}), TypeError),
        (lambda: pbt(hyperparam_mutations={"x": tune.sample_from(lambda: 1)}), ValueError),
        (lambda: pbt(quantile_fraction=0.6), ValueError),
        (lambda: pbt(perturbation_interval=0), ValueError),
        (lambda: PopulationBasedTrainingReplay("no such file"), ValueError),
    ],
)
def test_a_bad_scheduler_raises_the_class_that_programs_catch(make, error):
    with pytest.raises(error):
        make()
