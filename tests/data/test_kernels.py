"""The kernels of sorting, grouping and joining against plain Python, on tables of every type."""

import datetime
import math
import statistics
from collections import Counter, defaultdict
from decimal import Decimal
from functools import cmp_to_key

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localray.data import aggregate as agg
from localray.data import blocks, columns
from localray.data.relational.kernels import hashing, matching, ordering
from localray.data.relational.kernels.aggregation import Aggregation
from localray.data.relational.kernels.matching import JOIN_TYPES, Index, JoinSpec
from tests.properties import quick

WORDS = ["", "a", "B", "é", "eight ch", "nine char", "nine chaR", "long " * 40, "long " * 41]
TEXT = [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())]
# Each kind of value, and the types in which a block may hold it.
KINDS = [
    ([-2, -1, 0, 1, 2, 5], [pa.int8(), pa.int64(), pa.float64()]),
    ([-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1], [pa.int64()]),
    ([0, 1, 2**63, 2**64 - 1], [pa.uint64()]),
    ([-math.inf, -1.5, -0.0, 0.0, 1.0, 1.0 + 2**-52, 1e300, math.nan], [pa.float64()]),
    ([False, True], [pa.bool_()]),
    (WORDS, [*TEXT, getattr(pa, "string_view", pa.string)()]),
    (["A", "N", "R"], TEXT),
    (["CH", "é", "NO"], TEXT),
    ([Decimal("-1.5"), Decimal(0), Decimal("0.1")], [pa.decimal128(5, 1), pa.decimal128(9, 4)]),
    ([datetime.date(1969, 1, 1), datetime.date(2024, 2, 29)], [pa.date32()]),
    (
        [datetime.datetime(1960, 1, 1), datetime.datetime(2024, 1, 1)],
        [*map(pa.timestamp, ["s", "us"])],
    ),
]
key_kinds = st.lists(st.sampled_from(KINDS), min_size=1, max_size=3)


@st.composite
def tables(draw, kinds, prefix="k", **others):
    """A slice of a table in two chunks, with a key column of each kind."""
    count = draw(st.integers(0, 14))

    def column(values, types):
        values = [*values, None] if draw(st.booleans()) else values
        drawn = draw(st.lists(st.sampled_from(values), min_size=count + 1, max_size=count + 1))
        kind, cut = draw(st.sampled_from(types)), draw(st.integers(0, count))
        return pa.chunked_array([pa.array(drawn[:cut], kind), pa.array(drawn[cut:], kind)])

    named = {f"{prefix}{index}": kind for index, kind in enumerate(kinds)} | others
    return pa.table({name: column(*kind) for name, kind in named.items()}).slice(1)


def rows_of(table):
    """NaN becomes a text that equals itself."""
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return [tuple("NaN" if value != value else value for value in row) for row in rows]


def by_keys(descending):
    def compare(one, other):
        for a, b, down in zip(one, other, descending, strict=True):
            lateness = [{None: 2, "NaN": 1}.get(value, 0) for value in (a, b)]
            if any(lateness):
                if lateness[0] != lateness[1]:
                    return lateness[0] - lateness[1]
            elif a != b:
                return 1 if (a > b) != down else -1
        return 0

    return cmp_to_key(compare)


@quick
@given(st.data(), key_kinds)
def test_equal_keys_share_a_bucket_whatever_their_types(data, kinds):
    seen = {}
    for _ in range(3):
        table = data.draw(tables(kinds))
        pickles = [pa.chunked_array([columns.pickled(c.to_pylist())]) for c in table.columns]
        for keys in (table.columns, pickles):
            for row, bucket in zip(rows_of(table), hashing.buckets_of(keys, 1000), strict=True):
                assert seen.setdefault(row, bucket) == bucket


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n << 20,
        lambda n: 2**62 + n,
        lambda n: n / 7,
        "a common prefix, {}, and a suffix".format,
    ],
)
def test_regular_keys_are_spread_evenly(make):
    keys = pa.chunked_array([[make(number) for number in range(16_000)]])
    assert np.bincount(hashing.buckets_of([keys], 16), minlength=16).min() > 850


@quick
@given(st.data(), key_kinds)
def test_the_order_is_that_of_a_stable_sort(data, kinds):
    descending = [data.draw(st.booleans()) for _ in kinds]
    table, splitters = data.draw(tables(kinds)), data.draw(tables(kinds))
    rows, key = rows_of(table), by_keys(descending)

    order = ordering.order(table, descending)

    assert order.tolist() == sorted(range(len(rows)), key=lambda index: key(rows[index]))
    splitters = blocks.take(splitters, ordering.order(splitters, descending)).slice(0, 3)
    counts = ordering.rows_before(blocks.take(table, order), splitters, descending)
    assert counts.tolist() == [sum(key(r) <= key(s) for r in rows) for s in rows_of(splitters)]


def test_large_decimals_meet_their_integers():
    numbers = [2**53 + 1, -(2**62) - 1, 2**63 - 1, 5, None]
    decimals = pa.chunked_array([numbers], pa.decimal128(38, 2))

    buckets = hashing.buckets_of([decimals], 1000)

    assert (buckets == hashing.buckets_of([pa.chunked_array([numbers])], 1000)).all()


@pytest.mark.skipif(not hasattr(pa, "decimal64"), reason="This pyarrow has no short decimals.")
def test_short_decimals_are_keys_and_numbers():
    block = pa.table({"x": pa.array([2, 1, 2], pa.decimal64(9, 2))})
    aggregation = Aggregation(["x"], [("sum", agg.Sum("x"))])

    assert ordering.order(block, [False]).tolist() == [1, 0, 2]
    assert aggregation.finish(aggregation.summarize(block))["sum"].to_pylist() == [4, 1]


def test_floats_that_differ_only_in_their_last_bits_are_ordered():
    random = np.random.default_rng(0)
    values = np.append(1 + random.integers(0, 500, 5000) * 2.0**-52, [-1e300, 1e300])
    assert (ordering.order(pa.table({"x": values}), [False]) == values.argsort(kind="stable")).all()


NUMBERS = [
    ([-3, 0, 1, 100], [pa.int8(), pa.int64()]),
    ([-2.5, 0.0, 0.25, 1e6, math.nan], [pa.float32(), pa.float64()]),
    ([Decimal("-1.5"), Decimal("0.25"), Decimal("999.99")], [pa.decimal128(5, 2)]),
]
STATISTICS = {
    agg.Sum: sum,
    agg.Min: min,
    agg.Max: max,
    agg.AbsMax: lambda values: max(map(abs, values)),
    agg.Mean: statistics.mean,
    agg.Std: lambda values: statistics.stdev(values) if len(values) > 1 else math.nan,
    agg.Quantile: statistics.median,
}


def aggregated(keys, functions, parts):
    aggregation = Aggregation(keys, [(str(index), each) for index, each in enumerate(functions)])
    return aggregation.finish(blocks.concatenate(map(aggregation.summarize, parts)))


def subclass_of(kind):
    """It is run a group at a time, through the methods that users may override."""
    return type("Custom", (kind,), {})


@quick
@given(st.data(), key_kinds | st.just([]), st.sampled_from(NUMBERS), st.booleans(), st.booleans())
def test_statistics_of_groups(data, kinds, numbers, ignore_nulls, subclassed):
    parts = [data.draw(tables(kinds, x=numbers)) for _ in range(2)]
    keys = parts[0].column_names[:-1]
    groups = defaultdict(list) if keys else {(): []}
    for *key, value in (row for part in parts for row in rows_of(part)):
        groups[tuple(key)].append(value)
    classes = map(subclass_of, STATISTICS) if subclassed and groups.get((), 1) else STATISTICS

    result = aggregated(keys, [kind("x", ignore_nulls=ignore_nulls) for kind in classes], parts)

    assert len(result) == len(groups)
    for row in rows_of(result):
        values = groups[row[: len(keys)]]
        known = [float(value) for value in values if value not in (None, "NaN")]
        if known and (ignore_nulls or len(known) == len(values)):
            expected = [function(known) for function in STATISTICS.values()]
            found = [float(value) for value in row[len(keys) :]]
            assert found == pytest.approx(expected, nan_ok=True, abs=1e-6)
        else:
            assert set(row[len(keys) :]) == {None}


@quick
@given(st.data(), key_kinds, st.sampled_from(KINDS), st.booleans())
def test_values_of_groups(data, kinds, values, ignore_nulls):
    parts = [data.draw(tables(kinds, x=values)) for _ in range(2)]
    keys, groups = parts[0].column_names[:-1], defaultdict(list)
    for *key, value in (row for part in parts for row in rows_of(part)):
        groups[tuple(key)] += [] if ignore_nulls and value is None else [value]
    classes = agg.Count, agg.CountDistinct, agg.AsList, agg.Unique

    result = aggregated(keys, [kind("x", ignore_nulls=ignore_nulls) for kind in classes], parts)

    assert len(result) == len(groups)
    for *key, count, distinct, listed, unique in rows_of(result):
        expected = groups[tuple(key)]
        listed, unique = (["NaN" if v != v else v for v in each] for each in (listed, unique))
        assert (count, distinct, listed) == (len(expected), len(set(expected)), expected)
        assert Counter(unique) == Counter(set(expected))


def test_sums_and_deviations_of_large_numbers_keep_their_digits():
    part = pa.table({"k": [0, 0, 1], "n": [2**62, 2**62 + 1, 5], "x": [1e9 + 1, 1e9 + 3, 0.0]})
    functions = [agg.Sum("n"), agg.Mean("n"), agg.Std("x", ddof=0)]
    rows = blocks.to_rows(aggregated(["k"], functions, [part] * 3))
    assert [list(row.values()) for row in rows] == [[0, 3 * 2**63 + 3, 2.0**62, 1], [1, 15, 5, 0]]


def test_lists_and_objects_can_be_keys_and_values():
    keys = [[1, 2], [1], [1, 2], None]
    part = pa.table({"k": keys, "x": columns.pickled([(1, 2), "a", (1, 2), None])})
    result = aggregated(["k"], [agg.AsList("x"), agg.CountDistinct("x")], [part, part.slice(1, 1)])
    assert [list(row.values()) for row in blocks.to_rows(result)] == [
        [[1, 2], [(1, 2), (1, 2)], 1],
        [[1], ["a", "a"], 1],
        [None, [None], 0],
    ]


def nested_loop_join(kind, left, right):
    """Each row is its keys and then one value."""

    def matches(row, others):
        return [other for other in others if None not in row[:-1] and row[:-1] == other[:-1]]

    if kind.endswith(("semi", "anti")):
        own, others = (left, right) if kind.startswith("left") else (right, left)
        return [row for row in own if bool(matches(row, others)) == kind.endswith("semi")]
    rows = [(*row, other[-1]) for row in left for other in matches(row, right)]
    if kind in ("left_outer", "full_outer"):
        rows += [(*row, None) for row in left if not matches(row, right)]
    if kind in ("right_outer", "full_outer"):
        rows += [(*row[:-1], None, row[-1]) for row in right if not matches(row, left)]
    return [(row[-2], *row[:-2], row[-1]) for row in rows] if kind == "right_outer" else rows


@pytest.mark.parametrize("side", [matching.LEFT, matching.RIGHT])
@quick
@given(st.data(), key_kinds)
def test_every_join_gives_the_rows_of_a_nested_loop(side, data, kinds):
    left, right = data.draw(tables(kinds, a=KINDS[5])), data.draw(tables(kinds, "r", b=KINDS[1]))
    keys = tuple(left.column_names[:-1]), tuple(right.column_names[:-1])
    indexed, streamed = (left, right) if side == matching.LEFT else (right, left)
    for kind in JOIN_TYPES:
        spec = JoinSpec(kind, keys, (None, None))
        index = Index.of(indexed, spec, side)

        results = matching.join(spec, side, index, [streamed.slice(0, 4), streamed.slice(4)])

        rows = [row for result in results for row in rows_of(result)]
        assert Counter(rows) == Counter(nested_loop_join(kind, rows_of(left), rows_of(right)))


def test_a_key_that_is_frequent_on_both_sides_is_joined_in_pieces():
    left, right = (pa.table({"k": np.zeros(1500, int), name: np.arange(1500)}) for name in "ab")
    spec = JoinSpec("inner", (("k",), ("k",)), (None, None))

    results = list(matching.join(spec, 1, Index.of(right, spec, 1), [left]))

    assert sum(map(len, results)) == 1500**2
    assert max(result.nbytes for result in results) <= blocks.BLOCK_SIZE
