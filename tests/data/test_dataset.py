"""What comes out of a Dataset."""

import dataclasses
import datetime
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import localray as ray
from localray import data
from tests.support import run_driver


class Identity:
    def __call__(self, batch):
        return batch


def ids(dataset):
    return [row["id"] for row in dataset.take_all()]


def sizes(batches):
    return [len(batch["id"]) for batch in batches]


def test_steps_apply_in_order_and_keep_the_rows_in_order(runtime):
    numbers = data.range(1000)
    result = (
        numbers.filter(lambda row, divisor: row["id"] % divisor == 0, fn_args=[3])
        .map(lambda row, by: {"id": row["id"] + by}, fn_kwargs={"by": 1})
        .map_batches(lambda batch: {"id": batch["id"] * 2}, batch_size=50)
    )
    expected = [2 * (n + 1) for n in range(0, 1000, 3)]

    assert ids(result) == ids(result.materialize()) == expected
    assert result.count() == len(expected)
    assert result.take() == [{"id": n} for n in expected[:20]]
    assert result.take(0) == []
    assert result.to_pandas()["id"].tolist() == expected
    assert ids(numbers) == list(range(1000))
    for collect in result.take_all, result.to_pandas:
        with pytest.raises(ValueError, match="more than the given limit of 333"):
            collect(limit=333)
        assert len(collect(limit=334)) == 334

    for empty in numbers.filter(lambda _: False).map(lambda _: 1 / 0), data.from_items([]):
        assert (empty.count(), empty.take(), len(empty.to_pandas())) == (0, [], 0)
        assert list(empty.iter_batches()) == []
    assert list(data.range(0).to_pandas()) == ["id"]


def test_batches_have_the_size_and_format_asked_for(runtime):
    numbers = data.range(100, override_num_blocks=7)

    def measure(batch):
        return {"id": [len(batch["id"])], "kind": [type(batch).__name__]}

    assert ids(numbers.map_batches(measure, batch_size=32)) == [32, 32, 32, 4]
    assert ids(numbers.map_batches(measure)) == [14, 14, 14, 15, 14, 14, 15]
    for name, kind in ("numpy", dict), ("pandas", pd.DataFrame), ("pyarrow", pa.Table):
        assert (
            numbers.map_batches(measure, batch_format=name).take_all()[0]["kind"] == kind.__name__
        )
        assert ids(numbers.map_batches(lambda batch: batch, batch_format=name)) == ids(numbers)
        assert type(next(iter(numbers.iter_batches(batch_format=name)))) is kind

    passes = numbers.iter_batches(batch_size=30)
    assert sizes(passes) == sizes(passes) == [30, 30, 30, 10]
    assert sizes(numbers.iter_batches(batch_size=30, drop_last=True)) == [30, 30, 30]
    mixed = numbers.iter_batches(batch_size=8, local_shuffle_buffer_size=20, local_shuffle_seed=1)
    first, second = ([n for batch in mixed for n in batch["id"]] for _ in range(2))
    assert first == second != sorted(first) == list(range(100))


def test_a_function_may_yield_batches_and_write_to_its_own(runtime):
    def double(batch):
        batch["id"] *= 2
        return batch

    def refill(batch):
        buffer = np.zeros(1, int)
        for buffer[0] in batch["id"]:
            yield {"id": buffer}

    numbers = data.range(4, override_num_blocks=1)

    assert ids(numbers.map_batches(refill)) == [0, 1, 2, 3]
    assert ids(numbers.map_batches(double, zero_copy_batch=False)) == [0, 2, 4, 6]
    with pytest.raises(ValueError, match="read-only"):
        numbers.map_batches(double).count()


def test_any_value_comes_back_as_it_went_in(runtime):
    @dataclasses.dataclass
    class Point:
        x: int

    values = [1, "a", None, (1, 2), {3}, 2**70, Point(1), [1, 2], datetime.date(2020, 1, 2), b"x"]
    mixed = data.from_items(values).map(lambda row: row)
    assert [row["item"] for row in mixed.take_all()] == values
    assert mixed.to_pandas()["item"].tolist() == values
    assert data.from_items([{"a": 1}, {"b": 2}]).take() == [
        {"a": 1, "b": None},
        {"a": None, "b": 2},
    ]

    images = data.range(40).map(
        lambda row: {"image": np.full((2, 3), row["id"], np.uint8), "ragged": np.arange(row["id"])}
    )
    (batch,) = images.map_batches(lambda batch: batch, batch_size=7).iter_batches()
    assert (batch["image"].shape, batch["image"].dtype) == ((40, 2, 3), np.uint8)
    assert batch["image"][:, 1, 2].tolist() == list(map(len, batch["ragged"])) == list(range(40))
    assert images.filter(lambda row: row["image"][0, 0] == 5).take()[0]["image"].shape == (2, 3)
    assert images.to_pandas()["image"][39].sum() == 6 * 39

    frame = pd.DataFrame(
        {
            "text": ["a", None, "c"],
            "number": [1.5, np.nan, 2.0],
            "large": pd.array([2**60 + 1, None, 1], "Int64"),
            "kind": pd.Categorical(["x", "y", "x"]),
            "when": pd.to_datetime(["2020-01-01", None, "2021-01-01"], utc=True),
        }
    )
    through = data.from_pandas(frame, 2).map_batches(lambda batch: batch, batch_format="pandas")
    pd.testing.assert_frame_equal(through.to_pandas(), frame)
    assert data.from_pandas([frame, frame]).count() == 6


def test_a_mistake_in_a_function_is_raised_with_its_cause(runtime):
    numbers = data.range(4, override_num_blocks=1)
    for dataset, kind, message in [
        (numbers.map(lambda row: 1 / 0), ZeroDivisionError, "division"),
        (numbers.map(lambda row: 1), ValueError, "must return a dict"),
        (numbers.map_batches(lambda batch: batch["id"]), ValueError, "dict of columns"),
        (numbers.map_batches(lambda batch: {"sum": 6}), ValueError, "'sum'.*in a list"),
        (numbers.map_batches(lambda batch: {**batch, "a": [1]}), ValueError, "equally long"),
        (numbers.map(Identity, concurrency=3, num_cpus=1), ValueError, "3 x 1 CPU.*2 in all"),
        (numbers.map(lambda row: row, num_gpus=64), ValueError, "64 GPU"),
    ]:
        with pytest.raises(kind, match=message):
            dataset.count()


def test_files_are_found_and_read(runtime, tmp_path, monkeypatch):
    for year in 2020, 2021:
        directory = tmp_path / "table" / f"year={year}"
        directory.mkdir(parents=True)
        pq.write_table(pa.table({"id": [year, -year], "b": ["x", "y"]}), directory / "a.parquet")
        (directory / "a.csv").write_text(f"\ufeffid;b\r\n{year};x\r\n")
        (directory / "_SUCCESS").write_text("done")
    monkeypatch.chdir(tmp_path)
    parquet, csv = data.read_parquet("table"), data.read_csv("table", file_extensions=["csv"])
    monkeypatch.chdir("/")
    table = tmp_path / "table"

    assert ids(parquet) == [2020, -2020, 2021, -2021]
    assert csv.take() == [{"id": y, "b": "x", "year": str(y)} for y in (2020, 2021)]
    chosen = data.read_parquet(table, columns=["year"], filter=pc.field("id") < 0)
    assert chosen.take() == [{"year": "2020"}, {"year": "2021"}]
    file = table / "year=2020" / "a.csv"
    assert data.read_csv(
        [file, table / "gone"], partitioning=None, include_paths=True, ignore_missing_paths=True
    ).take() == [{"id": 2020, "b": "x", "path": str(file)}]
    with pytest.raises(ValueError, match="no column 'c'"):
        data.read_parquet(table, columns=["c"]).count()
    with pytest.raises(ValueError, match=r"a\.csv cannot be read as Parquet"):
        data.read_parquet(file).count()
    with pytest.raises(ValueError, match="is a Parquet file"):
        data.read_csv(table).count()

    file.write_text("id\n" + "1\n" * 100)
    split = data.read_csv(file, override_num_blocks=4)
    assert ids(split.map_batches(lambda batch: {"id": [len(batch["id"])]})) == [25] * 4
    file.unlink()
    with pytest.raises(FileNotFoundError, match="every node must see it"):
        split.count()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.range(-1), "n must be at least 0"),
        (lambda: data.range(5, override_num_blocks=0), "override_num_blocks"),
        (lambda: data.from_items({"a": [1]}), "list of rows"),
        (lambda: data.from_pandas({"a": [1]}), "DataFrame"),
        (lambda: data.from_pandas(pd.DataFrame([[1]])), "must be strings"),
        (lambda: data.read_csv("/no/such/*.csv"), "pattern"),
        (lambda: data.read_csv([]), "No input files"),
        (lambda: data.read_csv(3), "paths must be"),
        (lambda: data.read_csv(__file__, sep=";"), "ParseOptions"),
        (lambda: data.read_csv(__file__, shuffle="rows"), "shuffle must be"),
        (lambda: data.read_parquet(__file__, columns="id"), "list of one or more"),
        (lambda: data.range(1).map(3), "function or a callable class"),
        (lambda: data.range(1).map(int), "__call__"),
        (lambda: data.range(1).map(len, num_cpu=1), "Did you mean 'num_cpus'"),
        (lambda: data.range(1).map(len, concurrency=(1, 2)), "callable class"),
        (lambda: data.range(1).map(len, fn_constructor_args=[1]), "fn_args"),
        (lambda: data.range(1).map(len, compute=data.ActorPoolStrategy()), "TaskPoolStrategy"),
        (lambda: data.range(1).map(Identity, concurrency=(2, 1)), "min_size <="),
        (lambda: data.range(1).map_batches(len, batch_format="torch"), "batch_format"),
        (lambda: data.range(1).map_batches(len, num_gpus=1), "batch_size"),
        (lambda: data.range(1).iter_batches(batch_size=0), "batch_size"),
        (lambda: data.range(1).map(len, ray_remote_args_fn=len), "args_fn.*LOCALRAY_ENGINE=ray"),
        (lambda: data.range(1).to_spark(), r"Dataset\.to_spark is outside.*docs/ray\.md"),
        (lambda: data.read_snowflake, "outside localray"),
    ],
)
def test_a_mistake_is_refused_without_starting_anything(make, message):
    with pytest.raises((AttributeError, FileNotFoundError, TypeError, ValueError), match=message):
        make()

    assert not ray.is_initialized()


def test_it_is_ray_data_in_an_unchanged_program(tmp_path):
    (tmp_path / "program.py").write_text(
        "import ray\nprint(ray.data.range(3).map(lambda row: {'x': -row['id']}).take(2))"
    )
    command = [
        sys.executable,
        "-m",
        "localray",
        "run",
        sys.executable,
        str(tmp_path / "program.py"),
    ]

    result = subprocess.run(command, capture_output=True, text=True)

    assert (result.stdout, result.stderr) == ("[{'x': 0}, {'x': -1}]\n", "")


def test_the_example_of_batch_inference_checks_its_answers(tmp_path):
    pytest.importorskip("PIL")
    source = (Path(__file__).parents[2] / "examples" / "label_images.py").read_text()

    assert "All 200 labels are right." in run_driver(tmp_path, source)[0]


def test_without_pyarrow_the_import_names_the_extra(tmp_path):
    source = "import sys; sys.modules['pyarrow'] = None; import localray.data"

    assert "localray[data]" in run_driver(tmp_path, source, returncode=1)[1]
