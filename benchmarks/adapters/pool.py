"""Ray's tasks as `Pool.apply_async`. Functions must be defined at the top of a module."""

from __future__ import annotations

import sys
from collections.abc import Callable
from multiprocessing.pool import AsyncResult, Pool
from types import SimpleNamespace

__version__ = sys.version.split()[0]

_pool: Pool


def init(num_cpus: int | None = None) -> None:
    global _pool
    _pool = Pool(num_cpus)


def shutdown() -> None:
    _pool.close()
    _pool.join()


def remote(function: Callable[..., object]) -> SimpleNamespace:
    return SimpleNamespace(remote=lambda *args: _pool.apply_async(function, args))


def get(refs: AsyncResult[object] | list[AsyncResult[object]]) -> object:
    return [ref.get() for ref in refs] if isinstance(refs, list) else refs.get()
