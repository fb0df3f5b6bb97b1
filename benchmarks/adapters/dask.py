"""Ray's tasks, actors and objects as the futures, actors and `scatter` of Dask distributed."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import distributed

__version__ = distributed.__version__

_client: distributed.Client | None = None  # Stays None in workers.


def init(num_cpus: int | None = None) -> None:
    global _client
    size = {"n_workers": num_cpus, "threads_per_worker": 1} if num_cpus else {}
    _client = distributed.Client(dashboard_address=None, **size)


def shutdown() -> None:
    _current_client().shutdown()


def remote(target: Callable[..., object]) -> SimpleNamespace:
    start = _ActorHandle if isinstance(target, type) else _submit
    return SimpleNamespace(remote=partial(start, target))


def put(value: object) -> Any:
    return _current_client().scatter([value], hash=False)[0]


def get(refs: Any) -> Any:
    if not isinstance(refs, list):
        return get([refs])[0]
    if not isinstance(refs[0], distributed.Future):  # Actor calls, which gather() ignores.
        return [ref.result() for ref in refs]
    if _client:
        return _client.gather(refs)
    with distributed.worker_client() as client:  # Frees this task's slot while it waits.
        return client.gather(refs)


def _current_client() -> distributed.Client:
    return _client or distributed.get_client()


def _submit(function: Callable[..., object], *args: object) -> Any:
    # Dask would otherwise hash the arguments, and answer a repeated call from memory.
    return _current_client().submit(function, *args, pure=False)


class _ActorHandle:
    def __init__(self, cls: type, *args: object) -> None:
        self._actor = _current_client().submit(cls, *args, actor=True, pure=False).result()

    def __getattr__(self, method: str) -> SimpleNamespace:
        return SimpleNamespace(remote=getattr(self._actor, method))
