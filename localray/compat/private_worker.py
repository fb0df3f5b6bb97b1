"""`ray._private.worker`: the core's functions, and a view of this process's current client."""

from typing import NamedTuple

from localray import SCRIPT_MODE, WORKER_MODE
from localray.api import cancel, get, get_actor, kill, put, remote, wait
from localray.client import current
from localray.driver.access import running
from localray.driver.context import RayContext
from localray.driver.session import init, is_initialized, shutdown
from localray.runtime_context import get_gpu_ids, get_runtime_context

__all__ = [
    "RayContext",
    "SCRIPT_MODE",
    "WORKER_MODE",
    "cancel",
    "get",
    "get_actor",
    "get_dashboard_url",
    "get_gpu_ids",
    "global_worker",
    "init",
    "is_initialized",
    "kill",
    "put",
    "remote",
    "shutdown",
    "wait",
]


class _Node(NamedTuple):
    unique_id: str
    node_id: str
    node_ip_address: str
    address: str  # The cluster's.


class _Worker:
    @property
    def connected(self) -> bool:
        return current.client is not None

    @property
    def mode(self) -> int | None:
        return get_runtime_context().worker.mode if self.connected else None

    @property
    def node(self) -> _Node | None:
        if (client := current.client) is None:
            return None
        node = client.context.node
        return _Node(node.id.hex(), node.id.hex(), node.ip, client.context.address)


global_worker = _Worker()


def get_dashboard_url() -> str | None:
    """That of the dashboard which this process has started, if it has."""
    return running().context.dashboard_url
