"""A frame is read in place, and its reader may assign into it without changing the stored one."""

import numpy as np
import pytest

import localray as ray
from tests.client.formats.support import (
    MAPPED,
    every_size,
    is_in_the_store,
    round_trips,
    stored_size,
)

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")
pytestmark = pytest.mark.usefixtures("runtime")


def frame_of_every_kind(size):
    numbers = np.arange(size)
    dates = pd.to_datetime(numbers, unit="s")
    return pd.DataFrame(
        {
            "int": numbers,
            "float": numbers / 2,
            "other float": numbers / 4,
            "date": dates,
            "zoned": dates.tz_localize("UTC"),
            "period": dates.to_period("s"),
            "category": pd.Categorical(numbers % 3),
            "nullable": pd.array(numbers, "Int64"),
            "interval": pd.arrays.IntervalArray.from_breaks(np.arange(size + 1)),
            "arrow": pd.array(numbers, "int64[pyarrow]"),
            "text": pd.array(numbers.astype("U6"), "string[pyarrow]"),
            "object": (numbers % 5).astype(object),
        }
    )


@ray.remote
def copy_second_row_to_first(frame):
    for column in range(frame.shape[1]):
        frame.iloc[0, column] = frame.iloc[1, column]
    return frame


@every_size
def test_a_task_assigns_into_every_kind_of_column(size):
    frame = frame_of_every_kind(size)
    ref = ray.put(frame)
    expected = frame.iloc[[1, *range(1, size)]].reset_index(drop=True)

    for argument in (frame, ref, ray.get(ref)):
        assert ray.get(copy_second_row_to_first.remote(argument)).equals(expected)
    assert ray.get(ref).equals(frame)


@every_size
def test_every_other_row_of_a_frame_arrives_writable(size):
    frame = frame_of_every_kind(size)[::2]
    expected = frame.iloc[[1, *range(1, len(frame))]].set_axis(frame.index)

    assert ray.get(copy_second_row_to_first.remote(frame)).equals(expected)


@every_size
def test_a_series_of_a_read_only_array_is_writable_and_an_array_beside_it_is_not(size):
    array = ray.get(ray.put(np.zeros(size)))
    ref = ray.put((pd.Series(array[:], copy=False), array))
    series, beside = ray.get(ref)

    series.iloc[0] = 5

    assert (series.sum(), ray.get(ref)[0].sum()) == (5, 0)
    assert not beside.flags.writeable


def test_columns_are_read_in_place():
    copy = ray.get(ray.put(frame_of_every_kind(MAPPED)))

    for name in ("int", "float", "date"):
        assert is_in_the_store(copy[name].to_numpy().ctypes.data), name
    assert is_in_the_store(copy["arrow"].array.__arrow_array__().chunk(0).buffers()[1].address)


def test_slices_and_empty_frames_are_stored_at_their_own_size():
    frame = frame_of_every_kind(MAPPED)

    for part in (frame[1001:1011], frame[::50_000], frame[:0], frame[[]]):
        assert stored_size(part) < 20_000
        for copy in round_trips(part):
            pd.testing.assert_frame_equal(copy, part)
