"""`@serve.batch`: turns concurrent calls with one item each into one call with a list."""

from __future__ import annotations

import asyncio
import inspect
import numbers
from collections.abc import AsyncIterator, Callable
from functools import partial, wraps
from typing import Any

from localray.core import hints
from localray.serve.batch_queue import BatchQueue, Settings
from localray.serve.batch_runs import Call, Reply, Shape, Stream, run_batch, stream_batch
from localray.serve.context import current_replica, current_request
from localray.serve.methods import takes_instance

__all__ = ["batch"]


def batch(
    _func: Callable[..., Any] | None = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], int] | None = None,
) -> Callable[..., Any]:
    """Make an async function or generator that takes lists callable with single items.

    A batch starts when it is full, or when its oldest call has waited `batch_wait_timeout_s`.
    `batch_size_fn` measures a list of items in another unit than their number, such as tokens.
    The result has the methods `set_max_batch_size` and `set_batch_wait_timeout_s`.
    """
    if _func is not None and not callable(_func):
        raise TypeError(
            "@serve.batch can only be used to decorate functions or methods. Give its options by "
            f"name, as in @serve.batch(max_batch_size=8), and not as {_func!r}."
        )
    if batch_size_fn is not None and not callable(batch_size_fn):
        raise TypeError(f"batch_size_fn must be a callable or None, but got {batch_size_fn!r}.")
    options = (
        _count("max_batch_size", max_batch_size),
        _seconds(batch_wait_timeout_s),
        _count("max_concurrent_batches", max_concurrent_batches),
        batch_size_fn,
    )

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        return _wrap(_Batcher(function, Settings(*options)))

    return decorate(_func) if _func else decorate


class _Batcher:
    """The state of one decorated function. It travels by value with the user's class."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        self.streams = inspect.isasyncgenfunction(function)
        if not (self.streams or inspect.iscoroutinefunction(function)):
            raise TypeError("Functions decorated with @serve.batch must be 'async def'.")
        self.function = function
        self.settings = settings
        self._signature = hints.signature(function)
        self._is_method = takes_instance(function)
        # A queue exists only while it has calls, so this keeps no loop or instance alive.
        self._queues: dict[tuple[asyncio.AbstractEventLoop, int], BatchQueue] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batcher, (self.function, self.settings)

    @property
    def concurrency(self) -> int:
        return self.settings.max_batch_size * self.settings.max_concurrent_batches

    def submit(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BatchQueue:
        if kwargs:  # So that f(1) and f(x=1) can share a batch.
            bound = self._signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        instance, args = (args[:1], args[1:]) if self._is_method else ((), args)
        names = tuple(sorted(kwargs))
        call.items = (*args, *(kwargs[name] for name in names))
        if not call.items:
            raise TypeError(f"{self.function.__name__}() is batched, so a call needs an argument.")
        self.settings.check_fit(call.items[0])
        request = current_request.get()
        call.shape = (
            Shape(len(args), names, request.multiplexed_model_id, request.route, request.app_name)
            if request
            else Shape(len(args), names)
        )
        key = asyncio.get_running_loop(), id(instance[0]) if instance else 0
        if not (queue := self._queues.get(key)):
            run = partial(
                stream_batch if self.streams else run_batch, partial(self.function, *instance)
            )
            queue = BatchQueue(self.settings, run, on_idle=partial(self._queues.pop, key, None))
            self._queues[key] = queue
            self._make_room()
        queue.add(call)
        return queue

    def set_max_batch_size(self, new_max_batch_size: int) -> None:
        self.settings.max_batch_size = _count("max_batch_size", new_max_batch_size)
        self._make_room()

    def set_batch_wait_timeout_s(self, new_batch_wait_timeout_s: float) -> None:
        self.settings.batch_wait_timeout_s = _seconds(new_batch_wait_timeout_s)

    def _make_room(self) -> None:
        """A batch can fill only if the replica admits that many requests at once."""
        if replica := current_replica():
            replica.want_concurrency(self.concurrency)


def _wrap(batcher: _Batcher) -> Callable[..., Any]:
    """Wrap the batcher in a plain function.

    Serve and FastAPI look at what kind of function a method is, so a callable object would not do.
    """

    async def call(*args: Any, **kwargs: Any) -> Any:
        reply = Reply()
        queue = batcher.submit(reply, args, kwargs)
        try:
            return await reply.future
        finally:
            queue.discard(reply)

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        stream = Stream()
        queue = batcher.submit(stream, args, kwargs)
        try:
            while await stream.has_more():
                yield stream.take()
        finally:
            stream.leave()
            queue.discard(stream)

    wrapper = wraps(batcher.function)(stream if batcher.streams else call)
    settings = batcher.settings
    vars(wrapper).update(
        set_max_batch_size=batcher.set_max_batch_size,
        set_batch_wait_timeout_s=batcher.set_batch_wait_timeout_s,
        _get_max_batch_size=partial(getattr, settings, "max_batch_size"),
        _get_batch_wait_timeout_s=partial(getattr, settings, "batch_wait_timeout_s"),
        _serve_concurrency=batcher.concurrency,
    )
    return wrapper


def _count(name: str, value: Any) -> int:
    problem = f"{name} must be an integer >= 1, but got {value!r}."
    if not isinstance(value, numbers.Real) or value % 1 != 0:
        raise TypeError(problem)
    if value < 1:
        raise ValueError(problem)
    return int(float(value))


def _seconds(value: Any) -> float:
    problem = f"batch_wait_timeout_s must be a float >= 0, but got {value!r}."
    if not isinstance(value, numbers.Real):
        raise TypeError(problem)
    if not float(value) >= 0:
        raise ValueError(problem)
    return float(value)
