"""Sees one replica through its life: places, starts, watches, reconfigures and stops it.

Every order can be repeated, so after a restart of the controller a new keeper takes the replica
up in whatever phase was last saved.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

import localray as ray
from localray.exceptions import RayError
from localray.serve.config import HTTPOptions
from localray.serve.control import changes, views
from localray.serve.control.launcher import is_computing
from localray.serve.control.state import AppState, Phase, ReplicaState, Stage
from localray.serve.logs import logger
from localray.serve.routing.finding import cause_of_death, find, has_runtime_ended
from localray.serve.specs import Report
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_UNHEALTHY_AFTER = 3  # Checks in a row.
_PLACEMENT_POLL = 0.25  # Seconds.
_GRACE = 1  # Seconds for a replica to say that its own check has timed out.
_LAST_WORDS = 5  # Seconds for the news of a killed actor's death.


class Owner(Protocol):
    """What a keeper needs of the controller."""

    actors: dict[str, Any]

    def _changed(self) -> None: ...
    def _http_of(self, replica: ReplicaState) -> HTTPOptions | None: ...
    def _on_report(self, replica: ReplicaState, report: Report) -> None: ...


class _Failure(Exception):
    def __init__(self, problem: str, *, is_responsive: bool = True) -> None:
        super().__init__(problem)
        self.is_responsive = is_responsive


class Keeper:
    def __init__(self, owner: Owner, app: AppState, replica: ReplicaState) -> None:
        self._owner = owner
        self._app = app
        self._replica = replica
        self._deployment = app.deployments[replica.id.deployment_id.name]
        self._name = replica.id.to_full_id_str()
        self._actor: Any = find(self._name) if replica.phase is not Phase.PLACING else None
        self._launching: asyncio.Future[Any] | None = None
        self._may_drain = replica.report is not None
        self._has_failed = False
        self._ordered = asyncio.Event()
        if self._actor:
            owner.actors[replica.id.unique_id] = self._actor

    def notice(self) -> None:
        """The plan has changed the replica's phase."""
        self._ordered.set()

    async def run(self) -> None:
        replica = self._replica
        try:
            await _first_of(self._live(), self._until(Phase.STOPPING))
        except (_Failure, RayError) as error:
            if has_runtime_ended():
                return
            self._has_failed = True
            self._may_drain &= getattr(error, "is_responsive", False)
            if replica.phase is not Phase.STOPPING:
                if replica.is_up or not self._app.is_updating:  # Else `serve.run` will say it.
                    logger.warning(f"{replica.id} will be replaced. {error}")
                changes.failed(self._app, replica, str(error), time.time())
                self._owner._changed()
        await self._retire()
        self._owner.actors.pop(replica.id.unique_id, None)
        changes.removed(self._app, replica)
        self._owner._changed()

    async def _until(self, phase: Phase) -> None:
        while self._replica.phase is not phase:
            await self._ordered.wait()
            self._ordered.clear()

    async def _live(self) -> None:
        replica, owner = self._replica, self._owner
        if replica.phase is Phase.STOPPING:
            return
        if replica.phase is Phase.PLACING:
            await self._place()
        if self._actor is None:
            raise _Failure("It died while the controller was restarting.")
        if replica.phase is Phase.STARTING:
            settings = replica.config, replica.rank, self._deployment.target
            if problem := await self._actor.start.remote(*settings, owner._http_of(replica)):
                raise _Failure(problem)
            replica.report = await self._actor.report.remote(None, 0)
            self._may_drain = True
            if replica.phase is Phase.STARTING:
                changes.started(self._deployment, replica)
                owner._changed()
        await _first_of(self._hear_reports(), self._check_health(), self._reconfigure())

    # Placing

    async def _place(self) -> None:
        replica = self._replica
        full_nodes = await self._wait_for_a_node()
        if (launcher := find(replica.release.launcher)) is None:
            cause = cause_of_death(replica.release.launcher)
            raise _Failure(f"The actor that kept its code has died, so deploy it again. {cause}")
        ref = launcher.launch.remote(replica.id, replica.config, full_nodes)
        self._launching = ref.as_future()
        self._actor = await asyncio.shield(self._launching)
        self._owner.actors[replica.id.unique_id] = self._actor
        location = asyncio.ensure_future(self._actor.locate.remote())
        await _first_of(location, self._watch_for_room())
        node, replica.pid, replica.board = location.result()
        if replica.phase is Phase.PLACING:
            changes.placed(self._deployment, replica, node)
            self._owner._changed()

    async def _wait_for_a_node(self) -> list[str]:
        """Returns the nodes that have `max_replicas_per_node`, once some other node has not."""
        replica, limit = self._replica, self._replica.config.max_replicas_per_node
        while limit:
            replicas = self._deployment.replicas
            # One at a time, since it is the runtime that chooses the node.
            if next((each for each in replicas if each.phase is Phase.PLACING), None) is replica:
                counts = Counter(each.node for each in replicas if each.node)
                full = [node for node, count in counts.items() if count >= limit]
                if any(node["NodeID"] not in full for node in self._nodes_that_could_hold_it()):
                    return full
                replica.cramped_since = replica.cramped_since or time.time()
            await asyncio.sleep(_PLACEMENT_POLL / 5)
        return []

    async def _watch_for_room(self) -> None:
        replica = self._replica
        while True:
            await asyncio.sleep(_PLACEMENT_POLL)
            has_elders = any(
                each.release.id != replica.release.id for each in self._app.all_replicas()
            )
            if has_elders and self._is_cramped():
                replica.cramped_since = replica.cramped_since or time.time()
            else:
                replica.cramped_since = None

    def _is_cramped(self) -> bool:
        from localray.util.state import get_actor

        record = get_actor(self._actor._actor_id.hex())
        return bool(record and not record.node_id and self._nodes_that_could_hold_it())

    def _nodes_that_could_hold_it(self) -> list[dict[str, Any]]:
        config = self._replica.config
        needs = (config.placement_group_bundles or [config.resources])[0]
        return [
            node
            for node in ray.nodes()
            if node["Alive"] and not node["Draining"]
            if all(node["Resources"].get(k, 0) >= v for k, v in needs.items())
        ]

    # Running

    async def _hear_reports(self) -> None:
        """This is also how its death is noticed at once."""
        replica = self._replica
        while True:
            period = views.report_period(replica.spec)
            report = await self._actor.report.remote(replica.report, period)
            self._owner._on_report(replica, report)

    async def _reconfigure(self) -> None:
        replica = self._replica
        while True:
            await self._until(Phase.UPDATING)
            problem = await self._actor.reconfigure.remote(replica.config, self._deployment.target)
            replica.report = await self._actor.report.remote(None, 0)
            if replica.phase is Phase.UPDATING and problem:
                changes.not_reconfigured(self._app, replica, problem, time.time())
            elif replica.phase is Phase.UPDATING:
                changes.started(self._deployment, replica)
            self.notice()
            self._owner._changed()

    async def _check_health(self) -> None:
        failures = 0
        while True:
            await asyncio.sleep(self._replica.config.health_check_period_s)
            problem = await self._ask_about_health()
            failures = failures + 1 if problem else 0
            if failures == _UNHEALTHY_AFTER:
                raise _Failure(problem)

    async def _ask_about_health(self) -> str:
        timeout = self._replica.config.health_check_timeout_s + _GRACE
        answer: asyncio.Future[str] = self._actor.check_health.remote().as_future()
        silences = 0
        try:
            while not (await asyncio.wait([answer], timeout=timeout))[0]:
                # Native code that holds the GIL keeps a replica from answering, though it is well.
                silences = 0 if await self._is_computing() else silences + 1
                if silences == _UNHEALTHY_AFTER:
                    raise _Failure("It neither answers nor uses a CPU.", is_responsive=False)
            return answer.result()
        finally:
            answer.cancel()

    async def _is_computing(self) -> bool:
        there = NodeAffinitySchedulingStrategy(self._replica.node, soft=False)
        task = ray.remote(is_computing).options(num_cpus=0, scheduling_strategy=there)
        try:
            return bool(await task.remote(self._replica.pid))
        except RayError:
            return False

    # Stopping

    async def _retire(self) -> None:
        replica = self._replica
        if self._launching:  # Otherwise the actor might be created after we have looked for it.
            await asyncio.wait([self._launching])
        if actor := self._actor or find(self._name):
            timeout = replica.config.graceful_shutdown_timeout_s
            if self._may_drain and not await self._drain(actor, timeout):
                logger.warning(
                    f"{replica.id} is killed, as it has not finished within its "
                    f"graceful_shutdown_timeout_s of {timeout}."
                )
            ray.kill(actor)
            await _ends(actor.outlive.remote, _LAST_WORDS)
        if replica.config.placement_group_bundles:
            _remove_group(self._name)

    async def _drain(self, actor: Any, timeout: float) -> bool:
        """Whether it has stopped in time."""
        stopped = actor.stop.remote().as_future()
        while not await _ends(lambda: asyncio.shield(stopped), timeout):
            if not (self._is_only_spare() and await _has_requests(actor, timeout)):
                stopped.cancel()
                return False
        return True

    def _is_only_spare(self) -> bool:
        """Nothing waits for a replica that autoscaling has stopped, so it may take its time."""
        config = self._replica.config
        is_hurried = self._has_failed or "graceful_shutdown_timeout_s" in config.given
        is_settled = self._app.stage is Stage.SETTLED
        return bool(config.autoscaling_config) and is_settled and not is_hurried


async def _has_requests(actor: Any, timeout: float) -> bool:
    """Whether it has had any since it was last asked."""
    with suppress(RayError, asyncio.TimeoutError):
        return bool((await asyncio.wait_for(actor.report.remote(None, 0), timeout)).ongoing)
    return False


def _remove_group(name: str) -> None:
    """By its id, since its name is in the namespace of the job that deployed it."""
    from localray.util.placement_group import PlacementGroup

    for id, group in ray.util.placement_group_table().items():
        if group["name"] == name and group["state"] != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id)))


async def _ends(call: Callable[[], Any], timeout: float) -> bool:
    """Whether the call returns or fails in time."""
    try:
        with suppress(RayError):
            await asyncio.wait_for(call(), timeout)
    except asyncio.TimeoutError:
        return False
    return True


async def _first_of(*work: Awaitable[Any]) -> None:
    """Run all until one ends, and raise what it raises."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for error in [task.exception() for task in done]:
        if error:
            raise error
