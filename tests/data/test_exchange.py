"""Rows that come from memory or from another library, and go back."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import localray
from localray import data

TABLE = pa.table({"n": [1, 2, 3], "text": ["a", None, "c"]})


def test_arrow_tables(runtime):
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, TABLE.schema) as writer:
        writer.write_table(TABLE)

    both = data.from_arrow([TABLE, stream.getvalue().to_pybytes()])
    refs = data.from_arrow(TABLE, override_num_blocks=3).to_arrow_refs()

    assert both.take_all() == TABLE.to_pylist() * 2
    assert localray.get(refs) == [TABLE.slice(n, 1) for n in range(3)]
    assert data.from_arrow_refs(refs).take_all() == TABLE.to_pylist()
    assert data.from_arrow(TABLE.slice(0, 0)).columns() == ["n", "text"]
    with pytest.raises(ValueError, match="Column names must differ"):
        data.from_arrow(TABLE.rename_columns(["n", "n"]))


def test_the_blocks_of_data_frames_are_handed_out_as_data_frames(runtime):
    frame = pd.DataFrame({"n": [1, 2]})

    (bundle,) = data.from_pandas(frame).iter_internal_ref_bundles()

    pd.testing.assert_frame_equal(localray.get(*bundle.block_refs), frame)


def test_numpy_arrays(runtime):
    array = np.arange(6).reshape(3, 2)
    dataset = data.from_numpy_refs([localray.put(array)])

    (batch,) = localray.get(dataset.to_numpy_refs())
    (alone,) = localray.get(dataset.to_numpy_refs(column="data"))

    assert batch["data"].tolist() == alone.tolist() == array.tolist()
    assert data.from_numpy([np.arange(2), np.arange(1)]).take() == [{"data": n} for n in (0, 1, 0)]
    assert data.range_tensor(2, shape=(1, 2)).take_batch()["data"].tolist() == [[[0, 0]], [[1, 1]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.from_arrow({"a": [1]}), "a pyarrow Table, but got dict"),
        (lambda: data.from_numpy([[1]]), "a NumPy array"),
        (lambda: data.from_arrow_refs(TABLE), "For values, use from_arrow"),
        (lambda: data.from_torch(3), "a PyTorch dataset"),
    ],
)
def test_the_wrong_kind_of_value_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_dataset_with_pytorchs_protocol(runtime):
    class Pairs:  # It has no end but its length, as PyTorch allows.
        def __len__(self):
            return 300

        def __getitem__(self, index):
            return "x", index

    assert data.from_torch(Pairs(), local_read=True).take_all() == [
        {"item": ("x", n)} for n in range(300)
    ]


def test_dask(runtime):
    frames = pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame({"n": range(10), "x": np.arange(10) / 2})

    dataset = data.from_dask(frames.from_pandas(frame, npartitions=3).query("n > 1"))

    assert dataset.num_blocks() == 3
    back = dataset.to_dask().compute(scheduler="sync").reset_index(drop=True)
    pd.testing.assert_frame_equal(back, frame[2:].reset_index(drop=True))


def test_hugging_face(runtime, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    datasets = pytest.importorskip("datasets")
    chosen = datasets.Dataset(TABLE).select([2, 0])
    rows = TABLE.take([2, 0]).to_pylist()

    assert data.from_huggingface(chosen).take_all() == rows
    assert data.from_huggingface(chosen.to_iterable_dataset()).take_all() == rows
    with pytest.raises(TypeError, match=r"one of the splits \['train'\]"):
        data.from_huggingface(datasets.DatasetDict(train=chosen))
