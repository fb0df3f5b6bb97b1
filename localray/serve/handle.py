"""Handles, through which Python code calls a deployment, and what their calls return."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from typing import Any, Generic, NoReturn, TypeVar
from weakref import WeakValueDictionary

import localray as ray
from localray.serve import checks
from localray.serve.context import current_replica, current_request
from localray.serve.exceptions import RayServeException
from localray.serve.routing.calls import Call
from localray.serve.routing.finding import running_controller
from localray.serve.routing.router import Router
from localray.serve.specs import DeploymentID

__all__ = [
    "DeploymentBroadcastResponse",
    "DeploymentHandle",
    "DeploymentResponse",
    "DeploymentResponseGenerator",
]

T = TypeVar("T")
R = TypeVar("R")

# There is a router for each worker, controller and deployment. The worker is part of the key
# because in local mode all workers share this module.
_routers: WeakValueDictionary[tuple[str, Any, DeploymentID], Router] = WeakValueDictionary()


class _Route:
    """What a handle shares with those that are made from it."""

    def __init__(self, deployment: DeploymentID) -> None:
        self.deployment = deployment
        self._router: Router | None = None

    def router(self) -> Router:
        if self._router is None or self._router.is_over:
            controller, replica = running_controller(), current_replica()
            key = ray.get_runtime_context().get_worker_id(), controller._actor_id, self.deployment
            new = Router(controller, self.deployment, replica.replica_tag if replica else "")
            self._router = _routers.setdefault(key, new)
        return self._router


class DeploymentHandle(Generic[T]):
    """Calls a deployment: `handle.remote(...)` or `handle.method.remote(...)`. It pickles."""

    def __init__(self, deployment_name: str, app_name: str = "default") -> None:
        self._route = _Route(DeploymentID(deployment_name, app_name))
        self._method = "__call__"
        self._model_id = self._session_id = ""
        self._is_stream = False

    @property
    def deployment_id(self) -> DeploymentID:
        """The names of the deployment and of its application."""
        return self._route.deployment

    @property
    def deployment_name(self) -> str:
        """The name of the deployment."""
        return self._route.deployment.name

    @property
    def app_name(self) -> str:
        """The name of its application."""
        return self._route.deployment.app_name

    def options(
        self,
        *,
        method_name: str | None = None,
        multiplexed_model_id: str | None = None,
        session_id: str | None = None,
        stream: bool | None = None,
        _prefer_local_routing: bool | None = None,
        _by_reference: bool | None = None,
        request_serialization: str | None = None,
        response_serialization: str | None = None,
    ) -> DeploymentHandle[T]:
        """A copy with some options replaced. The last four have no effect.

        Requests with the same `session_id` go to the same replica. `stream=True` calls a generator.
        """
        copy: DeploymentHandle[T] = object.__new__(DeploymentHandle)
        copy._route = self._route
        copy._method = _option("method_name", method_name, self._method)
        copy._model_id = _option("multiplexed_model_id", multiplexed_model_id, self._model_id)
        copy._session_id = _option("session_id", session_id, self._session_id)
        copy._is_stream = _option("stream", stream, self._is_stream)
        return copy

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Send a request, and return its `DeploymentResponse` or generator at once.

        A response that is an argument of its own arrives as its result.
        """
        inputs: dict[int | str, Call] = {}
        key: Any
        for key, arg in (*enumerate(args), *kwargs.items()):
            if type(arg) is DeploymentResponse:
                inputs[key] = arg._call
            elif type(arg) is DeploymentResponseGenerator:
                raise RuntimeError(
                    "Streaming deployment handle results cannot be passed to downstream handle "
                    "calls. Iterate over the stream, and pass its items."
                )
        router = self._route.router()
        call = Call(router, self._method, args, kwargs, self._is_stream, current_request.get())
        call.model_id, call.session_id = self._model_id, self._session_id
        call.submit(inputs)
        return DeploymentResponseGenerator(call) if self._is_stream else DeploymentResponse(call)

    def broadcast(
        self, method_name: str, /, *args: Any, **kwargs: Any
    ) -> DeploymentBroadcastResponse:
        """Call a method on every running replica, whatever their limits on requests."""
        routing: Any = ray.get(running_controller().routing.remote(self.deployment_id, "", None))
        if not routing.replicas:
            raise RayServeException(f"{self.deployment_id} has no running replica to broadcast to.")
        calls = (each.actor.call_anyway for each in routing.replicas)
        return DeploymentBroadcastResponse([c.remote(method_name, *args, **kwargs) for c in calls])

    def __getattr__(self, name: str) -> DeploymentHandle[T]:
        if name.startswith("__") or name == "_route":
            raise AttributeError(f"'DeploymentHandle' object has no attribute {name!r}")
        method = vars(self)[name] = self.options(method_name=name)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        names = ("_method", "_model_id", "_session_id", "_is_stream")
        state = {name: vars(self)[name] for name in names}
        return DeploymentHandle, (self.deployment_name, self.app_name), state

    def __repr__(self) -> str:
        return f"DeploymentHandle(deployment={self.deployment_name!r})"


class _Response:
    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def request_id(self) -> str:
        """The id of the request, which the calls that it makes share."""
        return self._call.request_id

    def cancel(self) -> None:
        """Drop the request if it waits, or cancel its task and the calls that it has made."""
        self._call.cancel()

    def cancelled(self) -> bool:
        """Whether `cancel` was called before the request had ended."""
        return self._call.is_cancelled

    def __reduce__(self) -> NoReturn:
        raise RayServeException(
            f"`{type(self).__name__}` is not serializable. Pass it to a handle as an argument of "
            "its own, not within a list or a dict, or await it first."
        )


class DeploymentResponse(_Response, Generic[R]):
    """The result of a request: await it, or call `result()`. Cancelling the await cancels it."""

    __slots__ = ()

    def result(self, *, timeout_s: float | None = None, _skip_asyncio_check: bool = False) -> R:
        """Wait for the result. A timeout raises TimeoutError, and the request goes on."""
        if not _skip_asyncio_check:
            _refuse_on_loop("`await response` instead of `response.result()`")
        return self._call.result(timeout_s)  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, R]:
        return self._call.result_async().__await__()

    async def _to_object_ref(self) -> ray.ObjectRef[R]:
        """A ref to the result, for a task or an actor. This waits for the request to end."""
        await self
        return self._call.ref  # type: ignore[no-any-return]

    def _to_object_ref_sync(
        self, _timeout_s: float | None = None, _allow_running_in_asyncio_loop: bool = False
    ) -> ray.ObjectRef[R]:
        self.result(timeout_s=_timeout_s, _skip_asyncio_check=_allow_running_in_asyncio_loop)
        return self._call.ref  # type: ignore[no-any-return]


class DeploymentResponseGenerator(_Response, Generic[R]):
    """The items of a stream, for `for` or `async for`. Dropping it half read cancels it."""

    __slots__ = ("_items",)

    def __init__(self, call: Call) -> None:
        self._call = call
        self._items: Any = None

    def __iter__(self) -> DeploymentResponseGenerator[R]:
        return self

    def __next__(self) -> R:
        _refuse_on_loop("`async for` instead of `for`")
        if self._items is None:
            self._items = self._call.result(None)
        ref = next(self._items)
        try:
            return ray.get(ref)  # type: ignore[no-any-return]
        except Exception as error:
            raise self._call.translate(error) from None

    def __aiter__(self) -> DeploymentResponseGenerator[R]:
        return self

    async def __anext__(self) -> R:
        try:
            if self._items is None:
                self._items = await self._call.result_async()
            return await (await anext(self._items))  # type: ignore[no-any-return]
        except asyncio.CancelledError:
            self.cancel()
            raise
        except Exception as error:
            raise self._call.translate(error) from None

    def __await__(self) -> NoReturn:
        raise TypeError(
            "`DeploymentResponseGenerator` cannot be awaited directly. Use `async for`."
        )

    def __del__(self) -> None:
        # A stream that never ends would otherwise hold its replica's slot for ever.
        if self._items is not None:
            self._call.abandon()

    async def _to_object_ref_gen(self) -> ray.ObjectRefGenerator[R]:
        """The refs of the items, for tasks or actors."""
        return await self._call.result_async()  # type: ignore[no-any-return]

    def _to_object_ref_gen_sync(
        self, _timeout_s: float | None = None, _allow_running_in_asyncio_loop: bool = False
    ) -> ray.ObjectRefGenerator[R]:
        return self._call.result(_timeout_s)  # type: ignore[no-any-return]


class DeploymentBroadcastResponse:
    """The results of a `broadcast`, one for each replica."""

    def __init__(self, refs: list[ray.ObjectRef[Any]]) -> None:
        self._refs = refs

    def results(
        self, *, timeout_s: float | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        """Wait for all. With `return_exceptions`, an error takes the place of its result."""
        _refuse_on_loop("`await response.results_async()` instead of `response.results()`")
        return asyncio.run(
            self.results_async(timeout_s=timeout_s, return_exceptions=return_exceptions)
        )

    async def results_async(
        self, *, timeout_s: float | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        """As `results`, for an event loop."""
        gathered = asyncio.gather(*self._refs, return_exceptions=return_exceptions)
        try:
            return await asyncio.wait_for(gathered, timeout_s)
        except asyncio.TimeoutError as error:  # Before Python 3.11 it is not the built-in one.
            raise TimeoutError(*error.args) from None


def _option(name: str, value: Any, current: T) -> T:
    if value is None:
        return current
    checks.kind(name, value, type(current))
    return value  # type: ignore[no-any-return]


def _refuse_on_loop(remedy: str) -> None:
    if asyncio._get_running_loop():
        raise RuntimeError(
            f"Sync methods should not be called from within an `asyncio` event loop. Use {remedy}."
        )
