"""`ray._private.test_utils`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from typing import Any

import psutil

from localray.calls.groups import PlacementGroup, placement_group_table, remove_placement_group
from localray.cluster.admin import Admin, shutdown_node
from localray.cluster_utils import Cluster, Node
from localray.compat.common_test_utils import wait_for_condition
from localray.core.clock import now
from localray.driver.access import running
from localray.overview import available_resources, cluster_resources
from localray.protocol.messages import ClusterError, SubscribeToErrors

_POLL_INTERVAL = 0.01


def init_error_pubsub() -> Admin:
    """A subscriber to all errors that the cluster publishes from now on. Close it afterwards."""
    subscriber = Admin(running().context.address)
    subscriber.ask(SubscribeToErrors())
    return subscriber


def get_error_message(
    subscriber: Admin, num: float = 1e6, error_type: str | None = None, timeout: float = 20
) -> list[dict[str, Any]]:
    """The next `num` errors of this type, or as many as come in time. Others are dropped."""
    errors: list[dict[str, Any]] = []
    deadline = now() + timeout
    while len(errors) < num and (error := subscriber.receive(deadline - now())):
        if isinstance(error, ClusterError) and error_type in (None, error.kind):
            errors.append(
                {"type": error.kind, "error_message": error.text, "timestamp": error.time}
            )
    return errors


def kill_raylet(raylet: Mapping[str, Any], graceful: bool = False) -> None:
    """End the node that an item of `nodes()` describes."""
    shutdown_node(f"{raylet['NodeManagerAddress']}:{raylet['NodeManagerPort']}", graceful=graceful)


def get_other_nodes(cluster: Cluster, exclude_head: bool = False) -> list[Node]:
    """The nodes other than the one that this process is connected to."""
    own = running().context.node.id.hex()
    return [
        node
        for node in cluster.list_all_nodes()
        if node.node_id != own and not (exclude_head and node is cluster.head_node)
    ]


def is_placement_group_removed(pg: PlacementGroup) -> bool:
    return placement_group_table(pg).get("state") == "REMOVED"


def placement_group_assert_no_leak(pgs_created: Iterable[PlacementGroup]) -> None:
    """Remove the groups, and fail unless all of the cluster's resources then become free."""
    for group in pgs_created:
        remove_placement_group(group)

    def all_is_free() -> bool:
        total, free = cluster_resources(), available_resources()
        if free != total:
            raise AssertionError(f"Of {total}, only {free} is free.")
        return True

    wait_for_condition(all_is_free)


def run_string_as_driver_nonblocking(
    driver_script: str, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Start a program, with its stdout and stderr in pipes."""
    with tempfile.TemporaryFile() as script:  # Unlike a pipe, it takes any length at once.
        script.write(driver_script.encode())
        script.seek(0)
        pipe = subprocess.PIPE
        return subprocess.Popen(
            [sys.executable, "-"], stdin=script, stdout=pipe, stderr=pipe, env=env
        )


def wait_for_pid_to_exit(pid: int, timeout: float = 20) -> None:
    deadline = now() + timeout
    try:
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            if now() >= deadline:
                raise TimeoutError(f"Process {pid} is still running after {timeout:g} s.")
            time.sleep(_POLL_INTERVAL)
    except psutil.NoSuchProcess:
        return
