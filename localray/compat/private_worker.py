"""`ray._private.worker`: a view of this process's current client."""

from typing import NamedTuple

from localray.client import current
from localray.runtime_context import get_runtime_context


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
