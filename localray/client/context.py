"""Who this process is, and what it is running."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple, NoReturn

from localray.core.config import Config
from localray.exceptions import AsyncioActorExit
from localray.protocol.messages import Call, ShowStatus
from localray.protocol.specs import Access, ActorSpec, JobSpec, Needs, NodeInfo


class Scope(NamedTuple):
    """What the calls submitted here inherit. No two clients share one."""

    env: str
    depth: int
    captured_by: bytes = b""  # A placement group.


class Context:
    def __init__(
        self,
        id: bytes,
        job_id: bytes,
        job: JobSpec,
        node: NodeInfo,
        access: Access,
        config: Config,
        env: str,
    ) -> None:
        self.id = id
        self.job_id = job_id
        self.job = job
        self.node = node
        self.access = access
        self.address = access.address
        self.config = config
        self.dashboard_url: str | None = None
        self.publications: dict[int, Callable[[], ShowStatus]] = {}  # Those that are open.
        self._scope = lru_cache(64)(Scope)  # Equal scopes are one object, so `is` can compare them.
        self.scope = self._scope(env, 0)

        # The rest concerns workers.
        self.is_worker = False
        self.gpus: tuple[str, ...] = ()
        self.lease = 0
        self.needs = Needs((), env)
        self.has_blocked = False  # During this lease.
        self.blocked_threads: set[int] = set()
        self.actor: ActorSpec | None = None
        self.instance: object = None  # Of the actor's class, once its constructor has returned.
        self.restarts = 0
        self.exiting = False  # The actor has asked to end for good.
        self.on_exit_actor: Callable[[SystemExit], None] = lambda _: None
        self.has_unsent_replies: Callable[[], bool] = lambda: False
        self.function = ("", "")  # The module and name of the running task's function.
        self.cancelled: dict[bytes, None] = {}
        self.main_call: Call | None = None  # Threads that a task starts belong to it too.
        self.concurrent_call: ContextVar[Call] = ContextVar("call")
        self.concurrent_calls: dict[bytes, Callable[[], object] | None] = {}

    def enter_lease(self, lease: int, needs: Needs, depth: int) -> None:
        self.lease, self.needs = lease, needs
        self.has_blocked, self.blocked_threads = False, set()
        group = needs.placement.group if needs.placement.captures else b""
        self.scope = self._scope(needs.env, depth + 1, group)

    def exit_actor(self) -> NoReturn:
        """The exit happens even if user code swallows the exception."""
        self.exiting = True
        self.on_exit_actor(SystemExit(0))
        raise AsyncioActorExit if self.actor and self.actor.is_async else SystemExit(0)

    def current_call(self) -> Call | None:
        return self.concurrent_call.get(self.main_call)

    def name_of(self, call: Call) -> str:
        return (call.options and call.options.name) or self.function_of(call)[1]

    def function_of(self, call: Call) -> tuple[str, str]:
        if self.actor:
            return self.actor.module, f"{self.actor.class_name}.{call.target}"
        return self.function
