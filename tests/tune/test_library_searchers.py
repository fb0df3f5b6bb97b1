"""The searchers that wrap HyperOpt, bayesian-optimization and Nevergrad."""

import copy
import json
import math
import statistics
import sys
import threading
from types import SimpleNamespace

import pytest

from localray import tune
from localray.tune import saving
from localray.tune.search import ConcurrencyLimiter, Searcher, create_searcher
from localray.tune.search.bayesopt import BayesOptSearch
from localray.tune.search.hyperopt import HyperOptSearch
from localray.tune.search.nevergrad import NevergradSearch
from localray.tune.search.optuna import OptunaSearch
from tests.tune.searching import SPACE, Search, loss


def hyperopt_search(*args, **options):
    pytest.importorskip("hyperopt")
    return HyperOptSearch(*args, **{"n_initial_points": 4, "random_state_seed": 0, **options})


def bayesopt_search(*args, **options):
    pytest.importorskip("bayes_opt")
    return BayesOptSearch(*args, **{"random_search_steps": 4, "skip_duplicate": False, **options})


def nevergrad_search(space=None, optimizer="OnePlusOne", **options):
    import numpy

    kind = getattr(nevergrad().optimizers, optimizer)
    numpy.random.seed(0)
    return NevergradSearch(kind, space=space, **options)


def nevergrad():
    return pytest.importorskip("nevergrad")


def hp():
    return pytest.importorskip("hyperopt").hp


each_searcher = pytest.mark.parametrize(
    "make", [hyperopt_search, bayesopt_search, nevergrad_search]
)


@pytest.mark.parametrize(
    ("make", "count"), [(hyperopt_search, 30), (bayesopt_search, 7), (nevergrad_search, 30)]
)
def test_it_moves_towards_the_goal(make, count):
    def positions(mode, sign):
        configs = Search(make(), mode=mode).run(count, lambda config: sign * config["x"])
        return [config["x"] for config in configs]

    falling, rising = positions("min", 1), positions("max", 1)

    assert min(falling) < -9 < 9 < max(rising)
    assert statistics.fmean(falling) + 3 < statistics.fmean(rising)
    assert positions("max", -1) == falling


@each_searcher
def test_a_restored_search_suggests_what_the_original_would_have(make):
    def start():
        return Search(ConcurrencyLimiter(make(points_to_evaluate=[{"x": -1.0}]), 2))

    expected = start().run(6)
    search = start()
    search.run(3)
    unfinished = search.ask()

    search.restore()

    search.tell(unfinished, loss(unfinished.config))
    assert search.run(2) == expected
    assert expected[0] == {"x": -1}


@each_searcher
def test_a_saved_file_has_the_space_the_goal_and_the_running_trials(make, tmp_path):
    original = make(SPACE, metric="loss", mode="min")
    for name in "abcd":
        original.on_trial_complete(name, {"loss": loss(original.suggest(name))})
    result = {"loss": loss(original.suggest("e"))}
    original.save(tmp_path / "saved")

    restored = make()
    restored.restore(tmp_path / "saved")

    for searcher in (original, restored):
        searcher.on_trial_complete("e", result)
    assert restored.suggest("f") == original.suggest("f")


@each_searcher
def test_what_it_knew_before_the_experiment_survives_a_restore(make):
    searcher = make()
    searcher.add_evaluated_point({"x": 2.0}, 1)
    search = Search(searcher)
    (config,) = search.run(1)

    search.restore()

    assert list(search.searcher._finished()) == [({"x": 2}, 1), (config, loss(config))]


@each_searcher
def test_failures_and_nans_do_not_derail_it(make):
    search = Search(make())
    search.run(3)
    search.algorithm.on_trial_complete(search.ask().trial_id, error=True)
    with pytest.warns(UserWarning, match="NaN"):
        search.tell(search.ask(), math.nan)

    assert -10 <= search.ask().config["x"] <= 10


@pytest.mark.parametrize("make", [hyperopt_search, bayesopt_search])
def test_it_is_stored_without_a_pickle(make):
    assert "pickle" not in json.dumps(saving.encode(make(SPACE)))


MODEL = object()
RICH = {
    "net": {"layers": [tune.qrandint(1, 10, 3), tune.randint(0, 2)], "fixed": [1]},
    "rate": tune.qloguniform(1e-3, 3e-3, 1e-3),
    "size": tune.qlograndint(2, 6, 2),
    "drop": tune.quniform(0.1, 0.3, 0.1),
    "only": tune.randint(4, 5),
    "model": tune.choice([MODEL, {"depth": tune.lograndint(1, 3)}]),
    "twice": tune.sample_from(lambda config: 2 * config["size"]),
}


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: hyperopt_search(n_initial_points=190, **options),
        lambda **options: nevergrad_search(optimizer="RandomSearch", **options),
    ],
    ids=["hyperopt", "nevergrad"],
)
def test_every_kind_of_domain_gives_exactly_its_values(make):
    first = {"model": {"depth": 2}, "net": {"layers": [9, 1]}}

    configs = Search(make(points_to_evaluate=[first]), RICH).run(200, lambda config: 0)

    def seen(read):
        return {read(config) for config in configs}

    assert (configs[0]["model"], configs[0]["net"]) == (
        {"depth": 2},
        {**first["net"], "fixed": [1]},
    )
    assert seen(lambda c: tuple(c["net"]["layers"])) == {(a, b) for a in (3, 6, 9) for b in (0, 1)}
    assert seen(lambda c: c["rate"]) == {1e-3, 2e-3, 3e-3}
    assert seen(lambda c: c["drop"]) == {0.1, 0.2, 0.3}
    assert seen(lambda c: repr((c["size"], c["twice"], c["only"]))) == {
        "(2, 4, 4)", "(4, 8, 4)", "(6, 12, 4)",
    }  # fmt: skip
    assert seen(lambda c: MODEL if c["model"] is MODEL else c["model"]["depth"]) == {MODEL, 1, 2}


def test_hyperopt_searches_its_own_conditional_expressions():
    tree = {"kind": "tree", "depth": hp().uniformint("depth", 1, 3)}
    space = {"x": hp().normal("x", 0, 1), "model": hp().choice("m", [{"kind": "svm"}, tree])}
    points = [{"model": {"kind": "tree", "depth": 2}}, {"x": 5, "model": {"kind": "svm"}}]
    search = Search(hyperopt_search(space, points_to_evaluate=points), {"given": 1})
    search.run(8)

    search.restore()
    configs = search.run(8)

    assert configs[0]["model"] == points[0]["model"]
    assert configs[1] == {**points[1], "given": 1}
    assert all(("depth" in c["model"]) == (c["model"]["kind"] == "tree") for c in configs)
    assert search.searcher._hpopt_trials.losses() == list(map(loss, configs))


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (hyperopt_search, HyperOptSearch),
        (nevergrad_search, NevergradSearch),
        (OptunaSearch, OptunaSearch),
    ],
)
def test_a_converted_space_is_one_that_the_searcher_takes(make, kind):
    make()
    space = {"a": {"x": tune.loguniform(1, 100)}, "n": tune.randint(0, 2), "c": tune.choice(["p"])}

    configs = Search(make(kind.convert_search_space(space)), {}).run(30, lambda config: 0)

    assert all(1 <= config["a"]["x"] <= 100 for config in configs)
    assert {(config["n"], config["c"]) for config in configs} == {(0, "p"), (1, "p")}


def test_bayesopt_takes_bounds_and_learns_from_an_analysis():
    bayesopt_search()
    space = {"a": {"x": tune.uniform(0, 1), "k": 3}}
    trial = SimpleNamespace(status="TERMINATED", config={"a": {"x": 0.5}}, last_result={"loss": 2})
    analysis = SimpleNamespace(trials=[trial], default_metric="loss")
    bounds = BayesOptSearch.convert_search_space(space, join=True)
    search = Search(bayesopt_search(bounds, analysis=analysis), {})

    search.restore()

    assert bounds == {"a/x": (0, 1), "a/k": 3}
    assert search.searcher.optimizer.max == {"target": -2, "params": {"a/x": 0.5}}
    assert search.ask().config["a"]["k"] == 3


@pytest.mark.parametrize("kind", ["ei", "poi"])
def test_bayesopt_has_other_utilities(kind):
    def fifth(**options):
        return Search(bayesopt_search(**options)).run(5)[-1]

    assert fifth(utility_kwargs={"kind": kind, "xi": 0.1}) != fifth()


def test_bayesopt_waits_for_a_point_that_is_running_and_ends_once_it_has_converged():
    searcher = bayesopt_search(skip_duplicate=True, patience=1, repeat_float_precision=0)
    search = Search(searcher, {"x": tune.uniform(0, 0.4)})  # All of it rounds to one point.
    search.run(3)
    running = search.ask()
    assert search.ask() is None
    assert not search.algorithm.is_finished()

    search.tell(running, 9)

    assert searcher.suggest("next") == Searcher.FINISHED


def test_bayesopt_says_that_it_drops_a_logarithmic_scale():
    with pytest.warns(UserWarning, match="'x' on a linear scale"):
        bayesopt_search({"x": tune.loguniform(1, 10)})


@pytest.mark.parametrize("kind", ["Dict", "Instrumentation"])
def test_nevergrad_searches_its_own_parametrization(kind):
    p = nevergrad().p
    space = getattr(p, kind)(x=p.Scalar(lower=-10, upper=10), name=p.Choice(["a", "b"]))
    space.random_state.seed(1)

    def start():
        point = {"x": 1.5, "name": "b"}
        return Search(nevergrad_search(copy.deepcopy(space), points_to_evaluate=[point]), {})

    search = start()
    search.run(4)
    search.restore()

    assert search.run(4) == start().run(8)
    assert search.trials[0].config == {"x": 1.5, "name": "b"}


def test_nevergrad_drives_an_optimizer_that_is_made_already():
    optimizer = nevergrad().optimizers.OnePlusOne(parametrization=2)

    configs = Search(NevergradSearch(optimizer, space=["x", "y"]), {}).run(5)

    assert optimizer.num_tell == 5
    assert optimizer.recommend().value[0] == min(configs, key=loss)["x"]


def test_nevergrad_goes_on_after_trials_that_overlapped():
    search = Search(nevergrad_search(optimizer="TwoPointsDE"))
    for _ in range(3):
        for trial in reversed([search.ask() for _ in range(20)]):
            search.tell(trial, loss(trial.config))

    search.restore()

    assert search.searcher._nevergrad_opt.num_tell == 60
    assert search.ask() is not None


@pytest.mark.filterwarnings("ignore:COBYLA")
@pytest.mark.parametrize("name", ["NGOpt", "Powell"])
def test_an_optimizer_that_works_in_sequence_hangs_neither_the_search_nor_the_exit(name):
    before = set(threading.enumerate())
    search = Search(nevergrad_search(optimizer=name, optimizer_kwargs={"budget": 10}))
    first = search.ask()
    assert search.ask() is None

    search.tell(first, 1)

    assert search.ask() is not None
    assert all(thread.daemon for thread in set(threading.enumerate()) - before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Search(hyperopt_search(), {"a": 1}), "nothing to search"),
        (lambda: Search(hyperopt_search(), mode=None), "needs a `metric` and a `mode`"),
        (lambda: Search(hyperopt_search(SPACE)), "Define the space in one place"),
        (lambda: hyperopt_search({"a": tune.grid_search([1])}), "grid_search.* of 'a'"),
        (lambda: Search(hyperopt_search(points_to_evaluate=[{"x": 11}])), "11 is outside 'x'"),
        (
            lambda: Search(
                hyperopt_search({"a": hp().choice("a", [1])}, points_to_evaluate=[{"a": 2}]), {}
            ),
            "2 is not among the choices of 'a'",
        ),
        (lambda: Search(bayesopt_search(), {"a": tune.randint(0, 2)}), "cannot search 'a'"),
        (lambda: bayesopt_search(utility_kwargs={"kapa": 1}), "Did you mean 'kappa'"),
        (lambda: bayesopt_search(patience=0), "patience must be at least 1"),
        (lambda: Search(nevergrad_search(), {"a": tune.randn()}), "cannot search 'a'"),
        (lambda: nevergrad() and NevergradSearch(), "needs an optimizer"),
        (lambda: nevergrad_search(nevergrad().p.Instrumentation(1)), "only keywords"),
        (lambda: NevergradSearch(nevergrad().optimizers.OnePlusOne(2)), "a list of 2 names"),
        (lambda: create_searcher("bohb"), "outside localray"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@each_searcher
def test_an_evaluated_point_must_be_whole(make):
    searcher = make()
    searcher.add_evaluated_point({"x": 1}, 0)

    with pytest.raises(ValueError, match="no value for 'y'"):
        Search(searcher, {**SPACE, "y": tune.uniform(0, 1)})


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [
        ("hyperopt", "hyperopt", "hyperopt"),
        ("bayesopt", "bayes_opt", "bayesian-optimization"),
        ("nevergrad", "nevergrad", "nevergrad"),
    ],
)
def test_a_missing_library_names_the_install_command(name, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(ImportError, match=f"pip install {package}$"):
        create_searcher(name)


@each_searcher
def test_an_experiment_is_restored_and_teaches_a_later_search(make, fit, tmp_path):
    def objective(config):
        return {"loss": (config["x"] - 3) ** 2}

    class Crash(tune.Callback):
        def on_trial_start(self, trials, **info):
            if len(trials) == 3 and not (marker := tmp_path / "crashed").exists():
                marker.touch()
                raise KeyError("the driver dies")

    options = {"metric": "loss", "mode": "min", "num_samples": 5, "max_concurrent_trials": 1}
    with pytest.raises(KeyError):
        fit(objective, SPACE, search_alg=make(), callbacks=[Crash()], reuse_actors=True, **options)

    results = tune.Tuner.restore(str(tmp_path / "exp"), objective).fit()

    assert [result.config for result in results] == Search(make()).run(5)
    later = make()
    later.restore_from_dir(results.experiment_path)
    Search(later)
    assert [params for params, _ in later._finished()] == [result.config for result in results]


def test_a_trial_that_never_reported_is_no_result_after_a_restore_either(fit, tmp_path):
    def silent(config):
        pass

    with pytest.warns(UserWarning, match="without reporting"):
        fit(silent, SPACE, search_alg=hyperopt_search(), metric="loss", mode="min")

    (result,) = tune.Tuner.restore(str(tmp_path / "exp"), silent).fit()

    assert result.error is None
