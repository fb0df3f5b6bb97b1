"""Keeps a proxy on each host that should have one, and tells them the routes."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import localray as ray
from localray.exceptions import RayError
from localray.serve.config import HTTPOptions, LoggingConfig, ProxyLocation
from localray.serve.http.proxy import Proxy
from localray.serve.logs import logger
from localray.serve.routing.finding import has_runtime_ended
from localray.serve.specs import NAMESPACE, DeploymentID
from localray.serve.statuses import ProxyStatus
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SURVEY_PERIOD = 2  # Seconds between looks for hosts that have come or gone.
_QUIET = 5  # Seconds without a request, after which a proxy leaves a draining node.
_RETRY = 1  # Seconds.


@dataclasses.dataclass
class _Post:
    status: ProxyStatus = ProxyStatus.STARTING
    actor: Any = None
    # These are the routes that the proxy has confirmed.
    routes: dict[str, DeploymentID] | None = None
    is_due: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class Proxies:
    def __init__(
        self,
        options: HTTPOptions,
        logging_config: LoggingConfig | None,
        on_change: Callable[[], object],
        spawn: Callable[[Any], asyncio.Task[None]],
    ) -> None:
        self.options = options  # With the real port, once the head's proxy listens.
        self.has_listened = options.location is ProxyLocation.Disabled
        self.problem = ""  # Why the head's proxy does not listen.
        self._logging_config = logging_config
        self._on_change, self._spawn = on_change, spawn
        self._head = ray.get_runtime_context().get_node_id()
        self._routes: dict[str, DeploymentID] = {}
        self._posts: dict[str, _Post] = {}  # By node.
        self._surveying: asyncio.Task[None] | None = None
        if options.location is not ProxyLocation.Disabled:
            self._open(self._head)
        if options.location is ProxyLocation.EveryNode:
            self._surveying = spawn(self._survey())

    def statuses(self) -> dict[str, ProxyStatus]:
        return {node: post.status for node, post in self._posts.items()}

    def set_routes(self, routes: dict[str, DeploymentID]) -> None:
        if routes != self._routes:
            self._routes = routes
            for post in self._posts.values():
                post.is_due.set()

    @property
    def are_up_to_date(self) -> bool:
        """Whether every proxy has the current routes. One that cannot listen is not waited for."""
        posts = self._posts.values()
        return all(p.routes == self._routes or p.status is ProxyStatus.UNHEALTHY for p in posts)

    async def stop(self) -> None:
        if self._surveying:
            self._surveying.cancel()
        await asyncio.gather(*map(self._close, list(self._posts)))

    def _open(self, node: str) -> None:
        post = self._posts[node] = _Post()
        post.task = self._spawn(self._keep(node, post))

    async def _close(self, node: str) -> None:
        post = self._posts.pop(node)
        if post.task:
            post.task.cancel()
        if post.actor:
            with suppress(RayError, asyncio.TimeoutError):
                await asyncio.wait_for(post.actor.stop.remote(), _SURVEY_PERIOD)
            ray.kill(post.actor)
        self._on_change()

    async def _survey(self) -> None:
        """Keep one proxy on each host.

        A proxy for each node would not do, because the nodes of one host would want the same port.
        """
        while True:
            living = [node for node in ray.nodes() if node["Alive"]]
            hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in living}
            draining = {node["NodeID"] for node in living if node["Draining"]}
            for node in self._posts.keys() - hosts.keys():
                await self._close(node)
            for node in self._posts.keys() & draining - {self._head}:
                if await self._has_drained(self._posts[node]):
                    await self._close(node)
            for node, host in hosts.items():
                is_served = host in map(hosts.get, self._posts)
                if self.has_listened and not is_served and node not in draining:
                    self._open(node)
            await asyncio.sleep(_SURVEY_PERIOD if self.has_listened else _RETRY / 20)

    async def _has_drained(self, post: _Post) -> bool:
        if post.status is ProxyStatus.HEALTHY:
            post.status = ProxyStatus.DRAINING
        if post.status is not ProxyStatus.DRAINING:
            return True  # It does not serve, and the node takes no new one.
        try:
            return bool(await asyncio.wait_for(post.actor.drain.remote(), _SURVEY_PERIOD) >= _QUIET)
        except (RayError, asyncio.TimeoutError):
            return False

    async def _keep(self, node: str, post: _Post) -> None:
        last_problem = ""
        while True:
            post.actor = self._create(node)
            try:
                problem = await self._serve(node, post)
            except RayError as error:
                if has_runtime_ended():
                    return
                problem = f"Its actor has ended. {error}"
            was_healthy = post.status is ProxyStatus.HEALTHY
            post.status, post.routes = ProxyStatus.UNHEALTHY, None
            if not self.has_listened:
                self.problem = problem
            elif problem != last_problem:
                logger.warning(f"The proxy of node {node} will be started again. {problem}")
            last_problem = problem
            self._on_change()
            await asyncio.sleep(0 if was_healthy else _RETRY)

    def _create(self, node: str) -> Any:
        controller = ray.get_runtime_context().current_actor
        proxy = ray.remote(Proxy).options(
            name=f"SERVE_PROXY_ACTOR-{node}",
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        return proxy.remote(controller, self.options, self._logging_config)

    async def _serve(self, node: str, post: _Post) -> str:
        if isinstance(port := await post.actor.bind.remote(), str):
            return port
        if node == self._head:
            self.options, self.has_listened = dataclasses.replace(self.options, port=port), True
            self._on_change()
        death = self._spawn(_notice_death(post))
        try:
            while True:  # The loop ends when the proxy dies, because the next call then raises.
                post.is_due.clear()
                await post.actor.set_routes.remote(routes := self._routes)
                post.routes = routes
                if post.status is not ProxyStatus.DRAINING:
                    post.status = ProxyStatus.HEALTHY
                self._on_change()
                await post.is_due.wait()
        finally:
            death.cancel()


async def _notice_death(post: _Post) -> None:
    with suppress(RayError):
        await post.actor.outlive.remote()
    post.is_due.set()
