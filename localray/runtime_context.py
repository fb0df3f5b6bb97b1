"""What a driver, a task or an actor can learn about itself."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from localray.calls.handles import ActorHandle, weak_handle
from localray.client import portability
from localray.client.client import Client
from localray.core import accelerators, resources
from localray.core.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID
from localray.driver.access import connected
from localray.runtime_env import RuntimeEnv
from localray.transport import directories

__all__ = ["RuntimeContext", "get_runtime_context"]


def get_runtime_context() -> RuntimeContext:
    """Where this code runs: its job, node, task and actor. Starts a runtime if there is none."""
    return RuntimeContext(connected())


def get_gpu_ids() -> list[int] | list[str]:
    """The ids of the GPUs assigned to this task or actor.

    As in Ray they are strings if the node was started with CUDA_VISIBLE_DEVICES, and else ints.
    """
    context = connected().context
    ids = accelerators.ids_by_kind(context.gpus)[resources.GPU]
    return ids if context.node.gpus_are_named else [int(id) for id in ids]


class _Worker(NamedTuple):
    mode: int


class RuntimeContext:
    """Each answer is about the call that is running when it is asked for."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._context = client.context

    def get_job_id(self) -> str:
        """The job's id, in hex."""
        return self._context.job_id.hex()

    def get_node_id(self) -> str:
        """The id of this process's node, in hex."""
        return self._context.node.id.hex()

    def get_worker_id(self) -> str:
        """This process's id, in hex."""
        return self._context.id.hex()

    def get_task_id(self) -> str | None:
        """None in a driver. A retry has the id of the first attempt."""
        call = self._context.current_call()
        return call.id.hex() if call else None

    def get_task_name(self) -> str | None:
        """The call's `name` option, or else its function's name. None in a driver."""
        call = self._context.current_call()
        return self._context.name_of(call) if call else None

    def get_task_function_name(self) -> str | None:
        """The running function's name, with its module. None in a driver."""
        call = self._context.current_call()
        return ".".join(self._context.function_of(call)) if call else None

    def get_actor_id(self) -> str | None:
        """The actor's id in hex, or None outside actors."""
        return self._context.actor.id.hex() if self._context.actor else None

    def get_actor_name(self) -> str | None:
        """Empty in an actor that has no name, and None outside actors."""
        return self._context.actor.name if self._context.actor else None

    def get_assigned_resources(self) -> dict[str, float]:
        """What this task or actor has reserved."""
        if not self._context.is_worker:
            raise AssertionError("get_assigned_resources() is only available in a task or actor.")
        return resources.to_floats(self._context.needs.resources)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        """The ids of the assigned devices, under "GPU", "TPU" and every other kind's name."""
        return accelerators.ids_by_kind(self._context.gpus)

    def get_session_name(self) -> str:
        """A name for this cluster that is the same on all its nodes."""
        control = self._context.access.control
        return f"session_{os.fsdecode(os.path.basename(os.path.dirname(control.path)))}"

    def get_temp_dir(self) -> str:
        """The temp directory of this process's node, whatever `_temp_dir` was."""
        return os.fsdecode(directories.temp_root())

    def get_node_dir(self) -> str:
        """A private directory that is removed with this process's node. Ray lacks this method.

        Its path is short enough for Unix sockets. The node's own files are there too, so put a
        prefix on the names of yours.
        """
        return os.fsdecode(self._context.node.directory)

    def _has_unsent_replies(self) -> bool:
        """Whether killing this actor now would lose the result of a call that has returned."""
        return self._context.has_unsent_replies()

    def get_node_labels(self) -> dict[str, str]:
        """The labels of this process's node."""
        return dict(self._context.node.labels)

    def get_placement_group_id(self) -> str | None:
        """The hex id of the group that this task or actor is in, or None."""
        return self._context.needs.placement.group.hex() or None

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        """Whether what it submits goes to its own placement group by default."""
        return self._context.needs.placement.captures

    def is_canceled(self) -> bool:
        """Whether `cancel` has been called for the running task or actor call."""
        if not self._context.is_worker:
            raise RuntimeError("is_canceled() is only available in a task or actor.")
        if self._context.actor and self._context.actor.is_async:
            portability.note_refused("is_canceled() in an async actor")
        call = self._context.current_call()
        return call is not None and call.id in self._context.cancelled

    @property
    def namespace(self) -> str:
        """The job's namespace, in which actors are named."""
        return self._context.job.namespace

    @property
    def runtime_env(self) -> RuntimeEnv:
        """The environment in effect here, with what it has inherited."""
        return RuntimeEnv.deserialize(self._context.scope.env)

    def get_runtime_env_string(self) -> str:
        """`runtime_env` as JSON."""
        return self.runtime_env.serialize()

    @property
    def gcs_address(self) -> str:
        """The cluster's address, as `init` takes it."""
        return self._context.address

    @property
    def current_actor(self) -> ActorHandle[Any]:
        """The running actor's handle. It does not keep the actor alive."""
        actor = self._context.actor
        if actor is None:
            raise RuntimeError("current_actor is only available in an actor.")
        return weak_handle(self._client, actor.id, actor.interface)

    @property
    def was_current_actor_reconstructed(self) -> bool:
        """Whether the running actor has been restarted."""
        if self._context.actor is None:
            raise AssertionError("was_current_actor_reconstructed is only available in an actor.")
        return self._context.restarts > 0

    # Ray's older spellings, which libraries still use.

    @property
    def job_id(self) -> JobID:
        """As `get_job_id`, but an object."""
        return JobID.from_hex(self.get_job_id())

    @property
    def node_id(self) -> NodeID:
        """As `get_node_id`, but an object."""
        return NodeID.from_hex(self.get_node_id())

    @property
    def task_id(self) -> TaskID | None:
        """As `get_task_id`, but an object."""
        id = self.get_task_id()
        return TaskID.from_hex(id) if id else None

    @property
    def actor_id(self) -> ActorID | None:
        """As `get_actor_id`, but an object."""
        id = self.get_actor_id()
        return ActorID.from_hex(id) if id else None

    @property
    def current_placement_group_id(self) -> PlacementGroupID:
        """As `get_placement_group_id`, but an object, which is nil outside groups."""
        id = self.get_placement_group_id()
        return PlacementGroupID.from_hex(id) if id else PlacementGroupID.nil()

    def get_resource_ids(self) -> dict[str, list[str]]:
        """As `get_accelerator_ids`."""
        return self.get_accelerator_ids()

    def get(self) -> dict[str, Any]:
        """`job_id`, `node_id` and `namespace`, with `task_id` and `actor_id` if there are any."""
        names = ("job_id", "node_id", "namespace", "task_id", "actor_id")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def worker(self) -> _Worker:
        """Has only `mode`, which is 0 in a driver and 1 in a worker."""
        return _Worker(mode=int(self._context.is_worker))
