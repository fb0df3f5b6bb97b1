"""Values leave a step as they entered it. The steps run in this process, on single blocks."""

import datetime
import math
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow.parquet import ParquetFile

from localray.data import blocks, steps
from localray.data.io import sinks
from localray.data.relational.map_groups import _map_groups
from localray.data.user_code import UserCode

MOMENT = 1_700_000_000_123_456_789
LARGE = 2**60 + 1
COLUMNS = {
    "large beside null": pa.array([LARGE, None, 1]),
    "small beside null": pa.array([7, None, 1], pa.int32()),
    "unsigned": pa.array([2**64 - 1, None, 1], pa.uint64()),
    "float": pa.array([0.5, None, 1.5]),
    "bool": pa.array([True, None, False]),
    "decimal": pa.array([Decimal("1.10"), None, Decimal("12345678901234567890.05")]),
    "nanoseconds": pa.array([MOMENT, None, 1], pa.timestamp("ns")),
    "zone": pa.array([MOMENT, None, 1], pa.timestamp("ns", "Asia/Tokyo")),
    "zone in seconds": pa.array([5, None, 1], pa.timestamp("s", "Europe/Paris")),
    "duration": pa.array([1001, None, 1], pa.duration("ns")),
    "date": pa.array([datetime.date(2020, 1, 2), None, datetime.date(1, 1, 1)]),
    "time": pa.array([datetime.time(1, 2, 3), None, datetime.time(4)]),
    "ragged": pa.array([[1, 2], None, []]),
    "even lists": pa.array([[1, 2], [3, 4], [5, 6]]),
    "list with gaps": pa.array([[LARGE, None], None, [1]]),
    "list of lists": pa.array([[[1], [2, 3]], [[4]], [[5], [6]]]),
    "list of text": pa.array([["a"], ["b", "c"], []]),
    "struct": pa.array([{"n": LARGE, "s": "a"}, None, {"n": None, "s": "b"}]),
    "struct of moments": pa.array([{"t": MOMENT}] * 3, pa.struct({"t": pa.timestamp("ns", "UTC")})),
    "map": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int64())),
    "large text": pa.array(["a", None, ""], pa.large_string()),
    "bytes": pa.array([b"a\0", None, b""]),
    "dictionary": pa.array(["x", None, "x"]).dictionary_encode(),
    "fine time": pa.array([123_456_789, None, 5000], pa.time64("ns")),
    "nothing": pa.nulls(3, pa.int64()),
}
if int(pa.__version__.partition(".")[0]) >= 18:
    COLUMNS["view"] = pa.array(["longer than a view holds", None, "a"], pa.string_view())
    COLUMNS["binary view"] = pa.array([b"a", None, b"b"], pa.binary_view())
    COLUMNS["pairs of views"] = pa.array([["a", "b"], None, None], pa.list_(pa.string_view(), 2))
    COLUMNS["map of views"] = pa.array([[(1, "a")], None, []], pa.map_(pa.int8(), pa.string_view()))
    COLUMNS["struct of views"] = pa.array([{"s": "a"}] * 3, pa.struct({"s": pa.string_view()}))
    COLUMNS["list of views"] = pa.array([["a"], None, []], pa.list_(pa.string_view()))


def through(block, way, function=lambda it: it):
    started = UserCode(function).start()
    if way == "rows":
        return blocks.concatenate(steps.map_rows(started, iter([block])))
    if way.startswith("groups in "):
        return blocks.concatenate(_map_groups((), way.split()[-1], False, started, [block]))
    made = steps.map_batches(started, iter([block]), size=None, format=way, writable=False)
    return blocks.concatenate(made)


@pytest.mark.parametrize("way", ["rows", "numpy", "pandas", "groups in numpy", "groups in pandas"])
def test_a_function_that_changes_nothing_changes_nothing(way):
    for name, column in COLUMNS.items():
        block = pa.table({name: column})

        result = through(block, way)

        # Equality would take 7.0 for 7.
        assert str(result[0].to_pylist()[0]) == str(column.to_pylist()[0]), name
        assert blocks.to_rows(result) == blocks.to_rows(block), name
        assert not isinstance(result[0].type, pa.ExtensionType), name


def test_a_time_of_day_keeps_its_nanoseconds_also_in_a_pickle():
    block = pa.table({"t": COLUMNS["fine time"]})

    assert blocks.from_rows(pickle.loads(pickle.dumps(blocks.to_rows(block)))) == block
    assert all(through(block, way) == block for way in ("rows", "numpy", "pandas"))


def test_unsigned_hashes_make_one_column_whichever_comes_first():
    for hashes in [1, None, 2**64 - 1], [2**63, 5, 6]:
        block = through(pa.table({"i": [0, 1, 2]}), "rows", lambda r, h=hashes: {"h": h[r["i"]]})

        assert block == pa.table({"h": pa.array(hashes, pa.uint64())})


def test_parquet_holds_every_type():
    stream = pa.BufferOutputStream()
    block = pa.table(COLUMNS).drop_columns(["zone in seconds"]).slice(1)

    sinks.encode_parquet(block, stream)

    assert ParquetFile(pa.BufferReader(stream.getvalue())).read().to_pylist() == block.to_pylist()


def test_rows_of_every_type_can_be_chosen_and_joined():
    block = pa.table(COLUMNS)
    rows = block.to_pylist()

    assert blocks.take(block, [2, 0]).to_pylist() == [rows[2], rows[0]]
    assert blocks.filter(block, pa.array([True, None, False])).to_pylist() == rows[:1]
    assert blocks.filter(block, pa.array([True] * 3)).schema == block.schema
    assert blocks.concatenate([block, through(block, "rows")]).to_pylist() == rows * 2


def test_integers_beside_nulls_are_floats_only_where_that_is_exact():
    batch = blocks.to_batch(pa.table({"small": [1, None], "large": [LARGE, None]}), "numpy")

    assert batch["small"].dtype == np.float64
    assert batch["large"].tolist() == [LARGE, None]


def test_a_function_may_change_the_type_of_a_column():
    block = pa.table({name: COLUMNS[name] for name in ("small beside null", "decimal", "zone")})

    def change(row):
        zone = row["zone"] and row["zone"].astimezone(datetime.timezone.utc)
        return {"decimal": row["decimal"] and row["decimal"] / 1000, "zone": zone}

    halves = through(block, "numpy", lambda batch: {name: batch[name] / 2 for name in [*batch][:1]})
    changed = through(block, "rows", change)

    assert halves[0].to_pylist() == [3.5, None, 0.5]
    assert changed["decimal"][0].as_py() == Decimal("0.0011")
    assert changed["zone"].type == pa.timestamp("ns", "UTC")


def test_texts_that_repeat_share_their_strings():
    texts = pa.chunked_array([["one", None] * 600, ["two", "one"] * 600])

    values = blocks.to_batch(pa.table({"x": texts}), "numpy")["x"]

    assert values.tolist() == texts.to_pylist()
    assert values[0] is values[-1]


def test_nan_and_null_stay_apart():
    nan, null = through(pa.table({"x": [math.nan, None]}), "numpy")[0].to_pylist()

    assert math.isnan(nan) and null is None


def test_a_gap_in_a_data_frame_is_null_unless_it_came_in_as_nan():
    def with_gaps(frame):
        return frame.assign(new=[math.nan, 1.0], masked=frame["masked"].where(frame["masked"] > 1))

    result = through(pa.table({"nan": [math.nan, 1], "masked": [1.0, 2.0]}), "pandas", with_gaps)

    assert (
        str(result.to_pydict()) == "{'nan': [nan, 1.0], 'masked': [None, 2.0], 'new': [None, 1.0]}"
    )
    assert blocks.from_frame(pd.DataFrame({"x": [math.nan, 1]}))["x"].to_pylist() == [None, 1]


def test_rows_that_grow_late_in_a_block_do_not_pile_up():
    made, text = [], b"x" * 2**19

    def grow(row):
        made.append(row["id"])
        return {"x": text if row["id"] > 300 else b""}

    next(steps.map_rows(UserCode(grow).start(), iter([pa.table({"id": range(1000)})])))

    assert len(made) < 450


def test_values_that_arrow_would_alter_are_kept():
    day, moment = datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)
    for values in (
        ["a", b"b"],
        [day, moment],
        [moment, moment.replace(tzinfo=datetime.timezone.utc)],
        [pd.Timestamp(MOMENT), pd.Timestamp(0)],
        [[{"t": pd.Timestamp(MOMENT)}], []],
        [LARGE, 0.5],
        [1, True],
        [0.5, True],
    ):
        rows = [{"x": value} for value in values]
        assert repr(blocks.to_rows(blocks.from_rows(rows))) == repr(rows)


def test_rows_of_one_length_may_have_other_keys():
    assert blocks.from_rows([{"a": 1}, {"b": 2}]).to_pydict() == {"a": [1, None], "b": [None, 2]}


def test_an_index_that_holds_data_is_kept_or_reported(caplog):
    frame = pd.DataFrame({"city": ["a", "a", "b"], "n": [1, 2, 3]})

    def names(of):
        return blocks.from_frame(of).column_names

    assert blocks.from_frame(frame.groupby("city").sum()).to_pydict() == {
        "city": ["a", "b"],
        "n": [3, 3],
    }
    assert names(frame.set_axis(["x", "y", "z"])) == ["index", "city", "n"]
    assert names(frame.set_index("city", drop=False)) == names(frame[1:]) == ["city", "n"]
    assert len(through(pa.table(frame), "pandas", lambda batch: batch.iloc[[2, 0, 1]])) == 3
    assert caplog.text == ""

    assert names(frame.set_axis([101, 7, 55])) == ["city", "n"]
    assert "index of integers that has no name, which is left out" in caplog.text
