"""Expressions on single tables, which needs no runtime."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from localray import cloudpickle
from localray.data.datatype import DataType
from localray.data.expressions import _parse, col, lit, star, udf

TABLE = pa.table(
    {
        "n": [7, -7, None],
        "x": [2.5, -1.5, None],
        "text": [" Ab ", "cd", None],
        "time": [datetime.datetime(2024, 2, 29, 13, 45), datetime.datetime(1999, 12, 31), None],
        "tags": [[3, None, 1], [2], None],
        "nested": [[[1], [2, 3]], [], None],
        "user": [{"name": "a", "age": 1}, {"name": "b", "age": 2}, None],
        "price": pa.array([Decimal("0.07"), Decimal("-1234567.89"), None], pa.decimal128(15, 2)),
        "nothing": [None, None, None],
    }
)
n, x, text, time, tags = map(col, ["n", "x", "text", "time", "tags"])


def values(expr, table=TABLE):
    return pickle.loads(cloudpickle.dumps(expr))._evaluate(table).to_pylist()


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (1 - n * 2, [-13, 15]),
        (np.float64(2) * n, [14.0, -14.0]),
        (n / 2, [3, -3]),
        (n / 2.0, [3.5, -3.5]),
        (n % 3, [1.0, -1.0]),
        (x // 1, [2.0, -2.0]),
        (x % 2, [0.5, 0.5]),
        (n.abs().power(2), [49, 49]),
        (x.round(), [2.0, -2.0]),
        (x.ceil() - x.floor(), [1.0, 1.0]),
        ((n > 0) & ~(x < 0), [True, False]),
        (n.cast(DataType.string()) + "!", ["7!", "-7!"]),
        (x.cast(DataType.int8(), safe=False).alias("y"), [2, -1]),
        (text.str.strip().str.upper(), ["AB", "CD"]),
        (text.str.contains("AB", ignore_case=True), [True, False]),
        (text.str.pad(5, "*", "left"), ["* Ab ", "***cd"]),
        (text.str.replace(pattern="c", replacement="").str.len(), [4, 1]),
        (text.str.slice(1, 3).str.repeat(2), ["AbAb", "dd"]),
        (time.dt.year(), [2024, 1999]),
        (time.dt.floor("month").dt.strftime("%m/%d"), ["02/01", "12/01"]),
        (time > "2000-01-01", [True, False]),
        (tags.list.len(), [3, 1]),
        (tags.list[0], [3, 2]),
        (tags.list[-1], [1, 2]),
        (tags.list[1:3], [[None, 1], []]),
        (tags.list.sort(), [[1, 3, None], [2]]),
        (tags.list.sort("descending", "at_start"), [[None, 3, 1], [2]]),
        (col("nested").list.flatten(), [[1, 2, 3], []]),
        (col("user").struct["name"], ["a", "b"]),
        (col("user").struct[1], [1, 2]),
        (col("price").cast(DataType.float64()), [0.07, -1234567.89]),
        (col("price") >= 0.07, [True, False]),
        (col("price") * 0 * col("price") * col("price") + 1, [1, 1]),
    ],
    ids=str,
)
def test_an_expression_gives_its_values_and_null_for_null(expr, expected):
    assert values(expr) == [*expected, None]
    assert values(expr, TABLE.slice(1)) == [expected[1], None]
    assert values(expr, TABLE.slice(0, 0)) == []


def test_nulls_can_be_asked_for():
    assert values(n.is_null()) == values(~n.is_not_null()) == [False, False, True]
    assert values(n.is_in([7, None])) == [True, False, True]
    assert values(n.not_in([7])) == values(n.not_in([7]) | n.is_in([])) == [False, True, True]
    assert values(n.is_null() | (n > 0)) == [True, False, True]


@pytest.mark.parametrize(
    "build", [lambda c: c + 1, lambda c: c.str.upper(), lambda c: c.dt.year(), lambda c: ~c]
)
def test_a_block_of_only_nulls_needs_no_type(build):
    assert values(build(col("nothing"))) == [None] * 3


def test_a_literal_is_as_long_as_the_block():
    assert values(lit(2) + 1) == [3, 3, 3]
    assert lit(np.ones((2, 2)))._evaluate(TABLE).type.shape == [2, 2]


def test_large_integers_stay_exact():
    table = pa.table({"n": pa.array([2**64 - 1], pa.uint64())})
    assert values(n % 10, table) == [5]
    assert values(n == 2**64 - 1, table) == [True]


@pytest.mark.parametrize("kind", ["large_string", "string_view", "dictionary"])
def test_every_form_of_text_is_taken(kind):
    words = pa.array(["a", "a longer word than fits in a view", None])
    if kind == "dictionary":
        words = words.dictionary_encode()
    elif hasattr(pa, kind):
        words = pa.array(words.to_pylist(), getattr(pa, kind)())
    table = pa.table({"text": words})
    assert values(text == "a", table) == [True, False, None]
    assert values(text.is_in(["a"]), table) == [True, False, False]
    assert values((text + "b").str.ends_with("wb"), table) == [False, True, None]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("n > -1 and text != 'cd'", [True, False, None]),
        ("not (n in [7, 8]) or is_null(x)", [False, True, True]),
        ("-8 < n + 0 < 0", [False, True, None]),
        ("n is None", [False, False, True]),
    ],
)
def test_text_is_parsed(source, expected):
    assert values(_parse(source)) == expected


@pytest.mark.parametrize("source", ["n >", "print(1)", "n.bit_length()", "n is 3", "n = 1"])
def test_text_that_is_no_condition_is_refused(source):
    with pytest.raises(ValueError, match=r"expression|None"):
        _parse(source)


def test_a_plan_can_take_an_expression_apart():
    expr = (n > 1) & (text.str.len() < x) & tags.is_null()
    assert expr._columns() == {"n", "text", "x", "tags"}
    assert [str(part) for part in expr._renamed({"n": "m"})._conjuncts()] == [
        "col('m') > 1",
        "col('text').str.len() < col('x')",
        "col('tags').is_null()",
    ]
    assert expr.structurally_equals(expr._renamed({}))
    assert not expr.structurally_equals(expr._renamed({"x": "n"}))


def test_the_form_for_pyarrow_keeps_the_same_rows():
    expr = ((n + 1 > 0) & text.str.contains("A")) | ~n.is_in([7, -7])
    assert TABLE.filter(expr.to_pyarrow())["n"].to_pylist() == [7, None]
    with pytest.raises(TypeError, match="no equivalent"):
        (n % 2 == 0).to_pyarrow()


def test_functions_and_classes_join_expressions():
    @udf(return_dtype=DataType.int64())
    def add(numbers, amount):
        return pc.add(numbers, amount)

    @udf(return_dtype=DataType.int64())
    class Calls:
        def __init__(self, start):
            self.count = start

        async def __call__(self, numbers):
            self.count += 1
            return np.full(len(numbers), self.count)

    assert values(add(n, amount=1) * 2) == [16, -12, None]
    assert add(n, 1)._has_udf() and not add(n, 1)._needs_actors()
    counted = Calls(10)(n)
    assert counted._needs_actors()
    assert [counted._evaluate(TABLE)[0].as_py() for _ in range(2)] == [11, 12]
    assert values(counted) == [11] * 3  # A copy constructs its own instance.
    counted.fn._loop.close()


def test_mistakes_name_their_cause():
    with pytest.raises(KeyError, match=r"no column 'm'.*'n'"):
        values(col("m"))
    with pytest.raises(TypeError, match=r"col\('text'\) \* 2 cannot be computed from string"):
        values(text * 2)
    with pytest.raises(ValueError, match=r"col\('n'\) / 0 .*divide by zero"):
        values(n / 0)
    with pytest.raises(ValueError, match="1 values for 3 rows"):
        values(udf(DataType.int64())(lambda numbers: numbers[:1])(n))
    with pytest.raises(TypeError, match="list of values"):
        text.is_in("abc")
    with pytest.raises(TypeError, match="DataType"):
        n.cast("int")
    with pytest.raises(TypeError, match="all columns"):
        values(star())
