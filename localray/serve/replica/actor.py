"""The replica's actor. Requests run on its loop, and the controller's questions on a second one."""

from __future__ import annotations

import asyncio
import copy
import inspect
import os
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

import localray as ray
from localray.serve import asgi, logs
from localray.serve.board import NEWEST, Board
from localray.serve.config import DeploymentConfig, HTTPOptions
from localray.serve.context import ReplicaContext, RequestContext, become_replica, current_request
from localray.serve.logs import logger
from localray.serve.meters import ReplicaMeter
from localray.serve.replica.health import Health
from localray.serve.replica.servable import GENERATORS, Servable
from localray.serve.replica.slots import Slots
from localray.serve.specs import Header, Refusal, ReplicaID, ReplicaRank, Report
from localray.util.metrics import metrics_are_enabled

if TYPE_CHECKING:
    from localray.serve.replica.ingress import Ingress

GROUPS = {"control": 100}
# Calls that only watch a replica would fill the dashboard with tasks that seem to run for ever.
_watching = ray.method(enable_task_events=False)
_control = ray.method(concurrency_group="control", writable_args=False, enable_task_events=False)
_request = ray.method(writable_args=False)  # Only the constructor's arguments are the user's own.
_relayed = ray.method(writable_args=False, _generator_backpressure_num_objects=32)

_LONGEST_POLL = 30  # Seconds.
_DRAIN_POLL = 0.005
_NOT_APPLIED = object()


class Replica:
    __event_loop__ = "uvloop"

    async def __init__(self, id: ReplicaID, code: tuple[Any, ...]) -> None:  # type: ignore[misc]
        self._id = id
        self._code: Any = code
        self._board = Board.create(ray.get_runtime_context().get_node_dir(), id.unique_id)
        self._context = ReplicaContext(id, self._on_change)
        self._slots = Slots(self._board)
        self._loop = asyncio.get_running_loop()
        self._servable = Servable(self._context, self._slots)
        self._health = Health(self._servable, self._slots, self._loop)
        self._ingress: Ingress | None = None
        self._config = DeploymentConfig()
        self._user_config: Any = None
        self._starting: asyncio.Task[str] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._metrics: dict[str, float] = {}
        self._wake_reporter: Callable[[], object] = lambda: None
        self._has_warned = False
        self._life = asyncio.create_task(self._live())
        become_replica(self._context)
        self._meter = ReplicaMeter() if metrics_are_enabled() else None

    def __repr__(self) -> str:
        deployment = self._id.deployment_id
        return f"ServeReplica:{deployment.app_name}:{deployment.name}"

    # Requests

    @_request
    async def call(self, header: Header, /, *args: Any, **kwargs: Any) -> Any:
        if refusal := self._admit(header):
            return refusal
        with _Request(self, header):
            return await self._result(header[0], args, kwargs)

    @_request
    async def call_far(self, header: Header, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        """Take a call from another host.

        Such a caller cannot read the board, so the replica tells it when the call has started.
        """
        if refusal := self._admit(header):
            yield refusal
            return
        with _Request(self, header):
            yield None
            result = await self._result(header[0], args, kwargs)
        yield result

    @_request
    async def stream(self, header: Header, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        if refusal := self._admit(header):
            yield refusal
            return
        with _Request(self, header):
            yield None
            generator = await self._servable.call(header[0], args, kwargs)
            if not isinstance(generator, GENERATORS):
                raise TypeError(
                    f"Called method {header[0]!r} with `handle.options(stream=True)` but it did "
                    "not return a generator."
                )
            async with self._servable.items(generator) as items:
                async for item in items:
                    yield item

    @_request
    async def call_anyway(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self._slots.take_anyway()
        with _Request(self, (method, "", "", "", "", 0, False)):
            return await self._result(method, args, kwargs)

    @_relayed
    async def relay(self, header: Header, key: str, scope: Any, first: Any) -> AsyncGenerator[Any]:
        """An HTTP request or a WebSocket. It yields lists of ASGI messages."""
        if refusal := self._admit(header):
            yield refusal
            return
        try:
            context = self._request_context(header)
            batches = self._http().relay.answer(key, scope, first, context)
            async with aclosing(batches):
                async for batch in batches:
                    yield batch
        finally:
            self._slots.release()

    async def feed(self, key: str, message: Any) -> None:
        await self._http().relay.feed(key, message)

    @_watching
    async def wait_for_room(self) -> bool:
        return await self._slots.invitation()

    def _admit(self, header: Header) -> Refusal | None:
        if not self._slots.take(header[6]):
            return Refusal.GONE if self._slots.is_closed else Refusal.FULL
        numbers = self._board.numbers
        numbers[NEWEST] = max(numbers[NEWEST], header[5])
        return None

    def _request_context(self, header: Header) -> RequestContext:
        _, id, route, model, session, _, _ = header
        return RequestContext(id, route, self._id.deployment_id.app_name, model, session)

    async def _result(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = await self._servable.call(method, args, kwargs)
        if isinstance(result, GENERATORS):
            raise TypeError(
                f"Method {method!r} returned a generator. You must use "
                "`handle.options(stream=True)` to call generators on a deployment."
            )
        return result

    def _http(self) -> Ingress:
        """uvicorn and Starlette are imported only by the replicas that need them."""
        if self._ingress is None:
            from localray.serve.replica.ingress import Ingress

            self._ingress = Ingress(self._servable, self._slots, self._board, self._meter)
            self._ingress.configure(self._config)
        return self._ingress

    # The controller's orders. It repeats them after a restart, and takes errors as text, since it
    # may be unable to unpickle the user's.

    @_control
    async def locate(self) -> tuple[str, int, str]:
        return ray.get_runtime_context().get_node_id(), os.getpid(), self._board.path

    async def start(
        self, config: DeploymentConfig, rank: ReplicaRank, world_size: int, http: HTTPOptions | None
    ) -> str:
        self._context.rank, self._context.world_size = rank, world_size
        self._starting = self._starting or asyncio.create_task(_problem(self._start(config, http)))
        return await self._starting

    async def reconfigure(self, config: DeploymentConfig, world_size: int) -> str:
        self._context.world_size = world_size
        return await _problem(self._configure(config))

    async def stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await self._stopping

    @_control
    async def check_health(self) -> str:
        problem = await self._health.problem(self._config.health_check_timeout_s)
        if self._meter:
            self._meter.on_health(not problem)
        return problem

    @_control
    async def report(self, known: Report | None, period: float) -> Report:
        """Answer once the replica's limit or models differ from `known`, or else after `period`."""
        changed, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake_reporter = lambda: loop.call_soon_threadsafe(changed.set)
        if known and known[:2] == (self._limit(), self._context.model_ids):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(changed.wait(), period or _LONGEST_POLL)
        metrics, self._metrics = self._metrics, {}
        return Report(self._limit(), self._context.model_ids, self._slots.ongoing.mean(), metrics)

    @_watching
    async def outlive(self) -> None:
        """Never returns, so its caller learns of this actor's death."""
        await self._loop.create_future()

    async def _start(self, config: DeploymentConfig, http: HTTPOptions | None) -> None:
        self._apply(config)
        code, self._code = self._code, None
        await self._servable.construct(*code)
        await self._configure(config)
        if http or asgi.is_ingress(self._servable.object):
            await self._http().start(http)
        if self._servable.has("check_health"):
            await self._servable.call("check_health", (), {})
        if self._meter:
            self._meter.on_health(True)

    def _apply(self, config: DeploymentConfig) -> None:
        self._config = config
        deployment = self._id.deployment_id
        file_name = f"replica_{deployment.app_name}_{deployment.name}_{self._id.unique_id}.log"
        logs.configure(config.logging_config, file_name)
        if self._ingress:
            self._ingress.configure(config)
        self._on_change()

    async def _configure(self, config: DeploymentConfig) -> None:
        self._apply(config)
        if config.user_config is not None and config.user_config != self._user_config:
            self._user_config = _NOT_APPLIED  # If this fails halfway, the old one is applied again.
            takes_rank = "rank" in inspect.signature(self._servable.object.reconfigure).parameters
            rank = {"rank": self._context.rank} if takes_rank else {}
            await self._servable.call("reconfigure", (copy.deepcopy(config.user_config),), rank)
            self._user_config = config.user_config

    def _limit(self) -> int:
        config = self._config
        wanted = 0 if "max_ongoing_requests" in config.given else self._context.wanted_concurrency
        return max(config.max_ongoing_requests, wanted)

    def _on_change(self) -> None:
        """Apply a change of the replica's limit or models. Any thread may call this."""
        self._slots.limit = limit = self._limit()
        if (wanted := self._context.wanted_concurrency) > limit and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"max_ongoing_requests is {limit}, so batches cannot fill. Make it at least "
                f"{wanted}, or leave it out."
            )
        with suppress(RuntimeError):  # The loops have been closed.
            self._loop.call_soon_threadsafe(self._slots.hand_out)
            self._wake_reporter()

    async def _live(self) -> None:
        """Record the user's metrics for as long as the replica lives.

        In local mode, the cancellation of this task is the only sign that the replica has ended.
        """
        try:
            while True:
                scaling, starting = self._config.autoscaling_config, self._starting
                is_running = starting and starting.done()
                if scaling and is_running and self._servable.has("record_autoscaling_stats"):
                    if problem := await _problem(self._record_metrics()):
                        logger.error(f"record_autoscaling_stats failed.\n{problem}")
                    await asyncio.sleep(scaling.metrics_interval_s)
                else:
                    await asyncio.sleep(1 if is_running else 0.05)
        finally:
            self._servable.threads.close()
            if self._ingress:
                self._ingress.abort()
            self._board.remove()

    async def _record_metrics(self) -> None:
        recorded = await self._servable.call("record_autoscaling_stats", (), {})
        self._metrics = {str(name): float(value) for name, value in recorded.items()}

    async def _stop(self) -> None:
        self._slots.close()
        ingress, has_unsent_replies = self._ingress, ray.get_runtime_context()._has_unsent_replies
        if ingress:
            ingress.stop_borrowing()
        while self._slots.taken or (ingress and ingress.has_connections) or has_unsent_replies():
            await asyncio.sleep(_DRAIN_POLL)
        # A call that gets no reply from now on has not started, however long ago it was sent.
        self._board.numbers[NEWEST] = 0
        hooks = [*([ingress.stop] if ingress else []), *self._context.shutdown_hooks]
        for hook in (*hooks, self._servable.destruct):
            try:
                if inspect.isawaitable(ended := hook()):
                    await ended
            except Exception:
                logger.exception("An error came up while the replica was shutting down.")
        self._board.remove()


class _Request:
    """A context manager around one call that has been given a slot."""

    __slots__ = ("_replica", "_method", "_context", "_started")

    def __init__(self, replica: Replica, header: Header) -> None:
        self._replica, self._method = replica, header[0]
        self._context = replica._request_context(header)

    def __enter__(self) -> None:
        self._started = time.monotonic()
        current_request.set(self._context)
        if meter := self._replica._meter:
            meter.on_start()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._replica._slots.release()
        if meter := self._replica._meter:
            error_type = type(error).__name__ if isinstance(error, Exception) else ""
            meter.on_end(self._context, self._started, error_type)
        outcome = "OK"
        if isinstance(error, Exception):
            outcome = "ERROR"
            logger.error("Request failed.", exc_info=error)
        elif error is not None:
            outcome = "CANCELLED"
            self._context.cancel_children()
        if (config := self._replica._config.logging_config) and config.enable_access_log:
            logs.log_access(f"CALL {self._method} {outcome}", self._started)


async def _problem(work: Awaitable[None]) -> str:
    """Await the work, and return the traceback of its error, or "" if it succeeds."""
    try:
        await work
    except (Exception, SystemExit):
        return traceback.format_exc()
    return ""
