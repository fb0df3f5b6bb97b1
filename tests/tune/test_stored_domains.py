"""Domains that the first release stored draw today what they drew then."""

import base64
import json
import pickle
from pathlib import Path

import pytest

from localray import tune
from localray.tune import saving
from localray.tune.search import space
from localray.tune.search.sample import Categorical, Float, Sampler
from tests.tune.simulation import saved_and_loaded

# The release wrote each domain as a pickle and as a setting, with its draws for four seeds.
STORED = json.loads((Path(__file__).parent / "fixtures/released-domains.json").read_text())


@pytest.mark.parametrize("stored", STORED, ids=lambda stored: stored["setting"]["$setting"])
def test_a_stored_domain_goes_on_with_its_sequence(stored):
    pickled = pickle.loads(base64.b64decode(stored["pickle"]))
    rebuilt = saving.decode(stored["setting"])

    for domain in (pickled, rebuilt, saved_and_loaded(pickled)):
        assert [space.resolve({"x": domain}, f"7/{n}")["x"] for n in range(4)] == stored["draws"]
    assert type(pickled.sampler) is type(rebuilt.sampler)


class Beta(Sampler):
    def sample(self, domain, config=None, size=1, random_state=None):
        return domain.upper * random_state.beta(50, 1)


def test_a_users_sampler_is_stored_with_its_domain_and_seeded():
    domain = Float(0, 10)
    domain.set_sampler(Beta())

    drawn = space.resolve({"x": domain}, "seed")

    assert drawn == space.resolve({"x": saved_and_loaded(domain)}, "seed")
    assert drawn["x"] > 8


def test_the_grid_of_a_choice_is_stored_as_a_grid_and_read_as_one():
    grid = saved_and_loaded(Categorical([1, 2]).grid())

    assert space.grid_size({"x": grid}) == 2
    assert tune.choice([1, 2]).grid()["grid_search"] == [1, 2]
