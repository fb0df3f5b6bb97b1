"""OptunaSearch, users' own searchers, and the wrappers around them."""

import copy
import json
import math
import statistics
import sys
import threading

import optuna
import pytest

from localray import tune
from localray.tune import saving
from localray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from localray.tune.search.named import as_algorithm
from localray.tune.search.optuna import OptunaSearch
from tests.tune.searching import SPACE, Search, loss
from tests.tune.simulation import saved_and_loaded


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_optuna_closes_in_on_the_optimum(mode, sign):
    configs = Search(OptunaSearch(seed=0), mode=mode).run(40, lambda c: sign * loss(c))

    # Random draws are a median of 5 away.
    assert statistics.median(abs(config["x"] - 3) for config in configs[-20:]) < 2


def test_optuna_searches_every_bounded_domain_and_conditional_choices():
    model = object()
    space = {
        "net": {"layers": [tune.qrandint(1, 10, 3), tune.randint(0, 2)], "fixed": 1},
        "rate": tune.qloguniform(1e-3, 3e-3, 1e-3),
        "size": tune.qlograndint(2, 6, 2),
        "drop": tune.quniform(0.1, 0.3, 0.1),
        "flag": tune.choice([True, 1]),
        "model": tune.choice([model, {"depth": tune.lograndint(1, 3)}]),
        "twice": tune.sample_from(lambda config: 2 * config["size"]),
    }
    search = Search(OptunaSearch(sampler=optuna.samplers.RandomSampler(0)), space)

    configs = search.run(80, lambda config: 0)

    def seen(read):
        return {read(config) for config in configs}

    assert seen(lambda c: tuple(c["net"]["layers"])) == {(a, b) for a in (3, 6, 9) for b in (0, 1)}
    assert seen(lambda c: c["rate"]) == {1e-3, 2e-3, 3e-3}
    assert seen(lambda c: c["drop"]) == {0.1, 0.2, 0.3}
    assert seen(lambda c: (c["size"], c["twice"])) == {(2, 4), (4, 8), (6, 12)}
    assert seen(lambda c: (repr(c["flag"]), c["net"]["fixed"])) == {("True", 1), ("1", 1)}
    assert seen(lambda c: c["model"] if c["model"] is model else c["model"]["depth"]) == {
        model, 1, 2,
    }  # fmt: skip


def define_by_run(trial):
    if trial.suggest_float("x", -10, 10) > 0:
        trial.suggest_int("extra/n", 1, 5)
    return {"constant": 1}


def test_a_space_function_may_branch_and_return_constants():
    configs = Search(OptunaSearch(define_by_run, seed=0), {"given": 2}).run(10)

    assert {(c["x"] > 0, "n" in c.get("extra", {})) for c in configs} == {(True,) * 2, (False,) * 2}
    assert {(c["constant"], c["given"]) for c in configs} == {(1, 2)}


@pytest.mark.parametrize("moment", [0, 3, 13])
@pytest.mark.parametrize(
    "own_space", [None, define_by_run, {"x": optuna.distributions.FloatDistribution(-10, 10)}]
)
def test_a_restored_optuna_suggests_what_the_original_would_have(own_space, moment):
    def start():
        searcher = OptunaSearch(own_space, seed=1, points_to_evaluate=[{"x": -1.0}])
        return Search(ConcurrencyLimiter(searcher, 2), {} if own_space else SPACE)

    expected = start().run(16)
    search = start()
    search.run(moment)
    unfinished = search.ask()

    search.restore()

    search.tell(unfinished, loss(unfinished.config))
    assert search.run(15 - moment) == expected
    assert expected[0]["x"] == -1


def test_optuna_is_saved_without_a_pickle():
    space = {"x": optuna.distributions.IntDistribution(1, 9), "y": tune.uniform(0, 1)}

    assert "pickle" not in json.dumps(saving.encode(Repeater(OptunaSearch(space), 2)))


def test_a_users_sampler_does_not_repeat_itself_after_a_restore():
    search = Search(OptunaSearch(sampler=optuna.samplers.RandomSampler(0)))
    search.run(3)

    search.restore()

    assert len({config["x"] for config in search.run(3)}) == 6


def test_a_sampler_that_no_longer_loads_gives_way_to_the_default():
    data = saving.encode(OptunaSearch(sampler=optuna.samplers.RandomSampler()))
    data["kwargs"]["sampler"]["pickle"] = "AAAA"

    with pytest.warns(UserWarning, match="The sampler of OptunaSearch"):
        assert len(Search(saving.decode(data)).run(2)) == 2


def test_a_study_in_the_users_storage_gets_no_trial_twice(tmp_path):
    def storage():
        backend = optuna.storages.journal.JournalFileBackend(str(tmp_path / "study"))
        return optuna.storages.JournalStorage(backend)

    search = Search(OptunaSearch(storage=storage(), study_name="mine"))
    search.run(2)
    unfinished = search.ask()

    search.restore()
    search.tell(unfinished, loss(unfinished.config))

    study = optuna.load_study(study_name="mine", storage=storage())
    assert [t.value for t in study.trials] == [loss(trial.config) for trial in search.trials]


def test_known_points_are_learnt_and_not_run(tmp_path):
    first = OptunaSearch(points_to_evaluate=[{"x": 1.0}], evaluated_rewards=[4], seed=0)
    first.add_evaluated_point({"x": 2.0}, 1)
    (config,) = Search(first).run(1)
    first.save_to_dir(tmp_path)

    second = OptunaSearch()
    second.restore_from_dir(tmp_path)
    search = Search(second)
    search.restore()

    known = [(t.params["x"], t.value) for t in search.searcher._ot_study.trials]
    assert known == [(1, 4), (2, 1), (config["x"], loss(config))]


def test_optuna_hears_failures_nans_and_several_objectives():
    search = Search(OptunaSearch(metric=["loss", "gain"], mode=["min", "max"]))

    search.tell(search.ask(), 1, gain=2)
    search.tell(search.ask(), math.nan, gain=math.nan)
    search.algorithm.on_trial_complete(search.ask().trial_id, error=True)

    values = [trial.values for trial in search.searcher._ot_study.trials]
    assert values == [[1, 2], [math.inf, -math.inf], None]


def test_a_missing_optuna_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)

    with pytest.raises(ImportError, match="pip install"):
        OptunaSearch()


class Counts(Searcher):
    """Suggests 0, 1, 2..., and keeps what it hears."""

    def __init__(self, limit=100):
        super().__init__()
        self.limit, self.suggested, self.heard = limit, {}, []

    def suggest(self, trial_id):
        if len(self.suggested) == self.limit:
            return Searcher.FINISHED
        self.suggested[trial_id] = len(self.suggested)
        return {"x": self.suggested[trial_id]}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.heard.append((self.suggested[trial_id], None if error else result[self.metric]))


@pytest.mark.parametrize(("limit", "num_samples"), [(2, 5), (5, 2)])
def test_a_search_ends_at_num_samples_or_when_the_searcher_is_finished(limit, num_samples):
    search = Search(Counts(limit), {"fixed": 1}, num_samples)

    assert search.run(2) == [{"fixed": 1, "x": 0}, {"fixed": 1, "x": 1}]
    assert search.ask() is None
    assert search.algorithm.is_finished()


def test_a_users_searcher_catches_up_on_what_followed_its_snapshot():
    search = Search(ConcurrencyLimiter(Counts(), 2), {})
    search.run(1)
    open_at_snapshot = search.ask()
    state = search.algorithm.get_state()
    search.tell(open_at_snapshot, 4)
    search.run(1)
    search.ask()

    search.restore(state)

    assert search.searcher.searcher.heard == [(0, 9), (1, 4), (2, 1)]
    assert search.ask().config == {"x": 4}
    assert search.ask() is None


def test_a_searcher_that_can_no_longer_be_pickled_is_rebuilt_from_the_trials():
    search = Search(Counts(), {})
    search.run(2)
    search.searcher.lock = threading.Lock()

    with pytest.warns(UserWarning, match="Counts cannot be saved"):
        search.restore(search.algorithm.get_state())

    assert search.searcher.heard == [(0, 9), (1, 4)]


def test_a_searcher_is_not_told_the_result_of_a_config_it_would_not_suggest_again():
    search = Search(Counts(), {})
    state = search.algorithm.get_state()
    search.run(1)
    search.trials[0].config["x"] = 0.5

    search.restore(state)

    assert search.searcher.heard == [(0, None)]


@pytest.mark.parametrize("batch", [False, True])
def test_the_limiter_waits_for_one_trial_or_for_the_whole_batch(batch):
    search = Search(ConcurrencyLimiter(Counts(), 2, batch=batch), {})
    first, second = search.ask(), search.ask()
    assert search.ask() is None

    search.tell(first, 0)
    assert (search.ask() is None) == batch
    search.tell(second, 0)
    assert search.ask() is not None


def test_the_repeater_reports_the_mean_of_the_repetitions_that_gave_a_number():
    search = Search(Repeater(Counts(), repeat=3), {})
    state = search.algorithm.get_state()
    values = iter([1, 2, math.nan, 5, 6, 10])

    search.run(4, lambda config: next(values))
    search.restore(state)
    configs = search.run(2, lambda config: next(values))

    assert configs == [{"x": x, "__trial_index__": i} for x in range(2) for i in range(3)]
    assert search.searcher.searcher.heard == [(0, 1.5), (1, 7)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OptunaSearch(mode="best"), "mode must be 'min' or 'max'"),
        (lambda: OptunaSearch(metric=["a", "b"], mode="min"), "Each metric needs one mode"),
        (lambda: OptunaSearch(evaluated_rewards=[1]), "has 1 values, but"),
        (lambda: Search(OptunaSearch(), mode=None), "needs a `metric` and a `mode`"),
        (lambda: Search(OptunaSearch(), {"a": 1}), "nothing to search"),
        (lambda: Search(OptunaSearch(), {"a": tune.randn()}), "cannot search 'a'"),
        (lambda: Search(OptunaSearch(), {"a": tune.grid_search([1])}), "grid_search.* of 'a'"),
        (lambda: Search(OptunaSearch(SPACE)), "Define the space in one place"),
        (
            lambda: Search(OptunaSearch(points_to_evaluate=[{"a": 3}]), {"a": tune.choice([1])}),
            "3 is not among the choices of 'a'",
        ),
        (lambda: ConcurrencyLimiter(BasicVariantGenerator(), 2), "max_concurrent_trials"),
        (lambda: ConcurrencyLimiter(Counts(), 0), "max_concurrent must be at least 1"),
        (lambda: as_algorithm("optunna"), "Did you mean 'optuna'"),
        (lambda: saved_and_loaded(Repeater(Counts(), 0)), "repeat must be at least 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_the_repeater_repeats_random_search_and_its_grids_across_a_restore():
    def start():
        searcher = Repeater(BasicVariantGenerator(random_state=0), 2, set_index=False)
        return Search(searcher, {**SPACE, "g": tune.grid_search([1, 2])})

    search = start()
    search.run(3)
    search.restore()
    configs = search.run(3)

    assert configs == start().run(6)
    assert configs[::2] == configs[1::2]
    assert [config["g"] for config in configs[::2]] == [1, 2, 1]
    assert len({config["x"] for config in configs}) == 3


def test_a_generator_that_has_been_used_can_be_copied():
    search = Search(BasicVariantGenerator())
    search.run(1)

    assert copy.deepcopy(search.algorithm).next_config("id").config == search.ask().config
