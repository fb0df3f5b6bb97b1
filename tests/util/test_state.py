"""The state API."""

import os
import signal
import time

import msgspec
import numpy as np
import psutil
import pytest

import localray as ray
from localray.cluster_utils import Cluster
from localray.protocol import history
from localray.protocol.specs import TaskLabel, TaskRecord
from localray.util import state
from localray.util.state.tasks import attempts
from tests.support import run_driver, wait_until


@ray.remote
def echo(value=None):
    return value


@ray.remote
def hold(gate):
    gate.pass_through()


@ray.remote
def fail():
    raise ValueError("no good")


@ray.remote
class Box:
    def __init__(self, on_start=None):
        if on_start:
            on_start()

    def pid(self):
        return os.getpid()


def named(name):
    return state.list_tasks(filters=[("name", "=", name)], detail=True)


def states(name):
    return [task.state for task in named(name)]


def test_a_finished_task_says_where_when_and_for_whom_it_ran(runtime):
    @ray.remote(num_cpus=0.5)
    def child():
        context = ray.get_runtime_context()
        return context.get_task_id(), context.get_worker_id(), os.getpid()

    @ray.remote
    def parent():
        return ray.get_runtime_context().get_task_id(), *ray.get(child.options(name="c").remote())

    before = int(time.time() * 1000)
    parent_id, *ids = ray.get(parent.remote())

    (task,) = named("c")
    assert [task.task_id, task.worker_id, task.worker_pid] == ids
    assert (task.state, task.type, task.error_type) == ("FINISHED", "NORMAL_TASK", None)
    assert task.func_or_class_name.endswith("child")
    assert (task.parent_task_id, task.node_id) == (parent_id, runtime["node_id"])
    assert task.job_id == ray.get_runtime_context().get_job_id()
    assert task.required_resources == {"CPU": 0.5}
    assert before <= task.creation_time_ms <= task.end_time_ms
    assert before <= task.start_time_ms <= task.end_time_ms


def test_unfinished_tasks_say_what_they_wait_for(runtime, gate):
    running = hold.remote(gate)
    waiting = echo.options(name="input").remote(running)
    echo.options(name="room", resources={"absent": 1}).remote()
    gate.wait_for_arrivals()

    assert states("hold") == ["RUNNING"]
    assert states("input") == ["PENDING_ARGS_AVAIL"]
    assert states("room") == ["PENDING_NODE_ASSIGNMENT"]

    gate.open()
    ray.get(waiting)
    assert states("hold") == states("input") == ["FINISHED"]


def test_each_attempt_is_a_row(runtime, gate):
    @ray.remote(retry_exceptions=True)
    def flaky():
        attempt = gate.arrive()
        if attempt == 1:
            os._exit(1)
        assert attempt == 3

    ray.get(ref := flaky.remote())

    assert [(t.attempt_number, t.state, t.error_type) for t in state.get_task(ref)] == [
        (0, "FAILED", "WORKER_DIED"),
        (1, "FAILED", "TASK_EXECUTION_EXCEPTION"),
        (2, "FINISHED", None),
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_an_attempt_that_is_reported_twice_counts_as_ended(order):
    running = TaskRecord(b"id", TaskLabel("f", "f"), "RUNNING", 0, b"", 1.0)
    ended = msgspec.structs.replace(running, state="FINISHED", ended=2.0)
    batches = [history.pack([msgspec.structs.replace(record)]) for record in (running, ended)]

    assert attempts(batches[::order]) == [ended]


def test_failed_tasks_carry_their_errors(runtime):
    failed = fail.options(name="first").remote()
    last = ray.remote(max_calls=1)(lambda: 1 / 0).options(name="last").remote()
    cancelled = echo.options(name="cancelled", resources={"absent": 1}).remote()
    ray.cancel(cancelled)
    for ref in (echo.remote(failed), last, cancelled):
        with pytest.raises(ray.exceptions.RayError):
            ray.get(ref)

    assert named("first")[0].error_message.startswith("User exception:\nray::")
    assert named("first")[0].error_message.endswith("ValueError: no good")
    assert "no good" in named("echo")[0].error_message
    assert named("cancelled")[0].error_type == "TASK_CANCELLED"
    own, system = named("last")[0].error_message.split("\n\nSystem error:\n")
    assert own.endswith("division by zero")
    assert "max_calls=1" in system


def test_a_task_can_leave_no_history(runtime):
    ray.get([echo.options(enable_task_events=False).remote(), echo.options(name="kept").remote()])

    assert [task.name for task in state.list_tasks()] == ["kept"]


def test_an_actor_and_its_creation_go_through_their_states(runtime, gate):
    box = Box.options(name="box").remote(gate.pass_through)
    id = box._actor_id.hex()
    (pid,) = gate.wait_for_arrivals()
    assert (state.get_actor(id).state, states("Box.__init__")) == ("PENDING_CREATION", ["RUNNING"])

    gate.open()
    ray.get(box.pid.remote())
    actor = state.get_actor(id)
    assert (actor.state, actor.class_name, actor.name, actor.pid) == ("ALIVE", "Box", "box", pid)
    assert [(t.type, t.state) for t in state.list_tasks(filters=[("actor_id", "=", id)])] == [
        ("ACTOR_CREATION_TASK", "FINISHED"),
        ("ACTOR_TASK", "FINISHED"),
    ]

    ray.kill(box)
    actor = state.get_actor(id)
    assert actor.state == "DEAD"
    assert "ray.kill" in actor.death_cause["actor_died_error_context"]["error_message"]


def test_a_constructor_that_raises_fails_the_creation_task(runtime, tmp_path):
    def on_start():
        (tmp_path / "id").write_text(ray.get_runtime_context().get_task_id())
        raise ValueError("no good")

    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(Box.remote(on_start).pid.remote())

    task = state.get_task((tmp_path / "id").read_text())
    assert (task.state, task.error_type) == ("FAILED", "TASK_EXECUTION_EXCEPTION")
    assert "no good" in task.error_message
    assert "no good" in str(state.get_actor(task.actor_id).death_cause)


def test_rows_are_filtered_limited_and_read_either_way(runtime):
    ray.get([echo.options(name=name).remote() for name in "abc"])

    def names(*filters, **options):
        return "".join(task["name"] for task in state.list_tasks(filters=filters, **options))

    assert names() == "abc"
    assert names(("NAME", "=", "B"), _explain=True) == "b"
    assert names(("name", "!=", "a"), limit=1) == "b"
    assert names(("name", "!=", "a"), ("name", "!=", "b"), ("state", "=", "finished")) == "c"
    assert names(("attempt_number", "=", "0"), ("actor_id", "=", None)) == "abc"
    assert names(("attempt_number", "=", 1)) == ""
    assert len(state.list_nodes(filters=[("is_head_node", "=", "true")])) == 1

    brief, full = (state.list_tasks(detail=detail)[0] for detail in (False, True))
    assert brief.state == brief["state"] == brief.get("state") == brief.asdict()["state"]
    assert (brief.required_resources, full.required_resources) == (None, {"CPU": 1})
    assert state.get_task(brief.task_id) == full
    assert state.get_task("00") is state.get_actor("00") is state.get_node("00") is None


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"filters": [("stat", "=", "x")]}, ValueError, "Did you mean 'state'"),
        ({"filters": [("state", "==", "x")]}, ValueError, "'=' or '!='"),
        ({"filters": ("state", "=", "x")}, ValueError, "must be a list such as"),
        ({"limit": 0}, ValueError, "at least 1"),
        ({"limit": "9"}, TypeError, "limit must be an int"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"address": "nonsense"}, ValueError, "malformed"),
        ({}, ConnectionError, "Could not find any running cluster"),
    ],
)
def test_a_bad_question_is_refused_and_starts_nothing(options, error, text):
    with pytest.raises(error, match=text):
        state.list_actors(**options)
    assert not ray.is_initialized()


def test_a_cluster_is_asked_without_joining_it():
    with Cluster(initialize_head=True) as cluster:
        node = cluster.add_node(resources={"disk": 2}, labels={"zone": "b"})
        row = state.get_node(node.node_id, address=cluster.address)
        assert (row.state, row.labels["zone"], row.resources_total["disk"]) == ("ALIVE", "b", 2)

        cluster.remove_node(node)

        assert [(n.is_head_node, n.state, n.state_message) for n in state.list_nodes()] == [
            (True, "ALIVE", None),
            (False, "DEAD", "it was removed"),
        ]
        assert state.list_jobs() == state.list_tasks() == []


def test_a_silent_cluster_times_out():
    with Cluster(initialize_head=True, connect=True) as cluster:
        control = psutil.Process(cluster.head_node.pid).parent()
        control.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: control.status() == psutil.STATUS_STOPPED, "control has stopped")
            with pytest.raises(TimeoutError, match="did not answer"):
                state.list_nodes(timeout=0.05)
        finally:
            control.send_signal(signal.SIGCONT)


def test_a_job_and_its_history_outlast_its_driver(runtime, tmp_path):
    source = f"""
        import localray as ray
        ray.init({runtime["address"]!r})
        ray.get(ray.remote(lambda: 1).options(name="theirs").remote())
    """
    run_driver(tmp_path, source)

    wait_until(lambda: state.list_jobs()[1].status == "SUCCEEDED", "the job has ended")
    ours, theirs = state.list_jobs()
    assert (ours.status, ours.driver_info["pid"]) == ("RUNNING", str(os.getpid()))
    assert [task.job_id for task in named("theirs")] == [theirs.job_id]
    drivers = state.list_workers(filters=[("worker_type", "=", "DRIVER")])
    assert [driver.is_alive for driver in drivers] == [True, False]


def test_a_dead_worker_says_how_it_ended(runtime):
    box = Box.remote()
    filters = [("pid", "=", pid := ray.get(box.pid.remote()))]
    assert state.list_workers(filters=filters)[0].is_alive

    os.kill(pid, signal.SIGKILL)

    filters.append(("is_alive", "=", False))
    (worker,) = wait_until(lambda: state.list_workers(filters=filters, detail=True), "it is dead")
    assert "SIGKILL" in worker.exit_detail


@pytest.mark.init(_system_config={"record_ref_creation_sites": True})
def test_stored_objects_are_listed_until_they_are_freed(runtime):
    refs = [ray.put(np.zeros(2**20, np.uint8)) for _ in range(2)]

    rows = state.list_objects()
    assert [row.object_id for row in rows] == [ref.hex() for ref in refs]
    assert all(row.object_size >= 2**20 and __file__ in row.call_site for row in rows)
    summary = state.summarize_objects()["cluster"]
    assert summary["total_size_mb"] == pytest.approx(2, abs=0.01)
    assert summary["summary"][rows[0].call_site]["total_objects"] == 2

    refs.clear()
    wait_until(lambda: not state.list_objects(), "the objects are freed")


def test_placement_groups_show_their_bundles(runtime):
    placed = ray.util.placement_group([{"CPU": 1}], name="placed", lifetime="detached")
    assert placed.wait()
    ray.util.placement_group([{"absent": 1}], name="waiting")

    row = state.get_placement_group(placed.id.hex())
    assert (row.state, row.is_detached) == ("CREATED", True)
    assert [(b["unit_resources"], b["node_id"]) for b in row.bundles] == [
        ({"CPU": 1}, runtime["node_id"])
    ]
    ray.util.remove_placement_group(placed)
    rows = state.list_placement_groups()
    assert {row.name: row.state for row in rows} == {"placed": "REMOVED", "waiting": "PENDING"}


def test_summaries_count_everything_whatever_the_default_limit(runtime):
    boxes = [Box.remote(), Box.remote()]
    ray.get([echo.remote() for _ in range(150)] + [box.pid.remote() for box in boxes])
    ray.kill(boxes[0])

    tasks, actors = state.summarize_tasks()["cluster"], state.summarize_actors()["cluster"]
    assert len(state.list_tasks()) == 100
    assert tasks["summary"]["echo"]["state_counts"] == {"FINISHED": 150}
    assert [tasks[f"total_{n}"] for n in ("tasks", "actor_tasks", "actor_scheduled")] == [150, 2, 2]
    assert actors["summary"]["Box"]["state_counts"] == {"ALIVE": 1, "DEAD": 1}
