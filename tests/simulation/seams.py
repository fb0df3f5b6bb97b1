"""Puts the simulated kernel under the real code, at the points where that meets the system."""

import asyncio
import concurrent.futures
import errno
import gc
import os
import select
import sys
import threading
import warnings
from collections import deque
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent
from msgspec import Struct

from localray.client import console, control, current, owners, portability
from localray.client.calls import functions
from localray.client.calls.task import TRANSITIONS, Task
from localray.client.objects import serializer, slabs
from localray.client.refs import Entry
from localray.control import server, shared_values
from localray.core import background, clock, locks, system
from localray.core.spinning import Spinner
from localray.core.wake_queue import WakeQueue
from localray.node import sources, storage
from localray.protocol import addresses, wire
from localray.protocol.peer import ignore
from localray.shipping.importability import Importability
from localray.store import arena, store
from localray.store.allocator import PAGE
from localray.store.notes import NotePipe
from localray.transport import connection, reactor, remote, sockets
from localray.transport.reactor import Reactor
from localray.worker import actor, async_calls, concurrency, execution, mailbox, replies
from tests.simulation import switching
from tests.simulation.kernel import Listener, Pipe, Poller, Queue, Socket, os_error
from tests.simulation.threads import EventLoop, Thread, wait_for_first

INLINE_LIMIT = 2000  # So that a value for the store is cheap.
CANCELS_KEPT = 3  # By an actor.

kernel = None  # That of the seed which is running.


class SimulatedReactor(Reactor):
    """Each turn is one step of the kernel."""

    def __init__(self, process):
        self.calls = deque()
        self.turn = threading.Lock()
        self.lock_holders = set()
        self.live_finalizers = 0
        self.connections = set()
        self.stopped = False
        self.thread_id = self.keeping_gil = None
        self._worst_lag = process.kernel.random.choice([0, 0, 0.005, 0.1])
        self.lag = 0
        self._handlers = {}
        self._before_sleep = {}
        self._process = process
        self._kernel = process.kernel
        self._is_woken = self._is_polling = False

    def call_soon(self, function, *args):
        self.calls.append((function, args))
        self.wake()
        if not self.lock_holders:
            self._kernel.preempt()

    def call_eventually(self, function, *args):
        super().call_eventually(function, *args)
        if not self.lock_holders:
            self._kernel.preempt()

    def call_later(self, delay, function, *args):
        self._kernel.after(delay, self._process, self._take_turn, (), function, args)

    def run_if_idle(self, function, *args):
        is_busy = self._before_sleep or self._kernel.random.random() < 0.2
        return not is_busy and super().run_if_idle(function, *args)

    def wake(self):
        if not (self._is_woken or (self.turn.locked() and not self.lock_holders)):
            self._is_woken = True
            self._kernel.after(self._kernel.lag(), self._process, self._on_woken)

    def poll_for_finalizers(self):
        """They wake nobody, so the reactor looks for them now and then."""
        if self.calls and self.live_finalizers and not (self._is_woken or self._is_polling):
            self._is_polling = True
            self._kernel.after(self._kernel.random.random() * 0.05, self._process, self._on_woken)

    def watch(self, fd, handler):
        self._handlers[fd], fd.watcher = handler, self._on_readable
        if fd.is_readable():
            fd.alert()

    def watch_for(self, fd, events):
        if isinstance(fd, Pipe):
            fd.is_watched = bool(events)
            fd.alert()

    def unwatch(self, fd):
        del self._handlers[fd]

    def _on_woken(self):
        self._is_woken = self._is_polling = False
        if self.calls or self._before_sleep:
            self._take_turn(())

    def _on_readable(self, fd):
        ready = [fd]
        if self._kernel.random.random() < 0.2:
            ready += [other for other in self._handlers if other is not fd and other.is_readable()]
        self._take_turn(ready)

    def _take_turn(self, ready, timer=None, args=()):
        if self.lock_holders:
            self._kernel.after(0.0005, self._process, self._take_turn, ready, timer, args)
            return
        if self._worst_lag:
            self.lag = self._worst_lag * self._kernel.random.getrandbits(1)
        with self.turn:
            if self.calls:
                self.run_calls()
            for fd in ready:
                if fd in self._handlers and fd.is_readable():
                    self._handlers[fd](system.READABLE)
                    if fd.is_readable():
                        fd.alert()
            if timer:
                timer(*args)
            while self._before_sleep:
                self._run_before_sleep()
        if self.calls:
            self.wake()


def directory_of(node):
    return b"/" + node.hex().encode()


class _Dial:
    """A connection to another host goes through the daemon there."""

    def __init__(self, reactor, address, token, target, patience, done):
        self._reactor, self._target, self._done = reactor, target, done
        self._deadline = kernel.time + patience
        kernel.process.need_descriptor()
        reactor.call_later(kernel.lag(), self._arrive)

    def cancel(self):
        self._done = None

    def _arrive(self):
        directory = directory_of(self._target.node)
        path = directory + b"/" + self._target.name
        port = kernel.listeners.get(addresses.node_socket(directory) if self._target.node else path)
        if self._done is None:
            return
        if port and self._can_reach(port.process):
            self._done(kernel.connect(path) if path in kernel.listeners else Socket(kernel.process))
        elif kernel.time < self._deadline:
            self._reactor.call_later(0.25, self._arrive)
        else:
            self._done(os_error(errno.ETIMEDOUT))

    def _can_reach(self, server):
        shortages = (party.lacks_descriptors_until for party in (server, kernel.process))
        is_stuck = max(server.frozen_until, *shortages) > kernel.time
        return not (is_stuck or kernel.outage(kernel.process.host, server.host))


class _RemoteSource(sources.SameHostSource):
    """It reads the other host's memory. Like the real one, it dials again after a failure."""

    def copy(self, id, size, into, place, done):
        if self._connection.closed:
            try:
                self._connection = type(self)(self._reactor, self._access, self.node)._connection
            except OSError as error:
                done(error)
                return
        super().copy(id, size, into, place, done)


class Memory(arena.Arena):
    def __init__(self, size):
        self.memory = memoryview(bytearray(size))
        self._map_in = ignore


def _create_pipe(path):
    kernel.pipes[path] = Pipe(kernel.process)
    return NotePipe(path)


def _open_pipe(self, path):
    self._fd = kernel.pipes[path]


def _write_notes(self, notes):
    data = wire.encode(notes)
    if has_room := self._fd.write(data):
        if kernel.on_write:
            kernel.on_write(SimpleNamespace(process=kernel.process, peer=self._fd), data)
        if notes:  # Another thread may just have taken them all.
            kernel.on_note(notes[-1])
    kernel.preempt()
    return has_room


def _read_notes(self):
    return wire.Parser().feed(wire.OPENING + self._fd.read())


class _Mapping(bytearray):
    """Unlike a bytearray, it takes attributes."""


def _arena_of_node(directory, timeout=None):
    kernel.process.need_descriptor()
    if not (listener := kernel.listeners.get(addresses.node_socket(directory))):
        raise ConnectionRefusedError
    return listener.process.storage.arena


def _write_file(path, parts, sizes):
    kernel.process.need_descriptor()
    kernel.process.need_disk()
    data = kernel.files[path] = bytearray(arena.blob_size(sizes))
    for position, piece in arena.pieces(0, parts, sizes):
        data[position : position + len(piece)] = piece


def _map_file(path, size):
    kernel.process.need_descriptor()
    if path not in kernel.files:
        raise FileNotFoundError(path)
    return _Mapping(kernel.files[path])


def _set_checking_state(task, name, value):
    if name == "state":
        assert value in TRANSITIONS[task.state], f"a call goes from {task.state} to {value}"
    Struct.__setattr__(task, name, value)


def _in_this_process(function):
    return lambda *args, **kwargs: function(kernel.process, *args, **kwargs)


def _replacements():
    threads = SimpleNamespace(
        Thread=_in_this_process(Thread),
        Lock=threading.Lock,  # No thread loses the CPU while it holds one.
        get_ident=lambda: id(getcurrent()),
        current_thread=getcurrent,
    )
    polls = SimpleNamespace(POLLIN=select.POLLIN, poll=lambda: Poller(kernel.process, unit=0.001))
    imports = SimpleNamespace(count=0, news=list)
    yield from [
        (os, "urandom", lambda size: kernel.random.randbytes(size)),
        (current, "client", None),
        (Task, "__setattr__", _set_checking_state),
        # Threads
        *((module, "threading", threads) for module in (background, concurrency, control, reactor)),
        *((module, "SimpleQueue", _in_this_process(Queue)) for module in (background, concurrency)),
        (background, "_attempt", lambda call: call()),  # So that an error is not just printed.
        (actor.ActorServer, "_on_crash", lambda self, error: kernel.process.fail(error)),
        (locks, "reentrant", switching.ReentrantLock),
        (concurrent.futures, "wait", _in_this_process(wait_for_first)),
        (asyncio, "new_event_loop", _in_this_process(EventLoop)),
        (asyncio, "set_event_loop", ignore),
        # Sockets
        (sockets, "connect", lambda path: kernel.connect(path)),
        (sockets, "listen", lambda path: Listener(kernel.process, path)),
        (sockets, "already_closed", lambda: Socket(kernel.process)),
        (system, "new_poller", lambda: Poller(kernel.process)),
        (system, "silence", Socket.silence),
        (system, "undelivered", Socket.undelivered),
        (system, "raise_descriptor_limit", ignore),
        (connection, "select", polls),
        (remote, "Dial", _Dial),
        (Spinner, "spin", ignore),
        # Memory and files
        (arena.Arena, "of_node", _arena_of_node),
        (NotePipe, "create", _create_pipe),
        (NotePipe, "__init__", _open_pipe),
        (NotePipe, "write", _write_notes),
        (NotePipe, "read", _read_notes),
        (arena, "write_file", _write_file),
        (arena, "map_file", _map_file),
        (storage, "_unlink", lambda path: kernel.files.pop(path, None)),
        (sources, "RemoteSource", _RemoteSource),
        (system, "CAN_WRITE_SEGMENTS", False),
        # What belongs to the one real process
        (actor, "gc", SimpleNamespace(collect=ignore)),
        (mailbox, "ImportWatch", lambda: imports),
        (portability, "_report", ignore),
        (server, "_log", ignore),
        (console.Console, "notify", ignore),
        (Importability, "prepare", ignore),
        (Importability, "late_entries", lambda self: []),
        (replies, "format_error", repr),
        # The order of a set of these must not depend on their addresses.
        (Entry, "__hash__", lambda entry: int.from_bytes(entry.id, "little")),
        # Thresholds, so that a small program crosses them
        (serializer, "INLINE_LIMIT", INLINE_LIMIT),
        (slabs, "_SMALLEST_SLAB", 2 * PAGE),
        (slabs, "_LARGEST_SLAB", 6 * PAGE),
        (store, "_LARGEST_SLAB", 1 / 2),
        (execution, "_MOST_CANCELS", CANCELS_KEPT),
        (shared_values, "BUDGET", 300),
        (shared_values, "_WORTH_SPILLING", 50),
        (async_calls, "_TURN", 10e-6),
        (functions, "_UNPROVEN", 0.0005),
    ]
    imported = [
        ("now", clock.now, lambda: kernel.time),
        ("WakeQueue", WakeQueue, _in_this_process(Queue)),
    ]
    for name, module in list(sys.modules.items()):
        # Not in core, or a module that is first imported meanwhile would keep ours for good.
        if name.startswith("localray.") and not name.startswith("localray.core."):
            for attribute, real, simulated in imported:
                if vars(module).get(attribute) is real:
                    yield module, attribute, simulated


@contextmanager
def installed():
    """The collector is off meanwhile, since it would run finalizers at moments of its own."""
    owners.connect_refs()
    switching.shared_files()
    with ExitStack() as stack:
        for owner, name, replacement in list(_replacements()):
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(patch.object(mailbox, "print", create=True))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "coroutine 'LoopGroup.call")  # Its process was killed.
        gc.collect()
        gc.freeze()
        gc.disable()
        stack.callback(gc.unfreeze)
        stack.callback(gc.enable)
        yield
