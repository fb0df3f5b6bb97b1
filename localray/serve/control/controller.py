"""The controller's actor. It carries out the plan, and is never on the path of a request."""

from __future__ import annotations

import asyncio
import dataclasses
import pickle
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import localray as ray
from localray import cloudpickle
from localray.exceptions import RayError, RaySystemError
from localray.experimental import internal_kv
from localray.serve import logs
from localray.serve.config import DEFAULT_POLICY, HTTPOptions, LoggingConfig, ProxyLocation
from localray.serve.control import changes, plan, status, views
from localray.serve.control.autoscaler import Autoscaler, default_policy
from localray.serve.control.keeper import Keeper
from localray.serve.control.launcher import UNLIMITED
from localray.serve.control.proxies import Proxies
from localray.serve.control.state import AppState, ReplicaState, Stage
from localray.serve.exceptions import RayServeException
from localray.serve.logs import logger
from localray.serve.routing.finding import cause_of_death, find, has_runtime_ended, kill
from localray.serve.specs import (
    CONTROLLER,
    LAUNCHER_PREFIX,
    NAMESPACE,
    DeploymentID,
    Release,
    ReplicaID,
    Report,
    Routing,
    Summary,
    new_id,
)
from localray.serve.statuses import ServeStatus

# The saved state needs no upgrade path, because it ends with the cluster, whose processes all run
# the same build.
_KEY = "controller-state-1"
_TICK = 0.25  # Seconds.
_LONGEST_POLL = 30
_ROUTES_PATIENCE = 5  # Seconds.
_UNCLAIMED = 600  # Seconds after which a launcher whose release never came is ended.


def create_controller(
    options: HTTPOptions, logging_config: LoggingConfig | None, runtime_env: Any
) -> Any:
    controller = ray.remote(Controller).options(
        name=CONTROLLER,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        max_restarts=-1,
        max_task_retries=-1,
        max_concurrency=UNLIMITED,
        enable_task_events=False,
        num_cpus=0,
        resources={"node:__internal_head__": 0.001},
        runtime_env=runtime_env,
        scheduling_strategy="DEFAULT",
    )
    return controller.remote(options, logging_config)


class Controller:
    """A call that a restart has interrupted is made again, so each is safe to repeat."""

    async def __init__(self, options: HTTPOptions, logging_config: LoggingConfig | None) -> None:  # type: ignore[misc]
        options = dataclasses.replace(options, location=options.location or ProxyLocation.EveryNode)
        self._apps: dict[str, AppState] = {}
        # It names the launchers of the releases that were deployed.
        self._launchers: set[str] = set()
        if saved := internal_kv._internal_kv_get(_KEY, namespace=NAMESPACE):
            options, logging_config, self._apps, self._launchers = pickle.loads(saved)
        logs.configure(logging_config)
        self.actors: dict[str, Any] = {}  # By replica.
        self._logging_config = logging_config
        self._keepers: dict[ReplicaID, Keeper] = {}
        self._autoscalers: dict[DeploymentID, tuple[Autoscaler, asyncio.Event]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()  # Set and cleared at each change.
        self._is_step_due = self._is_shutting_down = self._is_over = False
        self._proxies = Proxies(options, logging_config, self._changed, self._spawn)
        self._proxies.has_listened |= bool(saved and options.port and self._apps)
        for app in self._apps.values():
            for replica in app.all_replicas():
                self._keep(app, replica)
        self._step()
        self._publication = status.publish(self._apps)
        self._spawn(self._keep_time())
        self._spawn(self._end_unclaimed_launchers())

    def __repr__(self) -> str:
        return "ServeController"

    # From programs

    async def deploy(self, releases: list[Release], remove: list[str]) -> None:
        releases = [each for each in releases if each.launcher not in self._launchers]
        self._check(releases, remove)
        for name in self._apps.keys() & set(remove):
            self._apps[name].stage = Stage.DELETING
        for release in map(self._with_defaults, releases):
            app = self._apps.setdefault(release.name, AppState(release, 0))
            if app.stage is Stage.DELETING:
                app.last_good = None
            app.deployed_at, app.failure = time.time(), ""
            app.want(release, Stage.TRYING)
            self._launchers.add(release.launcher)
        self._step()

    async def wait(self, name: str, release: str | None, timeout: float) -> tuple[bool, str]:
        """Wait for a release or a deletion, and return whether the wait is over, with a text.

        If it is over, the text describes the failure, or is empty. Otherwise it says what is still
        awaited.
        """

        def outcome() -> str | None:
            app = self._apps.get(name)
            if app and app.failure and release in ("", app.failed_release):
                return views.failure(app)
            if release is None:
                is_done = app is None or app.stage is not Stage.DELETING
            elif app is None or app.stage is Stage.DELETING:
                return "It has been deleted."
            elif release not in ("", app.wanted.id):
                return "Another version has been deployed meanwhile."
            else:
                is_done = app.stage is Stage.SETTLED
            return "" if is_done and self._proxies.are_up_to_date else None

        await self._until(lambda: outcome() is not None, timeout)
        if (failure := outcome()) is not None:
            return True, failure
        return False, views.progress(self._apps[name]) if name in self._apps else ""

    async def wait_until_listening(self) -> str:
        """Wait until the head's proxy listens. Return "" if it does, and otherwise the reason."""
        proxies = self._proxies
        await self._until(lambda: proxies.has_listened or proxies.problem)
        return "" if proxies.has_listened else proxies.problem

    async def http_options(self) -> HTTPOptions:
        await self.wait_until_listening()
        return self._proxies.options

    async def status(self) -> ServeStatus:
        overviews = {name: views.overview(app) for name, app in self._apps.items()}
        return ServeStatus(self._proxies.statuses(), overviews)

    async def releases(self) -> dict[str, Release]:
        apps = self._apps.items()
        return {name: app.serving for name, app in apps if app.stage is not Stage.DELETING}

    async def has_deployment(self, id: DeploymentID) -> bool:
        return id.app_name in self._apps and id.name in self._apps[id.app_name].deployments

    async def shutdown(self) -> None:
        """Stop everything but this actor, which the caller then kills."""
        self._is_shutting_down = True
        await self.deploy([], list(self._apps))
        await self._until(lambda: not self._apps)
        await self._proxies.stop()
        for name in _launcher_names():
            kill(name)
        self._is_over = True
        self._publication.close()
        internal_kv._internal_kv_del(_KEY, namespace=NAMESPACE)

    async def outlive(self) -> None:
        """Never returns, so its caller learns of this actor's death."""
        await asyncio.get_running_loop().create_future()

    def _check(self, releases: list[Release], remove: list[str]) -> None:
        if releases and self._is_shutting_down:
            raise RayServeException("Serve is shutting down. Deploy once that has finished.")
        names = [release.name for release in releases]
        if twice := [name for name in names if names.count(name) > 1]:
            raise RayServeException(f"Application {twice[0]!r} is given more than once.")
        owners = {
            release.route_prefix: name
            for name, app in self._apps.items()
            if name not in (*names, *remove) and app.stage is not Stage.DELETING
            for release in (app.wanted, app.serving)
        }
        for release in releases:
            prefix = release.route_prefix
            if prefix and owners.setdefault(prefix, release.name) != release.name:
                raise RayServeException(
                    f'Prefix {prefix} is being used by application "{owners[prefix]}". Failed to '
                    f'deploy application "{release.name}". Give it another route_prefix.'
                )

    def _with_defaults(self, release: Release) -> Release:
        specs = dict(release.deployments)
        for name, spec in specs.items():
            if self._logging_config and not spec.config.logging_config:
                config = dataclasses.replace(spec.config, logging_config=self._logging_config)
                specs[name] = dataclasses.replace(spec, config=config)
        return dataclasses.replace(release, deployments=specs)

    # From routers

    async def routing(self, id: DeploymentID, reader: str, known: Summary | None) -> Routing:
        """Answers when the summary of the routing differs from the one that is known."""

        def current() -> Routing:
            return views.routing(self._apps.get(id.app_name), id.name, reader, self.actors)

        await self._until(lambda: current().summary != known, _LONGEST_POLL)
        # An update may have replaced this ingress. A proxy must have the new routes before it hears
        # that the old one is gone, or it would fail the requests that it could send on.
        await self._until(
            lambda: not current().unavailable or self._proxies.are_up_to_date, _ROUTES_PATIENCE
        )
        return current()

    async def report_load(
        self, id: DeploymentID, router: str, queued: float, running: float
    ) -> None:
        if found := self._autoscalers.get(id):
            autoscaler, is_urgent = found
            autoscaler.hear_router(router, queued, running, time.time())
            deployment = id.app_name in self._apps and self._apps[id.app_name].deployments.get(
                id.name
            )
            if queued and deployment and not deployment.target:
                is_urgent.set()

    # From keepers

    def _changed(self) -> None:
        if not self._is_step_due:
            self._is_step_due = True
            asyncio.get_running_loop().call_soon(self._step_if_due)

    def _step_if_due(self) -> None:
        with suppress(RaySystemError):  # The runtime has ended.
            if self._is_step_due:
                self._step()

    def _http_of(self, replica: ReplicaState) -> HTTPOptions | None:
        """The options for a replica that the proxy may lend connections to."""
        options, release = self._proxies.options, replica.release
        is_routed = release.route_prefix and release.ingress == replica.id.deployment_id
        return options if is_routed and options.location is not ProxyLocation.Disabled else None

    def _on_report(self, replica: ReplicaState, report: Report) -> None:
        known, replica.report = replica.report, report
        if found := self._autoscalers.get(replica.id.deployment_id):
            found[0].hear_replica(replica.id, report, time.time())
        if not known or known[:2] != report[:2]:
            self._announce()

    # Carrying out the plan

    def _step(self) -> None:
        """Take every step that the plan allows, and save the state.

        Keepers act only after this has returned, so nothing is carried out before it has been
        saved.
        """
        self._is_step_due = False
        if self._is_over:
            return
        for name, app in list(self._apps.items()):
            while name in self._apps and (steps := plan.plan(app, time.time())):
                for step in steps:
                    self._take(app, step)
        self._watch_loads()
        self._end_unused_launchers()
        state = self._proxies.options, self._logging_config, self._apps, self._launchers
        internal_kv._internal_kv_put(_KEY, cloudpickle.dumps(state), namespace=NAMESPACE)
        self._proxies.set_routes(views.routes(self._apps))
        self._announce()

    def _take(self, app: AppState, step: plan.Step) -> None:
        if isinstance(step, plan.Start):
            self._keep(app, changes.start(app, step.deployment, new_id()))
        elif isinstance(step, plan.Forget):
            del self._apps[app.wanted.name]
        else:
            changes.apply(app, step)
            if isinstance(step, plan.Stop | plan.Reconfigure):
                self._keepers[step.replica.id].notice()

    def _keep(self, app: AppState, replica: ReplicaState) -> None:
        keeper = self._keepers[replica.id] = Keeper(self, app, replica)
        self._spawn(keeper.run()).add_done_callback(lambda _: self._keepers.pop(replica.id))

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            if deadlines := ray.util.draining_nodes():
                for app in self._apps.values():
                    changes.draining(app, deadlines, time.time())
            if any(plan.plan(app, time.time()) for app in self._apps.values()):
                self._changed()

    def _end_unused_launchers(self) -> None:
        releases = [
            release
            for app in self._apps.values()
            for release in (app.wanted, app.last_good, *(r.release for r in app.all_replicas()))
        ]
        for name in self._launchers - {release.launcher for release in releases if release}:
            self._launchers.remove(name)
            kill(name)

    async def _end_unclaimed_launchers(self) -> None:
        """End the launchers of programs that exited between building a release and deploying it."""
        while True:
            suspects = _launcher_names() - self._launchers
            await asyncio.sleep(_UNCLAIMED)
            for name in suspects - self._launchers:
                kill(name)

    # Autoscaling

    def _watch_loads(self) -> None:
        for app_name, app in self._apps.items():
            for name, spec in app.wanted.deployments.items():
                id = DeploymentID(name, app_name)
                if spec.config.autoscaling_config and id not in self._autoscalers:
                    self._autoscalers[id] = Autoscaler(), asyncio.Event()
                    self._spawn(self._autoscale(id))

    async def _autoscale(self, id: DeploymentID) -> None:
        autoscaler, is_urgent = self._autoscalers[id]
        last_problem = ""
        while app := self._apps.get(id.app_name):
            release, spec = app.wanted, app.wanted.deployments.get(id.name)
            if not (spec and (config := spec.config.autoscaling_config)):
                break
            is_urgent.clear()
            deployment = app.deployments[id.name]
            reports = {r.id: r.report for r in deployment.replicas if r.is_up and r.report}
            context = autoscaler.observe(id, config, deployment.target, reports, time.time())
            wanted: int | str = default_policy(context)
            if config.policy.policy_function != DEFAULT_POLICY:
                wanted = await _ask_policy(release, context)
            if isinstance(wanted, str):
                if wanted != last_problem:
                    logger.error(f"The autoscaling policy of {id} failed.\n{wanted}")
                last_problem = wanted
                wanted = deployment.target
            target = autoscaler.decide(context, wanted)
            if target != deployment.target and app.wanted is release:
                changes.scaled(deployment, target)
                self._changed()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(is_urgent.wait(), views.report_period(spec))
        del self._autoscalers[id]

    # Plumbing

    def _announce(self) -> None:
        self._news.set()
        self._news.clear()

    async def _until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        async def wait() -> None:
            while not condition():
                await self._news.wait()

        if not condition():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(wait(), timeout)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not has_runtime_ended():
            logger.error("Serve's controller has met a bug.", exc_info=error)


async def _ask_policy(release: Release, context: Any) -> int | str:
    if (launcher := find(release.launcher)) is None:
        return f"The actor that kept it has died. {cause_of_death(release.launcher)}"
    try:
        decision: asyncio.Future[int | str] = launcher.decide.remote(context).as_future()
        return await asyncio.wait_for(decision, _LONGEST_POLL)
    except (RayError, asyncio.TimeoutError) as error:
        return str(error) or f"It did not return within {_LONGEST_POLL} s."


def _launcher_names() -> set[str]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    names = {actor["name"] for actor in actors if actor["namespace"] == NAMESPACE}
    return {name for name in names if name.startswith(LAUNCHER_PREFIX)}
