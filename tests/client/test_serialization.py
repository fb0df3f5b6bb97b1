"""Custom serializers, and values that cannot be pickled or unpickled."""

import io
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import localray as ray
from localray.exceptions import RaySystemError, RayTaskError
from localray.util import deregister_serializer, inspect_serializability, register_serializer


@ray.remote
def echo(value):
    return value


@ray.remote
class Box:
    def __init__(self, content=None):
        self.content = content

    def run(self, function, *args):
        return function(*args)


class Unloadable:
    def __reduce__(self):
        return int, ("cannot be rebuilt",)


@pytest.fixture
def guarded():
    """A class that pickle refuses. It is new for each test, as registrations are by class."""

    class Guarded:
        def __init__(self, value):
            self.value = value
            self.lock = threading.Lock()

    yield Guarded
    if ray.is_initialized():
        deregister_serializer(Guarded)


def register(cls):
    register_serializer(cls, serializer=lambda instance: instance.value, deserializer=cls)


def hidden_lock():
    return SimpleNamespace(
        size=1, pool=SimpleNamespace(session=SimpleNamespace(guard=threading.Lock()))
    )


def test_a_registered_serializer_covers_objects_and_arguments(runtime, guarded):
    register(guarded)
    read = ray.remote(lambda items: items[0].value)

    assert ray.get(ray.put(guarded(1))).value == 1
    assert ray.get([read.remote([guarded(2)]), read.remote(ray.put([guarded(3)]))]) == [2, 3]


def test_a_serializer_can_be_replaced_and_removed(runtime, guarded):
    register(guarded)
    first = ray.put(guarded(1))
    register_serializer(guarded, serializer=lambda g: g.value, deserializer=lambda value: -value)
    second = ray.put(guarded(2))
    deregister_serializer(guarded)

    with pytest.raises(TypeError, match="lock"):
        ray.put(guarded(3))
    assert (ray.get(first).value, ray.get(second)) == (1, -2)


def test_a_serializer_overrides_pickle_for_an_importable_class(runtime):
    register_serializer(SimpleNamespace, serializer=vars, deserializer=sorted)
    try:
        assert ray.get(echo.remote([SimpleNamespace(b=1, a=2)])) == [["a", "b"]]
        assert pickle.loads(pickle.dumps(SimpleNamespace(a=1))) == SimpleNamespace(a=1)
    finally:
        deregister_serializer(SimpleNamespace)


def test_a_serializer_does_not_cover_subclasses(runtime, guarded):
    class Special(guarded):
        pass

    register(guarded)

    with pytest.raises(TypeError, match="lock"):
        ray.put(Special(1))


def test_each_process_registers_its_own_serializers(runtime, guarded):
    register(guarded)
    box = Box.remote()

    with pytest.raises(TypeError, match="lock"):
        ray.get(box.run.remote(guarded, 1))

    box.run.remote(register, guarded)
    assert ray.get(box.run.remote(guarded, 2)).value == 2


def test_a_serializer_may_return_arrays_and_refs(runtime, guarded):
    register(guarded)
    ref = ray.put(guarded((np.arange(200_000), ray.put("inner"))))
    array, inner = ray.get(ref).value

    assert np.shares_memory(array, ray.get(ref).value[0])
    assert ray.get(inner) == "inner"


def test_pickling_hooks_may_call_put_and_get(runtime):
    class Indirect:
        def __reduce__(self):
            return (lambda ref: ray.get(ref)), (ray.put("stored aside"),)

    assert ray.get([echo.remote(Indirect()), ray.put(Indirect())]) == ["stored aside"] * 2


def test_cloudpickle_carries_closures_and_honours_serializers(runtime, guarded):
    register(guarded)
    instance = guarded(5)

    assert ray.cloudpickle.loads(ray.cloudpickle.dumps(lambda x: x + instance.value))(1) == 6


def test_inspect_serializability_passes_a_good_value():
    assert inspect_serializability(lambda: [1], print_file=io.StringIO()) == (True, set())


def test_inspect_serializability_finds_a_lock_in_a_closure():
    lock, report = threading.Lock(), io.StringIO()

    def work():
        return lock

    ok, [failure] = inspect_serializability(work, print_file=report)

    assert not ok
    assert (failure.obj, failure.path, failure.parent) == (lock, ("lock",), work)
    assert "lock" in report.getvalue()


def test_inspect_serializability_finds_a_lock_in_nested_attributes(capsys):
    value = hidden_lock()

    ok, [failure] = inspect_serializability(value)

    assert not ok
    assert failure.obj is value.pool.session.guard
    assert failure.path == ("pool", "session", "guard")
    assert failure.parent is value.pool.session
    assert "guard" in capsys.readouterr().out


@pytest.mark.parametrize(
    "submit",
    [
        lambda value: ray.put(value),
        lambda value: echo.remote(value),
        lambda value: echo.remote(value=value),
        lambda value: Box.remote(value),
        lambda value: Box.remote().run.remote(str, value),
        lambda value: ray.remote(lambda: value).remote(),
    ],
    ids=["put", "argument", "keyword", "constructor", "method", "closure"],
)
def test_a_hidden_lock_is_refused_at_once_with_its_path(runtime, submit):
    with pytest.raises(TypeError, match="Could not serialize") as caught:
        submit(hidden_lock())

    assert ray.get(echo.remote("still usable")) == "still usable"
    assert "pool.session.guard" in str(caught.value)


def test_a_refused_call_does_not_stall_the_actor(runtime):
    box = Box.remote()

    with pytest.raises(TypeError):
        box.run.remote(str, threading.Lock())

    assert ray.get(box.run.remote(str, 1)) == "1"


def test_a_refused_actor_does_not_take_its_name(runtime):
    with pytest.raises(TypeError):
        Box.options(name="box").remote(threading.Lock())

    assert ray.util.list_named_actors() == []


def test_an_unpicklable_result_fails_its_task(runtime):
    with pytest.raises(TypeError, match="lock") as caught:
        ray.get(ray.remote(lambda: threading.Lock()).remote())

    assert isinstance(caught.value, RayTaskError)


def test_a_value_that_cannot_be_unpickled_fails_each_get(runtime):
    for ref in (ray.put(Unloadable()), ray.remote(lambda: Unloadable()).remote()):
        assert ray.wait([ref]) == ([ref], [])
        for _ in range(2):
            with pytest.raises(RaySystemError, match="cannot be rebuilt"):
                ray.get(ref)


def test_an_argument_that_cannot_be_unpickled_fails_only_its_call(runtime):
    box = Box.remote()

    for ref in (echo.remote(Unloadable()), box.run.remote(str, ray.put(Unloadable()))):
        with pytest.raises(RaySystemError, match="cannot be rebuilt") as caught:
            ray.get(ref)
        assert isinstance(caught.value, RayTaskError)

    assert ray.get([echo.remote(1), box.run.remote(str, 2)]) == [1, "2"]
