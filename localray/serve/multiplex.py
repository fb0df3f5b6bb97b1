"""`@serve.multiplexed`: keeps the most recently used of many models in each replica."""

from __future__ import annotations

import asyncio
import gc
import inspect
import logging
import sys
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

from localray.serve.context import ReplicaContext, RequestContext, current_replica, current_request
from localray.serve.methods import takes_instance

__all__ = ["multiplexed"]

logger = logging.getLogger("ray.serve")

_NO_LIMIT = -1

# The caches of each running replica, by their loader and its instance. In local mode, several
# replicas share this process and the user's class.
_caches: dict[int, dict[tuple[Any, ...], _ModelCache]] = {}


def multiplexed(
    func: Callable[..., Any] | None = None, max_num_models_per_replica: int = 3
) -> Callable[..., Any]:
    """Cache what an async function returns for a model id, and route that id's requests here.

    Past `max_num_models_per_replica`, the least recently used model is unloaded. -1 sets no limit.
    """
    if func is not None and not callable(func):
        raise TypeError(
            "The `multiplexed` decorator must be used with a function or method. Give the limit by "
            "name, as in @serve.multiplexed(max_num_models_per_replica=5)."
        )
    limit = max_num_models_per_replica
    if not isinstance(limit, int):
        raise TypeError(f"max_num_models_per_replica must be an integer, but got {limit!r}.")
    if limit < 1 and limit != _NO_LIMIT:
        raise ValueError(f"max_num_models_per_replica must be positive or -1, but got {limit}.")
    decorate = partial(_wrap, limit=limit)
    return decorate(func) if func else decorate


def _wrap(function: Callable[..., Any], limit: int) -> Callable[..., Any]:
    if not inspect.iscoroutinefunction(function):
        raise TypeError(
            "@serve.multiplexed can only be used to decorate async functions or methods."
        )
    skipped = int(takes_instance(function))

    @wraps(function)
    async def get_model(*args: Any, **kwargs: Any) -> Any:
        instance, given = args[:skipped], (*args[skipped:], *kwargs.values())
        if len(given) != 1:
            raise TypeError(f"{function.__name__}() is multiplexed, so it takes only a model id.")
        return await _cache_for(function, instance, limit).get(given[0])

    return get_model


def _cache_for(function: Callable[..., Any], instance: tuple[Any, ...], limit: int) -> _ModelCache:
    if not (replica := current_replica()):
        raise RuntimeError("@serve.multiplexed can only be used within a deployment's replica.")
    if id(replica) not in _caches:
        _caches[id(replica)] = {}
        replica.on_shutdown(partial(_unload_all, replica))
    caches, key = _caches[id(replica)], (function, *map(id, instance))
    if key not in caches:
        announce = partial(_announce, replica, caches)
        caches[key] = _ModelCache(partial(function, *instance), limit, announce)
    return caches[key]


def _announce(replica: ReplicaContext, caches: dict[Any, _ModelCache]) -> None:
    replica.set_model_ids({id for cache in caches.values() for id in cache.ids()})


async def _unload_all(replica: ReplicaContext) -> None:
    for cache in _caches.pop(id(replica)).values():
        await cache.clear()


class _ModelCache:
    """Invariant: the models that are loaded or being loaded number at most `limit`."""

    def __init__(
        self, load: Callable[[str], Awaitable[Any]], limit: int, announce: Callable[[], None]
    ) -> None:
        self._load = load
        self._limit = sys.maxsize if limit == _NO_LIMIT else limit
        self._announce = announce
        self._models: OrderedDict[str, Any] = OrderedDict()  # The least recently used is first.
        self._wanted: dict[str, asyncio.Task[Any]] = {}  # Being loaded, or waiting for a turn.
        self._turns = asyncio.Semaphore(self._limit)
        self._loading = 0

    def ids(self) -> list[str]:
        return [*self._models, *self._wanted]

    async def get(self, model_id: str) -> Any:
        if not isinstance(model_id, str):
            raise TypeError(f"The model ID must be a string, but got {model_id!r}.")
        if model_id in self._models:
            self._models.move_to_end(model_id)
            return self._models[model_id]
        if not model_id:
            raise ValueError(
                "The model ID cannot be empty. Send the header serve_multiplexed_model_id, or use "
                "handle.options(multiplexed_model_id=...)."
            )
        if model_id not in self._wanted:
            self._wanted[model_id] = asyncio.create_task(self._fetch(model_id))
            self._announce()
        # A caller that leaves must not end a load which others wait for.
        return await asyncio.shield(self._wanted[model_id])

    async def clear(self) -> None:
        for task in self._wanted.values():
            task.cancel()
        while self._models:
            await self._unload_oldest()

    async def _fetch(self, model_id: str) -> Any:
        # With the caller's request, the loader's handle calls would be cancelled with that caller.
        current_request.set(RequestContext(multiplexed_model_id=model_id))
        try:
            async with self._turns:
                self._loading += 1
                try:
                    while len(self._models) + self._loading > self._limit:
                        await self._unload_oldest()
                    model = self._models[model_id] = await self._load(model_id)
                    return model
                finally:
                    self._loading -= 1
        finally:
            del self._wanted[model_id]
            self._announce()

    async def _unload_oldest(self) -> None:
        """Python calls a plain `__del__` itself, once no request is using the model."""
        model_id, model = self._models.popitem(last=False)
        self._announce()
        finalizer = getattr(type(model), "__del__", None)
        if inspect.iscoroutinefunction(finalizer):
            try:
                await finalizer(model)
            except Exception:
                logger.exception("The __del__ of the model %r failed.", model_id)
        elif finalizer and type(model).__weakrefoffset__:
            survivor = weakref.ref(model)
            del model
            # A reference cycle would keep the old model's memory while the next one loads.
            if survivor() is not None:
                gc.collect()
