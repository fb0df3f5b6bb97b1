"""Domains, and grid and random search over nested spaces."""

import math
import statistics
from collections import Counter, namedtuple

import numpy as np
import pytest

from localray import tune
from localray.tune import saving
from localray.tune.search import BasicVariantGenerator
from localray.tune.search.sample import Domain, Float, Integer
from tests.tune.simulation import SimulatedTrial, saved_and_loaded


def prepared(space, num_samples=1, **options):
    search = BasicVariantGenerator(**options)
    search.prepare(space, num_samples)
    return search


def drain(search):
    return list(iter(lambda: search.next_config("id"), None))


def configs(space, num_samples=1, **options):
    search = prepared(space, num_samples, **options)
    drawn = [suggestion.config for suggestion in drain(search)]
    assert len(drawn) == search.total_samples
    return drawn


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (tune.choice(range(3)), [0, 1, 2]),
        (tune.randint(-1, 2), [-1, 0, 1]),
        (tune.randint(1.0, 3.0), [1, 2]),
        (tune.qrandint(1, 4), [1, 2, 3]),
        (tune.qrandint(1, 10, 3), [3, 6, 9]),
        (tune.qrandint(0, 10, 5), [0, 5, 10]),
        (tune.lograndint(1, 5), [1, 2, 3, 4]),
        (tune.qlograndint(2, 10, 2), [2, 4, 6, 8, 10]),
        (tune.quniform(0.1, 0.4, 0.1), [0.1, 0.2, 0.3, 0.4]),
        (tune.qloguniform(1e-4, 3e-4, 1e-4), [1e-4, 2e-4, 3e-4]),
        (tune.qrandn(0, 0.5, 2), [-2.0, 0.0, 2.0]),
        (tune.uniform(1, 1), [1.0]),
        (Integer(0, 4).quantized(2).uniform(), [0, 2, 4]),
    ],
    ids=repr,
)
def test_a_discrete_domain_gives_exactly_its_values(domain, values):
    drawn = domain.sample(size=500, random_state=0)

    assert repr(sorted(set(drawn))) == repr(values)
    assert saved_and_loaded(domain).sample(size=500, random_state=0) == drawn


@pytest.mark.parametrize(
    ("domain", "quartiles"),
    [
        (tune.uniform(2, 6), [3, 4, 5]),
        (tune.loguniform(1e-4, 1), [1e-3, 1e-2, 1e-1]),
        (tune.lograndint(100, 10**6), [1e3, 1e4, 1e5]),
        (tune.randn(10, 2), [8.65, 10, 11.35]),
        (Float(1, 16).loguniform(), [2, 4, 8]),
    ],
    ids=repr,
)
def test_a_continuous_domain_has_its_distribution(domain, quartiles):
    drawn = domain.sample(size=20_000, random_state=0)

    assert statistics.quantiles(drawn) == pytest.approx(quartiles, rel=0.1)
    assert all(map(domain.is_valid, drawn))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.uniform(2, 1), r"\(2, 1\) is inverted"),
        (lambda: tune.uniform(0, math.inf), "finite bounds"),
        (lambda: tune.uniform(math.nan, 1), "must be a number"),
        (lambda: tune.uniform("1e-4", 1), "must be a number, but got '1e-4'"),
        (lambda: tune.loguniform(0, 1), "greater than 0"),
        (lambda: tune.quniform(0.15, 0.5, 0.1), "0.15 is not divisible"),
        (lambda: tune.quniform(0, 1, 0), "q must be greater than 0"),
        (lambda: tune.randint(1, 1), "empty: the upper bound is excluded"),
        (lambda: tune.randint(0, 1.5), "whole numbers"),
        (lambda: tune.qrandint(1, 4, 5), "no multiple of 5"),
        (lambda: tune.randn(0, -1), "sd must be greater than 0"),
        (lambda: tune.choice([]), "at least one value"),
        (lambda: tune.grid_search(3), "needs a list"),
        (lambda: tune.sample_from(3), "needs a function"),
        (lambda: prepared({"a": {"b": {"grid_search": []}}}), "'a/b'.* at least one value"),
        (lambda: prepared({"a": tune.choice([tune.grid_search([1])])}), "'a' has a grid_search"),
        (lambda: prepared([1]), "param_space must be a dict"),
        (lambda: prepared({}, -2), "num_samples"),
        (lambda: prepared({"a": 1}, points_to_evaluate=[{"b": 1}]), "'b', which is not in"),
        (lambda: prepared({}, random_state="1"), "random_state must be"),
    ],
)
def test_a_space_that_cannot_be_searched_is_refused_before_any_trial(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_grids_multiply_with_the_first_name_varying_fastest():
    space = {"b": tune.grid_search(["xy", "z"]), "a": tune.grid_search(range(2))}

    assert [(c["a"], c["b"]) for c in configs(space, 2)] == 2 * [
        (0, "xy"), (1, "xy"), (0, "z"), (1, "z"),
    ]  # fmt: skip


def test_a_grid_value_may_have_grids_and_domains_of_its_own():
    svm = {"kind": "svm", "c": tune.grid_search([1, 10])}
    tree = {"kind": "tree", "depth": tune.randint(3, 4)}

    suggestions = drain(prepared({"model": tune.grid_search([svm, tree])}))

    assert [suggestion.varied for suggestion in suggestions] == [
        {"model/kind": "svm", "model/c": 1},
        {"model/kind": "svm", "model/c": 10},
        {"model/kind": "tree", "model/depth": 3},
    ]


def test_a_vast_grid_or_an_endless_search_is_walked_lazily():
    vast = prepared({f"p{i}": tune.grid_search(range(10)) for i in range(30)}, 10**9)
    endless = prepared({"a": tune.grid_search([1, 2])}, -1)

    assert vast.total_samples == 10**39
    assert [vast.next_config("id").config["p0"] for _ in range(3)] == [0, 1, 2]
    assert [endless.next_config("id").config["a"] for _ in range(5)] == [1, 2, 1, 2, 1]
    assert endless.total_samples is None


def test_containers_keep_their_types_and_objects_their_identity():
    Pair, data, model = namedtuple("Pair", "x y"), np.zeros(3), object()
    one = tune.randint(1, 2)
    space = {"l": [0, (one, {5: one})], "pair": Pair(one, 2), "data": data, "empty": {}}

    first, second = configs({**space, "model": tune.choice([model])}, 2)

    assert (first["l"], first["pair"].x) == ([0, (1, {5: 1})], 1)
    assert first["data"] is data
    assert first["model"] is model
    assert first["empty"] is not second["empty"]
    assert space["l"][1][0] is one


def test_sample_from_reads_other_parameters_in_any_order_and_is_called_once():
    calls = []
    space = {
        "last": tune.sample_from(lambda spec: spec.config.net.double + spec["config"]["base"]),
        "net": {"double": tune.sample_from(lambda config: calls.append(1) or 2 * config["base"])},
        "copy": tune.sample_from(lambda config: [config["net"]]),
        "base": tune.randint(1, 1000),
        "constant": tune.sample_from(lambda: 7),
        "domain": tune.sample_from(lambda c: tune.randint(c["base"], c["base"] + 1)),
    }

    (config,) = configs(space)

    base = config["base"]
    net = {"double": 2 * base}
    assert config == dict(last=3 * base, net=net, copy=[net], base=base, constant=7, domain=base)  # noqa: C408
    assert type(config["copy"][0]) is dict
    assert len(calls) == 1


def test_a_cycle_of_sample_from_is_named():
    space = {"a": tune.sample_from(lambda c: c["b"]), "b": tune.sample_from(lambda c: c["a"])}

    with pytest.raises(ValueError, match="a -> b -> a"):
        configs(space)


SPACE = {"x": tune.uniform(0, 1), "y": tune.uniform(0, 1), "g": tune.grid_search([1, 2, 3])}


@pytest.mark.parametrize("seed", [int, np.random.default_rng, np.random.RandomState])
def test_a_seed_reproduces_the_search(seed):
    drawn = configs(SPACE, 2, random_state=seed(1))

    assert (
        drawn == configs(SPACE, 2, random_state=seed(1)) != configs(SPACE, 2, random_state=seed(2))
    )
    assert len({config[name] for config in drawn for name in "xy"}) == 12


def test_numpys_global_seed_reproduces_the_search():
    np.random.seed(1)
    first, second = configs(SPACE), configs(SPACE)
    np.random.seed(1)

    assert configs(SPACE) == first != second


def test_constant_grid_search_shares_random_values_across_a_grid():
    drawn = configs(SPACE, 2, constant_grid_search=True)

    assert list(Counter(config["x"] for config in drawn).values()) == [3, 3]


def test_points_to_evaluate_come_first_and_count_as_samples():
    drawn = configs(SPACE, 3, points_to_evaluate=[{"x": 5, "g": 2}, {"x": 6}])

    assert [config["g"] for config in drawn] == [2, 1, 2, 3, 1, 2, 3]
    assert [config["x"] for config in drawn[:4]] == [5, 6, 6, 6]
    assert all(config["x"] < 1 for config in drawn[4:])


def test_a_restored_search_draws_what_the_unseeded_original_would_have():
    original = BasicVariantGenerator(points_to_evaluate=[{"x": 5}])
    restored, space = saved_and_loaded([original, SPACE])
    original.prepare(SPACE, 3)
    restored.prepare(space, 3)
    early = [original.next_config("id") for _ in range(4)]

    restored.resume([SimulatedTrial("id", s.config, search_memo=s.memo) for s in early])

    assert drain(restored) == drain(original) != []


class Even(Domain):
    def sample(self, config=None, size=1, random_state=None):
        return 2 * np.random.default_rng(random_state).integers(100)


def test_a_users_domain_is_seeded_too():
    drawn = configs({"n": Even()}, 5, random_state=0)

    assert drawn == configs(saved_and_loaded({"n": Even()}), 5, random_state=0)
    assert {config["n"] % 2 for config in drawn} == {0}


def test_only_the_users_objects_are_pickled():
    assert "pickle" not in str(
        saving.encode([SPACE, BasicVariantGenerator(random_state=np.random)])
    )

    with pytest.raises(saving.UnreadableError, match=r"generator.* could not be saved"):
        saved_and_loaded({"a": tune.choice([(x for x in "ab")])})
