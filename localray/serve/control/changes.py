"""How steps and events change an application's state. Like the plan, this does no I/O."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from localray.serve.control import plan
from localray.serve.control.state import AppState, DeploymentState, Phase, ReplicaState, Stage
from localray.serve.specs import DeploymentID, ReplicaID, ReplicaRank
from localray.serve.statuses import DeploymentStatusTrigger as Trigger

_LONGEST_BACKOFF = 60  # Seconds.


def start(app: AppState, name: str, unique_id: str) -> ReplicaState:
    deployment = app.deployments[name]
    new, _ = plan.split(deployment, app.wanted.deployments[name])
    rank = _least_free({replica.rank.rank for replica in new})
    id = ReplicaID(unique_id, DeploymentID(name, app.wanted.name))
    replica = ReplicaState(id, app.wanted, ReplicaRank(rank, 0, 0), app.stage is Stage.TRYING)
    deployment.replicas.append(replica)
    return replica


def apply(app: AppState, step: plan.Stop | plan.Reconfigure | plan.Advance | plan.GiveUp) -> None:
    match step:
        case plan.Stop(replica, makes_room):
            replica.phase = Phase.STOPPING
            app.is_cramped |= makes_room
        case plan.Reconfigure(replica):
            replica.phase, replica.release = Phase.UPDATING, app.wanted
        case plan.Advance(Stage.SETTLED):
            app.stage, app.last_good, app.is_cramped = Stage.SETTLED, app.wanted, False
            app.deployments = {name: app.deployments[name] for name in app.wanted.deployments}
        case plan.Advance(stage):
            app.stage = stage
            for replica in app.all_replicas():
                replica.is_standby = False
        case plan.GiveUp(reason):
            app.failure, app.failed_release = reason, app.wanted.id
            if app.last_good:
                app.want(app.last_good, Stage.ROLLING)
            else:
                app.stage = Stage.FAILED


def placed(deployment: DeploymentState, replica: ReplicaState, node: str) -> None:
    peers = [
        other
        for other in deployment.staying()
        if other.node and other.spec.can_reuse(replica.spec) and other is not replica
    ]
    here = [other.rank for other in peers if other.node == node]
    node_rank = here[0].node_rank if here else _least_free({p.rank.node_rank for p in peers})
    local_rank = _least_free({rank.local_rank for rank in here})
    replica.rank = ReplicaRank(replica.rank.rank, node_rank, local_rank)
    replica.node, replica.phase, replica.cramped_since = node, Phase.STARTING, None


def started(deployment: DeploymentState, replica: ReplicaState) -> None:
    replica.phase, replica.is_configured = Phase.RUNNING, True
    deployment.failures, deployment.retry_at = 0, 0


def failed(app: AppState, replica: ReplicaState, problem: str, now: float) -> None:
    """Note that a replica has died, is unhealthy, or could not be started or reconfigured."""
    name = replica.id.deployment_id.name
    deployment, spec = app.deployments[name], app.wanted.deployments.get(name)
    was, replica.phase = replica.phase, Phase.STOPPING
    if not (spec and spec.can_reuse(replica.spec)):
        return
    deployment.problem = problem
    if was is Phase.RUNNING:
        deployment.trigger = Trigger.HEALTH_CHECK_FAILED
        return
    deployment.trigger = Trigger.REPLICA_STARTUP_FAILED
    deployment.failures += 1
    # No program waits to hear of this failure, and its cause may pass, so try again later.
    if not app.is_updating:
        backoff = min(2 ** min(deployment.failures, 20) / 8, _LONGEST_BACKOFF)
        deployment.retry_at = now + backoff


def not_reconfigured(app: AppState, replica: ReplicaState, problem: str, now: float) -> None:
    if not app.is_updating:
        failed(app, replica, problem, now)
        return
    # The replica goes on serving, and is given the last good config again.
    replica.phase, replica.is_configured = Phase.RUNNING, False
    if replica.release.id == app.wanted.id:
        name = replica.id.deployment_id.name
        apply(app, plan.GiveUp(f"The deployment {name!r} failed to reconfigure. {problem}"))


def draining(app: AppState, deadlines: Mapping[str, float], now: float) -> None:
    """Set the time by which each replica on a draining node must begin to stop.

    It stops early enough to finish its requests, but serves for at least half of the time that is
    left.
    """
    for replica in app.all_replicas():
        if (deadline := deadlines.get(replica.node)) is not None:
            margin = min(replica.config.graceful_shutdown_timeout_s + 1, (deadline - now) / 2)
            replica.leave_by = min(replica.leave_by or math.inf, deadline - margin)


def scaled(deployment: DeploymentState, target: int) -> None:
    is_more = target > deployment.target
    deployment.trigger = Trigger.UPSCALE_COMPLETED if is_more else Trigger.DOWNSCALE_COMPLETED
    deployment.target = target
    if not target:
        deployment.failures, deployment.retry_at = 0, 0


def removed(app: AppState, replica: ReplicaState) -> None:
    app.deployments[replica.id.deployment_id.name].replicas.remove(replica)
    for other in app.all_replicas():
        # The resources that the replica held may be enough for those that wait.
        other.cramped_since = None


def _least_free(taken: set[int]) -> int:
    return next(number for number in itertools.count() if number not in taken)
