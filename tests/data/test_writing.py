"""What a write leaves in its directory, also when it is retried, fails or is killed."""

import datetime
import decimal
import json
import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from localray import data
from localray.data.datasource import FilenameProvider
from localray.data.io import sinks
from localray.data.io.staging import Staged, Staging
from tests.support import start_driver, wait_until


def files(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


def sizes(root):
    return [pq.read_metadata(path).num_rows for path in files(root)]


def ids(root):
    return [row["id"] for row in data.read_parquet(root).take_all()]


def test_values_come_back_from_each_format(runtime, tmp_path):
    table = pa.table(
        {
            "n": [2**62 + 1, None],
            "x": [0.1 + 0.2, None],
            "text": pa.array(['a "b",\né', "c"]).dictionary_encode(),
        }
    )
    dataset = data.from_arrow(table)

    dataset.write_parquet(tmp_path / "p", compression="zstd", row_group_size=1)
    dataset.write_json(tmp_path / "j", arrow_open_stream_args={"compression": "gzip"})
    dataset.write_csv(tmp_path / "c", write_options=pa.csv.WriteOptions(delimiter=";"))

    for read, name in (data.read_parquet, "p"), (data.read_json, "j"), (data.read_csv, "c"):
        assert read(tmp_path / name).take_all() == table.to_pylist()
    assert pq.read_metadata(*files(tmp_path / "p")).row_group(1).column(0).compression == "ZSTD"
    assert files(tmp_path / "c")[0].read_text().startswith('"n";"x"')


def test_only_columns_with_repeated_values_get_a_dictionary():
    file = pa.BufferOutputStream()

    sinks.encode_parquet(pa.table({"id": np.arange(9000), "k": np.arange(9000) % 7}), file)

    group = pq.read_metadata(pa.BufferReader(file.getvalue())).row_group(0)
    assert [group.column(n).has_dictionary_page for n in (0, 1)] == [False, True]


def test_json_has_times_as_pandas_writes_them(runtime, tmp_path):
    row = {"t": datetime.datetime(1970, 1, 2), "price": decimal.Decimal("1.10"), "v": np.eye(1)}

    data.from_items([row]).write_json(tmp_path / "plain")
    data.from_items([row]).write_json(tmp_path / "iso", date_format="iso")

    assert files(tmp_path / "plain")[0].read_text() == '{"t":86400000,"price":1.10,"v":[[1.0]]}\n'
    assert json.loads(files(tmp_path / "iso")[0].read_text())["t"].startswith("1970-01-02T00")


def test_arrays_and_images(runtime, tmp_path):
    pytest.importorskip("PIL.Image", reason="needs pillow")
    pixels = np.random.default_rng(0).integers(0, 255, (2, 4, 5, 3), dtype="uint8")
    dataset = data.from_numpy(pixels)

    dataset.write_images(tmp_path / "i", "data")
    dataset.write_numpy(tmp_path / "n", column="data")
    dataset.write_parquet(tmp_path / "p")
    data.from_items([{"v": np.arange(n)} for n in (1, 2)], override_num_blocks=1).write_parquet(
        tmp_path / "ragged"
    )

    np.testing.assert_array_equal(data.read_images(tmp_path / "i").take_batch()["image"], pixels)
    np.testing.assert_array_equal(data.read_numpy(tmp_path / "n").take_batch()["data"], pixels)
    np.testing.assert_array_equal(data.read_parquet(tmp_path / "p").take_batch()["data"], pixels)
    assert pq.read_table(tmp_path / "ragged")["v"].to_pylist() == [[0], [0, 1]]
    with pytest.raises(ValueError, match=r"'data' holds .* CSV has no form"):
        dataset.write_csv(tmp_path / "c")
    with pytest.raises(ValueError, match="'item' holds values of object"):
        data.from_items([object()]).write_parquet(tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_any_text_stays_a_value_in_a_directorys_name(runtime, tmp_path):
    texts = ["../../up", "a/b", "a=b", "50%20", "", None, "é *", "__HIVE_DEFAULT_PARTITION__", "."]
    rows = [{"id": n, "_k/=": text, ".d": "x"} for n, text in enumerate(texts)]

    data.from_items(rows).write_parquet(tmp_path / "out", partition_cols=["_k/=", ".d"])

    assert sorted(data.read_parquet(tmp_path / "out").take_all(), key=lambda r: r["id"]) == rows
    assert {len(path.relative_to(tmp_path / "out").parts) for path in files(tmp_path)} == {3}


def test_files_have_the_rows_asked_for(runtime, tmp_path):
    dataset = data.range(100, override_num_blocks=10).map(lambda r: {**r, "k": r["id"] % 3})
    cases = [
        ({}, [10] * 10),
        ({"num_rows_per_file": 35}, [35, 35, 30]),
        ({"num_rows_per_file": 4}, [4] * 25),
        ({"min_rows_per_file": 25}, [30, 30, 30, 10]),
        ({"max_rows_per_file": 6}, [6, 4] * 10),
        ({"min_rows_per_file": 15, "max_rows_per_file": 18}, [15] * 6 + [10]),
        ({"min_bytes_per_file": 10**6}, [100]),
        ({"num_rows_per_file": 20, "partition_cols": ["k"]}, [20, 14, 20, 13, 20, 13]),
    ]

    for options, expected in cases:
        dataset.write_parquet(tmp_path, mode="overwrite", **options)

        assert sizes(tmp_path) == expected, options
        assert (sorted if "partition_cols" in options else list)(ids(tmp_path)) == list(range(100))


def test_modes(runtime, tmp_path):
    out = tmp_path / "out"
    data.range(2).write_parquet(out, mode="error")
    data.range(1).write_parquet(out)
    data.range(9).write_parquet(out, mode=data.SaveMode.IGNORE)
    with pytest.raises(ValueError, match="already exists"):
        data.range(9).write_parquet(out, mode="error")
    assert ids(out) == [0, 1, 0]

    with pytest.raises(ValueError, match="is a file"):
        data.range(1).write_parquet(files(out)[0], mode="overwrite")
    with pytest.raises(FileNotFoundError, match="try_create_dir"):
        data.range(1).write_parquet(tmp_path / "absent", try_create_dir=False)
    data.range(0).write_parquet(out, mode="overwrite")
    assert list(out.iterdir()) == []


def test_a_pipeline_overwrites_what_it_reads_or_fails_and_changes_nothing(runtime, tmp_path):
    out, other = tmp_path / "out", tmp_path / "other"
    data.range(8).map(lambda r: {**r, "k": r["id"] // 4}).write_parquet(out, partition_cols=["k"])
    before = sorted(out.rglob("*"))

    with pytest.raises(ZeroDivisionError):
        failing = data.read_parquet(out).map(lambda row: {"id": 1 // (7 - row["id"])})
        failing.write_parquet(out, mode="overwrite")
    assert sorted(out.rglob("*")) == before

    other.mkdir()
    (other / "kept").touch()
    doubled = data.read_parquet(out).map(lambda row: {"id": 2 * row["id"]})
    (out / "link").symlink_to(other)
    doubled.write_parquet(out, mode="overwrite")
    assert ids(out) == list(range(0, 16, 2))
    assert sorted(out.iterdir()) == files(out)
    assert (other / "kept").exists()


def test_moves_that_fail_midway_are_taken_back(tmp_path):
    (tmp_path / "old").touch()
    staging = Staging(pa.fs.LocalFileSystem(), str(tmp_path), is_resumable=False)
    staging.begin(may_create=True, is_replacing=True)
    open(f"{staging.directory}/a", "w").close()

    with pytest.raises(FileNotFoundError, match="every node must see"):
        staging.commit([Staged("a", "first"), Staged("unseen", "second")])
    staging.discard()

    assert os.listdir(tmp_path) == ["old"]


class Numbers(data.BlockBasedFileDatasink):
    def __init__(self, path, gate):
        super().__init__(path, file_format="txt")
        self.gate = gate

    def write_block_to_file(self, block, file):
        for n in block.to_arrow()["id"].to_pylist():
            file.write(f"{n}\n".encode())
            file.flush()
            if n == 5 and self.gate.arrive() == 1:
                os._exit(1)


def test_a_worker_that_dies_within_a_file_leaves_no_part_of_it(runtime, tmp_path, gate):
    data.range(12, override_num_blocks=3).write_datasink(Numbers(tmp_path / "out", gate))

    assert len(gate.arrivals()) == 2
    assert [path.read_text().split() for path in files(tmp_path / "out")] == [
        [str(n) for n in range(start, start + 4)] for start in (0, 4, 8)
    ]


class Named(FilenameProvider):
    def __init__(self, template):
        self.template = template

    def get_filename_for_task(self, write_uuid, task_index):
        return self.template.format(task_index)


def test_files_are_named_by_a_provider_but_never_alike_or_outside(runtime, tmp_path):
    out, dataset = tmp_path / "out", data.range(4, override_num_blocks=2)

    for _ in range(2):
        dataset.write_csv(out, filename_provider=Named("{}.csv.gz"), mode="overwrite")
    with pytest.raises(ValueError, match=r"Several files of this write are named 'x\.csv'"):
        dataset.write_csv(out, filename_provider=Named("x.csv"))
    with pytest.raises(ValueError, match="must lead into"):
        dataset.write_csv(out, filename_provider=Named("../{}.csv"))

    assert files(tmp_path) == [out / "0.csv.gz", out / "1.csv.gz"]
    assert data.read_csv(out).count() == 4


class Totals(data.Datasink[int]):
    min_rows_per_write = 4

    def __init__(self):
        self.events = []

    def on_write_start(self, schema=None):
        self.events.append("start")

    def write(self, blocks, ctx):
        return ctx.task_idx, sum(12 // n for block in blocks for n in block["id"].to_pylist())

    def on_write_complete(self, result):
        self.events.append((result.num_rows, result.write_returns))

    def on_write_failed(self, error):
        self.events.append(isinstance(error, ZeroDivisionError))


def test_a_users_sink_hears_of_the_start_and_the_end(runtime):
    good, bad = Totals(), Totals()

    data.from_items([{"id": 12}] * 6, override_num_blocks=3).write_datasink(good)
    with pytest.raises(ZeroDivisionError):
        data.range(6).write_datasink(bad)

    assert good.events == ["start", (6, [(0, 4), (1, 2)])]
    assert bad.events == ["start", True]


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(6):
        (tmp_path / f"in/{n}.csv").write_text(f"id\n{n}\n")
    return tmp_path / "in"


def copy(inputs, failing_at=None, **options):
    """The ids that the step has seen."""
    log = inputs.parent / "log"
    log.write_text("")

    def step(row):
        if row["id"] == failing_at:
            raise KeyError(failing_at)
        with open(log, "a") as seen:
            seen.write(f"{row['id']}\n")
        return row

    data.read_csv(inputs).map(step).write_parquet(inputs.parent / "out", resume=True, **options)
    return sorted(map(int, log.read_text().split()))


def test_a_write_that_failed_goes_on_with_what_is_left_or_has_changed(runtime, inputs):
    out = inputs.parent / "out"
    with pytest.raises(KeyError):
        copy(inputs, failing_at=4, mode="error")
    assert os.listdir(out) == ["_localray-resume"]
    (inputs / "0.csv").unlink()
    (inputs / "1.csv").write_text("id\n11\n")

    seen = copy(inputs, mode="error")

    assert seen in ([4, 5, 11], [3, 4, 5, 11])  # The part just before a failure may be unconfirmed.
    assert sorted(ids(out)) == [2, 3, 4, 5, 11]
    assert sorted(out.iterdir()) == files(out)


def test_a_resumed_join_is_done_again_if_its_small_side_has_changed(runtime, inputs, tmp_path):
    def write(failing_at):
        prices = data.read_csv(tmp_path / "prices.csv")
        joined = data.read_csv(inputs).join(prices, "left_outer")
        joined.map(lambda row: row if row["id"] != failing_at else 1 / 0).write_parquet(
            tmp_path / "out", resume=True
        )

    (tmp_path / "prices.csv").write_text("id,price\n0,1\n")
    with pytest.raises(ZeroDivisionError):
        write(failing_at=4)
    assert list(tmp_path.glob("out/_localray-resume/*.json"))
    (tmp_path / "prices.csv").write_text("id,price\n0,200\n")

    write(failing_at=None)

    assert data.read_parquet(tmp_path / "out").to_pandas()["price"].dropna().tolist() == [200]


def test_a_write_does_not_resume_from_another_pipeline_or_version(runtime, inputs):
    out = inputs.parent / "out"
    with pytest.raises(KeyError):
        copy(inputs, failing_at=4)
    torn, record, *_ = out.glob("_localray-resume/*.json")
    torn.write_text('{"vers')

    with pytest.raises(ValueError, match="To begin again, delete"):
        data.read_csv(inputs).write_parquet(out, resume=True)
    content = record.read_text()
    record.write_text(content.replace('"version":1', '"version":2'))
    with pytest.raises(ValueError, match="has version 2"):
        copy(inputs)
    record.write_text(content)
    copy(inputs)
    assert sorted(ids(out)) == list(range(6))


def test_what_cannot_resume_is_refused(inputs):
    dataset, out = data.read_csv(inputs), inputs.parent / "out"

    with pytest.raises(ValueError, match="with a limit cannot resume"):
        dataset.limit(3).write_parquet(out, resume=True)
    with pytest.raises(ValueError, match="least size of file"):
        dataset.write_parquet(out, resume=True, min_rows_per_file=2)


def test_a_write_whose_driver_was_killed_resumes(runtime, inputs, tmp_path):
    source = f"""
        import time
        import localray

        def step(row):
            time.sleep(100 * (row["id"] == 4))
            return row

        localray.init("local", num_cpus=1)
        localray.data.read_csv({str(inputs)!r}).map(step).write_parquet("out", resume=True)
        """
    with start_driver(tmp_path, source) as driver:
        try:
            records = tmp_path / "out/_localray-resume"
            wait_until(
                lambda: sum(bool(p.stat().st_size) for p in records.glob("*.json")) >= 3,
                "three parts are recorded",
            )
        finally:
            driver.send_signal(signal.SIGKILL)

    assert copy(inputs) in ([4, 5], [3, 4, 5])
    assert ids(tmp_path / "out") == list(range(6))
