"""What the state means to those who ask: routers, proxies and `serve.status()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from localray.serve.control.plan import ATTEMPTS, is_complete
from localray.serve.control.state import AppState, DeploymentState, Phase, Stage
from localray.serve.specs import Address, DeploymentID, DeploymentSpec, Routing
from localray.serve.statuses import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
)
from localray.serve.statuses import DeploymentStatusTrigger as Trigger

_LONGEST_REPORT_PERIOD = 0.5  # Seconds.


def report_period(spec: DeploymentSpec) -> float:
    scaling = spec.config.autoscaling_config
    if scaling is None:
        return 0
    return min(_LONGEST_REPORT_PERIOD, scaling.metrics_interval_s, scaling.look_back_period_s)


def routes(apps: Mapping[str, AppState]) -> dict[str, DeploymentID]:
    releases = (app.serving for app in apps.values() if app.stage is not Stage.DELETING)
    return {each.route_prefix: each.ingress for each in releases if each.route_prefix}


def routing(app: AppState | None, name: str, reader: str, actors: Mapping[str, Any]) -> Routing:
    """Say where a deployment's requests may go.

    `reader` is the id of the replica that asks, if a replica does. `actors` has the handle of each
    replica.
    """
    if app is None or name not in app.deployments:
        return Routing(unavailable="it does not exist")
    deployment, spec = app.deployments[name], app.wanted.deployments.get(name)
    # A deployment that the new release lacks is still described by the release that serves.
    spec = spec or app.serving.deployments.get(name)
    living = deployment.living()
    if app.stage is Stage.FAILED:
        return Routing(unavailable="it failed to deploy")
    if not living and (spec is None or app.stage is Stage.DELETING):
        return Routing(unavailable="it has been deleted")
    if deployment.failures >= ATTEMPTS and not any(each.is_up for each in living):
        return Routing(unavailable="its replicas keep failing to start. serve.status() says why")
    standby = [each for each in living if each.is_standby]
    chosen = [each for each in living if each.is_up and not each.is_standby] or standby
    # The constructor of a new replica may call what only the new version has.
    if standby and any(r.is_standby and r.id.unique_id == reader for r in app.all_replicas()):
        chosen = standby
    addresses = tuple(
        Address(each.id.unique_id, actors[each.id.unique_id], each.board, *each.report[:2])
        for each in chosen
        if each.is_up and each.report and each.id.unique_id in actors
    )
    spec = spec or living[0].spec
    config = spec.config
    return Routing(
        addresses, config.max_queued_requests, config.backpressure_config, report_period(spec)
    )


def overview(app: AppState) -> ApplicationStatusOverview:
    deployments = {name: _overview(app, name) for name in app.deployments}
    sick = [name for name, d in deployments.items() if d.status is DeploymentStatus.UNHEALTHY]
    status, message = ApplicationStatus.RUNNING, ""
    if app.stage is Stage.DELETING:
        status = ApplicationStatus.DELETING
    elif app.failure:
        status, message = ApplicationStatus.DEPLOY_FAILED, failure(app)
    elif app.stage is not Stage.SETTLED:
        status = ApplicationStatus.DEPLOYING
    elif sick:
        status, message = ApplicationStatus.UNHEALTHY, f"The deployments {sick} are UNHEALTHY."
    return ApplicationStatusOverview(status, message, app.deployed_at, deployments)


def failure(app: AppState) -> str:
    return app.failure + ("\nThe previous version goes on serving." if app.last_good else "")


def progress(app: AppState) -> str:
    """What a deployment or a deletion is waiting for."""
    return " ".join(filter(None, (_waits(*pair) for pair in app.deployments.items())))


def _waits(name: str, deployment: DeploymentState) -> str:
    counts: Counter[str] = Counter()
    for replica in deployment.replicas:
        if replica.phase is Phase.PLACING:
            needs = replica.config.placement_group_bundles or replica.config.resources
            counts[f"{replica.phase.value} (each needs {needs})"] += 1
        elif replica.phase is not Phase.RUNNING:
            counts[replica.phase.value] += 1
    return " ".join(f"{name}: {count} of its replicas {what}." for what, count in counts.items())


def _overview(app: AppState, name: str) -> DeploymentStatusOverview:
    deployment, spec = app.deployments[name], app.wanted.deployments.get(name)
    phases = (each.phase.name.replace("PLACING", "STARTING") for each in deployment.replicas)
    trigger, message = deployment.trigger, deployment.problem or _waits(name, deployment)
    up = sum(each.is_up for each in deployment.replicas)
    if app.stage is Stage.DELETING or spec is None:
        status, trigger = DeploymentStatus.UPDATING, Trigger.DELETING
    elif app.stage is Stage.FAILED:
        status = DeploymentStatus.DEPLOY_FAILED
    elif is_complete(deployment, spec):
        status, message = DeploymentStatus.HEALTHY, ""
        if trigger not in (Trigger.UPSCALE_COMPLETED, Trigger.DOWNSCALE_COMPLETED):
            trigger = Trigger.CONFIG_UPDATE_COMPLETED
    elif app.stage is not Stage.SETTLED or deployment.leaving():
        status = DeploymentStatus.UPDATING
    elif trigger in (Trigger.HEALTH_CHECK_FAILED, Trigger.REPLICA_STARTUP_FAILED):
        status = DeploymentStatus.UNHEALTHY
    elif up < deployment.target:
        status, trigger = DeploymentStatus.UPSCALING, Trigger.AUTOSCALING
    else:
        status, trigger = DeploymentStatus.DOWNSCALING, Trigger.AUTOSCALING
    return DeploymentStatusOverview(status, trigger, dict(Counter(phases)), message)
