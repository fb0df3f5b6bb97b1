"""What is known of a job. The REST API and the history hold these as JSON."""

from __future__ import annotations

import builtins
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any

import msgspec


class JobStatus(str, Enum):
    """A job is PENDING while it waits to start or to be retried. The last three are final."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"

    def __str__(self) -> str:
        return self.value

    def is_terminal(self) -> bool:
        """Whether a job with this status has ended."""
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)


class JobType(str, Enum):
    """Whether a job was submitted, or is a program that joined the cluster by itself."""

    SUBMISSION = "SUBMISSION"
    DRIVER = "DRIVER"


class JobErrorType(str, Enum):
    """Why a job has failed. Its supervisor is the actor that runs its entrypoint."""

    RUNTIME_ENV_SETUP_FAILURE = "RUNTIME_ENV_SETUP_FAILURE"
    JOB_SUPERVISOR_ACTOR_START_TIMEOUT = "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"
    JOB_SUPERVISOR_ACTOR_START_FAILURE = "JOB_SUPERVISOR_ACTOR_START_FAILURE"
    JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE = "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE"
    JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE = "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE"
    JOB_SUPERVISOR_ACTOR_DIED = "JOB_SUPERVISOR_ACTOR_DIED"
    JOB_ENTRYPOINT_COMMAND_START_ERROR = "JOB_ENTRYPOINT_COMMAND_START_ERROR"
    JOB_ENTRYPOINT_COMMAND_ERROR = "JOB_ENTRYPOINT_COMMAND_ERROR"


@dataclass(kw_only=True)
class _Model:
    """Ray's are pydantic models, which programs turn into dicts and JSON with these methods."""

    def model_dump(self) -> builtins.dict[str, Any]:
        """The fields, as a dict."""
        return asdict(self)

    def model_dump_json(self) -> str:
        """The fields, as JSON."""
        return msgspec.json.encode(self).decode()

    dict, json = model_dump, model_dump_json


@dataclass(kw_only=True)
class DriverInfo(_Model):
    """The process of a job that has called `init`. Its `id` is the job's `job_id`."""

    id: str
    node_ip_address: str
    pid: str


@dataclass(kw_only=True)
class JobDetails(_Model):
    """A job as the client reports it. Times are milliseconds since the epoch.

    `job_id` is None until the entrypoint calls `init`. `attempts` counts the tries so far.
    """

    type: JobType
    job_id: str | None = None
    submission_id: str | None = None
    driver_info: DriverInfo | None = None
    status: JobStatus
    entrypoint: str
    message: str | None = None
    error_type: str | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: builtins.dict[str, str] | None = None
    runtime_env: builtins.dict[str, Any] | None = None
    driver_agent_http_address: str | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None
    attempts: int = 0


@dataclass
class JobInfo:
    """Ray's older description of a submitted job. The client returns `JobDetails`."""

    status: JobStatus
    entrypoint: str
    message: str | None = None
    error_type: JobErrorType | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: dict[str, str] | None = None
    runtime_env: dict[str, Any] | None = None
    entrypoint_num_cpus: int | float | None = None
    entrypoint_num_gpus: int | float | None = None
    entrypoint_memory: int | None = None
    entrypoint_resources: dict[str, float] | None = None
    driver_agent_http_address: str | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None

    def __post_init__(self) -> None:
        self.status = JobStatus(self.status)

    def to_json(self) -> dict[str, Any]:
        """The fields, as data that `json.dumps` takes."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields

    @classmethod
    def from_json(cls, json_dict: dict[str, Any]) -> JobInfo:
        """The reverse of `to_json`."""
        return msgspec.convert(json_dict, cls)
