"""Small values that are kept out of their caller, and what a caller knows of their places."""

import numpy as np
import pytest

import localray as ray
from localray.experimental import get_local_object_locations, get_object_locations, in_store
from localray.testing import lose_object
from tests.cluster.support import finish, get, start


@ray.remote(resources={"far": 0.1})
def pieces():
    yield in_store(None)
    yield in_store(np.arange(3))
    yield in_store({"ref": ray.put(4)})


@ray.remote(num_returns=2, resources={"far": 0.1})
def pair():
    return in_store("stored"), "inline"


def test_marked_values_go_to_the_store_of_their_node(cluster):
    (far,) = start(cluster, {"resources": {"far": 1}})
    (stored, inline), items = pair.remote(), list(pieces.remote())
    finish(stored, inline, *items)
    known = get_local_object_locations([stored, inline, *items])
    assert known == get_object_locations([stored, inline, *items])
    assert [known[ref]["node_ids"] for ref in (stored, *items)] == [[far.node_id]] * 4
    assert known[inline]["node_ids"] == []

    nothing, array, holder = get(items)
    assert (nothing, array.tolist(), get(holder["ref"])) == (None, [0, 1, 2], 4)
    assert get(ray.put(in_store(5))) == 5
    lose_object(stored)
    assert get([stored, inline]) == ["stored", "inline"]


def test_the_mark_is_refused_where_it_cannot_work(runtime):
    with pytest.raises(TypeError, match="marks a whole value"):
        ray.put([in_store(1)])
    with pytest.raises(TypeError, match="marks a whole value"):
        ray.remote(print).remote(in_store(1))
