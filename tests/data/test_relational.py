"""Sort, group-by, join and the other shuffles of a Dataset, against pandas."""

import importlib
import math
import os
import signal
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import localray as ray
from localray import data
from localray.cluster_utils import Cluster
from localray.data import aggregate as agg
from localray.data.expressions import col
from localray.data.relational import join, shuffle
from localray.data.relational.kernels.matching import JOIN_TYPES

MB = 2**20
VIEW = getattr(pa, "string_view", pa.large_string)()
CITIES = ["Bern", "Oslo", "Llanfairpwllgwyngyll", None]


def sales(ids):
    """Half of the rows have the shop 0, and some have none. Blocks differ in their text's type."""
    ids = np.asarray(ids)
    mixed = ids * 2654435761 % 1_000_003
    cities = pa.array(CITIES).take(mixed % 4)
    kind = [VIEW, pa.large_string(), pa.dictionary(pa.int8(), pa.string())][ids[0] % 3]
    return pa.table(
        {
            "id": ids,
            "shop": pa.array(np.where(mixed % 2, mixed % 997, 0), mask=mixed % 31 == 0),
            "city": cities.dictionary_encode()
            if pa.types.is_dictionary(kind)
            else cities.cast(kind),
            "price": pa.array(mixed % 1000 / 8, mask=mixed % 17 == 0),
        }
    )


def sales_dataset(rows, blocks=7):
    ids = data.range(rows, override_num_blocks=blocks)
    return ids.map_batches(lambda batch: sales(batch["id"]))


def sales_frame(rows):
    return frame_of(sales(np.arange(1, rows + 1) % rows)).sort_values("id", ignore_index=True)


def frame_of(rows):
    frame = rows.to_pandas()
    return frame.assign(city=frame["city"].astype(object)) if "city" in frame else frame


def assert_same(actual, expected, *, in_order=False):
    frames = [frame_of(actual), expected]
    assert list(frames[0]) == list(expected)
    if not in_order:
        frames = [frame.sort_values(list(frame)) for frame in frames]
    frames = [
        frame.astype(object).where(frame.notna(), math.nan).infer_objects() for frame in frames
    ]
    pd.testing.assert_frame_equal(*(f.reset_index(drop=True) for f in frames), check_dtype=False)


def table(**columns):
    return data.from_items(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )


def block_values(ds, name="id"):
    return [frame[name].tolist() for frame in ray.get(ds.to_pandas_refs()) if len(frame)]


@pytest.fixture
def small_partitions(monkeypatch):
    """Little data then takes the paths of much."""
    monkeypatch.setattr(shuffle, "partition_size", lambda run: 20_000)


def test_sort(runtime, small_partitions):
    ds, frame = sales_dataset(5000).materialize(), sales_frame(5000)
    for keys, descending in [("price", False), ("shop", True), (["city", "price"], [True, False])]:
        expected = frame.sort_values(
            keys, ascending=np.logical_not(descending).tolist(), kind="stable"
        )
        assert_same(ds.sort(keys, descending), expected, in_order=True)
        assert_same(ds.sort(keys, descending).limit(9), expected[:9], in_order=True)
    sizes = [len(ids) for ids in block_values(ds.sort("shop"))]
    assert len(sizes) > 4 and max(sizes) < 1500  # The frequent key is spread out.
    assert ds.sort("price").filter(expr=col("id") < 0).take_all() == []


def test_blocks_can_be_laid_out(runtime):
    ds = data.range(10, override_num_blocks=4)
    assert block_values(ds.sort("id", boundaries=[7, 2.5])) == [[0, 1, 2], [3, 4, 5, 6], [7, 8, 9]]
    assert block_values(ds.sort("id", True, [2, 8])) == [[9, 8], [7, 6, 5, 4, 3, 2], [1, 0]]
    assert block_values(ds.repartition(3)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]
    assert block_values(ds.repartition(target_num_rows_per_block=6)) == [[*range(6)], [6, 7, 8, 9]]
    assert ds.repartition(12).materialize().num_blocks() == 12
    first, second = block_values(ds.repartition(2, shuffle=True))
    assert (len(first), sorted(first + second)) == (5, [*range(10)]) and max(first) > 6
    by_shop = block_values(sales_dataset(500).repartition(4, keys=["shop"], sort=True), "shop")
    known = [[shop for shop in shops if shop == shop] for shops in by_shop]
    assert all(shops == sorted(shops) for shops in known)
    assert max(Counter(shop for shops in known for shop in set(shops)).values()) == 1


def test_random_shuffle(runtime, small_partitions):
    def ids(ds):
        return ds.to_pandas()["id"].tolist()

    ds = data.range(10_000, override_num_blocks=5)
    seeded, unseeded = ids(ds.random_shuffle(seed=1)), ds.random_shuffle()
    assert sorted(seeded) == [*range(10_000)]
    assert abs(np.corrcoef(seeded, range(10_000))[0, 1]) < 0.05
    assert abs(np.corrcoef(seeded[1:], seeded[:-1])[0, 1]) < 0.05
    assert seeded == ids(ds.random_shuffle(seed=1)) != ids(ds.random_shuffle(seed=2))
    assert ids(unseeded) != ids(unseeded)
    epochs, again = (ds.random_shuffle(seed=data.RandomSeedConfig(1)) for _ in range(2))
    assert ids(epochs) == ids(again) != ids(epochs)


def test_zip(runtime):
    ds = data.range(9, override_num_blocks=2)
    doubled = data.range(9, override_num_blocks=4).map(lambda row: {"id": 2 * row["id"]})
    assert ds.zip(doubled, ds).take_all() == [{"id": n, "id_1": 2 * n, "id_2": n} for n in range(9)]
    with pytest.raises(ValueError, match="different number of rows: 9, 8"):
        ds.zip(data.range(8)).take_all()


def test_groupby(runtime, small_partitions):
    ds, frame = sales_dataset(5000).materialize(), sales_frame(5000)
    functions = [agg.Count(), *(f("price") for f in (agg.Min, agg.Mean, agg.Quantile))]
    for keys in (["city"], ["shop", "city"]):
        prices = frame.groupby(keys, dropna=False)["price"]
        expected = prices.agg(["size", "min", "mean", "median"]).reset_index()
        expected.columns = [*keys, "count()", "min(price)", "mean(price)", "quantile(price)"]
        assert_same(ds.groupby(keys).aggregate(*functions), expected)
    assert [row["city"] for row in ds.groupby("city").count().take_all()] == [
        *sorted(CITIES[:3]),
        None,
    ]
    assert ds.groupby("city").max().columns() == ["city", "max(id)", "max(shop)", "max(price)"]
    in_oslo = ds.groupby("city").std("price").filter(expr=col("city") == "Oslo").take_all()
    deviation = frame[frame.city == "Oslo"].price.std()
    assert in_oslo == [{"city": "Oslo", "std(price)": pytest.approx(deviation)}]


def test_statistics_of_a_whole_dataset(runtime):
    ds = table(a=[1, None, 5], b=[0.5, 1.5, math.nan])
    assert (ds.sum("a"), ds.min("a"), ds.max(["b"]), ds.mean("b")) == (6, 1, 1.5, 1)
    assert ds.sum() == ds.map(lambda row: row).sum() == {"sum(a)": 6, "sum(b)": 2}
    assert ds.std("a", ddof=0) == 2
    assert ds.mean(["a", "b"], ignore_nulls=False) == {"mean(a)": None, "mean(b)": None}
    assert ds.aggregate(agg.Sum("a"), agg.Sum("a")) == {"sum(a)": 6, "sum(a)_2": 6}
    assert ds.aggregate(agg.Count()) == {"count()": 3}
    assert set(ds.unique("a")) == {1, None, 5} and set(ds.unique("a", ignore_nulls=True)) == {1, 5}


def test_datasets_without_rows(runtime):
    ds = data.range(4)
    for empty in (
        ds.filter(expr=col("id") < 0),
        ds.filter(lambda row: False).map(lambda row: row),
        data.range(0),
    ):
        assert empty.aggregate(agg.Count(), agg.Std("id")) == {"count()": 0, "std(id)": None}
        assert empty.unique("id") == []
        for result in (
            empty.sort("id"),
            empty.random_shuffle().repartition(2).zip(empty),
            empty.groupby("id").sum("id"),
            empty.groupby("id").map_groups(lambda group: group),
            ds.join(empty, "inner", 2),
        ):
            assert result.take_all() == []
        assert len(empty.join(ds, "full_outer", 2).take_all()) == 4


def test_aggregations_of_ones_own(runtime):
    class Longest(agg.AggregateFnV2):
        def __init__(self):
            super().__init__("longest", str, on="word", ignore_nulls=True)

        def aggregate_block(self, block):
            return max(filter(None, block["word"].to_pylist()), key=len, default=None)

        def combine(self, current_accumulator, new):
            return max(current_accumulator, new, key=len)

        def finalize(self, accumulator):
            return accumulator.upper()

    product = agg.AggregateFn(
        init=lambda key: 1,
        accumulate_row=lambda total, row: total * row["n"],
        merge=lambda one, other: one * other,
        name="product",
    )
    ds = table(k=[0, 1, 0, 0], word=["a", None, "abc", None], n=[2, 3, 4, 5])
    assert ds.groupby("k").aggregate(Longest(), agg.Sum("n"), product).take_all() == [
        {"k": 0, "longest": "ABC", "sum(n)": 11, "product": 40},
        {"k": 1, "longest": None, "sum(n)": 3, "product": 3},
    ]
    assert ds.aggregate(product) == {"product": 120}


def test_map_groups(runtime):
    ds, frame = sales_dataset(600).materialize(), sales_frame(600)
    expected = frame.groupby(["shop", "city"], dropna=False)["id"].agg(["first", "size"])
    expected = expected.reset_index(drop=True)
    groups, reused = ds.groupby(["shop", "city"]), [0]

    def in_numpy(group):
        reused[0] = len(group["id"])
        return {"first": group["id"][:1], "size": reused}

    def in_pandas(group):
        group["size"] = len(group)
        return group[["id", "size"]].rename(columns={"id": "first"}).loc[[0]]

    class InArrow:
        def __call__(self, group):
            yield pa.table({"first": group["id"][:1], "size": [len(group)]})

    assert_same(groups.map_groups(in_numpy, batch_format="numpy"), expected)
    assert_same(groups.map_groups(in_pandas), expected)
    assert_same(groups.map_groups(InArrow, batch_format="pyarrow", concurrency=2), expected)
    assert ds.groupby(None).map_groups(lambda group: {"n": [len(group)]}).take_all() == [{"n": 600}]


def test_a_gap_in_one_group_does_not_make_floats_of_the_integers_of_another(runtime):
    ds = table(k=[0, 1] * 20, n=[7, None] * 20)
    for batch_format in ("pandas", "numpy"):
        kinds = ds.groupby("k", 1).map_groups(
            lambda group: {"kind": [group["n"].dtype.kind]}, batch_format=batch_format
        )
        assert kinds.take(1) == [{"kind": "i"}]


def pandas_join(kind, left, right, keys):
    """pandas would match a null with a null."""
    if kind.endswith(("semi", "anti")):
        own, other = (left, right) if kind.startswith("left") else (right, left)
        found = own.merge(other[keys].dropna().drop_duplicates(), "left", keys, indicator=True)
        return own[(found["_merge"] == "both").to_numpy() == kind.endswith("semi")]
    left = left.assign(gap=left[keys].isna().any(axis=1))
    how = {"inner": "inner", "full_outer": "outer"}.get(kind, kind.split("_")[0])
    merged = left.merge(
        right.assign(gap=2 * right[keys].isna().any(axis=1)),
        how,
        [*keys, "gap"],
        suffixes=("", "_r"),
    )
    merged = merged.drop(columns="gap")
    return merged[["id", "price", "id_r", *keys, "price_r"]] if kind == "right_outer" else merged


@pytest.mark.parametrize("broadcast", [True, False])
def test_join(runtime, small_partitions, monkeypatch, broadcast):
    if not broadcast:
        monkeypatch.setattr(join, "_LARGEST_BROADCAST", 0)
    left, keys = sales_dataset(6000).materialize(), ["shop", "city"]
    right = sales_dataset(7000, 3).filter(expr=col("id") % 181 == 0).materialize()
    frames = frame_of(left), frame_of(right)
    frames = [frame.astype({"city": object}).where(frame.notna(), np.nan) for frame in frames]
    for kind in JOIN_TYPES:
        joined = left.join(right, kind, 3, on=keys, right_suffix="_r")
        assert_same(joined, pandas_join(kind, *frames, keys))


def test_steps_after_a_join_reach_its_inputs_only_where_that_is_right(runtime, tmp_path):
    pd.DataFrame({"id": [1, 2, 3], "v": [10, 20, 30], "a": 0}).to_parquet(tmp_path / "l.parquet")
    pd.DataFrame({"key": [2, 3, 4], "v": [2, 3, 4], "b": [0, 1, 0]}).to_parquet(
        tmp_path / "r.parquet"
    )
    left, right = (data.read_parquet(str(tmp_path / f"{name}.parquet")) for name in "lr")
    conditions = [col("v_l") > 10, col("v_r") > 2, col("v_r").is_null(), col("v_l").is_null()]
    for kind in JOIN_TYPES[:4]:
        joined = left.join(right, kind, 2, ("id",), ("key",), "_l", "_r")
        frame = joined.to_pandas()
        for condition, rows in zip(
            conditions,
            [frame.v_l > 10, frame.v_r > 2, frame.v_r.isna(), frame.v_l.isna()],
            strict=True,
        ):
            found = joined.filter(expr=condition).select_columns(["v_r"]).take_all()
            assert Counter(row["v_r"] or 0 for row in found) == Counter(frame.v_r[rows].fillna(0))
    equal = left.join(right, "inner", 2, ("id",), ("key",), "_l", condition=col("b") == col("a"))
    assert equal.take_all() == [{"id": 2, "v_l": 20, "a": 0, "v": 2, "b": 0}]


def test_only_the_columns_that_are_needed_are_computed(runtime):
    ds = data.range(6).with_column("never", col("id") / 0).with_column("k", col("id") / 2)
    assert ds.sort("k").repartition(2).random_shuffle().groupby("k").sum("id").max("sum(id)") == 9
    assert ds.join(data.range(3), "inner", 2).sum("k") == 1


def test_mistakes_name_their_cause(runtime):
    ds = table(id=[1, 2], word=["a", "b"], tags=[[1], [2]])
    for mistake, words in [
        (lambda: ds.sort("nmae").take(), "nmae"),
        (lambda: ds.map(lambda row: row).groupby("nmae").count().take(), "nmae"),
        (lambda: ds.sort("tags").take(), "Cannot sort by the column 'tags'"),
        (lambda: ds.sort(["id", "word"], [True]), "one for each of the 2 keys"),
        (lambda: ds.mean("word"), r"mean\(word\) cannot be computed.*string"),
        (lambda: ds.aggregate([agg.Count()]), "separate arguments"),
        (lambda: ds.join(ds, "left", 2), "left_outer"),
        (lambda: ds.join(ds, "inner", 2).take(), r"overlapping columns: \['word', 'tags'\]"),
        (lambda: ds.join(ds, "left_semi", 2, ("id",), ("word",)).take(), "Cannot join '(id|word)'"),
        (lambda: ds.join(ds, "inner", 2, condition=col("id") < 2), "filter"),
        (lambda: ds.repartition(2, 5), "not both"),
    ]:
        with pytest.raises((ValueError, TypeError, KeyError), match=words):
            mistake()


def test_small_blocks_do_not_pass_through_the_driver(runtime):
    ds = data.range(480_000, override_num_blocks=40)  # Each is small enough to travel inline.
    shuffles = ds.sort("id", True), ds.random_shuffle(), ds.join(ds, "full_outer", 2)
    ds.groupby("id").count().count()  # The modules are imported.
    importlib.import_module("localray.util.state")  # Only a run that is slow would need it.
    for shuffled in (*shuffles, ds.groupby("id").count(), ds.repartition(3)):
        tracemalloc.start()
        try:
            assert shuffled.max("id") == 479_999
            assert tracemalloc.get_traced_memory()[1] < 2 * MB  # The rows have nearly twice that.
        finally:
            tracemalloc.stop()


def test_a_worker_that_dies_costs_no_row(runtime, small_partitions, new_gate):
    def dying_once(gate):
        def step(batch):
            if gate.arrive() == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return batch

        return step

    gates = new_gate(), new_gate()
    ds = data.range(20_000, override_num_blocks=6).map_batches(dying_once(gates[0]))
    mixed = ds.random_shuffle().map_batches(dying_once(gates[1]))
    assert sorted(mixed.to_pandas()["id"]) == [*range(20_000)]
    assert all(len(gate.arrivals()) > 3 for gate in gates)


def test_three_nodes_shuffle_four_times_their_stores():
    rows, store = 300_000, 2 * MB

    def padded(batch):
        return sales(batch["id"]).append_column("text", pa.repeat("x" * 50, len(batch["id"])))

    with Cluster() as cluster:
        for _ in range(3):
            cluster.add_node(num_cpus=1, object_store_memory=store)
        cluster.connect()
        ds = data.range(rows, override_num_blocks=24).map_batches(padded).materialize()
        frame = sales_frame(rows)
        assert ds.size_bytes() > 4 * 3 * store

        ordered = ds.sort(["shop", "price"]).materialize().select_columns(["id"]).to_pandas()
        assert (
            ordered["id"].tolist()
            == frame.sort_values(["shop", "price"], kind="stable").id.tolist()
        )

        narrow = ds.select_columns(["id", "city"])
        joined = ds.join(narrow.random_shuffle(), "full_outer", 2, right_suffix="_r")
        sums = joined.groupby(["shop", "city_r"]).aggregate(agg.Count("text"), agg.Sum("id"))
        expected = (
            frame.groupby(["shop", "city"], dropna=False).id.agg(["size", "sum"]).reset_index()
        )
        renamed = sums.rename_columns({"city_r": "city", "count(text)": "size", "sum(id)": "sum"})
        assert_same(renamed, expected)


@pytest.mark.parametrize("operator", ["sort", "shuffle", "join"])
def test_a_node_that_is_lost_between_the_halves_of_a_shuffle_costs_no_row(
    monkeypatch, small_partitions, operator
):
    localize, lost = shuffle.localize, []

    def lose_a_node(run, partitions):
        partitions = localize(run, partitions)
        if lost:
            return partitions
        refs = [span.ref for partition in partitions for span in partition]
        places = ray.experimental.get_object_locations(refs).values()
        holders = {node for place in places for node in place["node_ids"]}
        lost.append(next(node for node in workers if node.node_id in holders))
        cluster.remove_node(lost[-1], allow_graceful=False)
        return partitions

    monkeypatch.setattr(shuffle, "localize", lose_a_node)
    with Cluster() as cluster:
        cluster.add_node(num_cpus=0)
        workers = [cluster.add_node(num_cpus=1) for _ in range(2)]
        cluster.connect()
        ds = data.range(20_000, override_num_blocks=8)
        shuffled = {
            "sort": ds.sort("id", descending=True),
            "shuffle": ds.random_shuffle(),
            "join": ds.join(ds, "full_outer", 2),
        }[operator]

        assert sorted(shuffled.to_pandas()["id"]) == [*range(20_000)]
        assert len(lost) == 1


def test_the_example_agrees_with_pandas():
    example = Path(__file__).parents[2] / "examples/sales_etl.py"
    run = subprocess.run([sys.executable, example, "5000"], capture_output=True, text=True)
    assert "All 108 rows of the report agree" in run.stdout, run.stderr


def test_moments_in_two_zones_are_joined(runtime):
    def moments(zone, *seconds):
        return data.from_arrow(pa.table({"id": pa.array(seconds, pa.timestamp("s", zone))}))

    joined = moments("UTC", 1, 2).join(moments("Asia/Tokyo", 2, 3), "full_outer")

    assert joined.sort("id").take_all() == moments("UTC", 1, 2, 3).take_all()
