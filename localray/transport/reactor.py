"""The event loop of every process. Nothing that runs on it may block.

The reactor's thread owns all state. Other threads hand it work with `call_soon`, which changes
one deque in one step, so a KeyboardInterrupt cannot leave anything half done.

A turn runs the queued calls, then ready descriptors, then timers, and last whatever those put
off with `before_sleep`: that is where many small sends become one write.
"""

from __future__ import annotations

import heapq
import io
import itertools
import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from localray.core import locks, system
from localray.core.clock import now

if TYPE_CHECKING:
    from localray.transport.keeping_gil import GilKeepingIO

QueuedCall = tuple[Callable[..., object], tuple[Any, ...]]

_FINALIZER_DELAY = 0.05
_PROBE_DELAY = 0.01  # Seconds between measurements of the lag, while there is work.
_POLL_RESOLUTION = 0.001  # A timer can be this late on an idle machine.
_LAG_DECAY = 0.95  # For each measurement. The lag stays near the worst of the recent ones.
_ON_TIME_TO_FORGET = 5  # After this many measurements in a row with no delay, the lag is 0.
_MOST_POLLED_AGAIN = 256
_LATE = 0.003  # A lag above this suggests that another thread holds the GIL.


class Closable(Protocol):
    def close(self) -> None: ...
    def abandon(self) -> None: ...


class Reactor:
    _turn_is_late_at = math.inf

    def __init__(self) -> None:
        self.calls: deque[QueuedCall] = deque()
        self.turn = locks.plain()  # Held during a turn. Another thread takes it to read state.
        self.lock_holders: set[int] = set()  # The other threads that hold `turn`, or are about to.
        self.live_finalizers = 0  # Finalizers cannot wake the reactor, so it polls while any exist.
        self.connections: set[Closable] = set()
        self.stopped = False
        self.thread_id: int | None = None
        self.lag = 0.0  # How many seconds late its recent turns have run, if that is measured.
        self.keeping_gil: GilKeepingIO | None = None
        self._needs_probe = False
        self._times_on_time = 0
        self._longest_turn = math.inf  # After so many seconds, a turn starts to keep the GIL.
        self._poller = system.new_poller()
        self.watch_for = self._poller.modify  # Takes a descriptor and the events to wake for.
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._timers: list[tuple[float, int, QueuedCall]] = []
        self._timer_order = itertools.count()
        self._before_sleep: dict[Callable[[], object], None] = {}
        self._sleep_number = 0
        self._last_sleep_woken = -1
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        self._wake_reader = open(read_end, "rb", 0)  # noqa: SIM115
        # Closed by its last user, so that a late wake() cannot hit a reused descriptor.
        self._wake_writer: BinaryIO = open(write_end, "wb", 0, closefd=False)  # noqa: SIM115
        weakref.finalize(self._wake_writer, os.close, write_end).atexit = False
        self.watch(read_end, partial(self._empty_pipe, read_end))

    def measure_lag(self) -> None:
        """Call before `run`, in a process whose other threads run user code."""
        self._needs_probe, self._longest_turn = True, _LATE

    # From any thread

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        self.calls.append((function, args))
        if self._last_sleep_woken != self._sleep_number:
            self.wake()

    def call_eventually(self, function: Callable[..., object], *args: Any) -> None:
        """As `call_soon`, but it leaves the reactor asleep if that is about to look anyway."""
        self.calls.append((function, args))
        if not self.live_finalizers:
            self.wake()

    def run_if_idle(self, function: Callable[..., bool], *args: Any) -> bool:
        """Run a function here while the reactor stands still. False if it is busy or over.

        The function may read state, but change it only in ways that an interrupt cannot split.
        """
        thread = threading.get_ident()
        if self.turn.locked() or thread in self.lock_holders:
            return False
        try:
            self.lock_holders.add(thread)  # The collector may run a __del__ in here.
            with self.turn:
                return not self.stopped and function(*args)
        finally:
            self.lock_holders.discard(thread)

    def wake(self) -> None:
        sleep_number = self._sleep_number
        if self.thread_id == threading.get_ident() and self.turn.locked():
            return  # The reactor is in mid-turn, and looks at the queue again before it sleeps.
        try:
            self._wake_writer.write(b"!")
        except BrokenPipeError:
            return  # Closed.
        self._last_sleep_woken = sleep_number  # After the write, which an interrupt may prevent.

    # From the reactor's thread

    def watch(self, fd: int, handler: Callable[[int], object]) -> None:
        self._handlers[fd] = handler  # type: ignore[assignment]
        self._poller.register(fd, system.READABLE)

    def unwatch(self, fd: int) -> None:
        del self._handlers[fd]
        self._poller.unregister(fd)

    def call_later(self, delay: float, function: Callable[..., object], *args: Any) -> None:
        heapq.heappush(self._timers, (now() + delay, next(self._timer_order), (function, args)))

    def before_sleep(self, function: Callable[[], object]) -> None:
        """Run this once at the end of the turn, however often it is asked for."""
        self._before_sleep[function] = None

    def stop(self) -> None:
        self.stopped = True

    def run(self) -> None:
        self.thread_id = threading.get_ident()
        calls, handlers, timers, poll = self.calls, self._handlers, self._timers, self._poller.poll
        while not self.stopped:
            self._sleep_number += 1
            events = poll(0 if calls or self._before_sleep else self._time_to_sleep(), 64)
            with self.turn:
                self._turn_is_late_at = late_at = now() + self._longest_turn
                if self._needs_probe and events:
                    self._needs_probe = False
                    self.call_later(_PROBE_DELAY, self._probe, now() + _PROBE_DELAY)
                if self.keeping_gil and len(handlers) <= _MOST_POLLED_AGAIN:
                    # What came while we waited for the GIL would otherwise wait as long again.
                    late = dict.fromkeys(self.keeping_gil.readable(handlers), system.READABLE)
                    events = list((late | dict(events)).items())
                if calls:
                    self.run_calls()
                for fd, mask in events:
                    if fd in handlers:  # An earlier handler may have closed it.
                        handlers[fd](mask)
                        if now() > late_at:
                            self._keep_gil()
                if timers and timers[0][0] <= now():
                    self._run_timers()
                while self._before_sleep:
                    self._run_before_sleep()

    def run_calls(self) -> None:
        take = self.calls.popleft
        for _ in range(len(self.calls)):  # Not those added meanwhile, or sockets would starve.
            function, args = take()
            function(*args)

    def close(self) -> None:
        """Close every connection, and give up the descriptors."""
        for connection in list(self.connections):
            connection.close()
        self.abandon()

    def abandon(self) -> None:
        """Safe in a forked child, which shares the parent's poller and must unregister nothing."""
        self.stopped = True
        for connection in list(self.connections):
            connection.abandon()
        self._poller.close()
        self._wake_writer = io.BytesIO()
        self._wake_reader.close()

    def _empty_pipe(self, fd: int, _: int) -> None:
        if self.keeping_gil:
            self.keeping_gil.empty_pipe(fd)
        else:
            os.read(fd, 4096)

    def _probe(self, due: float) -> None:
        self._needs_probe = True
        delay = now() - due - _POLL_RESOLUTION
        self._times_on_time = 0 if delay > _POLL_RESOLUTION else self._times_on_time + 1
        self.lag = max(delay, self.lag * _LAG_DECAY)
        if self._times_on_time >= _ON_TIME_TO_FORGET:
            # Threads that take short turns do better if the GIL is released.
            self.lag, self.keeping_gil = 0.0, None
        elif delay > _LATE:
            self._keep_gil()

    def _keep_gil(self) -> None:
        """A late turn calls this too, or it would wait for the GIL again at each of its sockets."""
        self._times_on_time = 0
        if not self.keeping_gil and _has_gil():
            with suppress(ImportError, OSError):  # There is no ctypes, or no descriptor to load it.
                from localray.transport.keeping_gil import GilKeepingIO

                self.keeping_gil = GilKeepingIO()

    def _time_to_sleep(self) -> float | None:
        if not self._timers:
            return _FINALIZER_DELAY if self.live_finalizers else None
        delay = max(0.0, self._timers[0][0] - now())
        return min(delay, _FINALIZER_DELAY) if self.live_finalizers else delay

    def _run_timers(self) -> None:
        moment = now()
        while self._timers and self._timers[0][0] <= moment:
            function, args = heapq.heappop(self._timers)[2]
            function(*args)

    def _run_before_sleep(self) -> None:
        functions, self._before_sleep = self._before_sleep, {}
        for function in functions:
            function()
            if now() > self._turn_is_late_at:
                self._keep_gil()


def _has_gil() -> bool:
    return sys.version_info < (3, 13) or sys._is_gil_enabled()


class Finalizer:
    """Queues a call on the reactor when it is collected.

    The collector can strike anywhere, even under a lock, so this takes none and does no I/O.
    Nor does it run Python code, in which an interrupt could land, and be lost with the call.
    """

    __slots__ = ("__del__",)

    def __init__(self, reactor: Reactor, function: Callable[..., object], *args: Any) -> None:
        self.__del__ = partial(reactor.calls.append, (function, args))
