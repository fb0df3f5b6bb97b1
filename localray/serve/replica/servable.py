"""The user's object or function, and the ways of calling it: sync, async, or as a generator."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from contextvars import Context, copy_context
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType, new_class
from typing import Any, NamedTuple

from localray.serve import asgi
from localray.serve.context import ReplicaContext
from localray.serve.exceptions import RayServeException
from localray.serve.methods import batch_concurrency
from localray.serve.replica.slots import Slots
from localray.serve.replica.threads import Threads

GENERATORS = (GeneratorType, AsyncGeneratorType)
_END = object()


class _Method(NamedTuple):
    function: Callable[..., Any]
    needs_thread: bool
    takes_arguments: bool


class Servable:
    def __init__(self, context: ReplicaContext, slots: Slots) -> None:
        self.object: Any = None
        self.threads = Threads()
        self._context = context
        self._slots = slots
        self._is_function = False
        self._uses_threads = os.environ.get("RAY_SERVE_RUN_SYNC_IN_THREADPOOL") != "0"
        self._methods: dict[str, _Method] = {}

    async def construct(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        asgi.mend_pickling()  # A pydantic model that was defined beside an app takes that along.
        self._is_function = not inspect.isclass(target)
        self.object = target if self._is_function else target.__new__(target)
        self._context.servable_object = self.object
        self._context.want_concurrency(batch_concurrency(target))
        if not self._is_function and inspect.isawaitable(
            started := self.object.__init__(*args, **kwargs)
        ):
            await started

    def has(self, name: str) -> bool:
        return not self._is_function and callable(getattr(self.object, name, None))

    def method(self, name: str) -> _Method:
        if method := self._methods.get(name):
            return method
        function = self.object if self._is_function else getattr(self.object, name, None)
        if not callable(function):
            kind = type(self.object)
            known = [n for n in dir(kind) if n[:2] != "__" and callable(getattr(kind, n, None))]
            hint = " An ingress answers HTTP only." if asgi.is_ingress(kind) and not known else ""
            raise RayServeException(
                f"Tried to call a method {name!r} that does not exist. "
                f"Available methods: {known}.{hint}"
            )
        # Calling one of these runs none of its code.
        kinds = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
        needs_thread = self._uses_threads and not any(is_kind(function) for is_kind in kinds)
        method = _Method(function, needs_thread, bool(inspect.signature(function).parameters))
        if inspect.ismethod(function) or name == "__call__":  # An attribute may be replaced.
            self._methods[name] = method
        return method

    async def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The method's result, which may be a generator."""
        function, needs_thread, _ = self.method(name)
        if needs_thread:
            result = await self._on_thread(partial(function, *args, **kwargs))
        else:
            result = function(*args, **kwargs)
        return await result if type(result) is CoroutineType else result

    def items(self, generator: Any) -> aclosing[AsyncGenerator[Any]]:
        is_async = type(generator) is AsyncGeneratorType
        return aclosing(generator if is_async else self._steps(generator))

    async def _steps(self, generator: Generator[Any]) -> AsyncGenerator[Any]:
        context, step = copy_context(), partial(next, generator, _END)
        close = partial(self.threads.run, generator.close)
        try:
            while True:
                item = await self._on_thread(step, context, close) if self._uses_threads else step()
                if item is _END:
                    return
                yield item
        except GeneratorExit:
            await close()
            raise

    async def _on_thread(
        self,
        function: Callable[[], Any],
        context: Context | None = None,
        after_cancel: Callable[[], object] | None = None,
    ) -> Any:
        job = self.threads.run(function, context)
        try:
            return await job
        except asyncio.CancelledError:
            # The thread cannot be stopped, so it keeps its slot until it ends. The replica's memory
            # may allow no more than `max_ongoing_requests` at once.
            self._slots.take_anyway()
            self.threads.after(job, partial(self._after_cancel, after_cancel))
            raise

    def _after_cancel(self, then: Callable[[], object] | None) -> None:
        self._slots.release()
        if then:
            then()

    async def destruct(self) -> None:
        """Call the object's `__del__`, which may be async, and keep it from running again."""
        if not self.has("__del__"):
            return
        instance, cls = self.object, type(self.object)
        try:
            if inspect.isawaitable(ended := instance.__del__()):
                await ended
        finally:
            silent = {"__del__": lambda _: None, "__slots__": ()}
            instance.__class__ = new_class(cls.__name__, (cls,), {}, lambda it: it.update(silent))
