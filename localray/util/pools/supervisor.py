"""Starts, replaces and retires the actors of a pool. Its owner decides what they work on.

    start, grow ─▶ STARTING ─▶ READY ─▶ LOST
                      ╰──────────┼───────╯
                          retire ╰─▶ DRAINING ─▶ CLEANING_UP ─▶ ENDED, or READY if it is kept

`kill` ends an actor in any state, and so does a deadline that a retiring actor misses.

The supervisor has no thread. An owner with one thread records each call in the roster, loops over
`wait`, and passes the answers to `collect`. An owner with a thread for each actor calls `collect`
and `retire_and_wait` from those threads, and leaves `wait` and the roster alone.

Once the runtime has ended, `start` and `wait` raise RaySystemError. Actors can still be ended.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from localray.core import locks
from localray.exceptions import RayActorError, RayError, RaySystemError, RayTaskError
from localray.util import engine
from localray.util.engine import ObjectRef
from localray.util.pools.roster import ActorRoster, ActorState, PooledActor
from localray.util.pools.runtime_watch import RuntimeWatch, no_new_runtime

R = TypeVar("R")

_CHECK_INTERVAL = 1.0  # Seconds between two questions to control while nothing answers.


@dataclass(frozen=True)
class Retirement:
    """How an actor leaves: it finishes its calls, cleans up in one more, and is then killed."""

    drain_seconds: float
    clean_up: Callable[[Any], ObjectRef[Any]]  # Given the handle, it makes the last call.
    clean_up_seconds: float
    keep: Callable[[ObjectRef[Any]], bool]  # Given that call's answer, it may spare the actor.


class ActorSupervisor:
    def __init__(self, actor_class: Any) -> None:
        self.roster = ActorRoster()
        self._actor_class = actor_class
        self._runtime = RuntimeWatch()
        self._next_check = time.monotonic() + _CHECK_INTERVAL
        self._lock = locks.reentrant()  # For the roster. A finalizer may kill the actors.
        self._on_end: dict[PooledActor, Callable[[], object]] = {}
        self._retiring: dict[PooledActor, tuple[Retirement, float]] = {}  # With a deadline each.

    @property
    def retiring_count(self) -> int:
        return len(self._retiring)

    def check_runtime(self) -> None:
        """Raise RaySystemError if the runtime has ended. It tells that from one actor's death."""
        self._runtime.check_alive()

    # Starting

    def start(
        self,
        *args: Any,
        options: Mapping[str, Any] | None = None,
        on_end: Callable[[], object] | None = None,
    ) -> PooledActor:
        """Start an actor. `on_end` gives back what was set aside for it, such as a group."""
        actor_class = self._actor_class.options(**options) if options else self._actor_class
        with self._lock, no_new_runtime():
            self._runtime.check_connected()
            actor = self.roster.add(actor_class.remote(*args), ActorState.STARTING)
            if on_end:
                self._on_end[actor] = on_end
        return actor

    def grow(self, size: int, *args: Any, options: Mapping[str, Any] | None = None) -> None:
        """Start actors until `size` are starting or ready, which replaces those lost or retired.

        `wait` gives an answer for each when it has started, or has failed to.
        """
        for _ in range(size - len(self.roster.in_state(ActorState.STARTING, ActorState.READY))):
            actor = self.start(*args, options=options)
            self.roster.add_call(actor, actor.handle.__ray_ready__.remote())

    # Calls

    def wait(
        self, timeout: float | None, wake_for: Iterable[ObjectRef[Any]] = ()
    ) -> list[tuple[PooledActor, ObjectRef[Any]]]:
        """Wait for a recorded call to end, and return all that have ended and are not collected.

        Retirements advance meanwhile. It returns early for them, and for a ref in `wake_for`.
        """
        deadline = min((deadline for _, deadline in self._retiring.values()), default=math.inf)
        if deadline < math.inf:
            left = max(0, deadline - time.monotonic())
            timeout = left if timeout is None else min(timeout, left)
        answers = []
        for ref in self._ready([*self.roster.calls, *wake_for], timeout):
            if (actor := self.roster.calls.get(ref)) in self._retiring:
                self._on_retiring_answer(actor, ref)
            elif actor:
                answers.append((actor, ref))
        for actor, (_, deadline) in list(self._retiring.items()):
            if time.monotonic() >= deadline:
                self.kill(actor)
        return answers

    def collect(self, actor: PooledActor, ref: ObjectRef[R]) -> R:
        """Wait for a call's value or raise its error, and note what that shows about the actor."""
        state = ActorState.READY
        try:
            return engine.get(ref)
        except RayActorError as error:
            if not isinstance(error, RayTaskError):  # That would be about an actor that it called.
                state = ActorState.LOST
            raise
        finally:
            with self._lock:
                self.roster.remove_call(ref)
                if actor.state in (ActorState.STARTING, ActorState.READY):
                    self.roster.set_state(actor, state)

    # Ending

    def retire(self, actor: PooledActor, retirement: Retirement) -> None:
        """Begin to end an actor, which `wait` then completes. Its calls' results are dropped."""
        if actor.state is ActorState.ENDED:
            return
        self.roster.set_state(actor, ActorState.DRAINING)
        self._retiring[actor] = retirement, time.monotonic() + retirement.drain_seconds
        self._clean_up_if_drained(actor)

    def retire_and_wait(self, actor: PooledActor) -> None:
        """Let an actor finish its calls and run its exit hooks, and wait for its end."""
        if self._runtime.is_connected:
            # The call ends with the news of the actor's death, unless shutdown() makes it stale.
            # It is kept out of the history, where it would look like a failure.
            with suppress(RayError, ValueError):
                terminate = actor.handle.__ray_terminate__.options(enable_task_events=False)
                engine.get(terminate.remote())
        self._remove(actor)

    def kill(self, actor: PooledActor) -> None:
        if self._runtime.is_connected:
            with suppress(RayError):  # The runtime has died, and the actor with it.
                engine.kill(actor.handle)
        self._remove(actor)

    def kill_all(self, state: ActorState | None = None) -> None:
        """Kill every actor, or those that are in one state."""
        with self._lock:
            actors = self.roster.in_state(state) if state else list(self.roster.actors)
        for actor in actors:
            self.kill(actor)

    def _ready(self, refs: list[ObjectRef[Any]], timeout: float | None) -> list[ObjectRef[Any]]:
        """As `_all_ready`, but it does not outwait the runtime, as a group's ref might."""
        if timeout is None:
            timeout = math.inf if refs else 0
        deadline = time.monotonic() + timeout
        while True:
            try:
                ready = _all_ready(refs, max(0, min(deadline, self._next_check) - time.monotonic()))
            except ValueError:  # After shutdown(), the refs are stale.
                self._runtime.check_connected()
                raise
            if not ready and time.monotonic() >= self._next_check:
                self.check_runtime()
                self._next_check = time.monotonic() + _CHECK_INTERVAL
            if ready or time.monotonic() >= deadline:
                return ready

    def _on_retiring_answer(self, actor: PooledActor, ref: ObjectRef[Any]) -> None:
        self.roster.remove_call(ref)
        if actor.state is ActorState.DRAINING:
            self._clean_up_if_drained(actor)
        elif self._retiring.pop(actor)[0].keep(ref):
            self.roster.set_state(actor, ActorState.READY)
        else:
            self.kill(actor)

    def _clean_up_if_drained(self, actor: PooledActor) -> None:
        if not actor.calls:
            retirement, _ = self._retiring[actor]
            self._retiring[actor] = retirement, time.monotonic() + retirement.clean_up_seconds
            self.roster.set_state(actor, ActorState.CLEANING_UP)
            self.roster.add_call(actor, retirement.clean_up(actor.handle))

    def _remove(self, actor: PooledActor) -> None:
        with self._lock:
            self.roster.remove(actor)
            self._retiring.pop(actor, None)
            on_end = self._on_end.pop(actor, None)
        # A runtime that has ended holds nothing, and a call to it would start a new one.
        if on_end and self._runtime.is_connected:
            with suppress(RaySystemError):
                on_end()


def _all_ready(refs: list[ObjectRef[Any]], timeout: float) -> list[ObjectRef[Any]]:
    """All the refs that are ready, so that a quick actor cannot starve the rest, or the next."""
    if not refs:
        time.sleep(timeout)
        return []
    if len(refs) > 1:
        ready, _ = engine.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)
        if ready or timeout == 0:
            return ready
    return engine.wait(refs, timeout=timeout, fetch_local=False)[0]
