"""A Dask scheduler that runs each of a graph's tasks as a task here.

Dask's own local scheduler decides what runs when, which keeps few results alive and drives its
callbacks. It sees only refs: values go from worker to worker through the store.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import dask
from dask._task_spec import Alias, convert_legacy_graph
from dask.local import get_async
from dask.task_spec import DataNode, Task, TaskRef

import localray
from localray.util.pools.copying import PackedCopy, pack_with_refs, unpack
from localray.util.pools.job_pool import capacity
from localray.util.pools.task_threads import TaskThreads

__all__ = ["disable_dask_on_ray", "enable_dask_on_ray", "ray_dask_get"]

_TASKS_PER_CPU = 2  # One task runs while the next is being sent.


def dask_task(packed: PackedCopy, keys: list[Hashable], *values: Any) -> tuple[Any, None]:
    """The second result lets the scheduler learn of a failure without fetching the value."""
    node = unpack(packed, values[len(keys) :])
    return node(dict(zip(keys, values, strict=False))), None


_task = localray.remote(num_returns=2)(dask_task)


def ray_dask_get(
    dsk: Any,
    keys: Any,
    *,
    num_workers: int | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    ray_persist: bool = False,
    **kwargs: Any,
) -> Any:
    """Compute `keys`: `collection.compute(scheduler=ray_dask_get)`.

    At most `num_workers` tasks are under way. `ray_remote_args` are their options, to which
    `dask.annotate(ray_remote_args=...)` adds. With `ray_persist` the results are refs.
    """
    if kwargs.get("ray_callbacks"):
        raise ValueError(
            "ray_callbacks are outside localray. Use Dask's own callbacks, or hand the program to "
            "Ray with LOCALRAY_ENGINE=ray."
        )
    graph, annotations = _graph_and_annotations(dsk)
    common = _task.options(**(ray_remote_args or {}))
    size = num_workers or _TASKS_PER_CPU * capacity({})
    threads = TaskThreads(size, "dask")

    def on_refs(key: Hashable, node: Any) -> Any:
        if isinstance(node, Alias):
            return node
        if isinstance(node, DataNode):
            return Task(key, partial(_store, node.value))
        task = common.options(**annotations[key]) if key in annotations else common
        needs = list(node.dependencies)
        return Task(key, partial(_run, threads, task, node, needs), *map(TaskRef, needs))

    try:
        graph = {key: on_refs(key, node) for key, node in convert_legacy_graph(graph).items()}
        results = get_async(
            threads.submit, size, graph, keys, callbacks=kwargs.get("callbacks"), chunksize=1
        )
    finally:
        threads.stop()
    return results if ray_persist else _fetch(keys, results)


def enable_dask_on_ray(
    shuffle: str | None = "tasks", use_shuffle_optimization: bool | None = True
) -> Any:
    """Make `ray_dask_get` Dask's scheduler, for good or for a `with` block.

    The default shuffle needs no shared disk. `use_shuffle_optimization` has no effect.
    """
    return dask.config.set({"scheduler": ray_dask_get, "dataframe.shuffle.method": shuffle})


def disable_dask_on_ray() -> Any:
    """Give Dask its default scheduler and shuffle again."""
    return dask.config.set({"scheduler": None, "dataframe.shuffle.method": None})


def _graph_and_annotations(dsk: Any) -> tuple[Mapping[Hashable, Any], dict[Hashable, Any]]:
    """Dask gives an expression, or in older versions a graph whose layers are annotated."""
    if not isinstance(dsk, Mapping):
        return dsk.__dask_graph__(), dsk.__dask_annotations__().get("ray_remote_args", {})
    return dsk, {
        key: options(key) if callable(options) else options
        for layer in getattr(dsk, "layers", {}).values()
        if (options := (layer.annotations or {}).get("ray_remote_args"))
        for key in layer
    }


def _run(threads: TaskThreads, task: Any, node: Any, keys: list[Hashable], *inputs: Any) -> Any:
    # A ref in a graph stands for its value, even where Dask has fused it into a task.
    packed, refs = pack_with_refs(
        node, lambda part: part if type(part) is localray.ObjectRef else None
    )
    value, outcome = task.remote(packed, keys, *inputs, *refs)
    try:
        threads.get(outcome)
    except localray.exceptions.RayTaskError:
        pass
    else:
        return value
    return localray.get(value)  # Raises the same error, which would otherwise count as unread.


def _store(value: object) -> object:
    return value if isinstance(value, localray.ObjectRef) else localray.put(value)


def _fetch(keys: Any, results: Any) -> Any:
    if isinstance(keys, list):
        return tuple(map(_fetch, keys, results))
    return localray.get(results)
