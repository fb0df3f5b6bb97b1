"""What `map`, `map_batches` and `filter` do to a block. This runs in the workers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from localray.data import blocks
from localray.data.batching import batches
from localray.data.blocks import Block
from localray.data.compute import Compute

Function = Callable[[Any], Any]


class UserCode:
    """A function or a callable class, with its extra arguments."""

    def __init__(
        self,
        fn: Any,
        args: Iterable[Any] | None,
        kwargs: Mapping[str, Any] | None,
        constructor_args: Iterable[Any] | None,
        constructor_kwargs: Mapping[str, Any] | None,
    ) -> None:
        if isinstance(fn, type):
            call = next((vars(c)["__call__"] for c in fn.__mro__ if "__call__" in vars(c)), None)
            if call is None:
                raise ValueError(f"The class {fn.__name__} needs a __call__ method.")
        elif not callable(call := fn) or hasattr(fn, "remote"):
            raise TypeError(f"fn must be a plain function or a callable class, but got {fn!r}.")
        elif constructor_args is not None or constructor_kwargs is not None:
            raise ValueError(
                "fn_constructor_args and fn_constructor_kwargs are for a callable class, but got "
                f"{fn!r}. For a function, use fn_args and fn_kwargs."
            )
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        if inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call):
            raise ValueError(
                f"{self.name} is async, which a Dataset in localray does not run. Call it with "
                "asyncio.run() from a plain function."
            )
        self._fn = fn
        self._call = tuple(args or ()), dict(kwargs or {})
        self._construct = tuple(constructor_args or ()), dict(constructor_kwargs or {})

    def start(self) -> Function:
        function = self._fn
        if isinstance(function, type):
            args, kwargs = self._construct
            function = function(*args, **kwargs)
        args, kwargs = self._call
        return lambda data: function(data, *args, **kwargs)


@dataclass(frozen=True)
class Step:
    method: str
    code: UserCode
    compute: Compute
    apply: Callable[[Function, Block], Block]
    batch_size: int | None = None

    def __str__(self) -> str:
        return f"{self.method}({self.code.name})"


class Chain:
    """Steps that run in one process. A callable class is constructed once for each Chain."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self._steps = [(step.apply, step.code.start()) for step in steps]

    def __call__(self, block: Block) -> Block:
        for apply, function in self._steps:
            if not block.num_rows:
                return pa.table({})  # Nothing says which columns the step would have made.
            block = apply(function, block)
        return block


def map_rows(function: Function, block: Block) -> Block:
    results = []
    for row in _rows(block):
        result = function(row)
        if not isinstance(result, Mapping):
            raise ValueError(
                f"A function for map() must return a dict, but returned {result!r:.80}. For one "
                "column, return {'name': value}."
            )
        results.append(dict(result))  # The function may return the same dict each time.
    return blocks.from_rows(results)


def filter_rows(function: Function, block: Block) -> Block:
    return block.filter(pa.array([bool(function(row)) for row in _rows(block)]))


def map_batches(
    function: Function, block: Block, *, size: int | None, format: str | None, writable: bool
) -> Block:
    results: list[Block] = []
    for batch in batches([block], size):
        result = function(blocks.to_batch(batch, format, writable=writable))
        results += map(blocks.from_batch, result if isinstance(result, Iterator) else [result])
    return blocks.concatenate(results)


def _rows(block: Block) -> Iterator[blocks.Row]:
    """Rows are many times the size of their block, so only a few exist at a time."""
    for batch in batches([block], 1024):
        yield from blocks.to_rows(batch)
