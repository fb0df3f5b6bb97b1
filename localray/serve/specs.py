"""The plain data that Serve's processes send one another. None of it holds the user's objects."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from localray.serve.config import BackpressureConfig, DeploymentConfig

NAMESPACE = "serve"  # All of Serve's actors are in this namespace.
CONTROLLER = "SERVE_CONTROLLER_ACTOR"
LAUNCHER_PREFIX = "SERVE_LAUNCHER::"

# A change to one of these options needs new processes.
_FIXED_AT_LAUNCH = (
    "ray_actor_options",
    "placement_group_bundles",
    "placement_group_strategy",
    "placement_group_bundle_label_selector",
    "max_replicas_per_node",
)


@dataclass(frozen=True, repr=False)
class DeploymentID:
    name: str
    app_name: str = "default"

    def __repr__(self) -> str:
        return f"Deployment(name={self.name!r}, app={self.app_name!r})"


@dataclass(frozen=True, repr=False)
class ReplicaID:
    unique_id: str
    deployment_id: DeploymentID

    def to_full_id_str(self) -> str:
        """The name of the replica's actor, and of its placement group."""
        deployment = self.deployment_id
        return f"SERVE_REPLICA::{deployment.app_name}#{deployment.name}#{self.unique_id}"

    def __repr__(self) -> str:
        name, app = self.deployment_id.name, self.deployment_id.app_name
        return f"Replica(id={self.unique_id!r}, deployment={name!r}, app={app!r})"


@dataclass(frozen=True)
class ReplicaRank:
    """A replica's number in its deployment, that of its node, and its number on that node."""

    rank: int
    node_rank: int
    local_rank: int


@dataclass(frozen=True)
class DeploymentSpec:
    config: DeploymentConfig
    code_version: str

    def can_reuse(self, other: DeploymentSpec) -> bool:
        """Whether a replica of `other` can become one of this by being reconfigured."""
        return self.code_version == other.code_version and all(
            getattr(self.config, name) == getattr(other.config, name) for name in _FIXED_AT_LAUNCH
        )


@dataclass(frozen=True)
class Release:
    """One version of an application. Its code is with the launcher, an actor named after its id."""

    id: str
    name: str
    route_prefix: str | None
    deployments: dict[str, DeploymentSpec]  # Each comes after those that it calls.
    source: Any = None

    @property
    def ingress(self) -> DeploymentID:
        return DeploymentID(next(reversed(self.deployments)), self.name)

    @property
    def launcher(self) -> str:
        return LAUNCHER_PREFIX + self.id


class Address(NamedTuple):
    """What a router needs to know of a replica."""

    id: str
    actor: Any
    board: str  # The path of its `Board`, which exists only on its own host.
    limit: int  # It runs at most this many requests at once.
    models: frozenset[str] = frozenset()


Summary = tuple[object, ...]


@dataclass(frozen=True)
class Routing:
    """Controller to router: where the requests of a deployment may go."""

    replicas: tuple[Address, ...] = ()
    max_queued: int = -1
    backpressure: BackpressureConfig = field(default_factory=BackpressureConfig)
    report_period: float = 0  # Seconds between reports of the load. 0 if it does not autoscale.
    unavailable: str = ""  # Why no replica is to be expected, if none is.

    @property
    def summary(self) -> Summary:
        """Everything but the actors' handles, in a form that two processes can compare.

        It is not a hash, because the hash of a string differs between processes.
        """
        replicas = [(each.id, each.limit, each.models) for each in self.replicas]
        settings = self.max_queued, self.backpressure, self.report_period, self.unavailable
        return (*replicas, *settings)


class Report(NamedTuple):
    """Replica to controller: sent when `limit` or `models` has changed, or metrics are due."""

    limit: int
    models: frozenset[str]
    ongoing: float  # The mean since the last report.
    metrics: dict[str, float]  # The user's own, if they are new.


class Refusal(Enum):
    """Why a request has not started at a replica, so that it may safely go to another."""

    FULL = "full"
    GONE = "gone"  # The replica is stopping, or dead.


# What goes before the arguments of a request. It is a plain tuple, which pickles fastest: the
# method, the request's id, route, model and session, when it was sent, and whether it was invited.
Header = tuple[str, str, str, str, str, float, bool]


def new_id() -> str:
    return os.urandom(5).hex()


class _RequestIds:
    """Makes ids that look like UUIDs, in a twentieth of the time."""

    def __init__(self) -> None:
        self._reseed()
        os.register_at_fork(after_in_child=self._reseed)

    def new(self) -> str:
        return f"{self._prefix}{next(self._counter):012x}"

    def _reseed(self) -> None:
        digits = os.urandom(9).hex()
        self._prefix = f"{digits[:8]}-{digits[8:12]}-4{digits[12:15]}-a{digits[15:]}-"
        self._counter = itertools.count()


new_request_id = _RequestIds().new
