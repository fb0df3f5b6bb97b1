"""What searchers and libraries written for Ray rely on in domains, variants and searchers.

These tests pass on Ray too.
"""

import copy
import inspect
import pickle
from typing import Any

import numpy as np
import pytest

from localray import tune
from localray.tune import schedulers
from localray.tune.search import (
    BasicVariantGenerator,
    ConcurrencyLimiter,
    Searcher,
    create_searcher,
    sample,
)
from localray.tune.search.variant_generator import (
    assign_value,
    format_vars,
    generate_variants,
    parse_spec_vars,
)


@pytest.mark.parametrize(
    ("make", "shape", "step"),
    [
        (lambda: tune.uniform(0, 1), "Uniform", None),
        (lambda: tune.randint(0, 9), "Uniform", None),
        (lambda: tune.choice([1]), "Uniform", None),
        (lambda: tune.loguniform(1, 2), "LogUniform", None),
        (lambda: tune.lograndint(1, 9), "LogUniform", None),
        (lambda: tune.randn(), "Normal", None),
        (lambda: tune.quniform(0, 1, 0.5), "Uniform", 0.5),
        (lambda: tune.qrandint(0, 9), "Uniform", 1),
        (lambda: tune.qloguniform(1, 2, 0.5), "LogUniform", 0.5),
        (lambda: tune.qlograndint(2, 8, 2), "LogUniform", 2),
        (lambda: tune.qrandn(0, 1, 2), "Normal", 2),
    ],
)
def test_a_domain_says_how_it_is_sampled(make, shape, step):
    for domain in (make(), copy.deepcopy(make()), pickle.loads(pickle.dumps(make()))):
        sampler = domain.get_sampler()
        assert sampler is domain.sampler
        assert isinstance(sampler, sample.Quantized) == (step is not None)
        if step is not None:
            assert sampler.q == step
            sampler = sampler.get_sampler()
        assert isinstance(sampler, getattr(sample, shape))
        assert str(sampler) == shape
        assert not domain.is_grid()


def test_samplers_have_the_details_that_libraries_read():
    normal = tune.randn(3, 2).sampler

    assert (normal.mean, normal.sd) == (3, 2)
    assert isinstance(tune.randint(0, 2).sampler, sample.Integer.default_sampler_cls)
    assert isinstance(tune.loguniform(1, 2).sampler, sample.Float._LogUniform)
    assert not isinstance(tune.loguniform(1, 2).sampler, sample.Float._Uniform)
    assert str(tune.sample_from(lambda: 1).get_sampler()) == "Base"
    assert sample.Categorical([1]).grid().is_grid()


def test_the_annotation_of_is_valid_is_the_type_that_flaml_checks_values_against():
    domains = tune.uniform(0, 1), tune.randint(0, 1), tune.choice([1])

    parameters = [inspect.signature(domain.is_valid).parameters["value"] for domain in domains]

    assert [parameter.annotation for parameter in parameters] == [float, int, Any]


class Upper(sample.Sampler):
    def sample(self, domain, config=None, size=1, random_state=None):
        return domain.upper - 0.1


def test_a_sampler_is_replaced_only_on_request():
    domain = tune.uniform(0, 1)
    with pytest.raises(ValueError, match="only choose one sampler"):
        domain.set_sampler(Upper())

    domain.set_sampler(Upper(), allow_override=True)

    assert domain.sample() == 0.9
    assert next(generate_variants({"x": domain}))[1] == {"x": 0.9}


def test_a_users_sampler_can_be_quantized():
    domain = sample.Float(0, 2)
    domain.set_sampler(Upper())

    assert domain.quantized(0.5).sample() == 2
    assert domain.sample() == 1.9


@pytest.mark.parametrize("seed", [int, np.random.default_rng, np.random.RandomState])
def test_the_generator_that_flaml_makes_seeds_a_domain_and_can_be_pickled(seed):
    rng = sample._BackwardsCompatibleNumpyRng(seed(1))
    twin, domain = pickle.loads(pickle.dumps(rng)), tune.uniform(0, 1)

    assert domain.sample(random_state=rng) == domain.sample(random_state=twin)
    assert rng.integers(10**6) == twin.integers(10**6)


def test_a_domain_follows_a_change_of_its_bounds():
    domain = tune.randint(0, 100)
    domain.lower, domain.upper = 7, 8

    assert domain.sample() == 7


@pytest.mark.filterwarnings("ignore:choice")
def test_a_choice_takes_any_iterable():
    assert tune.choice({"a": 1, "b": 2}).categories == tune.choice("ab").categories == ["a", "b"]


def test_variants_come_with_the_values_that_were_chosen():
    spec = {
        "b": tune.grid_search([1, 2]),
        "a": sample.Categorical([3, 4]).grid(),
        "net": {"width": tune.choice([5]), "fixed": [1]},
    }

    variants = list(generate_variants(spec))

    assert [(v["a"], v["b"]) for _, v in variants] == [(3, 1), (4, 1), (3, 2), (4, 2)]
    assert variants[0][0] == {("a",): 3, ("b",): 1, ("net", "width"): 5}
    assert variants[0][1]["net"] == {"width": 5, "fixed": [1]}
    assert isinstance(spec["net"]["width"], sample.Categorical)


@pytest.mark.parametrize(("constant", "distinct"), [(False, 3), (True, 1)])
def test_variants_may_share_their_random_values(constant, distinct):
    spec = {"g": tune.grid_search([1, 2, 3]), "x": tune.uniform(0, 1)}

    variants = generate_variants(spec, constant_grid_search=constant)

    assert len({variant["x"] for _, variant in variants}) == distinct


def test_a_variant_may_be_computed_by_a_function_or_an_expression():
    config = {"a": 1, "b": {"eval": "spec.config.a + np.int64(1)"}}
    config["c"] = tune.sample_from(lambda spec: spec.config.b + 1)

    ((_, variant),) = generate_variants({"config": config})

    assert variant == {"config": {"a": 1, "b": 2, "c": 3}}


def test_a_spec_is_parsed_into_constants_domains_and_grids():
    domain = tune.uniform(0, 1)
    spec = {"z": tune.grid_search([1]), "a": tune.grid_search([2]), "k": [1, {"x": domain}]}

    constants, domains, grids = parse_spec_vars(spec)

    assert constants == [(("k", 0), 1)]
    assert domains == [(("k", 1, "x"), domain)]
    assert [(path, grid.categories, grid.is_grid()) for path, grid in grids] == [
        (("a",), [2], True),
        (("z",), [1], True),
    ]


def test_a_value_is_assigned_in_place_and_through_tuples():
    inner = {"t": (1, 2)}

    assign_value({"a": inner}, ("a", "t", 1), 5)
    assign_value({"a": inner}, ("a", "new"), 6)

    assert inner == {"t": (1, 5), "new": 6}


def test_values_are_formatted_for_a_directorys_name():
    assert format_vars({("b", "x y"): 0.12345, ("a",): "p/q"}) == "a=p_q,x_y=0.1235"


def spec_of(folder, values):
    config = {"x": tune.grid_search(values)}
    return {"run": lambda config: None, "config": config, "storage_path": str(folder)}


def test_the_generator_hands_out_the_trials_of_several_experiments(runtime, tmp_path):
    generator = BasicVariantGenerator()
    generator.add_configurations({"a": spec_of(tmp_path, [1, 2])})
    generator.add_configurations({"b": spec_of(tmp_path, [3])})

    trials = list(iter(generator.next_trial, None))

    assert [trial.config["x"] for trial in trials] == [1, 2, 3]
    assert [trial.evaluated_params for trial in trials] == [{"x": 1}, {"x": 2}, {"x": 3}]
    assert generator.total_samples == 3
    assert generator.is_finished()


def test_the_generator_keeps_its_limit_and_goes_on_from_a_directory(runtime, tmp_path):
    generator = BasicVariantGenerator(max_concurrent=1)
    generator.add_configurations({"a": spec_of(tmp_path, [1, 2, 3])})
    first = generator.next_trial()
    assert generator.next_trial() is None
    generator.on_trial_complete(first.trial_id)
    assert not generator.has_checkpoint(tmp_path)
    generator.save_to_dir(tmp_path, "test")

    restored = BasicVariantGenerator()
    restored.restore_from_dir(tmp_path)

    assert restored.next_trial().config == {"x": 2}


def test_searchers_and_schedulers_are_made_by_name_from_the_arguments_that_they_take():
    scheduler = schedulers.create_scheduler("Async_HyperBand", metric="loss", unknown=1)

    assert (type(scheduler), scheduler.metric) == (schedulers.ASHAScheduler, "loss")
    assert isinstance(create_searcher("RANDOM", metric="loss"), BasicVariantGenerator)


def test_a_searcher_may_have_metrics_that_it_only_observes():
    assert Searcher(metric=["a", "b"], mode=["min", "obs"]).mode == ["min", "obs"]
    assert Searcher(metric=["a", "b"]).metric == ["a", "b"]


class Plain(Searcher):
    def set_search_properties(self, metric, mode, config):
        self.heard = metric, mode
        return True

    def suggest(self, trial_id):
        return {"x": 1}


def test_a_limiter_serves_a_searcher_that_takes_no_spec_and_its_limit_can_change():
    limiter = ConcurrencyLimiter(Plain(), 1)

    assert limiter.set_search_properties("loss", "min", {}, num_samples=3)
    assert limiter.set_max_concurrency(2)

    assert limiter.searcher.heard == ("loss", "min")
    assert [limiter.suggest(name) for name in "abc"] == [{"x": 1}, {"x": 1}, None]
    assert limiter.live_trials == {"a", "b"}


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: tune.sample_from(lambda a, b: 1), ValueError),
        (lambda: tune.sample_from(3), TypeError),
        (lambda: tune.loguniform(0, 1), ValueError),
        (lambda: tune.quniform(0.1, 1, 0.25), ValueError),
        (lambda: sample.Float(None, 1).uniform(), ValueError),
        (lambda: ConcurrencyLimiter(BasicVariantGenerator(), 1), RuntimeError),
        (lambda: create_searcher("simplex"), ValueError),
        (lambda: schedulers.create_scheduler("lifo"), ValueError),
    ],
)
def test_a_mistake_raises_the_class_that_programs_catch(make, error):
    with pytest.raises(error):
        make()
