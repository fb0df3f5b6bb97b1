"""Waits for what replaces lost blobs, and ends the waits that stand in the way of their rebuild.

An actor's result is rebuilt by another call to that actor. If the actor's own calls fill it while
they wait for that result, the rebuild never starts. So one of those waits fails. The object itself
does not: it is rebuilt as soon as the actor has room.

Sometimes it is not certain that a call is waiting: a future, another thread or a submitted task
waits, and the call may or may not be waiting for that. Such a wait fails only after the same calls
have filled the actor for a long time.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from localray.client.context import Context
from localray.client.control import SHUT_DOWN, ControlClient
from localray.core.clock import now
from localray.protocol.messages import Call, FindRebuilds, Whereabouts
from localray.protocol.values import Blob, Failure

# Seconds between looks for a deadlock. The first waits too, so that the reply of a rebuild which
# has just run here reaches its caller before the question does.
_LOOK_INTERVAL = 0.5

_PATIENCE = 30.0  # Seconds, where a deadlock is likely but not certain.

_ABANDONED = Failure("ObjectLostError", "Nobody waits for it any more.")


class Waiter:
    """One `get` or `await`. It may wait for several replacements, one after another."""

    def __init__(self, call: Call | None = None, stops_loop: bool = False) -> None:
        self.call = call  # The call of this actor that stands still meanwhile.
        self.stops_loop = stops_loop  # So do all others on its event loop.
        self.blob = b""
        self.is_over = False


class _Recovery:
    def __init__(self) -> None:
        self.waiters: dict[Waiter, Callable[[Whereabouts], object]] = {}
        self.groups: list[str] = []  # Those of this actor that its rebuild needs.
        self.is_looking = False
        self.obstacles: set[bytes] = set()  # The calls that fill one of those groups.
        self.obstructed_since = 0.0


class Recoveries:
    def __init__(
        self, control: ControlClient, context: Context, notify: Callable[[str], None]
    ) -> None:
        self._notify = notify
        self._has_warned = False
        self._control = control
        self._reactor = control.reactor
        self._context = context
        self._main_thread = threading.get_ident()  # Of a worker, which builds its client there.
        self._under_way: dict[bytes, _Recovery] = {}  # By blob. Control is asked once for each.

    # From calling threads

    def new_waiter(self, *, blocks_thread: bool) -> Waiter:
        context = self._context
        if context.actor is None:
            return Waiter()
        is_on_loop = context.actor.is_async and _is_on_a_loop()
        if is_on_loop or threading.get_ident() == self._main_thread:
            return Waiter(context.current_call(), stops_loop=is_on_loop and blocks_thread)
        # A thread that a call has started may wait while the call gets on with something else.
        return Waiter(None if context.actor.is_async else context.concurrent_call.get(None))

    @contextmanager
    def waiter(self, *, blocks_thread: bool) -> Iterator[Waiter]:
        """Nothing of the wait outlasts this, even if it times out or is cancelled."""
        waiter = self.new_waiter(blocks_thread=blocks_thread)
        try:
            yield waiter
        finally:
            # Set this before reading `blob`. The reactor does the reverse, so one sees the other.
            waiter.is_over = True
            if waiter.blob:
                self._reactor.call_soon(self._end, waiter, _ABANDONED)

    # From the reactor's thread

    def wait(self, lost: Blob, waiter: Waiter, finish: Callable[[Whereabouts], object]) -> None:
        blob = lost.id
        waiter.blob, is_new = blob, blob not in self._under_way
        if waiter.is_over:
            finish(Whereabouts([], _ABANDONED))
            return
        recovery = self._under_way.setdefault(blob, _Recovery())
        recovery.waiters[waiter] = finish
        if self._context.actor and not recovery.is_looking:
            recovery.is_looking = True
            self._reactor.call_later(_LOOK_INTERVAL, self._look, blob, recovery)
        if is_new:
            if self._context.is_worker:
                self._reactor.call_later(2 * _PATIENCE, self._report_if_slow, blob)
            on_answer = partial(self._on_answer, blob)
            self._control.recover(lost, on_answer, partial(self._on_loss, blob))

    def watch_input(self, lost: Blob, give_up: Callable[[Failure], object]) -> None:
        """A call that this process has submitted waits for a lost input."""

        def finish(found: Whereabouts) -> None:
            if isinstance(found.replacement, Failure):
                give_up(found.replacement)

        if self._context.actor:
            self.wait(lost, Waiter(), finish)

    def _report_if_slow(self, blob: bytes) -> None:
        if not self._has_warned and (recovery := self._under_way.get(blob)) and recovery.waiters:
            self._has_warned = True
            self._notify(
                "This worker is still waiting for a lost object to be made again. If an actor made "
                "it, that actor must be free to run the call once more, so it must not be waiting "
                "for this worker. Pass the ref as an argument of its own, and not inside another."
            )

    def _on_answer(self, blob: bytes, found: Whereabouts) -> None:
        recovery = self._under_way.pop(blob)
        waiters, recovery.waiters = recovery.waiters, {}
        for finish in waiters.values():
            finish(found)

    def _on_loss(self, blob: bytes) -> None:
        self._on_answer(blob, Whereabouts([], self._control.failure or SHUT_DOWN))

    def _end(self, waiter: Waiter, failure: Failure) -> None:
        if (recovery := self._under_way.get(waiter.blob)) and waiter in recovery.waiters:
            recovery.waiters.pop(waiter)(Whereabouts([], failure))

    def _look(self, blob: bytes, recovery: _Recovery) -> None:
        actor = self._context.actor
        recovery.is_looking = bool(recovery.waiters)
        if actor and recovery.is_looking:
            on_answer = partial(self._break_deadlock, blob, recovery)
            self._control.request(FindRebuilds(blob, actor.id), on_answer)

    def _break_deadlock(
        self, blob: bytes, recovery: _Recovery, needed: list[tuple[bytes, str]]
    ) -> None:
        recovery.groups = list(dict.fromkeys(group for _, group in needed))
        for group in recovery.groups:
            own = [waiter for waiter in recovery.waiters if self._takes_room(waiter, group)]
            if own and self._is_stuck(group):
                self._end(own[-1], self._explain())
        obstacles = self._obstacles(dict(needed))
        if not obstacles or obstacles != recovery.obstacles:
            recovery.obstacles, recovery.obstructed_since = obstacles, now()
        elif now() - recovery.obstructed_since >= _PATIENCE:
            for waiter in [waiter for waiter in recovery.waiters if not waiter.call]:
                self._end(waiter, self._explain())
        self._reactor.call_later(_LOOK_INTERVAL, self._look, blob, recovery)

    def _obstacles(self, needed: dict[bytes, str]) -> set[bytes]:
        """The running calls, if they may leave no room and none of them is a needed one."""
        context = self._context
        assert context.actor
        running = set(context.concurrent_calls.copy())
        if call := context.main_call:
            running.add(call.id)
        limits = context.actor.concurrency
        is_full = any(len(running) >= limits[group] for group in needed.values())
        return running if is_full and running.isdisjoint(needed) else set()

    def _takes_room(self, waiter: Waiter, group: str) -> bool:
        context, call = self._context, waiter.call
        if call is None or not (call is context.main_call or call.id in context.concurrent_calls):
            return False  # An asyncio task may outlast the call that started it.
        is_constructor = context.instance is None
        return is_constructor or group == (call.options.group if call.options else "")

    def _is_stuck(self, group: str) -> bool:
        """Whether the group is full of calls that wait for rebuilds which need it."""
        waiters = [
            waiter
            for recovery in self._under_way.values()
            if group in recovery.groups
            for waiter in recovery.waiters
            if self._takes_room(waiter, group)
        ]
        if self._context.instance is None or any(waiter.stops_loop for waiter in waiters):
            return True
        assert self._context.actor
        calls = {waiter.call.id for waiter in waiters if waiter.call}
        return len(calls) >= self._context.actor.concurrency[group]

    def _explain(self) -> Failure:
        assert self._context.actor
        return Failure(
            "ObjectReconstructionFailedError",
            "All copies of it are lost. To make it again, this actor "
            f"({self._context.actor.class_name}) must run an earlier call once more, which it "
            "cannot while it waits here. Pass the ref as an argument of its own, so that the "
            "caller waits for it, or give the actor a higher max_concurrency. An async actor must "
            "also use await instead of get().",
        )


def _is_on_a_loop() -> bool:
    return sys.modules["asyncio"]._get_running_loop() is not None
