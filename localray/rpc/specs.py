"""Descriptions of jobs, nodes, workers and actors, as messages carry them.

Paths are bytes, since the wire cannot carry every `str` that names a file.
"""

from msgspec import Struct

from localray.core.config import Config
from localray.core.resources import Amounts
from localray.rpc.values import Payload, Record

LOCAL_IP = "127.0.0.1"


class Needs(Struct, frozen=True, array_like=True, gc=False):
    """What a task or an actor asks of its worker. Equal needs can share workers."""

    resources: Amounts
    env: str


class JobSpec(Record):
    namespace: str
    env: str
    directory: bytes
    import_path: list[bytes]


class NodeSpec(Record):
    """What to start a node with."""

    resources: Amounts
    labels: dict[str, str]
    store_capacity: int
    spill_root: bytes
    log_directory: bytes = b""
    keep_logs: bool = (
        False  # Otherwise they go with the cluster, and workers' output is not logged.
    )


class NodeInfo(Record):
    id: bytes
    ip: str
    port: int
    hostname: str
    pid: int  # Of the daemon, which leads the node's session and process group.
    directory: bytes  # Holds its sockets.
    resources: Amounts
    labels: dict[str, str]
    death: str = ""  # Why it is dead, if it is.


class WorkerSpec(Record):
    """All that a new worker knows."""

    id: bytes
    job_id: bytes
    job: JobSpec
    node: NodeInfo
    cluster_address: str
    control_socket: bytes
    socket: bytes
    config: Config
    env: str
    threads: int


class CallOptions(Record):
    """How a worker runs a call. Sent only when it differs from the default."""

    name: str = ""
    num_returns: int = 1
    max_calls: int = 0
    retry_exceptions: bytes = b""  # A pickled tuple of exception classes.
    group: str = ""


class ActorSpec(Record):
    id: bytes
    class_name: str
    module: str
    cls: Payload
    args: Payload
    inputs: list[bytes]  # The ids of the refs among the constructor's arguments.
    interface: bytes  # Enough to make a handle from.
    needs: Needs
    depth: int
    name: str
    namespace: str
    detached: bool
    max_restarts: int
    is_async: bool
    concurrency: dict[str, int]  # By group. The default group is "".
