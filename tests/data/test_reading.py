"""What each reader gives, and how little of its files it reads."""

import gzip
import os
from collections import Counter
from copy import copy

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from localray import data
from localray.data import parquet
from localray.data.block import BlockMetadata
from localray.data.datasource import FileBasedDatasource, Partitioning
from localray.data.expressions import col
from localray.data.io import scan
from tests.data.here import Here, read_here, work_of


class Counting(LocalFileSystem):
    """Notes in a file each read of any process."""

    cachable = False

    def __init__(self, log):
        super().__init__()
        self.log = log

    def _open(self, path, *args, **options):
        file, log = open(path, "rb", buffering=0), self.log  # noqa: SIM115

        class Reads:
            def __getattr__(self, name):
                return getattr(file, name)

            def read(self, size=-1):
                content = file.read(size)
                with open(log, "a") as notes:
                    notes.write(f"{len(content)} {path}\n")
                return content

        return Reads()

    def reads(self):
        """The bytes and the files since the last call."""
        with open(self.log) as notes:
            pairs = [line.split(" ", 1) for line in notes.read().splitlines()]
        os.remove(self.log)
        return sum(int(size) for size, _ in pairs), {path for _, path in pairs}


def test_a_parquet_set_is_read_only_where_the_plan_needs_it(runtime, tmp_path):
    noise = np.random.default_rng(0).random(200_000)
    for day in range(4):
        (tmp_path / f"day={day}").mkdir()
        table = pa.table({"id": np.arange(200_000), "a": noise, "b": noise, "c": noise})
        pq.write_table(table, tmp_path / f"day={day}/x.parquet", 50_000, use_dictionary=False)
    total = sum(path.stat().st_size for path in tmp_path.rglob("*.parquet"))
    system = Counting(str(tmp_path / "log"))

    def share(use):
        use(data.read_parquet(tmp_path, filesystem=system))
        return system.reads()[0] / total

    dataset = data.read_parquet(tmp_path)
    assert (dataset.count(), dataset.columns()) == (800_000, ["id", "a", "b", "c", "day"])
    assert share(lambda ds: (ds.count(), ds.schema())) < 0.03
    assert share(lambda ds: ds.take(5)) < 0.12
    assert share(lambda ds: ds.select_columns(["a"]).materialize()) < 0.4
    assert share(lambda ds: ds.filter(expr=col("day") == "2").materialize()) < 0.33
    assert share(lambda ds: ds.filter(expr=col("id") < 7).materialize()) < 0.4
    assert share(lambda ds: ds.materialize()) > 0.99
    few = dataset.filter(expr=(col("id") < 2) & (col("day") >= "2")).select_columns(["day", "id"])
    assert few.take_all() == [{"day": day, "id": n} for day in "23" for n in (0, 1)]
    assert dataset.filter(expr=col("day") == "2").count() == 200_000
    assert dataset.filter(expr=col("day") == "9").to_pandas().shape == (0, 5)


def test_a_filter_is_exact_where_statistics_and_paths_would_mislead(runtime, tmp_path):
    (tmp_path / "k=a").mkdir()
    pq.write_table(pa.table({"x": [1.0, np.nan], "k": ["a", "b"]}), tmp_path / "k=a/x.parquet")
    dataset = data.read_parquet(tmp_path)

    assert dataset.filter(expr=col("x") != 1.0).count() == 1
    assert dataset.filter(expr=col("k") == "b").count() == 1


def test_parquet_files_whose_schema_has_evolved(runtime, tmp_path):
    for n in range(40):
        pq.write_table(pa.table({"a": pa.array([n], pa.int32())}), tmp_path / f"{n:02}.parquet")
    pq.write_table(pa.table({"a": [2**40], "b": ["x"]}), tmp_path / "01.parquet")

    rows = data.read_parquet(tmp_path, columns=["b", "a"]).take(2)
    assert rows == [{"b": None, "a": 0}, {"b": "x", "a": 2**40}]
    assert data.read_parquet(tmp_path).select_columns(["b"]).take(2) == [{"b": None}, {"b": "x"}]
    assert data.read_parquet(tmp_path).filter(expr=col("b") == "x").count() == 1
    assert data.read_parquet(tmp_path, merge_schema=True).columns() == ["a", "b"]

    pq.write_table(pa.table({"a": ["x"]}), tmp_path / "02.parquet")
    with pytest.raises(ValueError, match=r"02\.parquet .* column 'a' holds string.*schema="):
        data.read_parquet(tmp_path).take_all()
    as_text = data.read_parquet(tmp_path, schema=pa.schema({"a": pa.string()}))
    assert as_text.take(3) == [{"a": "0"}, {"a": str(2**40)}, {"a": "x"}]
    assert data.read_parquet(tmp_path, skip_paths=tmp_path / "02.parquet").count() == 39


def test_a_missing_column_names_the_file_that_lacks_it(runtime, tmp_path):
    (tmp_path / "a.csv").write_text("id,price\n1,2\n")
    (tmp_path / "b.csv").write_text("id,cost\n1,2\n")
    pq.write_table(pa.table({"id": [1], "cost": [2]}), tmp_path / "b.parquet")

    for dataset in data.read_csv(tmp_path / "*.csv"), data.read_parquet(tmp_path):
        for use in dataset.select_columns, lambda name: dataset.filter(expr=col(name) > 0):  # noqa: B023
            with pytest.raises(ValueError, match=r"'price'.*/b\.\w+, which has \['id', 'cost'\]"):
                use("price").take_all()


def test_a_large_parquet_file_is_divided_by_the_columns_that_are_used(tmp_path, monkeypatch):
    for module in parquet, scan:
        monkeypatch.setattr(module, "BLOCK_SIZE", 8000)
    pq.write_table(pa.table({name: range(4000) for name in "abcd"}), tmp_path / "a.parquet", 100)
    whole = data.read_parquet(tmp_path)._node

    def tasks(node):
        return len(work_of(data.Dataset(node)))

    assert tasks(whole) > 3 * tasks(whole.push_columns(frozenset("a"))) > 3
    assert tasks(whole.push_limit(5)) == 1
    assert [row["d"] for row in read_here(data.Dataset(whole))] == list(range(4000))


def test_bytes_in_parquet_become_tensors(runtime, tmp_path):
    tensor = np.arange(6, dtype="int16").reshape(2, 3)
    pq.write_table(pa.table({"t": [tensor.tobytes()]}), tmp_path / "a.parquet")

    (row,) = data.read_parquet(tmp_path, tensor_column_schema={"t": ("int16", (2, 3))}).take()

    np.testing.assert_array_equal(row["t"], tensor)


def test_bad_files_and_rows_are_named_or_skipped_and_reported(runtime, monkeypatch, tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    (tmp_path / "b.parquet").write_text("torn")
    (tmp_path / "a.csv").write_text("x,y\n1,2\n3\n4,5\n6,7\n")
    (tmp_path / "a.json").write_text('{"x": 1}\n{"x":\n{"x": 2}\n')
    with pytest.raises(ValueError, match=r"b\.parquet cannot be read as Parquet"):
        data.read_parquet(tmp_path).count()

    for limit in "max_bad_files", "max_bad_rows":
        monkeypatch.setattr(data.DataContext.get_current(), limit, 1)
    tables, json = data.read_parquet(tmp_path), data.read_json(tmp_path)
    csv = data.read_csv(tmp_path / "a.csv")

    assert [[row["x"] for row in each.take_all()] for each in (tables, csv, json)] == [
        [1],
        [1, 4, 6],
        [1, 2],
    ]
    reports = [bad for each in (tables, csv, json) for bad in each.bad_inputs()]
    assert [(bad.kind, os.path.basename(bad.where)) for bad in reports] == [
        ("file", "b.parquet"),
        ("row", "a.csv"),
        ("row", "a.json"),
    ]


def test_images_are_decoded_resized_and_labelled_by_their_directory(runtime, tmp_path):
    image = pytest.importorskip("PIL.Image", reason="needs pillow")
    pixels = np.random.default_rng(0).integers(0, 255, (6, 8, 3), dtype="uint8")
    for label, rows in ("cat", 6), ("dog", 4):
        (tmp_path / label).mkdir()
        image.fromarray(pixels[:rows]).save(tmp_path / label / "a.PNG")
    labels = Partitioning("dir", base_dir=tmp_path, field_names=["label"])

    cat, dog = data.read_images(tmp_path, partitioning=labels, override_num_blocks=1).take_all()
    small = data.read_images(tmp_path, size=(3, 5), mode="L", include_paths=True).take_batch()

    np.testing.assert_array_equal(cat["image"], pixels)
    assert (cat["label"], dog["label"], dog["image"].shape) == ("cat", "dog", (4, 8, 3))
    expected = image.fromarray(pixels).resize((5, 3), image.Resampling.BILINEAR).convert("L")
    np.testing.assert_array_equal(small["image"][0], expected)
    assert small["path"][1] == f"{tmp_path}/dog/a.PNG"
    (tmp_path / "torn.png").write_text("torn")
    with pytest.raises(ValueError, match=r"torn\.png cannot be read as an image"):
        data.read_images(tmp_path).take_all()


def test_whole_files_and_arrays(runtime, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"\0a"))
    np.save(tmp_path / "plain.npy", np.eye(2))
    np.save(tmp_path / "objects.npy", np.array([{1}]))

    assert data.read_binary_files(tmp_path / "a.gz", include_paths=True).take_all() == [
        {"bytes": b"\0a", "path": f"{tmp_path}/a.gz"}
    ]
    assert data.read_numpy(tmp_path / "plain.npy").take_batch()["data"].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match=r"objects\.npy cannot be read.*allow_pickle"):
        data.read_numpy(tmp_path / "objects.npy").take()
    assert data.read_numpy(tmp_path / "objects.npy", allow_pickle=True).take() == [{"data": {1}}]


class Squares(data.Datasource):
    def get_read_tasks(self, parallelism):
        def task(n):
            return data.ReadTask(lambda: [pa.table({"n": [n * n]})], BlockMetadata(1, 8, None))

        return [task(n) for n in range(parallelism)]


class Words(FileBasedDatasource):
    def _read_stream(self, f, path):
        yield pa.table({"word": f.read().decode().split()})


def test_sources_of_a_users_own(runtime, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"to be"))

    squares = data.read_datasource(Squares(), override_num_blocks=4)
    words = data.read_datasource(Words(tmp_path, include_paths=True))

    assert [row["n"] for row in squares.take_all()] == [0, 1, 4, 9]
    assert words.take_all() == [{"word": w, "path": f"{tmp_path}/a.gz"} for w in ("to", "be")]


def test_text_is_read_as_a_dictionary_only_where_no_function_can_tell(runtime, tmp_path):
    files = [["a", "b", None] * 100, [None] * 50, [f"text {n}" for n in range(9)], ["b"] * 300]
    for number, texts in enumerate(files):
        table = pa.table({"t": pa.array(texts, pa.large_string())})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=200)
    dataset, texts = data.read_parquet(tmp_path), [text for file in files for text in file]

    first = next(next(dataset._node.encoded().lower().work(Here())).make())
    counts = {row["t"]: row["count()"] for row in dataset.groupby("t").count().take_all()}

    assert first.schema.types == [pa.dictionary(pa.int32(), pa.large_string())]
    assert counts == Counter(texts)
    for size in None, 170:
        same = dataset.map_batches(copy, batch_size=size)
        batches = list(same.iter_batches(batch_size=None, batch_format="pyarrow"))
        assert [text for batch in batches for text in batch["t"].to_pylist()] == texts
        assert not any(pa.types.is_dictionary(batch["t"].type) for batch in batches)
    kinds = dataset.map_batches(lambda b: {"kind": [str(b["t"].type)]}, batch_format="pyarrow")
    assert kinds.unique("kind") == ["large_string"]


def test_an_index_that_pandas_stores_as_a_range_is_reported(tmp_path, caplog):
    frame = pd.DataFrame({"n": [1, 2]}, pd.RangeIndex(2023, 2025, name="year"))
    frame.to_parquet(tmp_path / "a.parquet")
    frame.reset_index().to_parquet(tmp_path / "b.parquet")

    assert read_here(data.read_parquet(tmp_path / "b.parquet"))[0] == {"year": 2023, "n": 1}
    assert caplog.text == ""
    assert read_here(data.read_parquet(tmp_path / "a.parquet"))[0] == {"n": 1}
    assert "the index 'year' as a range" in caplog.text


def test_printing_shows_the_columns_of_a_whole_plan(tmp_path):
    (tmp_path / "sales.csv").write_text("shop,price\n1,2.5\n")
    (tmp_path / "shops.json").write_text('{"shop": 1, "city": "Bern"}')
    sales, shops = data.read_csv(tmp_path / "sales.csv"), data.read_json(tmp_path / "shops.json")
    joined = sales.join(shops, "inner", on=("shop",))
    totals = joined.groupby("city").sum("price").sort("city")

    assert "schema={shop: int64, price: double, city: string}" in str(joined)
    assert " schema={city: string, sum(price): double}" in str(totals)
    assert "input_schema={shop: int64, price: double, shop_1:" in str(sales.zip(shops).map(copy))


def test_types_that_differ_among_files_are_reported_once(runtime, tmp_path, caplog):
    for number, row in enumerate([",1", "1,1.5", "x,", "y,2"]):
        (tmp_path / f"{number}.csv").write_text(f"code,price\n{row}\n")
    dataset = data.read_csv(tmp_path, concurrency=1)

    assert dataset.to_pandas()["code"].tolist() == [None, 1, "x", "y"]
    (warning,) = caplog.messages
    assert f"'code' holds int64 in {tmp_path}/1.csv, but string in {tmp_path}/2.csv" in warning
    with pytest.raises(TypeError, match=r"from int64 and string.*1\.csv"):
        dataset.filter(expr=col("code") == "x").count()

    caplog.clear()
    prices = dataset.select_columns(["price"])
    prices.write_parquet(tmp_path / "same", schema=pa.schema({"price": pa.float64()}))
    assert caplog.messages == []
    prices.write_parquet(tmp_path / "mixed")
    (warning,) = caplog.messages
    assert "'price' holds" in warning and "in some files" in warning


def test_a_filter_with_any_constant_finds_its_row_groups(tmp_path):
    moment = pd.Timestamp(1_700_000_000_123_456_789, tz="UTC")
    table = pa.table(
        {
            "time": pa.array([0, moment.value], pa.timestamp("ns", "Asia/Tokyo")),
            "hash": pa.array([1, 2**63 + 5], pa.uint64()),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1)

    for name, value in ("time", moment), ("hash", 2**63 + 5):
        for condition in col(name) == value, col(name).is_in([value]):
            scanned = data.read_parquet(tmp_path)._node.push_filter(condition)
            assert read_here(data.Dataset(scanned)) == table[1:].to_pylist()


def test_arrays_that_ray_has_written_keep_their_shapes(tmp_path):
    def field(name, kind, extension, described):
        notes = {"ARROW:extension:name": extension, "ARROW:extension:metadata": described}
        return pa.field(name, kind, metadata=notes)

    flat = pa.large_list(pa.uint8())
    varying = pa.struct({"data": flat, "shape": pa.list_(pa.int64())})
    fields = [
        field("fixed", flat, "ray.data.arrow_tensor_v2", "[2, 1]"),
        field("ragged", varying, "ray.data.arrow_variable_shaped_tensor", "2"),
    ]
    stored = [{"fixed": [1, 2], "ragged": {"data": [3, 4], "shape": [1, 2]}}]
    pq.write_table(pa.Table.from_pylist(stored, pa.schema(fields)), tmp_path / "a.parquet")

    (row,) = read_here(data.read_parquet(tmp_path))

    assert (row["fixed"].tolist(), row["ragged"].tolist()) == ([[1], [2]], [[3, 4]])
    assert row["fixed"].dtype == row["ragged"].dtype == np.uint8
