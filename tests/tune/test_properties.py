"""Random search spaces, and random damage to a stored experiment."""

import json
import math
import shutil
from decimal import Decimal

from hypothesis import example, given
from hypothesis import strategies as st

from localray import tune
from localray.filesystems.location import Location
from localray.training import codec
from localray.tune.search import BasicVariantGenerator
from localray.tune.search.sample import Categorical, Domain, Integer
from localray.tune.search.space import is_grid, replace
from localray.tune.storage.reading import read_experiment
from localray.tune.storage.settings import SavedSettings
from tests.properties import quick, texts
from tests.tune.simulation import SimulatedTrial, saved_and_loaded
from tests.tune.test_search_spaces import configs, drain
from tests.tune.test_stored_format import FIXTURE, journal_of, snapshot_of
from tests.tune.trainables import count_up

numbers = st.integers(-20, 20) | st.floats() | st.integers() | st.sampled_from([0.1, 0.5, 1e-4])
RANGES = [tune.uniform, tune.loguniform, tune.randint, tune.lograndint, tune.randn]
STEPPED = [tune.quniform, tune.qloguniform, tune.qrandint, tune.qlograndint, tune.qrandn]
recipes = st.one_of(
    st.tuples(st.sampled_from(RANGES), numbers, numbers),
    st.tuples(st.sampled_from(STEPPED), numbers, numbers, numbers),
)

keys = st.sampled_from(["a", "b", "c", 1])
leaves = st.integers(0, 9) | st.sampled_from([tune.uniform(0, 1), tune.choice(["x", "y"])])
nodes = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.tuples(inner),
        st.dictionaries(keys, inner, max_size=3),
        st.lists(inner, min_size=1, max_size=3).map(tune.grid_search),
    ),
    max_leaves=5,
)
spaces = st.dictionaries(keys, nodes, max_size=3)

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
hashables = scalars | st.tuples(scalars)
plain = st.recursive(
    hashables | st.sets(hashables, max_size=2),
    lambda inner: st.lists(inner) | st.dictionaries(hashables | st.just("$"), inner),
    max_leaves=8,
)
junk = st.sampled_from(
    [None, True, -1, 10**400, math.inf, "", "x", [], [[]], [1], {}, {"a": 1}, {"$": "set"}]
)


@quick
@given(recipes, st.integers(0, 2**32))
@example((tune.quniform, 0, 1e308, 1e-308), 0)
@example((tune.qrandn, 0, 1, 5e-324), 0)
@example((tune.randn, math.inf, 1), 0)
@example((tune.quniform, 0, 1, math.inf), 0)
@example((tune.lograndint, 1, 10**400), 0)
def test_a_domain_is_refused_or_else_draws_only_its_own_values(recipe, seed):
    make, *arguments = recipe
    try:
        domain = make(*arguments)
    except (TypeError, ValueError) as error:
        assert str(error).endswith(".")  # One of our sentences.
        return

    drawn = domain.sample(size=10, random_state=seed)

    assert drawn == domain.sample(size=10, random_state=seed)
    for value in drawn:
        assert math.isfinite(value)
        assert float(domain.lower) <= float(value) <= float(domain.upper)
        if isinstance(domain, Integer):
            assert type(value) is int and value % domain.q == 0 and domain.is_valid(value)
        elif domain.q:
            steps = Decimal(value) / Decimal(domain.q)
            assert math.isclose(steps, round(steps))


def count(node):
    """How many points its grids span."""
    if is_grid(node):
        return sum(map(count, node["grid_search"]))
    children = node.values() if isinstance(node, dict) else node
    return math.prod(map(count, children)) if isinstance(node, dict | list | tuple) else 1


def belongs(value, node):
    if is_grid(node):
        return any(belongs(value, option) for option in node["grid_search"])
    if isinstance(node, Domain):
        kind = str if isinstance(node, Categorical) else float
        return type(value) is kind and node.is_valid(value)
    if type(value) is not type(node) or isinstance(node, int):
        return value == node
    if isinstance(node, dict):
        return list(value) == list(node) and all(belongs(value[k], node[k]) for k in node)
    return len(value) == len(node) and all(map(belongs, value, node))


@quick
@given(spaces, st.integers(1, 2))
def test_a_search_gives_one_config_of_its_space_for_each_point(space, samples):
    before = repr(space)

    drawn = configs(space, samples)

    assert len(drawn) == samples * count(space)
    assert all(belongs(config, space) for config in drawn)
    assert repr(space) == before


@quick
@given(spaces, st.integers(1, 5))
def test_a_search_that_is_saved_at_any_point_goes_on_the_same(space, done):
    original = BasicVariantGenerator()
    restored, its_space = saved_and_loaded([original, space])
    original.prepare(space, 2)
    restored.prepare(its_space, 2)
    early = filter(None, [original.next_config("id") for _ in range(done)])

    restored.resume([SimulatedTrial("id", s.config, search_memo=s.memo) for s in early])

    assert drain(restored) == drain(original)


@quick
@given(plain)
def test_any_plain_value_survives_strict_json(value):
    text = json.dumps(codec.encode(value), allow_nan=False)

    assert codec.decode(json.loads(text), unpickle=False) == value


def paths(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from paths(node[key], (*path, key))


SNAPSHOT = json.loads(snapshot_of(FIXTURE).read_text())
JOURNAL = [json.loads(line) for line in journal_of(FIXTURE).read_text().splitlines()]
STATE = [SNAPSHOT, *JOURNAL]


def open_in_every_way(directory):
    """Each either works, or says that the experiment is at fault."""
    try:
        saved = SavedSettings(read_experiment(directory))
        saved.param_space(), saved.tune_config(), saved.run_config(Location(str(directory)))
        results = tune.Tuner.restore(directory, count_up).get_results()
        repr(list(results)), results.errors
    except tune.TuneError as error:
        assert str(error).endswith(".")
    except ValueError as error:
        assert "ran the trainable" in str(error)


def test_no_value_in_the_stored_state_gives_a_raw_error(tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "exp")

    @quick
    @given(st.sampled_from(list(paths(STATE))[1:]), junk)
    def check(path, value):
        snapshot, *journal = replace(STATE, path, value)
        snapshot_of(directory).write_text(json.dumps(snapshot))
        journal_of(directory).write_text("".join(json.dumps(entry) + "\n" for entry in journal))
        open_in_every_way(directory)

    check()


def test_no_bytes_in_the_stored_state_give_a_raw_error(tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "exp")

    @quick
    @given(st.sampled_from([snapshot_of, journal_of]), st.floats(0, 1), st.binary(max_size=6))
    @example(snapshot_of, 0, b"[" * 100_000)
    def check(find, place, garbage):
        for each in (snapshot_of, journal_of):
            shutil.copy(each(FIXTURE), directory)
        data = bytearray(find(FIXTURE).read_bytes())
        start = int(place * len(data))
        data[start : start + 3] = garbage
        find(directory).write_bytes(data)
        open_in_every_way(directory)

    check()
