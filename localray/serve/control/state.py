"""What the controller knows. All of it is plain data, which it saves to survive its own restart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from localray.serve.config import DeploymentConfig
from localray.serve.specs import DeploymentSpec, Release, ReplicaID, ReplicaRank, Report
from localray.serve.statuses import DeploymentStatusTrigger as Trigger


class Phase(Enum):
    PLACING = "waits for resources, or loads its code"
    STARTING = "runs its constructor"
    RUNNING = "serves"
    UPDATING = "serves while it is reconfigured"
    STOPPING = "finishes its requests"


@dataclass(eq=False)
class ReplicaState:
    id: ReplicaID
    release: Release  # This is the release that started the replica, or that last reconfigured it.
    rank: ReplicaRank
    # A replica of an update gets no requests until every deployment has shown that it can start.
    is_standby: bool = False
    phase: Phase = Phase.PLACING
    is_configured: bool = True  # False after `reconfigure` has failed.
    # This is when it began to wait for resources that other replicas hold.
    cramped_since: float | None = None
    # If its node is draining, it stops by this time, even if it has no successor.
    leave_by: float | None = None
    node: str = ""
    pid: int = 0
    board: str = ""
    report: Report | None = None

    @property
    def spec(self) -> DeploymentSpec:
        return self.release.deployments[self.id.deployment_id.name]

    @property
    def config(self) -> DeploymentConfig:
        return self.spec.config

    @property
    def is_up(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.UPDATING)


@dataclass
class DeploymentState:
    target: int = 0
    replicas: list[ReplicaState] = field(default_factory=list)  # Oldest first.
    failures: int = 0  # It counts the failed starts since the last one that succeeded.
    retry_at: float = 0
    # It says why the last replica failed, and is cleared once all are healthy again.
    problem: str = ""
    trigger: Trigger = Trigger.CONFIG_UPDATE_STARTED

    def living(self) -> list[ReplicaState]:
        return [replica for replica in self.replicas if replica.phase is not Phase.STOPPING]

    def leaving(self) -> list[ReplicaState]:
        return [replica for replica in self.living() if replica.leave_by is not None]

    def staying(self) -> list[ReplicaState]:
        return [replica for replica in self.living() if replica.leave_by is None]


class Stage(Enum):
    TRYING = "starts a replica of each deployment, while the last release serves"
    ROLLING = "replaces the other replicas"
    SETTLED = "has been running in full"
    FAILED = "could not start, and has no earlier release to go back to"
    DELETING = "stops"


@dataclass
class AppState:
    wanted: Release
    deployed_at: float
    stage: Stage = Stage.TRYING
    last_good: Release | None = None
    failure: str = ""  # Why the release that was last deployed did not start.
    failed_release: str = ""
    is_cramped: bool = False  # This update has had to stop an old replica to make room.
    deployments: dict[str, DeploymentState] = field(default_factory=dict)

    @property
    def serving(self) -> Release:
        """The release whose ingress has the route."""
        return self.last_good if self.stage is Stage.TRYING and self.last_good else self.wanted

    @property
    def is_updating(self) -> bool:
        """Whether the release is still on trial, so that a replica's failure counts against it."""
        is_new = self.last_good is None or self.last_good.id != self.wanted.id
        return is_new and self.stage in (Stage.TRYING, Stage.ROLLING)

    def all_replicas(self) -> Iterator[ReplicaState]:
        for deployment in self.deployments.values():
            yield from deployment.replicas

    def want(self, release: Release, stage: Stage) -> None:
        self.wanted, self.stage = release, stage
        for name, spec in release.deployments.items():
            is_new, scaling = name not in self.deployments, spec.config.autoscaling_config
            deployment = self.deployments.setdefault(name, DeploymentState())
            deployment.failures, deployment.retry_at, deployment.problem = 0, 0, ""
            deployment.trigger = Trigger.CONFIG_UPDATE_STARTED
            if scaling is None:
                deployment.target = spec.config.num_replicas
            elif is_new and scaling.initial_replicas is not None:
                deployment.target = scaling.initial_replicas
            else:
                least = max(scaling.min_replicas, deployment.target)
                deployment.target = min(least, scaling.max_replicas)
