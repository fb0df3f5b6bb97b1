"""What code in a replica can learn about that replica, and about the request that it serves."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any, Protocol
from weakref import WeakValueDictionary

import localray as ray
from localray.serve.exceptions import RayServeException
from localray.serve.specs import ReplicaID, ReplicaRank

__all__ = ["ReplicaContext"]


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class RequestContext:
    """One request. The calls that it makes through handles are its children."""

    __slots__ = (
        "request_id",
        "route",
        "app_name",
        "multiplexed_model_id",
        "session_id",
        "children",
    )

    def __init__(
        self,
        request_id: str = "",
        route: str = "",
        app_name: str = "",
        multiplexed_model_id: str = "",
        session_id: str = "",
    ) -> None:
        self.request_id = request_id
        self.route = route
        self.app_name = app_name
        self.multiplexed_model_id = multiplexed_model_id
        self.session_id = session_id
        self.children: set[Cancellable] = set()  # A child removes itself when it has ended.

    def cancel_children(self) -> None:
        for child in list(self.children):
            child.cancel()


current_request: ContextVar[RequestContext | None] = ContextVar("serve_request", default=None)


class ReplicaContext:
    """A replica: its id, its rank among `world_size`, and the user's object."""

    def __init__(self, replica_id: ReplicaID, on_change: Callable[[], object]) -> None:
        self.replica_id = replica_id
        self.servable_object: Any = None
        self.rank = ReplicaRank(0, 0, 0)
        self.world_size = 1
        self.model_ids: frozenset[str] = frozenset()
        self.wanted_concurrency = 0
        self.shutdown_hooks: list[Callable[[], Awaitable[None] | None]] = []
        self._on_change = on_change

    @property
    def app_name(self) -> str:
        """The name of its application."""
        return self.replica_id.deployment_id.app_name

    @property
    def deployment(self) -> str:
        """The name of its deployment."""
        return self.replica_id.deployment_id.name

    @property
    def replica_tag(self) -> str:
        """Its id within the deployment."""
        return self.replica_id.unique_id

    def set_model_ids(self, ids: Iterable[str]) -> None:
        """Tell routers which multiplexed models it has."""
        self.model_ids = frozenset(ids)
        self._on_change()

    def want_concurrency(self, count: int) -> None:
        """Raise its `max_ongoing_requests` to `count`, unless the user has given that option."""
        if count > self.wanted_concurrency:
            self.wanted_concurrency = count
            self._on_change()

    def on_shutdown(self, hook: Callable[[], Awaitable[None] | None]) -> None:
        """Run `hook` on the replica's loop when its last request has ended."""
        self.shutdown_hooks.append(hook)

    def __repr__(self) -> str:
        return f"ReplicaContext({self.replica_id}, rank={self.rank}, world_size={self.world_size})"


# The contexts are kept for each worker, since in local mode all replicas share this module.
_replicas: WeakValueDictionary[str, ReplicaContext] = WeakValueDictionary()


def become_replica(context: ReplicaContext) -> None:
    _replicas[ray.get_runtime_context().get_worker_id()] = context


def current_replica() -> ReplicaContext | None:
    if not (_replicas and ray.is_initialized()):
        return None
    return _replicas.get(ray.get_runtime_context().get_worker_id())


def get_replica_context() -> ReplicaContext:
    """The replica that this code runs in."""
    if (context := current_replica()) is None:
        raise RayServeException(
            "`serve.get_replica_context()` may only be called from within a Ray Serve deployment."
        )
    return context


def get_multiplexed_model_id() -> str:
    """The model that the current request asks for, or "" if it names none."""
    return request.multiplexed_model_id if (request := current_request.get()) else ""


def _get_serve_request_context() -> RequestContext:
    """Programs read the request's id through this name of Ray's."""
    return current_request.get() or RequestContext()
