"""What Ray's docstrings and argument checks say of the core's calls. Both engines run these."""

import functools
import sys
import warnings

import pytest

import localray as ray
from localray.autoscaler.sdk import request_resources
from localray.dag import InputNode, MultiOutputNode
from localray.job_config import JobConfig
from localray.util.annotations import Deprecated, DeveloperAPI, PublicAPI, RayDeprecationWarning
from tests.support import PATIENCE


def get(refs):
    return ray.get(refs, timeout=PATIENCE)


def doubling(function):
    function.__ray_invocation_decorator__ = lambda submit: (
        lambda args, kwargs: submit([2 * args[0]], kwargs)
    )
    return function


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@ray.remote
def echo(value=0):
    return value


class Box:
    LIMIT = 3

    def __init__(self, value=0):
        self.value = value

    def read(self, added=0):
        return self.value + added

    def pair(self):
        return 1, 2

    @doubling
    def doubled(self, value):
        return value

    @logged
    def count(self, n):
        yield from (number for number in range(n))  # Ray calls `send`, which `range` lacks.


RemoteBox = ray.remote(Box)


def test_the_underscored_remote_takes_arguments_and_options(runtime):
    box = RemoteBox._remote([4], num_cpus=0)

    assert get([echo._remote(), echo._remote([1]), echo._remote(kwargs={"value": 2})]) == [0, 1, 2]
    assert get(echo._remote(((5, 6),), {}, num_returns=2, max_calls=0)) == [5, 6]
    assert get([box.read._remote(), box.read._remote([1], name="one")]) == [4, 5]
    assert get(box.pair._remote(num_returns=2)) == [1, 2]


def test_an_invocation_decorator_runs_in_the_caller(runtime):
    task, box = ray.remote(doubling(lambda value: value)), RemoteBox.remote()
    from_a_task = ray.remote(lambda box: ray.get(box.doubled.remote(5)))

    assert get([task.remote(1), task.options(num_cpus=0).remote(2)]) == [2, 4]
    assert get([box.doubled.remote(3), box.doubled.options(name="a").remote(4)]) == [6, 8]
    assert get(from_a_task.remote(box)) == 10


def test_the_plain_function_and_class_can_be_reached():
    task = ray.remote(num_cpus=2)(logged)

    assert (task._function(abs)(-1), task._default_options) == (1, {"num_cpus": 2})
    assert task._function_name == f"{__name__}.logged"
    assert RemoteBox.__ray_actor_class__ is Box
    assert RemoteBox.__ray_metadata__.modified_class(2).read() == 2
    assert {"LIMIT", "read", "options", "remote"} <= set(dir(RemoteBox))
    assert ray.actor.ActorProxy[Box]


def test_options_that_change_nothing_are_accepted(runtime):
    task = echo.options(_labels={"a": "b"}, object_store_memory=None, _num_objects_per_yield=1)
    box = RemoteBox.options(
        _labels={"a": "b"}, enable_tensor_transport=False, max_concurrency=0
    ).remote(2)
    call = box.read.options(_labels={"a": "b"}, tensor_transport=None, concurrency_group="")

    assert get([task.remote(1), call.remote()]) == [1, 2]
    assert ray.get(ray.put(3, _owner=None, _tensor_transport=None), _use_object_store=True) == 3
    with pytest.warns(DeprecationWarning, match="object_store_memory"):
        RemoteBox.options(object_store_memory=1000)


def test_a_bool_or_a_whole_float_counts_as_its_number(runtime):
    assigned = ray.remote(lambda: ray.get_runtime_context().get_assigned_resources())

    ref = assigned.options(num_cpus=True, num_gpus=False, max_retries=True).remote()

    assert ray.wait([ref], num_returns=1.0) == ([ref], [])
    assert get(ref) == {"CPU": 1}


def test_get_takes_a_timeout_of_minus_one_for_none(runtime):
    assert ray.get(echo.remote(1), timeout=-1) == 1


def test_an_empty_dict_of_resources_gives_an_actor_no_cpu(runtime):
    box = RemoteBox.options(resources={}).remote()

    assigned = box.__ray_call__.remote(lambda _: ray.get_runtime_context().get_assigned_resources())

    assert get(assigned) == {}


def test_a_method_may_have_its_options_as_attributes(runtime):
    class Pairs:
        def pair(self):
            return 1, 2

        pair.__ray_num_returns__ = 2

    first, second = ray.remote(Pairs).remote().pair.remote()

    assert get([first, second]) == [1, 2]


def test_an_async_actor_may_declare_a_concurrency_group_of_size_0(runtime):
    @ray.remote(concurrency_groups={"io": 0})
    class Reader:
        @ray.method(concurrency_group="io")
        async def fetch(self):
            pass

        async def name(self):
            return "reader"

    assert get(Reader.remote().name.remote()) == "reader"
    assert get(ray.remote(concurrency_groups=[])(Box).remote(1).read.remote()) == 1


def test_a_mistake_has_the_class_that_it_has_in_ray(runtime):
    box = RemoteBox.remote()
    for mistake, error in [
        (lambda: ray.remote(3), AssertionError),
        (lambda: ray.remote(abs, 1), AssertionError),
        (lambda: ray.method(retries=1), AssertionError),
        (lambda: box.read.options(retries=1).remote(), TypeError),
        (lambda: echo.options(num_returns="all"), TypeError),
        (lambda: echo.options(object_store_memory=1), ValueError),
        (lambda: ray.get_actor(None), ValueError),
        (lambda: ray.put(1, _owner=box), ValueError),
        (lambda: JobConfig(code_search_path="src"), TypeError),
        (lambda: request_resources(num_cpus=1.5), TypeError),
        (lambda: request_resources(bundles=[1]), TypeError),
        (lambda: request_resources(bundles=[{"CPU": "1"}]), TypeError),
        (lambda: request_resources(bundles=[{"CPU": 1}], bundle_label_selectors=[]), ValueError),
    ]:
        with pytest.raises(error):
            mistake()
    with pytest.raises(ray.actor.ActorClassInheritanceException):

        class Larger(RemoteBox):
            pass


def test_a_decorated_generator_method_can_stream(runtime):
    box = RemoteBox.remote()

    assert get(list(box.count.options(num_returns="streaming").remote(3))) == [0, 1, 2]


def test_the_next_ref_of_a_generator_can_be_awaited_with_a_timeout(runtime, gate):
    @ray.remote
    def slow():
        gate.pass_through()
        yield "late"

    refs = slow.remote()
    assert refs._next_sync(timeout_s=0).is_nil()
    gate.open()

    assert get(refs._next_sync(timeout_s=PATIENCE)) == "late"
    with pytest.raises(StopIteration):
        refs._next_sync(timeout_s=PATIENCE)


def test_a_node_of_a_graph_tells_what_was_bound(runtime):
    with InputNode() as given:
        node = echo.options(num_cpus=0).bind(value=given)
        graph = MultiOutputNode([node], {})
    call = RemoteBox.bind().read.bind(1)

    assert (list(node.get_args()), node.get_kwargs()) == ([], {"value": given})
    assert node.get_options() == {"num_cpus": 0}
    assert (call.get_method_name(), call.get_args()) == ("read", (1,))
    assert node.get_stable_uuid() == node.get_stable_uuid() != call.get_stable_uuid()
    assert get(graph.execute(7)) == [7]


def test_the_context_is_the_same_in_the_driver_and_in_a_task(runtime):
    def facts():
        context = ray.get_runtime_context()
        return context.get_session_name(), context.get_temp_dir(), context.get_accelerator_ids()

    session, _, ids = facts()

    assert get(ray.remote(facts).remote()) == facts()
    assert session.startswith("session_")
    assert ids["GPU"] == ids["TPU"] == ids["neuron_cores"] == []
    assert not runtime.address_info["webui_url"]


def test_workers_import_from_the_code_search_path(tmp_path):
    (tmp_path / "only_for_workers.py").write_text("ANSWER = 42")
    config = JobConfig(code_search_path=[str(tmp_path)])
    ray.init("local", num_cpus=1, include_dashboard=False, job_config=config)

    def answer():
        import only_for_workers

        return only_for_workers.ANSWER

    assert get(ray.remote(answer).remote()) == 42
    assert "only_for_workers" not in sys.modules


def test_errors_take_the_keywords_that_they_take_in_ray():
    errors = ray.exceptions

    assert errors.OutOfMemoryError(message="full").message == "full"
    assert str(errors.NodeDiedError(message="gone")) == "gone"
    assert errors.ActorAlreadyExistsError(error_message="taken").error_message == "taken"
    assert str(errors.RayError.from_bytes(errors.RayError("odd").to_bytes())) == "odd"
    assert issubclass(errors.ObjectFreedError, errors.ObjectLostError)
    assert ray.NodeID.from_hex(b"ab" * 28).hex() == "ab" * 28


def test_annotations_leave_what_they_mark_working():
    def make():
        return type("Tool", (), {"__doc__": "A tool.", "__init__": lambda self, size: None})

    for mark in PublicAPI, PublicAPI(stability="beta"), DeveloperAPI, DeveloperAPI(), Deprecated:
        cls = make()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert mark(cls) is cls and cls(1) and cls.__doc__.startswith("A tool.")
    for target in make(), lambda size: size:
        marked = Deprecated(message="Use a saw.", warning=True)(target)
        with pytest.warns(RayDeprecationWarning, match="Use a saw."):
            assert marked(1)
        assert "DEPRECATED" in marked.__doc__


def test_log_once_is_true_once_for_each_key(tmp_path):
    keys = [f"{tmp_path}-{name}" for name in "aab"]

    assert list(map(ray.util.log_once, keys)) == [True, False, True]


def test_dumps_debug_says_what_cannot_be_pickled():
    assert ray.cloudpickle.loads(ray.cloudpickle.dumps_debug([1])) == [1]
    with pytest.raises(TypeError, match=r"obj\[0\]"):
        ray.cloudpickle.dumps_debug([(n for n in ())])
