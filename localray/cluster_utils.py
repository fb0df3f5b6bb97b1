"""A cluster of several nodes on this machine, for tests. Its failures are real."""

from __future__ import annotations

import atexit
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from localray.client import current, portability
from localray.cluster.admin import Admin
from localray.cluster.launch import AddedNode, FakeHead
from localray.cluster.node_spec import node_spec
from localray.core.config import load_config
from localray.core.text import suggestion
from localray.driver import session
from localray.driver.context import RayContext
from localray.exceptions import RaySystemError
from localray.protocol.messages import AwaitNode, StopNodes
from localray.protocol.specs import NodeInfo
from localray.shipping import runtime_env
from localray.transport import directories, processes

__all__ = ["Cluster", "Node", "cluster_not_supported"]

cluster_not_supported = False

_DEFAULTS: dict[str, Any] = {
    "num_cpus": 1,
    "num_gpus": 0,
    "memory": None,
    "object_store_memory": 150 * 2**20,
    "resources": None,
    "labels": None,
}
_OTHERS = ("env_vars", "object_spilling_directory", "temp_dir", "_system_config")
_WITHOUT_EFFECT = (
    "dashboard_agent_listen_port",
    "dashboard_port",
    "include_dashboard",
    "max_worker_port",
    "min_worker_port",
    "node_name",
)
_END_TIMEOUT = 10


class ProcessInfo(NamedTuple):
    process: psutil.Process


class Node:
    """One node of a `Cluster`: a process group, with its own workers and object store."""

    def __init__(self, info: NodeInfo, address: str, added: AddedNode | None) -> None:
        self.node_id = self.unique_id = info.id.hex()
        self.node_ip_address = info.ip
        self.node_manager_port = info.port
        self.address = self.gcs_address = address
        self.node_labels = dict(info.labels)
        self.pid = info.pid  # The daemon's, and the id of the process group.
        self._info = info
        self._added = added  # Control itself forks the head node.
        self._process = psutil.Process(info.pid)
        self._was_killed = False

    @property
    def all_processes(self) -> dict[str, list[ProcessInfo]]:
        """The daemon, under Ray's name for it, unless it has ended."""
        return {"raylet": [ProcessInfo(self._process)]} if self._is_running() else {}

    def kill(self) -> None:
        """Kill every process of the node. Returns once the cluster knows."""
        portability.note("Node.kill")
        self._kill()

    def kill_raylet(self) -> None:
        """Ray's name for `kill`. A node does not outlive its daemon."""
        self._kill()

    def kill_all_processes(
        self, check_alive: bool = True, allow_graceful: bool = False, wait: bool = False
    ) -> None:
        """Ray's other name for `kill`. Its arguments have no effect."""
        self._kill()

    def freeze(self) -> None:
        """Stop every process of the node, as if its machine hung."""
        portability.note("Node.freeze")
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Undo `freeze`. A node that was declared dead meanwhile then ends itself."""
        portability.note("Node.resume")
        self._signal(signal.SIGCONT)

    def __repr__(self) -> str:
        return f"Node({self.node_ip_address}:{self.node_manager_port}, {self.node_id})"

    def _is_running(self) -> bool:
        return directories.is_in_use(self._info.directory)

    def _signal(self, number: int) -> None:
        if not self._is_running():
            raise ProcessLookupError(f"{self} has ended.")
        os.killpg(self.pid, number)

    def _kill(self) -> None:
        self._end()
        with Admin(self.address) as admin:
            admin.ask(AwaitNode(self._info.id, dead=True))

    def _end(self) -> None:
        self._was_killed = True
        if self._is_running():
            os.killpg(self.pid, signal.SIGKILL)  # All at once, so that none sees another die.
            processes.kill_session(self.pid)
        directories.wait_until_free(self._info.directory, _END_TIMEOUT)
        if self._added:
            self._added.close()


class Cluster:
    """Nodes come and go with `add_node` and `remove_node`. It never outlives this process."""

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: Mapping[str, Any] | None = None,
        shutdown_at_exit: bool = True,
        enable_token_auth: bool = True,
    ) -> None:
        if connect and not initialize_head:
            raise RuntimeError(
                "Cannot connect to a cluster with no node. Set initialize_head=True."
            )
        self.head_node: Node | None = None
        self.worker_nodes: set[Node] = set()
        self._head: FakeHead | None = None
        self._nodes: list[Node] = []
        self._shutdown_at_exit = shutdown_at_exit
        if initialize_head:
            self.add_node(**(head_node_args or {}))
        if connect:
            self.connect()

    @property
    def address(self) -> str | None:
        """What `init` takes to join. None until there is a node."""
        return self._head.address if self._head else None

    gcs_address = address

    @property
    def connected(self) -> bool:
        """Whether this process is a driver of the cluster."""
        return current.client is not None and current.client.context.address == self.address

    def connect(self, namespace: str | None = None) -> RayContext:
        if self.address is None:
            raise RuntimeError("Cannot connect to a cluster with no node. Call add_node() first.")
        return session.init(self.address, namespace=namespace, ignore_reinit_error=True)

    def add_node(self, wait: bool = True, **node_args: Any) -> Node:
        """Start a node, by default with one CPU, and return once it has joined.

        The first is the head, and only it takes `_system_config`. `wait` has no effect.
        """
        for name in node_args.keys() - {*_DEFAULTS, *_OTHERS, *_WITHOUT_EFFECT}:
            hint = suggestion(name, (*_DEFAULTS, *_OTHERS))
            raise TypeError(f"add_node() has no argument {name!r}. {hint}")
        variables, settings = node_args.get("env_vars") or {}, node_args.get("_system_config")
        runtime_env.check("add_node()", {"env_vars": variables})
        temp, spill = (
            directories.writable(name, node_args[name]) if node_args.get(name) else None
            for name in ("temp_dir", "object_spilling_directory")
        )
        portability.note_settings(settings)
        head = self._head
        config = head.config if head else load_config(settings)
        if head and settings and load_config(settings) != config:
            raise ValueError("_system_config is for the whole cluster. Give it to the first node.")
        shape = {name: node_args.get(name, default) for name, default in _DEFAULTS.items()}
        shape["environment"] = os.environ | variables
        spec = node_spec(config, **shape, spill_root=spill or temp, is_head=head is None)

        try:
            added = head.start_node(spec, variables) if head else None
        except ChildProcessError as error:
            raise RaySystemError(f"The node failed to start. {error}") from None
        if head is None:
            head = FakeHead(keep_logs_in=temp, variables=variables)
        try:
            if added is None:
                head.found(config, spec)
            with Admin(head.address) as admin:
                is_running = (added or head).is_running
                info = admin.await_node(spec.id, config.raylet_start_wait_time_s, is_running)
            node = Node(info, head.address, added)
        except BaseException as error:
            last_words = head.last_words()
            (added.close if added else head.stop)()
            if isinstance(error, OSError):
                raise RaySystemError(f"The node failed to start. {error}\n{last_words}") from None
            raise
        self._nodes.append(node)
        if added:
            self.worker_nodes.add(node)
        else:
            self._head, self.head_node = head, node
            if self._shutdown_at_exit:
                atexit.register(self.shutdown)
        return node

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """End a node, with notice or as a crash. Returns once the cluster knows."""
        if node not in self._nodes:
            raise ValueError(f"{node!r} is not a node of this cluster, or was removed already.")
        if current.client and current.client.context.node.id.hex() == node.node_id:
            raise ValueError(
                "Removing a node that is connected to this process is not allowed, as it would "
                "break this driver. Call shutdown() first, or node.kill() if that is the point."
            )
        if allow_graceful:
            with Admin(node.address) as admin:
                admin.ask(StopNodes([node._info.id], "it was removed"))
        node._kill()
        self._nodes.remove(node)
        self.worker_nodes.discard(node)
        if node is self.head_node:
            self.head_node = None

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Return once the cluster knows of every node's start and end."""
        for node in self._nodes:
            with Admin(node.address) as admin:
                admin.ask(AwaitNode(node._info.id, dead=not node._is_running()), timeout)

    def list_all_nodes(self) -> list[Node]:
        """The head first. Those that have died are listed until they are removed."""
        return list(self._nodes)

    def remaining_processes_alive(self) -> bool:
        """Whether control, and every node that was not killed on purpose, is running."""
        control_is_running = self._head is None or self._head.is_running()
        return control_is_running and all(n._was_killed or n._is_running() for n in self._nodes)

    def shutdown(self) -> None:
        """End every process and remove every file. A driver in this process is disconnected."""
        atexit.unregister(self.shutdown)
        head, nodes = self._head, self._nodes
        if head is None or head.launcher != os.getpid():
            return
        self._head, self.head_node, self._nodes, self.worker_nodes = None, None, [], set()
        try:
            if current.client and current.client.context.address == head.address:
                for node in nodes:
                    with suppress(ProcessLookupError):
                        node.resume()  # Or the driver would wait for a frozen node's output.
                session.shutdown()
        finally:
            for node in nodes:
                if node._added:
                    node._end()
            head.stop()

    def __enter__(self) -> Cluster:
        portability.note("with Cluster()")
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
