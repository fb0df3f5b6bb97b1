"""The rows of tasks: calls as their callers recorded them, and the creation of each actor."""

from collections.abc import Iterator

from localray.client import errors
from localray.core import resources
from localray.core.ids import JOB_ID_SIZE, creation_task_id
from localray.protocol import history
from localray.protocol.messages import Inspect, ListTasks, TaskHistory
from localray.protocol.specs import TaskRecord
from localray.protocol.values import CALLER_ENDED, INPUT_FAILED, Failure
from localray.util.state.query import Row
from localray.util.state.source import Ask
from localray.util.state.tables import death_of

_ERROR_TYPES = {
    CALLER_ENDED: "WORKER_DIED",
    INPUT_FAILED: "TASK_EXECUTION_EXCEPTION",
    "ActorDiedError": "ACTOR_DIED",
    "ActorPlacementGroupRemoved": "ACTOR_PLACEMENT_GROUP_REMOVED",
    "ActorUnavailableError": "ACTOR_UNAVAILABLE",
    "ActorUnschedulableError": "ACTOR_UNSCHEDULABLE_ERROR",
    "LocalRayletDiedError": "LOCAL_RAYLET_DIED",
    "NodeDiedError": "NODE_DIED",
    "OutOfMemoryError": "OUT_OF_MEMORY",
    "RayTaskError": "TASK_EXECUTION_EXCEPTION",
    "RuntimeEnvSetupError": "RUNTIME_ENV_SETUP_FAILED",
    "TaskCancelledError": "TASK_CANCELLED",
    "TaskPlacementGroupRemoved": "TASK_PLACEMENT_GROUP_REMOVED",
    "TaskTimeoutError": "TASK_TIMED_OUT",
    "TaskUnschedulableError": "TASK_UNSCHEDULABLE_ERROR",
    "WorkerCrashedError": "WORKER_DIED",
}


def tasks(ask: Ask) -> Iterator[Row]:
    records = attempts(ask(ListTasks()))
    workers = {worker["worker_id"]: worker for worker in ask(Inspect("workers"))}
    yield from map(_creation, ask(Inspect("actors")))
    for record in records:
        yield _call(record, workers.get(record.worker.hex(), {}))


def attempts(batches: list[TaskHistory]) -> list[TaskRecord]:
    """An attempt that ends while control is asking around is reported both ways."""
    latest: dict[tuple[bytes, int], TaskRecord] = {}
    for records in history.unpack(batches):
        for record in records:
            key = (record.id, record.attempt)
            if record.ended or key not in latest:
                latest[key] = record
    return sorted(latest.values(), key=lambda record: (record.submitted, record.attempt))


def _call(record: TaskRecord, worker: Row) -> Row:
    label, needs = record.label, record.label.needs
    return {
        "task_id": record.id.hex(),
        "attempt_number": record.attempt,
        "name": label.name,
        "func_or_class_name": label.function,
        "type": "ACTOR_TASK" if label.actor else "NORMAL_TASK",
        "state": record.state,
        "job_id": record.id[-JOB_ID_SIZE:].hex(),
        "actor_id": label.actor.hex() or None,
        "parent_task_id": record.parent.hex() or None,
        "node_id": worker.get("node_id"),
        "worker_id": record.worker.hex() or None,
        "worker_pid": worker.get("pid"),
        "language": "PYTHON",
        "required_resources": resources.to_floats(needs.resources if needs else ()),
        "placement_group_id": needs and (needs.placement.group.hex() or None),
        "runtime_env_info": needs and {"serialized_runtime_env": needs.env},
        "creation_time_ms": _milliseconds(record.submitted),
        "start_time_ms": _milliseconds(record.started),
        "end_time_ms": _milliseconds(
            record.started + record.seconds if record.started else record.ended
        ),
        **error_columns(record.failure, record.exit_reason),
    }


def _creation(actor: Row) -> Row:
    failure = None if actor["was_constructed"] else death_of(actor)
    if failure and isinstance(failure.cause, Failure):  # The constructor raised.
        failure = failure.cause
    name = f"{actor['class_name']}.__init__"
    return {
        "task_id": creation_task_id(bytes.fromhex(actor["actor_id"])).hex(),
        "attempt_number": 0,
        "name": name,
        "func_or_class_name": name,
        "type": "ACTOR_CREATION_TASK",
        "state": _creation_state(actor),
        "job_id": actor["job_id"],
        "actor_id": actor["actor_id"],
        "parent_task_id": None,
        "node_id": actor["node_id"],
        "worker_id": actor["worker_id"],
        "worker_pid": actor["pid"] or None,
        "language": "PYTHON",
        "required_resources": actor["required_resources"],
        "placement_group_id": actor["placement_group_id"],
        "runtime_env_info": {"serialized_runtime_env": actor["serialized_runtime_env"]},
        "creation_time_ms": None,
        "start_time_ms": None,
        "end_time_ms": None,
        **error_columns(failure),
    }


def _creation_state(actor: Row) -> str:
    if actor["was_constructed"]:
        return "FINISHED"
    if actor["state"] == "DEAD":
        return "FAILED"
    if actor["state"] == "DEPENDENCIES_UNREADY":
        return "PENDING_ARGS_AVAIL"
    return "RUNNING" if actor["worker_id"] else "PENDING_NODE_ASSIGNMENT"


def error_columns(failure: Failure | None, exit_reason: str = "") -> Row:
    if failure is None:
        return {"error_type": None, "error_message": None}
    if failure.kind == INPUT_FAILED:
        message = f"One of its arguments could not be computed:\n{failure.message}"
    elif failure.kind == CALLER_ENDED:
        message = failure.message
    elif failure.kind == "RayTaskError":
        message = f"User exception:\n{errors.build(failure)}"
    else:
        message = str(errors.build(failure))
    if exit_reason:
        message += (
            "\n\nSystem error:\nIntentionalSystemExit: Worker exits with an exit code 0. "
            f"Exited because {exit_reason}"
        )
    return {"error_type": _ERROR_TYPES.get(failure.kind, failure.kind), "error_message": message}


def _milliseconds(seconds: float) -> int | None:
    return int(seconds * 1000) or None
