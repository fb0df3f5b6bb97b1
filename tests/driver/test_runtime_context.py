"""What the driver and its tasks can find out about themselves."""

import os
import uuid

import pytest

import localray as ray
from localray.runtime_context import RuntimeContext


@ray.remote
def ask(*names):
    """The context's answer to each name, whether that is a method or a property."""
    answers = (getattr(ray.get_runtime_context(), name) for name in names)
    return [answer() if callable(answer) else answer for answer in answers]


def test_the_driver_has_ids_in_hex(runtime):
    context = ray.get_runtime_context()

    assert isinstance(context, RuntimeContext)
    for kind, text in [
        (ray.JobID, context.get_job_id()),
        (ray.NodeID, context.get_node_id()),
        (ray.WorkerID, context.get_worker_id()),
    ]:
        assert kind.from_hex(text).hex() == text
        assert not kind.from_hex(text).is_nil()


def test_the_driver_is_neither_a_task_nor_an_actor(runtime):
    context = ray.get_runtime_context()

    assert context.get_task_id() is None
    assert context.get_task_name() is None
    assert context.get_task_function_name() is None
    assert context.get_actor_id() is None
    assert context.get_actor_name() is None
    with pytest.raises(RuntimeError, match="only available in an actor"):
        _ = context.current_actor
    with pytest.raises(RuntimeError, match="only available"):
        context.is_canceled()
    with pytest.raises(AssertionError, match="only available"):
        context.get_assigned_resources()


def test_a_task_is_not_an_actor(runtime):
    assert ray.get(ask.remote("get_actor_id", "get_actor_name")) == [None, None]
    with pytest.raises(RuntimeError, match="only available in an actor"):
        ray.get(ask.remote("current_actor"))


@pytest.mark.init(namespace="orchard")
def test_tasks_at_any_depth_share_the_drivers_job(runtime):
    context = ray.get_runtime_context()
    names = "get_job_id", "get_node_id", "gcs_address", "namespace"
    nested = ray.remote(lambda: ray.get(ask.remote(*names)))

    expected = [context.get_job_id(), context.get_node_id(), context.gcs_address, "orchard"]

    assert ray.get([ask.remote(*names), nested.remote()]) == [expected, expected]
    assert context.namespace == "orchard"
    assert context.gcs_address == runtime["gcs_address"]


def test_a_job_without_a_namespace_gets_a_random_one(runtime):
    namespace = ray.get_runtime_context().namespace

    assert str(uuid.UUID(namespace)) == namespace
    assert ray.get(ask.remote("namespace")) == [namespace]


def test_each_process_has_its_own_worker_id(runtime, gate):
    @ray.remote
    def identify():
        gate.pass_through()
        return os.getpid(), ray.get_runtime_context().get_worker_id()

    refs = [identify.remote() for _ in range(10)]
    gate.wait_for_arrivals(2)
    gate.open()

    pairs = {(os.getpid(), ray.get_runtime_context().get_worker_id()), *ray.get(refs)}
    assert len({pid for pid, _ in pairs}) == len({worker for _, worker in pairs}) == len(pairs) >= 3


def test_each_task_has_its_own_id_whoever_submits_it(runtime):
    @ray.remote
    def parent():
        before = ray.get_runtime_context().get_task_id()
        children = ray.get([ask.remote("get_task_id") for _ in range(10)])
        assert ray.get_runtime_context().get_task_id() == before
        return [before, *(task_id for [task_id] in children)]

    ids = [task_id for family in ray.get([parent.remote() for _ in range(3)]) for task_id in family]

    assert len({ray.TaskID.from_hex(task_id) for task_id in ids}) == 33


def test_a_task_knows_its_name_and_its_function(runtime):
    names = "get_task_name", "get_task_function_name"

    refs = [ask.options(name=name).remote(*names) for name in (None, "first", "second", None)]

    assert ray.get(refs) == [
        [name, f"{__name__}.ask"] for name in ("ask", "first", "second", "ask")
    ]


@pytest.mark.init(resources={"licence": 1})
def test_a_task_knows_its_resources(runtime):
    for options, assigned in [
        ({}, {"CPU": 1}),
        ({"num_cpus": 0}, {}),
        (
            {"memory": 1000, "resources": {"licence": 0.5}},
            {"CPU": 1, "memory": 1000, "licence": 0.5},
        ),
    ]:
        assert ray.get(ask.options(**options).remote("get_assigned_resources")) == [assigned]


def test_a_task_that_asked_for_no_accelerator_has_none(runtime):
    [accelerators] = ray.get(ask.remote("get_accelerator_ids"))

    assert accelerators["GPU"] == []
    assert ray.get(ray.remote(lambda: ray.get_gpu_ids()).remote()) == []


def test_the_runtime_env_is_empty_by_default(runtime):
    assert ray.get_runtime_context().runtime_env == {}
    assert ray.get(ask.remote("runtime_env")) == [{}]


@pytest.mark.init(runtime_env={"env_vars": {"JOB": "1"}})
def test_the_runtime_env_is_the_merged_one(runtime):
    ref = ask.options(runtime_env={"env_vars": {"TASK": "2"}}).remote("runtime_env")

    assert ray.get(ref) == [{"env_vars": {"JOB": "1", "TASK": "2"}}]
    assert ray.get_runtime_context().runtime_env == {"env_vars": {"JOB": "1"}}
