"""Stored objects: round trips, zero-copy reads, and what keeps an object alive."""

import collections
import dataclasses
import datetime
import enum
import gc
import os
import pickle
import signal

import numpy as np
import pytest

import localray as ray
from localray.exceptions import OwnerDiedError, RayError
from tests.in_workers.holders import Box
from tests.support import run_driver, wait_for_exit

pytestmark = pytest.mark.usefixtures("runtime")

SMALL, LARGE = 10, 200_000  # Elements: an array that travels inline, and one that is shared.
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])


@ray.remote
def echo(value):
    return value


def round_trips(value):
    """The value after each way there is of moving it."""
    return ray.get([ray.put(value), echo.remote(value), echo.remote(ray.put(value))])


def reuse_freed_memory():
    """Overwrite whatever the store has freed, so that an early release shows."""
    gc.collect()
    for _ in range(3):
        ray.get([echo.remote(ray.put(np.full(LARGE, -1))) for _ in range(3)])


def test_builtin_values_keep_their_type_and_value():
    values = [
        *(None, True, 0, -(2**63), 2**64, 10**100, 1.5, float("inf"), 2 - 3j, ..., range(5), int),
        *("", "naïve ☃", "\udc80", "x" * 300_000, b"", bytes(300_000)),
        *((), (1, [2, (3,)]), {1, 2}, frozenset("ab"), {(1, 2): {None: []}}, list(range(50_000))),
        *(collections.OrderedDict(b=1, a=2), collections.deque([1]), datetime.date(2000, 2, 29)),
        *(np.float32(1.5), np.int8(-3), np.bool_(True)),
    ]

    for value in values:
        assert [(type(copy), copy) for copy in round_trips(value)] == [(type(value), value)] * 3


def test_instances_of_local_classes_come_back_as_the_same_class():
    @dataclasses.dataclass
    class Point:
        x: int

    class Name(str):
        pass

    Colour = enum.Enum("Colour", "RED GREEN")
    Pair = collections.namedtuple("Pair", "left right")

    for value in (Point(1), Name("n"), Colour.GREEN, Pair(1, Point(2))):
        assert [(type(copy), copy) for copy in round_trips(value)] == [(type(value), value)] * 3


def test_cycles_and_shared_parts_survive():
    shared = ["shared"]
    value = [shared, shared]
    value.append(value)

    for copy in round_trips(value):
        assert copy[0] == shared
        assert copy[0] is copy[1]
        assert copy[2] is copy


def test_an_exception_is_a_value_like_any_other():
    for copy in round_trips(KeyError("only a value")):
        assert (type(copy), copy.args) == (KeyError, ("only a value",))


@both_sizes
def test_put_and_submission_take_a_snapshot(size):
    value = {"list": [1], "array": np.zeros(size)}
    refs = [ray.put(value), echo.remote(value)]
    value["list"].append(2)
    value["array"][:] = 1

    for copy in ray.get(refs):
        assert copy["list"] == [1]
        assert not copy["array"].any()


def test_each_get_gives_a_fresh_copy():
    for ref in (ray.put([1]), echo.remote([1])):
        ray.get(ref).append(2)
        first, second = ray.get([ref, ref])

        assert first == second == [1]
        assert first is not second


def test_a_task_that_changes_its_argument_changes_only_its_copy():
    @ray.remote
    def grow(items):
        items.append(0)
        return len(items)

    ref = ray.put([])

    assert ray.get([grow.remote(ref) for _ in range(20)]) == [1] * 20


def test_put_refuses_a_bare_ref():
    with pytest.raises(TypeError, match="is not allowed"):
        ray.put(ray.put(1))


@both_sizes
def test_arrays_are_read_only_wherever_they_arrive(size):
    @ray.remote
    def overwrite(array):
        array[0] = 1

    array = np.arange(size)

    for copy in round_trips(array):
        assert np.array_equal(copy, array)
        assert not copy.flags.writeable
    for argument in (array, ray.put(array)):
        with pytest.raises(ValueError, match=r"read-only, because .* `array\.copy"):
            ray.get(overwrite.remote(argument))
    assert array.flags.writeable


def test_large_arrays_are_read_in_place_and_aligned():
    value = {"odd": np.ones(3, np.int8), "nested": [np.arange(LARGE)]}

    for ref in (ray.put(value), echo.remote(value)):
        [first], [second] = ray.get(ref)["nested"], ray.get(ref)["nested"]

        assert np.shares_memory(first, second)
        assert first.ctypes.data % 64 == 0


def test_a_task_reads_a_large_argument_in_place():
    @ray.remote
    def is_in_place(array, refs):
        return np.shares_memory(array, ray.get(refs[0]))

    ref = ray.put(np.arange(LARGE))

    assert ray.get(is_in_place.remote(ref, [ref]))


@both_sizes
def test_arrays_of_any_layout_and_dtype_survive(size):
    grid = np.arange(size).reshape(2, -1)
    arrays = [
        *(grid[:, ::2], grid[::-1], grid.T, np.broadcast_to(grid, (2, *grid.shape))),
        *(grid[:0], np.array(7), grid.astype(">i4"), grid.astype("M8[s]"), grid.astype("U6")),
        np.ones(size, dtype=[("id", "i2"), ("weight", "f8")]),
    ]

    for array in arrays:
        for copy in round_trips(array):
            np.testing.assert_array_equal(copy, array, strict=True)


def test_a_fortran_array_keeps_its_order_without_a_copy():
    array = np.asfortranarray(np.arange(LARGE).reshape(100, -1))
    ref = ray.put(array)
    copy = ray.get(ref)

    assert np.array_equal(copy, array)
    assert copy.flags.f_contiguous
    assert np.shares_memory(copy, ray.get(ref))


def test_an_array_of_objects_is_a_writable_copy():
    array = np.array([{"a": 1}, None, ray.put("inner")], dtype=object)

    for copy in round_trips(array):
        assert copy.tolist() == array.tolist()
        assert copy.flags.writeable
        assert ray.get(copy[2]) == "inner"


def test_arrow_columns_are_read_in_place():
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"number": np.arange(LARGE)})
    ref = ray.put(table)
    copies = [ray.get(ref), ray.get(ref)]

    assert copies[0].equals(table)
    assert len({copy["number"].chunk(0).buffers()[1].address for copy in copies}) == 1


def test_a_view_outlives_its_array_and_its_ref():
    view = ray.get(ray.put(np.arange(LARGE)))[5::2]
    reuse_freed_memory()

    assert np.array_equal(view, np.arange(LARGE)[5::2])


def test_an_array_kept_by_an_actor_outlives_the_call():
    box = Box.remote()
    ray.get(box.set.remote(ray.put(np.arange(LARGE))))
    reuse_freed_memory()

    assert np.array_equal(ray.get(box.get.remote()), np.arange(LARGE))


def test_an_array_outlives_shutdown(tmp_path):
    stdout, stderr = run_driver(
        tmp_path,
        """
        import numpy as np
        import localray as ray

        arrays = []
        for fill in (1, 2):
            ray.init("local", num_cpus=1)
            arrays.append(ray.get(ray.put(np.full(200_000, fill))))
            ray.shutdown()
        print(*(array.sum() for array in arrays))
        """,
    )

    assert stdout.split() == ["200000", "400000"]
    assert "BufferError" not in stderr
    assert "leaked" not in stderr


@both_sizes
def test_containers_keep_the_refs_inside_them_alive(size):
    outer = ray.put([echo.remote({"inner": ray.put(np.arange(size))})])
    reuse_freed_memory()
    [middle] = ray.get(outer)
    inner = ray.get(middle)["inner"]
    del outer, middle
    reuse_freed_memory()

    assert np.array_equal(ray.get(inner), np.arange(size))


@both_sizes
def test_a_waiting_task_keeps_its_arguments_alive(gate, size):
    @ray.remote
    def total(_, array, refs):
        return array.sum() + ray.get(refs[0]).sum()

    delay = ray.remote(num_cpus=0)(lambda: gate.pass_through()).remote()
    result = total.remote(delay, ray.put(np.ones(size)), [ray.put(np.ones(size))])
    reuse_freed_memory()
    gate.open()

    assert ray.get(result) == 2 * size


@both_sizes
def test_an_actor_keeps_a_ref_alive_that_another_handed_on(size):
    @ray.remote
    def hand_on(box, refs):
        ray.get(box.set.remote(refs))

    box = Box.remote()
    ray.get(hand_on.remote(box, [ray.put(np.arange(size))]))
    reuse_freed_memory()

    [ref] = ray.get(box.get.remote())
    assert np.array_equal(ray.get(ref), np.arange(size))


def test_a_closure_keeps_its_ref_alive():
    ref = ray.put(np.arange(LARGE))
    fetch = ray.remote(lambda: ray.get(ref))
    ray.get(fetch.remote())
    ref = None  # Only the pickled function has it now.
    reuse_freed_memory()

    for array in ray.get([fetch.remote() for _ in range(4)]):
        assert np.array_equal(array, np.arange(LARGE))


@pytest.mark.parametrize("pickler", [pickle, ray.cloudpickle], ids=["pickle", "cloudpickle"])
def test_a_ref_pickled_by_the_user_stays_alive(pickler):
    data = pickler.dumps([ray.put("small"), ray.put(np.arange(LARGE))])
    reuse_freed_memory()

    small, large = ray.get(ray.remote(lambda: ray.get(pickle.loads(data))).remote())
    assert small == "small"
    assert np.array_equal(large, np.arange(LARGE))


def test_a_returned_ref_is_the_same_ref_and_is_not_resolved():
    ref = ray.put("value")
    returned = ray.get(ray.remote(lambda refs: refs[0]).remote([ref]))

    assert isinstance(returned, ray.ObjectRef)
    assert returned == ref != ray.put("value")
    assert {ref: "found"}[returned] == "found"
    assert returned.hex() == ref.binary().hex()


@both_sizes
def test_a_finished_object_outlives_the_worker_that_made_it(size):
    def make():
        refs = [ray.put(np.arange(size)), echo.remote(np.arange(size))]
        ray.get(refs)
        return refs

    maker = Box.remote()
    pid, refs = ray.get([maker.pid.remote(), maker.run.remote(make)])
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)
    reuse_freed_memory()

    for array in ray.get([*refs, echo.remote(refs[0])]):
        assert np.array_equal(array, np.arange(size))


def test_a_pending_ref_fails_when_its_submitter_crashes(gate):
    submitter = Box.remote()
    pid = ray.get(submitter.pid.remote())
    pending = ray.get(
        submitter.run.remote(lambda: ray.remote(lambda: gate.pass_through()).remote())
    )
    dependent = echo.remote(pending)
    gate.wait_for_arrivals()

    os.kill(pid, signal.SIGKILL)

    with pytest.raises(OwnerDiedError, match=pending.hex()):
        ray.get(pending)
    with pytest.raises(OwnerDiedError):
        ray.get(dependent)


def test_refs_and_handles_of_an_earlier_runtime_are_refused():
    small, large, box = ray.put("old"), ray.put(np.arange(LARGE)), Box.remote()
    ray.get([echo.remote(1), box.set.remote("old")])
    ray.shutdown()
    ray.init("local", num_cpus=2)
    fresh_ref, fresh_box = ray.put("new"), Box.remote()  # These must not be mistaken for the old.

    uses = [
        lambda: ray.get(small, timeout=10),
        lambda: ray.get(large, timeout=10),
        lambda: ray.get(echo.remote(small), timeout=10),
        lambda: ray.get(box.get.remote(), timeout=10),
        lambda: ray.kill(box),
    ]
    for use in uses:
        with pytest.raises((RayError, ValueError), match="shutdown"):
            use()

    fresh_box.set.remote(echo.remote(fresh_ref))
    assert ray.get(fresh_box.get.remote()) == "new"
