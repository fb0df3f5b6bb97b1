"""The functions and classes that users give to a step, whether plain or async."""

from __future__ import annotations

import inspect
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

T = TypeVar("T")

_CONCURRENT_CALLS = 32  # Of an async function, in one task or actor.
_ITEMS_AHEAD = 16


class UserCode:
    """A function or a callable class, with its extra arguments. Stored experiments hold these."""

    def __init__(
        self,
        fn: Any,
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        constructor_args: Iterable[Any] | None = None,
        constructor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(fn, type):
            if not any("__call__" in vars(cls) for cls in fn.__mro__):
                raise ValueError(f"The class {fn.__name__} needs a __call__ method.")
        elif not callable(fn) or hasattr(fn, "remote"):
            raise TypeError(f"fn must be a plain function or a callable class, but got {fn!r}.")
        elif constructor_args is not None or constructor_kwargs is not None:
            raise ValueError(
                "fn_constructor_args and fn_constructor_kwargs are for a callable class, but got "
                f"{fn!r}. For a function, use fn_args and fn_kwargs."
            )
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        self._fn = fn
        self._call = tuple(args or ()), dict(kwargs or {})
        self._construct = tuple(constructor_args or ()), dict(constructor_kwargs or {})

    def start(self) -> Function:
        """A class is constructed here."""
        target, (args, kwargs) = self._fn, self._construct
        if is_instance := isinstance(target, type):
            target = target(*args, **kwargs)
        is_async = any(
            inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
            for each in (target, type(target).__call__)
        )
        args, kwargs = self._call
        call = (lambda data: target(data, *args, **kwargs)) if args or kwargs else target
        hook = getattr(target, "__ray_shutdown__", None) if is_instance else None
        return (_AsyncFunction if is_async else Function)(self.name, call, hook)


class Function:
    """User code that has started in a task or an actor."""

    def __init__(
        self, name: str, call: Callable[[Any], Any], clean_up: Callable[[], Any] | None
    ) -> None:
        self.name = name
        self._call = call
        self._clean_up = clean_up

    def __call__(self, data: Any) -> Any:
        return self._call(data)

    def results(self, items: Iterable[Any]) -> Iterator[Any]:
        """The result for each item, in order."""
        # A generator, because `map` would take a StopIteration of the function's for the end.
        call = self._call
        for item in items:
            yield call(item)

    def attempts(self, items: Iterable[T]) -> Iterator[tuple[T, Callable[[], Any]]]:
        """Each item, with a function that returns its result or raises its error."""
        return ((item, partial(self._call, item)) for item in items)

    def close(self) -> None:
        if self._clean_up:
            self._clean_up()


class _AsyncFunction(Function):
    """Its calls overlap on a loop of its own, which lasts so that an instance can keep sessions."""

    def __init__(
        self, name: str, call: Callable[[Any], Any], clean_up: Callable[[], Any] | None
    ) -> None:
        import asyncio

        super().__init__(name, call, clean_up)
        started = threading.Event()

        async def serve() -> None:
            self._loop: asyncio.AbstractEventLoop = asyncio.get_running_loop()
            self._closed = asyncio.Event()
            started.set()
            await self._closed.wait()

        self._thread = threading.Thread(
            target=asyncio.run, args=[serve()], name="localray-data-async", daemon=True
        )
        self._thread.start()
        started.wait()

    def __call__(self, data: Any) -> Any:
        return self._submit(self._call, data).result()

    def results(self, items: Iterable[Any]) -> Iterator[Any]:
        return (result() for _, result in self.attempts(items))

    def attempts(self, items: Iterable[T]) -> Iterator[tuple[T, Callable[[], Any]]]:
        pending: deque[tuple[T, Callable[[], Any]]] = deque()
        for item in items:
            pending.append((item, self._submit(self._call, item).result))
            if len(pending) == _CONCURRENT_CALLS:
                yield pending.popleft()
        yield from pending

    def close(self) -> None:
        try:
            if self._clean_up:
                self._submit(self._clean_up).result()
        finally:
            self._loop.call_soon_threadsafe(self._closed.set)
            self._thread.join()

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        import asyncio

        async def finish() -> Any:
            result = function(*args)
            if inspect.isasyncgen(result):
                return self._rest(await _next_items(result), result)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(finish(), self._loop)

    def _rest(self, items: list[Any], generator: AsyncIterator[Any]) -> Iterator[Any]:
        """A generator runs only a little ahead of its reader, since it may yield without end."""
        while items:
            yield from items
            is_over = len(items) < _ITEMS_AHEAD
            items = [] if is_over else self._submit(_next_items, generator).result()


async def _next_items(generator: AsyncIterator[Any]) -> list[Any]:
    items = []
    async for item in generator:
        items.append(item)
        if len(items) == _ITEMS_AHEAD:
            break
    return items
