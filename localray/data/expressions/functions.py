"""Users' functions and classes as parts of an expression."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any

from localray.data.datatype import DataType
from localray.data.expressions.tree import UDFExpr, as_expr


def udf(return_dtype: DataType) -> Callable[[Any], Any]:
    """Let a function of Arrow arrays, or a callable class, be called with expressions.

    It gets each column of a whole block at once, and returns a value for each row. A class is
    constructed once in each actor of a pool.

    >>> @udf(return_dtype=DataType.int64())
    ... def twice(numbers):
    ...     return pyarrow.compute.multiply(numbers, 2)
    >>> ds.with_column("double", twice(col("id")))
    """
    if not isinstance(return_dtype, DataType):
        raise TypeError(
            "udf() takes the type of the result, as in @udf(return_dtype=DataType.int64()), but "
            f"got {return_dtype!r}."
        )

    def in_expressions(code: _Code, *, is_stateful: bool) -> Callable[..., UDFExpr]:
        def call(*args: Any, **kwargs: Any) -> UDFExpr:
            keywords = {name: as_expr(value) for name, value in kwargs.items()}
            return UDFExpr(return_dtype, code, tuple(map(as_expr, args)), keywords, is_stateful)

        return call

    def decorate(target: Any) -> Any:
        if not callable(target):
            raise TypeError(f"udf() decorates a function or a callable class, but got {target!r}.")

        def construct(*args: Any, **kwargs: Any) -> Callable[..., UDFExpr]:
            code = _Code(target, functools.partial(target, *args, **kwargs))
            return in_expressions(code, is_stateful=True)

        is_class = isinstance(target, type)
        wrapper = construct if is_class else in_expressions(_Code(target), is_stateful=False)
        return functools.update_wrapper(wrapper, target, updated=())

    return decorate


class _Code:
    """A function, or a class that is constructed in each process on its first call."""

    def __init__(self, target: Any, construct: Callable[[], Any] | None = None) -> None:
        self.__name__: str = getattr(target, "__name__", type(target).__name__)
        self._function = None if construct else target
        self._construct = construct
        self._loop: asyncio.AbstractEventLoop | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._function is None:
            assert self._construct
            self._function = self._construct()
        result = self._function(*args, **kwargs)
        if not inspect.iscoroutine(result):
            return result
        if not self._construct:
            return asyncio.run(result)
        # An instance may keep a connection, which works only on the loop that opened it.
        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(result)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_loop": None,
            "_function": None if self._construct else self._function,
        }
