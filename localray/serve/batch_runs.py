"""Runs one batch, and gives each call its share of the results."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

from localray.serve.context import RequestContext, current_request
from localray.serve.exceptions import RayServeException

C = TypeVar("C", bound="Call")

# A batch waits for the reader of a stream once that stream has this many unread items.
MOST_UNREAD = 10_000
READER_PATIENCE = 10.0  # After so many seconds, the batch goes on without that reader.


class Shape(NamedTuple):
    """Only calls of one shape share a batch, so a call with wrong arguments spoils no other."""

    positional: int
    keywords: tuple[str, ...]
    model_id: str = ""
    route: str = ""
    app_name: str = ""


class Call:
    __slots__ = ("items", "shape")

    items: tuple[Any, ...]  # The positional arguments, and then those of `shape.keywords`.
    shape: Shape

    @property
    def is_open(self) -> bool:
        """Whether its caller still waits for more."""
        raise NotImplementedError

    def give(self, value: Any) -> None:
        """Like `fail`, it does nothing if the call is not open."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        raise NotImplementedError


class Reply(Call):
    """A call of a function."""

    __slots__ = ("future",)

    def __init__(self) -> None:
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    @property
    def is_open(self) -> bool:
        return not self.future.done()

    def give(self, value: Any) -> None:
        if self.is_open:
            self.future.set_result(value)

    def fail(self, error: Exception) -> None:
        if self.is_open:
            self.future.set_exception(error)


class Stream(Call):
    """A call of a generator."""

    __slots__ = ("_unread", "_has_ended", "_error", "_has_items", "_has_room")

    def __init__(self) -> None:
        self._unread: deque[Any] = deque()
        self._has_ended = False
        self._error: Exception | None = None
        self._has_items, self._has_room = asyncio.Event(), asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not self._has_ended

    @property
    def is_full(self) -> bool:
        return len(self._unread) >= MOST_UNREAD and self.is_open

    def give(self, value: Any) -> None:
        if self._has_ended:
            return
        if value is StopIteration or value is StopAsyncIteration:
            self._has_ended = True
        else:
            self._unread.append(value)
        self._has_items.set()

    def fail(self, error: Exception) -> None:
        if self.is_open:
            self._error = error
            self.give(StopIteration)

    async def wait_for_room(self) -> None:
        self._has_room.clear()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_room.wait(), READER_PATIENCE)
        if self.is_full:
            self.fail(
                RayServeException(
                    f"This stream was {MOST_UNREAD:,} items behind its batch and read none for "
                    f"{READER_PATIENCE:g} s, so the batch went on without it."
                )
            )

    async def has_more(self) -> bool:
        if not self._unread and self.is_open:
            self._has_items.clear()
            await self._has_items.wait()
        if self._error and not self._unread:
            raise self._error
        return bool(self._unread)

    def take(self) -> Any:
        self._has_room.set()
        return self._unread.popleft()

    def leave(self) -> None:
        self._has_ended = True
        self._unread.clear()
        self._has_room.set()


async def run_batch(function: Callable[..., Any], calls: list[Reply]) -> None:
    """Run one batch.

    It runs to its end even if every caller leaves, since a thread may be using the model.
    """
    with _serving(calls):
        for part in (parts := _Parts(calls)):
            try:
                results = await _invoke(function, part)
            except Exception as error:
                parts.split(part, error)
            else:
                _share(results, part)


async def stream_batch(function: Callable[..., Any], calls: list[Stream]) -> None:
    with _serving(calls):
        for part in (parts := _Parts(calls)):
            has_yielded = False
            try:
                async with aclosing(_invoke(function, part)) as steps:
                    async for results in steps:
                        has_yielded = True
                        _share(results, part)
                        await _let_readers_run(part)
                        if not any(stream.is_open for stream in part):
                            break
            except Exception as error:
                if has_yielded:  # Another attempt would repeat what the callers have read.
                    _fail(part, error)
                else:
                    parts.split(part, error)
            else:
                for stream in part:
                    stream.give(StopIteration)


class _Parts(Generic[C]):
    """The calls to attempt together. A part that fails is tried in halves, to find the bad one."""

    def __init__(self, calls: list[C]) -> None:
        self._stack = [calls]

    def __iter__(self) -> Iterator[list[C]]:
        while self._stack:
            if part := [call for call in self._stack.pop() if call.is_open]:
                yield part

    def split(self, part: list[C], error: Exception) -> None:
        if half := len(part) // 2:
            self._stack += [part[half:], part[:half]]
        else:
            _fail(part, error)


@contextmanager
def _serving(calls: Sequence[Call]) -> Iterator[None]:
    """Give the batch's task a request of its own, and see that no call is left waiting."""
    # With a caller's request, the handle calls of the batch would be cancelled with that caller.
    shape = calls[0].shape
    current_request.set(
        RequestContext(
            multiplexed_model_id=shape.model_id, route=shape.route, app_name=shape.app_name
        )
    )
    try:
        yield
    except BaseException as cause:
        error = RayServeException(f"The batched function ended with {type(cause).__name__}.")
        error.__cause__ = cause
        _fail(calls, error)
        raise


def _invoke(function: Callable[..., Any], calls: Sequence[Call]) -> Any:
    shape = calls[0].shape
    lists = list(map(list, zip(*(call.items for call in calls), strict=True)))
    keywords = dict(zip(shape.keywords, lists[shape.positional :], strict=True))
    return function(*lists[: shape.positional], **keywords)


def _share(results: Any, calls: Sequence[Call]) -> None:
    try:
        values = list(results)
    except TypeError:
        got = f"a {type(results).__name__}"
    else:
        if len(values) == len(calls):
            for call, value in zip(calls, values, strict=True):
                call.give(value)
            return
        got = f"{len(values)} results"
    problem = (
        f"Batched function doesn't preserve batch size: it gave {got} for {len(calls)} items. "
        "Give a list with one result for each."
    )
    _fail(calls, RayServeException(problem))


def _fail(calls: Sequence[Call], error: Exception) -> None:
    for call in calls:
        call.fail(error)


async def _let_readers_run(streams: list[Stream]) -> None:
    await asyncio.sleep(0)  # The generator may never wait for anything itself.
    for stream in streams:
        if stream.is_full:
            await stream.wait_for_room()
