"""`writable_args`: a call may change its arrays, and nobody else sees that."""

import numpy as np
import pytest

import localray as ray

both_sizes = pytest.mark.parametrize("size", [10, 100_000])


def increment(array):
    array += 1
    return int(array.sum())


@both_sizes
def test_each_call_gets_its_own_copy(runtime, size):
    task = ray.remote(writable_args=True)(increment)
    nested = ray.remote(writable_args=True)(lambda box: increment(box["array"]))
    array = np.zeros((2, size // 2), dtype=int, order="F")
    shared = ray.put(array)
    read_only = ray.get(shared)

    for argument in (array, shared, shared, read_only, ray.put(read_only)):
        assert ray.get([task.remote(argument), task.remote(array=argument)]) == [size, size]
    assert ray.get(nested.remote({"array": read_only, "bytes like opcodes": b"\x97\x98"})) == size
    assert not ray.get(shared).any()


def test_other_arguments_are_unchanged(runtime):
    array = ray.get(ray.put(np.zeros(3)))
    echo = ray.remote(writable_args=True)(lambda *args: (args[0] is args[1], args[2:]))
    ref = ray.put(1)
    assert ray.get(echo.remote(array, array, b"\x97\x98", [ref])) == (True, (b"\x97\x98", [ref]))


@both_sizes
def test_the_error_without_it_names_the_option(runtime, size):
    with pytest.raises(ValueError, match=r"read-only, because .*writable_args=True"):
        ray.get(ray.remote(increment).remote(np.zeros(size)))


def test_an_actor_sets_it_for_its_constructor_and_methods(runtime):
    class Plain:
        def __init__(self, array):
            self.was_writable = array.flags.writeable

        def check(self, array):
            return self.was_writable, array.flags.writeable

    class Async(Plain):
        async def check(self, array):
            return self.was_writable, array.flags.writeable

    array = np.zeros(3)
    for cls, default in (Plain, True), (Async, True), (Plain, False):
        actor = ray.remote(writable_args=default)(cls).remote(array)
        assert ray.get(actor.check.remote(array)) == (default, default)
        opposite = actor.check.options(writable_args=not default)
        assert ray.get(opposite.remote(array)) == (default, not default)
