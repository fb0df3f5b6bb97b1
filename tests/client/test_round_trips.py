"""Any value comes back as it went, by every way that values travel."""

import math
from operator import add

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import localray as ray
from localray.protocol.values import INLINE_LIMIT
from tests.properties import quick, texts

# Around the sizes at which a value changes its way.
edges = st.builds(add, st.sampled_from([INLINE_LIMIT // 4, INLINE_LIMIT]), st.integers(-200, 2))
keys = st.none() | st.booleans() | st.integers() | texts | st.binary(max_size=5)
views = st.sampled_from([np.asarray, np.transpose, np.asfortranarray, np.flip])
tables = st.builds(
    lambda array, view: view(array),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_side=0, max_side=3)),
    views,
)
large = st.one_of(edges.map(bytes), edges.map(bytearray), edges.map(lambda n: np.ones(n, "u1")))
values = st.recursive(
    keys | st.floats() | st.frozensets(keys, max_size=3) | tables | large,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=6,
)


def canonical(value):
    """Equal for values that have the same types and contents."""
    if isinstance(value, np.ndarray):
        native = value.astype(value.dtype.newbyteorder("="))  # As numpy's own pickles may.
        return "array", native.dtype, native.shape, native.tobytes()
    if isinstance(value, dict):
        return "dict", canonical(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [canonical(item) for item in value]
    return type(value), repr(value) if isinstance(value, float) and math.isnan(value) else value


class Parcel(Exception):
    pass


@ray.remote
def relay(plain, by_ref, *, inside):
    yield plain
    yield by_ref
    yield ray.get(inside[0])


@ray.remote
class Porter:
    def hand_back(self, value):
        return value

    def throw(self, value):
        raise Parcel(value)


def test_a_value_survives_every_way_of_travelling(runtime):
    porter = Porter.remote()

    @quick
    @given(values)
    def check(value):
        ref = ray.put(value)
        refs = [ref, porter.hand_back.remote(value), *relay.remote(value, ref, inside=[ref])]
        copies = ray.get(refs)
        try:
            ray.get(porter.throw.remote(value))
        except Parcel as error:
            copies.append(error.cause.args[0])

        assert list(map(canonical, copies)) == [canonical(value)] * 6

    check()
