"""Arrow data is stored at its own size, whatever it was sliced from, and is read in place."""

import decimal

import numpy as np
import pytest

import localray as ray
from tests.client.formats.support import is_in_the_store, round_trips, stored_size

pa = pytest.importorskip("pyarrow")
pc = pytest.importorskip("pyarrow.compute")
parquet = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.usefixtures("runtime")

ROWS = 40_000


def arrays_of_every_type():
    pytest.importorskip("pyarrow", minversion="18")  # For the views.
    index = np.arange(ROWS, dtype="i4")
    is_null = index % 7 == 0
    numbers, nulls = pa.array(index), pa.array(is_null)
    text = pa.array([f"a string of more than twelve bytes, {i}" for i in index], mask=is_null)
    views, offsets = text.cast(pa.string_view()), pa.array(np.arange(ROWS + 1, dtype="i4"))
    kinds = pa.array((index % 2).astype("i1"))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4.0 * ROWS).reshape(-1, 2, 2))
    categories = pa.DictionaryArray.from_arrays(pa.array(index % 3, mask=is_null), list("xyz"))
    return {
        "null": pa.nulls(ROWS),
        "int": numbers,
        "nullable": pa.array(index, mask=is_null),
        "bool": pa.array(index % 3 == 0, mask=is_null),
        "timestamp": numbers.cast("int64").cast(pa.timestamp("ms", "UTC")),
        "decimal": pa.array(map(decimal.Decimal, range(ROWS))),
        "fixed binary": numbers.view(pa.binary(4)),
        "string": text,
        "large string": text.cast(pa.large_string()),
        "string view": views,
        "binary view": views.view(pa.binary_view()),
        "short views": numbers.cast("string").cast(pa.string_view()),
        "dictionary": categories,
        "list": pa.ListArray.from_arrays(offsets, text, mask=nulls),
        "list of views": pa.ListArray.from_arrays(offsets, views),
        "list of tensors": pa.ListArray.from_arrays(offsets, tensors),
        "list view": pa.ListViewArray.from_arrays(numbers, np.ones(ROWS, "i4"), text),
        "map": pa.MapArray.from_arrays(offsets, numbers, text),
        "struct": pa.StructArray.from_arrays([views, categories, tensors], "abc", mask=nulls),
        "dense union": pa.UnionArray.from_dense(kinds, numbers, [numbers, text]),
        "sparse union": pa.UnionArray.from_sparse(kinds, [numbers, numbers.cast("string")]),
        "run ends": pc.run_end_encode(pa.array(index // 3)),
        "extension": tensors,
    }


@pytest.mark.parametrize("start", [0, 1003, 1008, ROWS - 10])
def test_a_slice_of_any_type_is_stored_at_its_own_size(start):
    for name, array in arrays_of_every_type().items():
        for part in (array.slice(start, 10), array.slice(start, 0)):
            assert stored_size(part) < 4000, name
            for copy in round_trips(part):
                copy.validate(full=True)
                assert (type(copy), copy.type) == (type(part), part.type), name
                assert copy.to_pylist() == part.to_pylist(), name


def test_a_slice_of_a_table_is_stored_at_its_own_size():
    numbers = np.arange(ROWS)
    part = pa.table({"x": numbers, "text": numbers.astype("U6")}).slice(1000, 10)

    assert stored_size(part) < 4000
    assert all(copy.equals(part) for copy in round_trips(part))


def test_tables_batches_and_chunked_arrays_keep_their_schema_and_chunks():
    table = pa.table(arrays_of_every_type()).replace_schema_metadata({"origin": "test"})
    chunked = pa.Table.from_batches(table.to_batches(max_chunksize=5001))

    for value in (table, chunked, chunked.to_batches()[2]):
        for copy in round_trips(value):
            assert copy.equals(value, check_metadata=True)
    assert stored_size(chunked) < 1.05 * sum(map(stored_size, table.columns))
    assert list(map(len, ray.get(ray.put(chunked["string"])).chunks)) == [*[5001] * 7, 4993]


def test_chunks_store_their_common_dictionary_once():
    array = pa.array([f"category {i}" for i in range(ROWS)]).dictionary_encode()
    chunked = pa.chunked_array([array.slice(start, 1000) for start in range(0, ROWS, 1000)])

    assert stored_size(chunked) < 1.05 * array.nbytes
    assert ray.get(ray.put(chunked)).equals(chunked)


def test_a_table_from_parquet_is_stored_at_its_own_size_and_read_in_place(tmp_path):
    numbers = np.arange(600_000)
    parquet.write_table(pa.table({"x": numbers, "text": numbers.astype("U6")}), tmp_path / "table")
    table = parquet.read_table(tmp_path / "table")
    copy = ray.get(ray.put(table))

    assert copy.equals(table)
    assert stored_size(table) < 1.01 * table.nbytes
    for column in copy.columns:
        assert all(is_in_the_store(chunk.buffers()[-1].address) for chunk in column.chunks)
