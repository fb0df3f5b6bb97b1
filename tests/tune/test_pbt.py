import random

import numpy as np
import pytest

from localray import tune
from localray.tune.schedulers import FIFOScheduler, PopulationBasedTraining
from localray.tune.schedulers.mutation import Mutator
from tests.tune.simulation import Simulation


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def pbt(**options):
    defaults = {
        "perturbation_interval": 5,
        "hyperparam_mutations": {"rate": tune.uniform(0.01, 1)},
        "resample_probability": 0,
        "log_config": False,
    }
    return PopulationBasedTraining("training_iteration", **{**defaults, **options})


def accumulate(trial):
    trial.model += trial.config["rate"]
    return trial.model


def population(scheduler, rates=(1.0, 2.0, 3.0, 4.0), train=accumulate, **options):
    return Simulation(scheduler, [{"rate": rate} for rate in rates], train, **options)


@pytest.mark.parametrize("slots", [1, 4])
def test_the_worst_continues_from_the_best_with_a_perturbed_config(slots):
    run = population(pbt(synch=True), steps=9, slots=slots)

    assert run.run() == [9] * 4
    ((loser, winner, _, config),) = run.clones
    assert (loser, winner) == ("0", "3")
    assert config["rate"] in (4 * 0.8, 4 * 1.2)
    assert run.trials[0].model == pytest.approx(5 * 4 + 4 * config["rate"])
    assert [trial.model for trial in run.trials[1:]] == [18, 27, 36]


def test_without_synch_a_trial_is_ranked_among_those_that_have_come():
    run = population(pbt(), rates=(4.0, 1.0), steps=9, slots=2)

    run.run()

    assert [clone[:2] for clone in run.clones] == [("1", "0")]
    assert [result["training_iteration"] for result in run.history["1"]] == list(range(1, 10))


def test_trials_take_turns_when_there_is_no_room_for_all():
    assert population(pbt(quantile_fraction=0), steps=20).run(results=25) == [10, 5, 5, 5]


@pytest.mark.parametrize("synch", [False, True])
def test_nothing_is_replaced_during_the_burn_in(synch):
    run = population(pbt(burn_in_period=12, synch=synch), (4.0, 3.0, 2.0, 1.0), steps=20, slots=4)

    run.run(results=44)
    assert not run.clones
    run.run()
    assert run.clones


def follow_the_schedule(trial):
    """Progress is fastest at a rate that halves as the model gains 20: no fixed rate is good."""
    ideal = 0.5 ** (trial.model / 20)
    trial.model += max(0, 1 - abs(np.log2(trial.config["rate"] / ideal)))
    return trial.model


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize("synch", [False, True])
def test_it_finds_a_schedule_that_beats_every_fixed_config(synch, restores):
    def best(scheduler):
        rates = [1.5 * 0.85**k for k in range(8)]
        run = population(scheduler, rates, follow_the_schedule, steps=200, slots=3)
        while restores and (not run.trials or run.get_live_trials()):
            run.run(results=137)
            run.restore()
        assert run.run() == [200] * 8
        return max(trial.model for trial in run.trials)

    assert best(pbt(synch=synch)) > 1.5 * best(FIFOScheduler())


@pytest.mark.parametrize("moment", range(1, 36, 2))
def test_a_synchronous_round_is_completed_after_a_restore(moment):
    run = population(pbt(synch=True), steps=9)
    run.run(results=moment)

    run.restore()

    assert run.run() == [9] * 4
    assert [clone[:2] for clone in run.clones] == [("0", "3")]


def test_custom_explore_fn_has_the_last_word_and_cannot_change_the_source():
    def explore(config):
        config["rate"] = -1
        return config

    run = population(pbt(synch=True, hyperparam_mutations=None, custom_explore_fn=explore), steps=9)
    run.run()

    assert [trial.config["rate"] for trial in run.trials] == [-1, 2, 3, 4]


def test_each_kind_of_mutation_gives_a_neighbour():
    data = object()
    config = {"size": 32, "net": {"width": 100, "rate": 1.0}, "data": data}
    mutations = {
        "size": [8, 16, 32, 64],
        "net": {"width": tune.randint(1, 9), "rate": random.random},
    }
    mutator, rng = Mutator(mutations, 0, (1.2, 0.8)), random.Random(0)

    mutants = [mutator.mutate(config, rng) for _ in range(50)]

    assert {mutant["size"] for mutant in mutants} == {16, 64}
    assert {repr(mutant["net"]["width"]) for mutant in mutants} == {"80", "120"}
    assert {mutant["net"]["rate"] for mutant in mutants} == {0.8, 1.2}
    assert all(mutant["data"] is data for mutant in mutants)
    assert config == {"size": 32, "net": {"width": 100, "rate": 1.0}, "data": data}


def test_resampling_and_missing_parameters_draw_from_the_mutations():
    mutator = Mutator({"net": {"rate": np.random.rand}, "size": [8]}, 1, (1.2, 0.8))
    rng = random.Random(0)

    assert mutator.mutate({"net": {"rate": 50}, "size": 1}, rng)["net"]["rate"] < 1
    completed = mutator.complete({"size": 1}, rng)
    assert completed["size"] == 1
    assert 0 <= completed["net"]["rate"] < 1


def test_it_warns_when_the_best_have_no_checkpoint():
    class NeverSaves(Simulation):
        def save_trial(self, trial):
            pass

    run = NeverSaves(pbt(), [{"rate": 2}, {"rate": 1}], accumulate, steps=9, slots=2)

    with pytest.warns(UserWarning, match="have no checkpoint"):
        assert run.run() == [9, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hyperparam_mutations": None}, "needs hyperparam_mutations or custom_explore_fn"),
        ({"hyperparam_mutations": {"a": {"b": 3}}}, r"hyperparam_mutations\['a/b'\] must be"),
        ({"quantile_fraction": 0.6}, "quantile_fraction must be at most 0.5"),
        ({"perturbation_interval": 0}, "perturbation_interval must be greater than 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pbt(**options)
