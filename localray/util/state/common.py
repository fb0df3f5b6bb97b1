"""The rows of the state API, with Ray's names. Columns that default to None need `detail=True`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

__all__ = [
    "ActorState",
    "ClusterEventState",
    "JobState",
    "NodeState",
    "ObjectState",
    "PlacementGroupState",
    "RuntimeEnvState",
    "StateSchema",
    "TaskState",
    "WorkerState",
]


@dataclass
class StateSchema:
    """A row. `row["state"]` and `row.state` are the same."""

    def __getitem__(self, column: str) -> Any:
        return vars(self)[column]

    def __contains__(self, column: str) -> bool:
        return column in vars(self)

    def get(self, column: str, default: Any = None) -> Any:
        return vars(self).get(column, default)

    def asdict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass
class TaskState(StateSchema):
    """One attempt of a task, of an actor's method or of an actor's creation."""

    task_id: str
    attempt_number: int
    name: str
    func_or_class_name: str
    type: str
    state: str
    error_type: str | None
    job_id: str
    actor_id: str | None
    parent_task_id: str | None
    node_id: str | None
    worker_id: str | None
    worker_pid: int | None
    error_message: str | None = None
    language: str | None = None
    required_resources: dict[str, float] | None = None
    placement_group_id: str | None = None
    runtime_env_info: dict[str, str] | None = None
    creation_time_ms: int | None = None
    start_time_ms: int | None = None
    end_time_ms: int | None = None


@dataclass
class ActorState(StateSchema):
    actor_id: str
    class_name: str
    state: str
    job_id: str
    name: str
    ray_namespace: str
    node_id: str | None
    pid: int
    is_detached: bool | None = None
    num_restarts: int | None = None
    required_resources: dict[str, float] | None = None
    placement_group_id: str | None = None
    serialized_runtime_env: str | None = None
    death_cause: dict[str, Any] | None = None
    num_restarts_due_to_node_preemption: int | None = None


@dataclass
class NodeState(StateSchema):
    node_id: str
    node_ip: str
    node_name: str
    is_head_node: bool
    state: str
    state_message: str | None
    resources_total: dict[str, float]
    labels: dict[str, str]


@dataclass
class ObjectState(StateSchema):
    """A value in the object store."""

    object_id: str
    object_size: int
    call_site: str
    ip: str


@dataclass
class PlacementGroupState(StateSchema):
    placement_group_id: str
    name: str
    creator_job_id: str
    state: str
    is_detached: bool | None = None
    bundles: list[dict[str, Any]] | None = None
    stats: dict[str, Any] | None = None


@dataclass
class RuntimeEnvState(StateSchema):
    """A runtime environment that workers of a node are running in."""

    runtime_env: dict[str, Any]
    success: bool
    node_id: str
    ref_cnt: int | None = None  # How many workers.
    error: str | None = None


@dataclass
class WorkerState(StateSchema):
    """A worker or a driver."""

    worker_id: str
    worker_type: str
    is_alive: bool
    node_id: str
    ip: str
    pid: int
    exit_detail: str | None = None


@dataclass
class JobState(StateSchema):
    job_id: str | None  # A submitted job has one once its entrypoint has called `init`.
    submission_id: str | None
    type: str
    status: str
    entrypoint: str
    driver_info: dict[str, str] | None
    message: str | None = None
    error_type: str | None = None
    start_time: int | None = None
    end_time: int | None = None


@dataclass
class ClusterEventState(StateSchema):
    """Something that has happened to a node, a job, an actor or a worker."""

    event_id: str
    time: str
    severity: str
    source_type: str
    subject: str
    message: str
    custom_fields: dict[str, str] | None = None
