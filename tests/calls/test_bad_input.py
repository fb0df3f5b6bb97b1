"""Mistakes raise where they are made, say what is wrong, and leave the runtime usable."""

import threading
from types import SimpleNamespace

import pytest

import localray as ray
from tests.support import PATIENCE


@ray.remote
def scale(value, factor=1):
    return value * factor


@pytest.fixture
def survivor(runtime):
    """A runtime that must still work, with all its CPUs, after the test's mistakes."""
    yield
    assert ray.get(scale.options(num_cpus=2).remote(ray.put(2), 3), timeout=PATIENCE) == 6


@pytest.fixture
def no_runtime():
    yield
    ray.shutdown()


def test_a_direct_call_points_to_remote():
    with pytest.raises(TypeError, match=r"cannot be called directly.*scale\.remote\(\)"):
        scale(1)


def test_arguments_are_checked_against_the_signature(survivor):
    scale.remote(1)  # A good call first, so that no cache of checked calls lets a bad one by.

    for args, kwargs, complaint in [
        ((), {}, "missing a required argument: 'value'"),
        ((), {"factor": 2}, "missing a required argument: 'value'"),
        ((1, 2, 3), {}, "too many positional arguments"),
        ((1,), {"offset": 2}, "unexpected keyword argument 'offset'"),
        ((1,), {"value": 2}, "multiple values for argument 'value'"),
    ]:
        for function in scale, scale.options(name="renamed"):
            with pytest.raises(TypeError, match=complaint):
                function.remote(*args, **kwargs)


def test_a_required_keyword_is_checked(survivor):
    with pytest.raises(TypeError, match=r"missing a required .*'unit'"):
        ray.remote(lambda value, *, unit: value).remote(1)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"num_cpu": 1}, ValueError, r"(?s)Invalid option keyword num_cpu\b.*num_cpus"),
        ({"max_restarts": 1}, ValueError, "Invalid option keyword max_restarts"),
        ({"num_cpus": -1}, ValueError, "num_cpus.*negative"),
        ({"num_gpus": -1}, ValueError, "num_gpus.*negative"),
        ({"memory": -1}, ValueError, "memory.*negative"),
        ({"resources": {"licence": -1}}, ValueError, "licence.*negative"),
        ({"num_cpus": 0.00001}, ValueError, r"num_cpus.*0\.0001"),
        ({"num_cpus": float("nan")}, ValueError, "(?i)nan"),
        ({"num_cpus": "1"}, TypeError, "num_cpus"),
        ({"resources": ["licence"]}, TypeError, "resources"),
        ({"resources": {"licence": "1"}}, TypeError, "str"),
        ({"resources": {"CPU": 1}}, ValueError, "num_cpus"),
        ({"num_returns": -1}, ValueError, "num_returns"),
        ({"num_returns": 1.5}, TypeError, "num_returns"),
        ({"max_retries": -2}, ValueError, "max_retries"),
        ({"max_calls": -1}, ValueError, "max_calls"),
        ({"retry_exceptions": KeyError}, TypeError, "retry_exceptions"),
        ({"retry_exceptions": [int]}, ValueError, "retry_exceptions"),
        ({"name": 1}, TypeError, "name"),
        ({"runtime_env": "A=1"}, TypeError, "runtime_env"),
        ({"runtime_env": {"env_vars": ["A"]}}, TypeError, "env_vars"),
        ({"runtime_env": {"env_vars": {"PORT": 80}}}, TypeError, "env_vars.*PORT"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_bad_option_is_refused_by_the_decorator_and_by_options(options, error, complaint):
    with pytest.raises(error, match=complaint):
        ray.remote(**options)(lambda: None)
    with pytest.raises(error, match=complaint):
        scale.options(**options)


def test_max_calls_belongs_in_the_decorator():
    with pytest.raises(ValueError, match="max_calls"):
        scale.options(max_calls=1)


def test_an_unknown_scheduling_strategy_lists_the_known_ones(survivor):
    with pytest.raises(ValueError, match=r"(?s)scheduling_strategy.*SPREAD"):
        scale.options(scheduling_strategy="SCATTER").remote(1)


def test_remote_takes_only_functions_and_classes():
    with pytest.raises(TypeError, match="function or a class"):
        ray.remote("scale")


def test_a_coroutine_function_cannot_be_a_task(survivor):
    async def fetch():
        pass

    with pytest.raises(ValueError, match="async def"):
        ray.remote(fetch).remote()


def test_get_takes_a_ref_or_a_list_of_refs(survivor):
    ref = ray.put(1)

    for wrong in 3, None, ref.hex(), (ref,), {"key": ref}:
        with pytest.raises(ValueError, match="ObjectRef or a list of ObjectRefs") as caught:
            ray.get(wrong)
        assert type(wrong).__name__ in str(caught.value)
    for wrong in [ref, 3], [[ref]]:
        with pytest.raises(TypeError, match="ObjectRef"):
            ray.get(wrong)


def test_get_checks_its_whole_list_before_it_waits(survivor, gate):
    pending = ray.remote(lambda: gate.pass_through()).remote()

    with pytest.raises(TypeError, match="ObjectRef"):
        ray.get([pending, 3], timeout=PATIENCE)

    gate.open()


def test_wait_takes_a_list_of_refs(survivor):
    ref = ray.put(1)

    for wrong in ref, (ref,), [ref, 3]:
        with pytest.raises(TypeError, match="expected a list of"):
            ray.wait(wrong)
    with pytest.raises(ValueError, match="unique"):
        ray.wait([ref, ref])


def test_wait_refuses_an_impossible_count_or_timeout(survivor):
    for options, complaint in [
        ({"num_returns": 2}, "num_returns"),
        ({"num_returns": 0}, "0"),
        ({"timeout": -1}, "timeout"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            ray.wait([ray.put(1)], **options)


def test_put_of_a_ref_suggests_a_list(survivor):
    with pytest.raises(TypeError, match=r"ObjectRef.*list"):
        ray.put(ray.put(1))


def test_cancel_and_kill_point_to_each_other(survivor):
    @ray.remote
    class Idle:
        pass

    with pytest.raises(TypeError, match="kill"):
        ray.cancel(Idle.remote())
    with pytest.raises(ValueError, match="cancel"):
        ray.kill(ray.put(1))


def test_an_unpicklable_value_is_refused_where_it_is_given(survivor):
    lock = threading.Lock()

    for mistake in (
        lambda: scale.remote(lock),
        lambda: scale.remote(ray.put(1), factor=[lock]),
        lambda: ray.put(lock),
        lambda: ray.remote(lambda: lock.locked()).remote(),
    ):
        with pytest.raises(TypeError, match=r"(?s)Could not serialize.*_thread\.lock"):
            mistake()


def test_an_unpicklable_argument_is_located_by_its_attribute_path(survivor):
    job = SimpleNamespace(size=1, database=SimpleNamespace(pool=SimpleNamespace()))
    job.database.pool.guard = threading.Lock()

    with pytest.raises(TypeError, match=r"database\.pool\.guard"):
        scale.remote(job)


def test_a_mistake_inside_a_task_is_that_tasks_error(survivor):
    with pytest.raises(TypeError, match="missing a required argument"):
        ray.get(ray.remote(lambda: scale.remote()).remote())


def test_a_second_init_is_refused_unless_asked_to_be_ignored(survivor):
    with pytest.raises(RuntimeError, match=r"twice.*ignore_reinit_error"):
        ray.init()

    ray.init(num_cpus=5, ignore_reinit_error=True)

    assert ray.cluster_resources()["CPU"] == 2


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"num_cpu": 2}, RuntimeError, "Unknown keyword argument.*num_cpu"),
        ({"num_cpus": -1}, ValueError, "(?i)cpu"),
        ({"num_cpus": 1.5}, ValueError, "whole number"),
        ({"num_cpus": "2"}, TypeError, "num_cpus"),
        ({"resources": {"licence": -1}}, ValueError, "licence"),
        ({"resources": {"CPU": 1}}, ValueError, "num_cpus"),
        ({"resources": ["licence"]}, TypeError, "resources"),
        ({"object_store_memory": -1}, ValueError, "object.store.memory"),
        ({"namespace": 3}, TypeError, "namespace"),
        ({"runtime_env": {"env_vars": {"PORT": 80}}}, TypeError, "env_vars.*PORT"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_bad_init_starts_nothing(no_runtime, options, error, complaint):
    with pytest.raises(error, match=complaint):
        ray.init("local", **options)

    assert not ray.is_initialized()


def test_init_works_after_a_refused_one(no_runtime):
    with pytest.raises(ValueError):
        ray.init("local", num_cpus=-1)

    ray.init("local", num_cpus=1)

    assert ray.get(scale.remote(2, 3)) == 6


def test_asking_about_the_cluster_before_init_points_to_init(no_runtime):
    for query in ray.nodes, ray.cluster_resources, ray.available_resources:
        with pytest.raises(ray.exceptions.RaySystemError, match=r"has not been started.*init\(\)"):
            query()
