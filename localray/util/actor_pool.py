"""Spreads calls over a set of actors."""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from localray.actor import ActorHandle
from localray.util import engine
from localray.util.engine import ObjectRef

__all__ = ["ActorPool"]

V = TypeVar("V")

Start = Callable[[Any, V], Any]  # Given an actor and a value, calls a method.
Key = Any  # What is waited for in a call's place: its first ref, or its generator.


class ActorPool:
    """Gives each actor one call at a time: `pool.map(lambda a, v: a.f.remote(v), values)`.

    It has no thread, so waiting calls start only while the caller is collecting results.
    """

    def __init__(self, actors: Iterable[ActorHandle[Any]]) -> None:
        # These four and `_return_actor` have Ray's names, which subclasses such as Flower's use.
        self._idle_actors = list(actors)
        self._future_to_actor: dict[Key, tuple[int, ActorHandle[Any]]] = {}  # Running calls.
        self._next_task_index = 0
        self._pending_submits: deque[tuple[Start[Any], Any]] = deque()
        # Both hold calls that have not been collected: all in the order of their start, with what
        # they returned, and those that are known to be ready in the order of their end.
        self._started: OrderedDict[Key, Any] = OrderedDict()
        self._finished: OrderedDict[Key, None] = OrderedDict()

    def map(self, fn: Start[V], values: Iterable[V]) -> Iterator[Any]:
        """Submit every value, and yield the results in order. Earlier results are discarded."""
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: Start[V], values: Iterable[V]) -> Iterator[Any]:
        """As `map`, with the results in the order that they finish."""
        return self._map(fn, values, self.get_next_unordered)

    def submit(self, fn: Start[V], value: V) -> None:
        """Have `fn(actor, value)` called once an actor is free. It returns what `.remote` did."""
        if not self._idle_actors:
            self._pending_submits.append((fn, value))
            return
        call = fn(self._idle_actors[-1], value)
        key = call[0] if isinstance(call, list) and call else call
        if not (isinstance(key, ObjectRef) or hasattr(call, "next_ready")):
            raise TypeError(
                "The pool's function must return one ObjectRef, a list of them or a generator of "
                f"them, but returned {call!r}. Write it as "
                "`lambda actor, value: actor.method.remote(value)`."
            )
        self._future_to_actor[key] = self._next_task_index, self._idle_actors.pop()
        self._next_task_index += 1
        self._started[key] = call

    def has_next(self) -> bool:
        """Whether there is a result left to collect, ready or not."""
        return bool(self._started or self._future_to_actor or self._pending_submits)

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
        return bool(self._idle_actors) and not self._pending_submits

    def pop_idle(self) -> ActorHandle[Any] | None:
        """Take an idle actor out of the pool, if there is one."""
        return self._idle_actors.pop() if self.has_free() else None

    def push(self, actor: ActorHandle[Any]) -> None:
        """Add an actor to the pool."""
        if actor in (*self._idle_actors, *(busy[1] for busy in self._future_to_actor.values())):
            raise ValueError("Actor already belongs to current ActorPool")
        self._return_actor(actor)

    def _map(self, fn: Start[V], values: Iterable[V], take: Callable[[], Any]) -> Iterator[Any]:
        while self.has_next():
            self._drop(self._oldest())
        for value in values:
            self.submit(fn, value)

        def results() -> Iterator[Any]:
            while self.has_next():
                yield take()

        return results()

    def _return_actor(self, actor: ActorHandle[Any]) -> None:
        self._idle_actors.append(actor)
        self._start_waiting()

    def _start_waiting(self) -> None:
        while self._idle_actors and self._pending_submits:
            self.submit(*self._pending_submits.popleft())

    def _oldest(self) -> Key:
        self._start_waiting()  # In case a function raised, and left its actor idle.
        if self._started:
            return next(iter(self._started))
        if self._pending_submits:
            raise RuntimeError("The pool has no actor for the calls that wait. Add one: push().")
        raise StopIteration("No more results to get")

    def _wait(self, timeout: float | None, drop_oldest: bool) -> None:
        """Wait until one more call has finished."""
        ready, _ = engine.wait(list(self._future_to_actor), timeout=timeout)
        if not ready:
            if drop_oldest:
                self._drop(self._oldest())
            dropped = ". The oldest call has been ignored." if drop_oldest else ""
            raise TimeoutError(f"Timed out waiting for result{dropped}")
        self._finished[ready[0]] = None
        self._return_actor(self._future_to_actor.pop(ready[0])[1])

    def _collect(self, key: Key) -> Any:
        """Ctrl-C while a large value is being read leaves it to be collected again."""
        try:
            value = engine.get(self._started[key])
        except Exception:
            self._drop(key)
            raise
        self._drop(key)
        return value

    def _drop(self, key: Key) -> None:
        del self._started[key]
        self._finished.pop(key, None)
        if key in self._future_to_actor:
            self._return_actor(self._future_to_actor.pop(key)[1])
