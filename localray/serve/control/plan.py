"""Compares what is wanted with what runs. `plan` is a pure function that gives the next steps.

An update has two stages. While it is TRYING, each deployment starts its first new replicas, and
the old ones do all the serving. Once each has one that runs it is ROLLING, and an old replica is
stopped for each new one. If new replicas keep failing, the last good release is wanted again.

Where new replicas need the room of old ones, the deployments take turns, each before its callers.
Otherwise a caller could take that room, and the requests in its old replica would wait for a
deployment that has no replica and can get none until they have ended.

A replica on a draining node no longer counts, so it gets a successor, and serves until that does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from localray.serve.control.state import AppState, DeploymentState, Phase, ReplicaState, Stage
from localray.serve.specs import DeploymentSpec

# Each replica gets this many attempts to start, unless `max_constructor_retry_count` allows fewer
# in total.
ATTEMPTS = 3
CRAMPED_PATIENCE = 0.5  # Seconds before an old replica is stopped to make room for a new one.


@dataclass(frozen=True)
class Start:
    deployment: str


@dataclass(frozen=True)
class Stop:
    replica: ReplicaState
    makes_room: bool = False


@dataclass(frozen=True)
class Reconfigure:
    replica: ReplicaState


@dataclass(frozen=True)
class Advance:
    stage: Stage


@dataclass(frozen=True)
class GiveUp:
    reason: str


@dataclass(frozen=True)
class Forget:
    """The application has no replica left."""


Step = Start | Stop | Reconfigure | Advance | GiveUp | Forget


def plan(app: AppState, now: float) -> list[Step]:
    """The steps that can be taken now. Once they have been applied there may be more."""
    if app.stage in (Stage.DELETING, Stage.FAILED):
        return _take_down(app)
    if app.is_updating and (reason := _failure(app)):
        return [GiveUp(reason)]
    steps: list[Step] = []
    waiting = _turns(app)[1] if app.is_cramped else []
    for name, spec in app.wanted.deployments.items():
        own = _converge(app, name, spec, now)
        steps += _hold_back(app.deployments[name], own) if name in waiting else own
    for deployment in app.deployments.values():
        steps += _relieve(deployment, now)
    return steps or _make_room(app, now) or _advance(app)


def split(
    deployment: DeploymentState, spec: DeploymentSpec | None
) -> tuple[list[ReplicaState], list[ReplicaState]]:
    """Divide the replicas into those that have the wanted code and those that do not.

    Replicas that are stopping, or that are on a draining node, are in neither list.
    """
    new: list[ReplicaState] = []
    old: list[ReplicaState] = []
    for replica in deployment.staying():
        (new if spec and spec.can_reuse(replica.spec) else old).append(replica)
    return new, old


def is_complete(deployment: DeploymentState, spec: DeploymentSpec) -> bool:
    """Whether the deployment has exactly the wanted replicas, and all of them are ready."""
    replicas = deployment.replicas
    return len(replicas) == deployment.target and all(_is_ready(each, spec) for each in replicas)


def _is_ready(replica: ReplicaState, spec: DeploymentSpec) -> bool:
    is_settled = replica.phase is Phase.RUNNING and replica.leave_by is None
    return is_settled and replica.is_configured and replica.spec == spec


def _failure(app: AppState) -> str:
    for name, spec in app.wanted.deployments.items():
        deployment = app.deployments[name]
        allowed = min(spec.config.max_constructor_retry_count, ATTEMPTS * deployment.target)
        if deployment.failures >= max(allowed, 1):
            return f"The deployment {name!r} failed to start. {deployment.problem}"
    return ""


def _converge(app: AppState, name: str, spec: DeploymentSpec, now: float) -> Iterator[Step]:
    deployment, config = app.deployments[name], spec.config
    new, old = split(deployment, spec)
    target, is_trying = deployment.target, app.stage is Stage.TRYING

    # Old replicas that never served can stop at once. Their release was given up or overtaken.
    yield from (Stop(each) for each in old if each.is_standby or not each.is_up)
    old = [each for each in old if each.is_up and not each.is_standby]

    batch = max(1, int(target * config.rolling_update_percentage))
    percent = config.max_surge_percent
    surge = batch if percent is None else math.ceil(target * percent / 100)
    up = [each for each in new if each.is_up]
    wanted = target - len(new)
    if old:
        # Work out how many old replicas must stay, and how many new ones may start beside them.
        needed = target - len(up) - (0 if surge else batch)
        spare = 0 if is_trying and surge else max(0, len(old) - max(0, needed))
        yield from map(Stop, old[:spare])
        if surge:
            wanted = min(wanted, surge - (len(new) if is_trying else len(new) - len(up)))
        else:
            wanted = min(wanted, target - len(deployment.replicas) + len(deployment.leaving()))
    if now >= deployment.retry_at:
        yield from [Start(name)] * wanted

    if not (is_trying and app.last_good):
        # If there are too many, those that are still starting stop first, and then the highest
        # ranks.
        by_worth = sorted(new, key=lambda each: (not each.is_up, each.rank.rank))
        yield from map(Stop, by_worth[target:])
        new = by_worth[:target]
    stale = [each for each in new if each.phase is Phase.RUNNING and not _is_ready(each, spec)]
    updating = sum(each.phase is Phase.UPDATING for each in new)
    yield from map(Reconfigure, stale[: max(0, batch - updating)])


def _relieve(deployment: DeploymentState, now: float) -> list[Step]:
    """Stop the replicas on draining nodes that are not needed, or whose time is up."""
    if not (leaving := deployment.leaving()):
        return []
    lacking = max(0, deployment.target - sum(map(_serves, deployment.staying())))
    useful = [each for each in leaving if _serves(each) and now < (each.leave_by or 0)]
    return [Stop(each) for each in leaving if each not in useful[:lacking]]


def _serves(replica: ReplicaState) -> bool:
    return replica.is_up and not replica.is_standby


def _turns(app: AppState) -> tuple[list[str], list[str]]:
    """Divide the deployments into those whose turn has come and those that must wait.

    The turn has come for all up to and including the first that has no new replica running.
    """
    names = list(app.wanted.deployments)
    for count, (name, spec) in enumerate(app.wanted.deployments.items(), 1):
        deployment = app.deployments[name]
        if deployment.target and not any(each.is_up for each in split(deployment, spec)[0]):
            return names[:count], names[count:]
    return names, []


def _hold_back(deployment: DeploymentState, steps: Iterator[Step]) -> list[Step]:
    unplaced = [Stop(each) for each in deployment.replicas if each.phase is Phase.PLACING]
    return [*unplaced] or [step for step in steps if not isinstance(step, Start)]


def _make_room(app: AppState, now: float) -> list[Step]:
    """Stop one old replica if a new one has waited too long for resources."""
    if any(replica.phase is Phase.STOPPING for replica in app.all_replicas()):
        return []
    parts = {
        name: split(deployment, app.wanted.deployments.get(name))
        for name, deployment in app.deployments.items()
    }
    due, _ = _turns(app)
    for name in due:
        new, own = parts[name]
        if any(now >= (each.cramped_since or math.inf) + CRAMPED_PATIENCE for each in new):
            # Stopping the deployment's own old replica may not free enough. In that case its
            # callers stop first, while they can still finish their requests.
            is_enough = own and (
                any(each.is_up for each in new) or _needs(own[0]) == _needs(new[0])
            )
            order = [name] if is_enough else reversed(parts)
            old = [each for other in order for each in parts[other][1]]
            return [Stop(each, makes_room=True) for each in old[:1]]
    return []


def _needs(replica: ReplicaState) -> object:
    return replica.config.placement_group_bundles or replica.config.resources


def _advance(app: AppState) -> list[Step]:
    wanted = [(app.deployments[name], spec) for name, spec in app.wanted.deployments.items()]
    if app.stage is Stage.TRYING:
        is_proven = all(
            not deployment.target or any(_is_ready(each, spec) for each in deployment.replicas)
            for deployment, spec in wanted
        )
        return [Advance(Stage.ROLLING)] if is_proven else []
    if app.stage is Stage.ROLLING and all(is_complete(*pair) for pair in wanted):
        # Unwanted deployments stop last, because until now an old replica might have called them.
        rest = [d for name, d in app.deployments.items() if name not in app.wanted.deployments]
        if any(deployment.replicas for deployment in rest):
            return [Stop(each) for deployment in rest for each in deployment.living()]
        return [Advance(Stage.SETTLED)]
    return []


def _take_down(app: AppState) -> list[Step]:
    """Stop one deployment at a time, callers first, so that their last requests can finish."""
    order = [*reversed(app.wanted.deployments), *reversed(app.deployments)]
    for deployment in (app.deployments[name] for name in order):
        if deployment.replicas:
            return [Stop(replica) for replica in deployment.living()]
    return [Forget()] if app.stage is Stage.DELETING else []
