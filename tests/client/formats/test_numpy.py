"""Plain arrays are read-only. Those that numpy itself would copy are the reader's to change."""

import copyreg

import numpy as np
import pytest

import localray as ray
from localray.util import deregister_serializer, register_serializer
from tests.client.formats.support import (
    MAPPED,
    every_size,
    is_in_the_store,
    round_trips,
    stored_size,
)
from tests.support import run_driver

pytestmark = pytest.mark.usefixtures("runtime")


class Signal(np.ndarray):
    def __new__(cls, samples, rate):
        return np.asarray(samples).view(cls)

    def __array_finalize__(self, source):
        self.is_finalized = True


class WithUnit(np.ndarray):
    def __reduce__(self):
        rebuild, arguments, state = super().__reduce__()
        return rebuild, arguments, (state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


def copied_by_numpy(size):
    numbers = np.arange(float(size))
    return {
        "subclass": Signal(numbers, rate=8000),
        "Fortran subclass": Signal(numbers.reshape(4, -1).T, rate=8000),
        "matrix": numbers.reshape(4, -1).view(np.matrix),
        "recarray": np.rec.fromarrays([numbers, numbers.astype("M8[s]")], names="x,when"),
        "masked": np.ma.masked_array(numbers, numbers % 3 == 0, fill_value=-7),
        "masked records": np.ma.masked_array(np.ones(size, "i4,f8"), [(1, 0)] * size),
        "nothing masked": np.ma.masked_array(numbers),
        "strided": np.arange(2.0 * size)[::-2],
        "dates": numbers.astype("M8[s]"),
    }


@every_size
def test_plain_arrays_are_aligned_and_cannot_be_unlocked(size):
    grid = np.arange(size).reshape(4, -1)
    arrays = [grid, grid.T, grid.ravel() > 3, grid.astype("c8"), grid.astype(">f4"), np.array(1.5)]

    for value in (*arrays, arrays, arrays[:4], tuple(arrays[:4]), [grid, None], [grid[:0], grid]):
        for copy in round_trips(value):
            assert type(copy) is type(value)
            pairs = [(copy, value)] if type(value) is np.ndarray else zip(copy, value, strict=True)
            for received, sent in pairs:
                np.testing.assert_array_equal(received, sent, strict=True)
                if sent is not None and sent.size:
                    assert received.strides == sent.strides
                    assert received.ctypes.data % 64 == 0
                    with pytest.raises(ValueError, match="WRITEABLE"):
                        received.setflags(write=True)


def test_an_array_that_comes_twice_is_stored_once():
    array = np.ones(MAPPED)
    first, second = ray.get(ray.put([array, array]))

    assert first is second
    assert stored_size([array, array]) < 1.01 * array.nbytes


def test_a_dtype_keeps_its_metadata():
    array = np.ones(3, np.dtype(float, metadata={"unit": "m"}))

    assert ray.get(ray.put(array)).dtype.metadata == {"unit": "m"}


@every_size
def test_other_arrays_keep_their_class_and_may_be_changed(size):
    for name, array in copied_by_numpy(size).items():
        ref = ray.put(array)
        changed = ray.get(ref)
        changed[...] = changed[1:2].copy()

        for copy in (ray.get(ref), *round_trips(array)):
            assert (type(copy), copy.dtype) == (type(array), array.dtype), name
            assert np.array_equal(np.asarray(copy), np.asarray(array)), name
            assert np.array_equal(np.ma.getmaskarray(copy), np.ma.getmaskarray(array)), name
            assert copy.flags.fnc == array.flags.fnc, name


def test_other_arrays_are_read_in_place_at_their_own_size():
    for name, array in copied_by_numpy(MAPPED).items():
        copy = ray.get(ray.put(array))

        assert is_in_the_store(copy.ctypes.data), name
        assert stored_size(array) < 1.01 * (array.nbytes + np.ma.getmask(array).nbytes), name


def test_subclasses_keep_what_their_own_hooks_give_them():
    arrays = copied_by_numpy(MAPPED)
    length = np.ones(MAPPED).view(WithUnit)
    length.unit = "m"

    assert ray.get(ray.put(length)).unit == "m"
    assert ray.get(ray.put(arrays["subclass"])).is_finalized
    assert ray.get(ray.put(arrays["masked"])).fill_value == -7
    assert ray.get(ray.put(np.ma.masked)) is np.ma.masked


def test_a_registered_way_to_pickle_comes_first(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Signal, lambda signal: (str, ("copyreg",)))
    assert ray.get(ray.put(Signal(np.ones(MAPPED), rate=1))) == "copyreg"

    register_serializer(np.ndarray, serializer=len, deserializer=str)
    try:
        assert ray.get([ray.put(np.ones(3)), ray.put([np.ones(2)])]) == ["3", ["2"]]
    finally:
        deregister_serializer(np.ndarray)


def test_a_library_is_imported_only_for_its_own_values(tmp_path):
    stdout, _ = run_driver(
        tmp_path,
        """
        import sys
        import localray as ray

        def show():
            print(sorted({"numpy", "pandas", "pyarrow", "torch"} & set(sys.modules)))

        ray.init("local", num_cpus=1)
        ray.get([ray.put([ValueError()]), ray.put(bytes(200_000))])
        show()
        import numpy
        ray.get(ray.put({"strided": numpy.ones(100_000)[::2], "plain": numpy.ones(3)}))
        show()
        """,
    )

    assert stdout.splitlines() == ["[]", "['numpy']"]


def test_a_masked_array_that_had_no_mask_arrives_with_one_to_assign_into():
    array = ray.get(ray.put(np.ma.array(np.arange(9.0))))

    array.mask[3] = True

    assert array.count() == 8
