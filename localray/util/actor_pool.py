"""Spreads calls over a set of actors."""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from localray.actor import ActorHandle
from localray.util import engine
from localray.util.engine import ObjectRef
from localray.util.pools.roster import ActorRoster

__all__ = ["ActorPool"]

V = TypeVar("V")

Start = Callable[[Any, V], ObjectRef[Any]]  # Given an actor and a value, calls a method.


class ActorPool:
    """Gives each actor one call at a time: `pool.map(lambda a, v: a.f.remote(v), values)`.

    It has no thread, so waiting calls start only while the caller is collecting results.
    """

    def __init__(self, actors: Iterable[ActorHandle[Any]]) -> None:
        self._roster = ActorRoster()
        for actor in actors:
            self._roster.add(actor)
        self._waiting: deque[tuple[Start[Any], Any]] = deque()
        # Both hold results that have not been collected: all in the order of their start, and
        # those that are known to be ready in the order of their end.
        self._started: OrderedDict[ObjectRef[Any], None] = OrderedDict()
        self._finished: OrderedDict[ObjectRef[Any], None] = OrderedDict()

    def map(self, fn: Start[V], values: Iterable[V]) -> Iterator[Any]:
        """Submit every value, and yield the results in order. Earlier results are discarded."""
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: Start[V], values: Iterable[V]) -> Iterator[Any]:
        """As `map`, with the results in the order that they finish."""
        return self._map(fn, values, self.get_next_unordered)

    def submit(self, fn: Start[V], value: V) -> None:
        """Have `fn(actor, value)` called once an actor is free. It must return a ref."""
        self._waiting.append((fn, value))
        self._start_waiting()

    def has_next(self) -> bool:
        """Whether there is a result left to collect, ready or not."""
        return bool(self._started or self._waiting)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """The result of the oldest call, or TimeoutError. `ignore_if_timedout` then drops it."""
        oldest = self._oldest()
        deadline = None if timeout is None else time.monotonic() + timeout
        while oldest not in self._finished:
            # Wait for any call, so that the other actors get new work meanwhile.
            self._wait(timeout, ignore_if_timedout)
            timeout = None if deadline is None else max(0, deadline - time.monotonic())
        return self._collect(oldest)

    def get_next_unordered(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """The next result to be ready, or TimeoutError. `ignore_if_timedout` drops the oldest."""
        self._oldest()
        if not self._finished:
            self._wait(timeout, ignore_if_timedout)
        return self._collect(next(iter(self._finished)))

    def has_free(self) -> bool:
        """Whether a call that is submitted now would start at once."""
        return bool(self._roster.idle) and not self._waiting

    def pop_idle(self) -> ActorHandle[Any] | None:
        """Take an idle actor out of the pool, if there is one."""
        if not self.has_free():
            return None
        actor = next(reversed(self._roster.idle))
        self._roster.remove(actor)
        handle: ActorHandle[Any] = actor.handle
        return handle

    def push(self, actor: ActorHandle[Any]) -> None:
        """Add an actor to the pool."""
        if actor in (pooled.handle for pooled in self._roster.actors):
            raise ValueError("Actor already belongs to current ActorPool")
        self._roster.add(actor)
        self._start_waiting()

    def _map(self, fn: Start[V], values: Iterable[V], take: Callable[[], Any]) -> Iterator[Any]:
        while self.has_next():
            self._drop(self._oldest())
        for value in values:
            self.submit(fn, value)

        def results() -> Iterator[Any]:
            while self.has_next():
                yield take()

        return results()

    def _start_waiting(self) -> None:
        while self._roster.idle and self._waiting:
            fn, value = self._waiting.popleft()
            actor = next(reversed(self._roster.idle))
            ref = fn(actor.handle, value)
            if not isinstance(ref, ObjectRef):
                raise TypeError(
                    f"The pool's function must return one ObjectRef, but returned {ref!r}. Write "
                    "it as `lambda actor, value: actor.method.remote(value)`."
                )
            self._roster.add_call(actor, ref)
            self._started[ref] = None

    def _oldest(self) -> ObjectRef[Any]:
        self._start_waiting()  # In case a function raised, and left its actor idle.
        if self._started:
            return next(iter(self._started))
        if self._waiting:
            raise RuntimeError("The pool has no actor for the calls that wait. Add one: push().")
        raise StopIteration("No more results to get")

    def _wait(self, timeout: float | None, drop_oldest: bool) -> None:
        """Wait until one more call has finished."""
        ready, _ = engine.wait(list(self._roster.calls), timeout=timeout)
        if not ready:
            if drop_oldest:
                self._drop(self._oldest())
            dropped = ". The oldest call has been ignored." if drop_oldest else ""
            raise TimeoutError(f"Timed out waiting for result{dropped}")
        self._finished[ready[0]] = None
        self._roster.remove_call(ready[0])
        self._start_waiting()

    def _collect(self, ref: ObjectRef[Any]) -> Any:
        """Ctrl-C while a large value is being read leaves it to be collected again."""
        try:
            value = engine.get(ref)
        except Exception:
            self._drop(ref)
            raise
        self._drop(ref)
        return value

    def _drop(self, ref: ObjectRef[Any]) -> None:
        del self._started[ref]
        self._finished.pop(ref, None)
        if ref in self._roster.calls:
            self._roster.remove_call(ref)
            self._start_waiting()
