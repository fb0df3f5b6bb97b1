"""An operating system's part: time, processes and sockets. It knows nothing of localray.

All that happens is an event in one heap. Each thread of a process is a greenlet, so code that
blocks runs as it is written.
"""

import errno
import itertools
import os
import socket
from collections import deque
from contextlib import suppress
from heapq import heappop, heappush
from queue import Empty
from random import Random

from greenlet import getcurrent, greenlet

_STEP = 1e-6  # Seconds that every step takes.
_USUAL_LAG = 300e-6
_LONG_PREEMPTION = 0.03
_KEEPALIVE = 14  # Seconds after which an idle socket gives up on a link that is down.


class Killed(SystemExit):
    """Unwinds a thread of a process that is dead."""


def os_error(number):
    return OSError(number, os.strerror(number))


class Kernel:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.time = 1000.0
        self.process = None  # The one that is running.
        self.processes = []
        self.listeners = {}
        self.files = {}
        self.pipes = {}
        self.full_disks = {}  # Until when, by host.
        self._cuts = {}  # Since when and until when, by the pair of hosts.
        self.loop = getcurrent()
        self.on_write = None  # For a trace.
        self.on_note = None  # Called by the writer of each note, so that a fault can follow it.
        self._events = []
        self._order = itertools.count()
        self._slow_share = random.choice([0.01, 0.05, 0.2])
        self._slow_lag = random.choice([0.003, 0.03, 0.03, 0.3])
        self.late_after_sending = random.choice([0, 0.02, 0.2])
        self._preemption = random.choice([0, 0.05, 0.3])

    def lag(self):
        """Mostly short, and now and then long enough for much else to overtake."""
        draw = self.random.random
        return draw() * (self._slow_lag if draw() < self._slow_share else _USUAL_LAG)

    def after(self, delay, process, function, *args):
        heappush(self._events, (self.time + delay, next(self._order), process, function, args))

    def at(self, moment, process, function, args):
        heappush(self._events, (moment, next(self._order), process, function, args))

    def step(self):
        """Run the next event, and return its process. The network's own events have none."""
        while self._events:
            moment, _, process, function, args = heappop(self._events)
            if process and not process.alive:
                continue
            if process and process.frozen_until > moment:
                self.at(process.frozen_until, process, function, args)
                continue
            self.time = (moment if moment > self.time else self.time) + _STEP
            self.process = process
            if process:
                try:
                    process.run(function, args)
                except Killed:  # A worker's reactor may end it in the middle of a turn.
                    return process
            else:
                function(*args)
            return process
        self.time += 1
        return None

    def preempt(self, long_share=0):
        """A thread may lose the CPU here, and a main thread may get a Ctrl-C."""
        if getcurrent() is not self.loop:
            if long_share and self.random.random() < long_share:
                self.process.stall(_LONG_PREEMPTION)
            elif self.random.random() < self._preemption:
                self.process.stall(self.lag())
            self.process.take_ctrl_c()

    def cut(self, one, other, seconds):
        """Take down the link between two hosts, unless it is down already."""
        if not self.outage(one, other):
            self._cuts[one, other] = self._cuts[other, one] = self.time, self.time + seconds
            if seconds > _KEEPALIVE:
                self.after(_KEEPALIVE, None, self._give_up_on_link, {one, other})

    def outage(self, one, other):
        """When the link went down and when it will be back, or None if it is up."""
        span = self._cuts.get((one, other))
        return span if span and span[1] > self.time else None

    def _give_up_on_link(self, hosts):
        for process in self.processes:
            for sock in process.descriptors:
                if type(sock) is Socket and sock.peer and sock.hosts() == hosts:
                    sock.time_out_if_idle()

    def connect(self, path):
        process, listener = self.process, self.listeners.get(path)
        if not process.alive:
            raise Killed
        process.need_descriptor()
        if listener is None:
            raise ConnectionRefusedError
        near, far = Socket(process), Socket(listener.process)
        near.peer, far.peer = far, near
        if process.host != listener.process.host:
            near.family = far.family = socket.AF_INET
        listener.backlog.append(far)
        listener.alert()
        return near

    def close(self):
        for process in self.processes:
            process.alive = False
        for process in self.processes:
            process.unwind()


class _Thread(greenlet):
    naps = 0  # So that a wake-up which comes late does not end the next one.
    while_away = None  # What to be inside while other threads run.


class Process:
    def __init__(self, kernel, name, host):
        self.kernel = kernel
        self.name = name
        self.host = host
        self.alive = True
        self.frozen_until = self.lacks_descriptors_until = 0
        self.descriptors = {}
        self.on_signal = None
        self.ctrl_c_in = 0  # Counts down the points at which a KeyboardInterrupt could land.
        self._threads = []  # The main thread comes first.
        self._is_signalled = False
        kernel.processes.append(self)

    def run(self, function, args):
        function(*args)

    def start(self, main, delay):
        def run():
            with suppress(Killed):
                main()

        self._threads.append(thread := _Thread(run, self.kernel.loop))
        self.kernel.after(delay, self, thread.switch)
        return thread

    def exit(self):
        self.alive = False
        for descriptor in list(self.descriptors):
            descriptor.close()

    def need_descriptor(self):
        if self.kernel.time < self.lacks_descriptors_until:
            raise os_error(errno.EMFILE)

    def need_disk(self):
        if self.kernel.time < self.kernel.full_disks.get(self.host, 0):
            raise os_error(errno.ENOSPC)

    def unwind(self):
        self.kernel.process = self
        while self._threads:
            if thread := self._threads.pop():
                thread.throw(Killed)

    def signal(self):
        self._is_signalled = True
        self.wake(self._threads[0])

    def wake(self, thread):
        self.kernel.after(self.kernel.lag(), self, self._end_nap, thread, thread.naps)

    def resume(self, _=None):
        if self._threads and self._threads[0]:
            self._threads[0].switch()

    def _end_nap(self, thread, nap):
        if thread and nap == thread.naps:
            thread.switch()

    # From one of its threads

    def wait(self, condition, timeout=None, is_blocked=True):
        """The condition's value, once that is true or the time is up."""
        kernel, thread = self.kernel, getcurrent()
        deadline = None if timeout is None else kernel.time + timeout
        while not (value := condition()) and (deadline is None or kernel.time < deadline):
            if not self.alive:
                raise Killed
            assert thread is not kernel.loop, "a reactor is blocked"
            thread.naps += 1
            if deadline is not None:
                kernel.at(deadline, self, self._end_nap, (thread, thread.naps))
            if thread.while_away:
                with thread.while_away(is_blocked):
                    kernel.loop.switch()
            else:
                kernel.loop.switch()
            if self._is_signalled and thread is self._threads[0]:
                self._is_signalled = False
                self.on_signal()
            self.take_ctrl_c()
        return value

    def take_ctrl_c(self):
        if self.ctrl_c_in and self._threads and getcurrent() is self._threads[0]:
            self.ctrl_c_in -= 1
            if not self.ctrl_c_in:
                raise KeyboardInterrupt

    def sleep(self, seconds):
        self.wait(bool, seconds)

    def stall(self, seconds):
        """Lose the CPU, through no fault of the code."""
        self.wait(bool, seconds, is_blocked=False)


class Descriptor:
    def __init__(self, process):
        self.process = process
        self.kernel = process.kernel
        self.watcher = process.resume  # Unless a reactor takes over.
        self.closed = False
        self._is_alerted = False
        process.descriptors[self] = None

    def fileno(self):
        return self

    def alert(self):
        """Its process notices later, and each descriptor at its own time."""
        if not self._is_alerted:
            self._is_alerted = True
            self.kernel.after(self.kernel.lag(), self.process, self._notice)

    def _notice(self):
        self._is_alerted = False
        if self.is_readable():
            self.watcher(self)

    def close(self):
        self.closed = True
        self.process.descriptors.pop(self, None)


class Listener(Descriptor):
    def __init__(self, process, path):
        super().__init__(process)
        self.backlog = deque()
        self._path = path
        self.kernel.listeners[path] = self

    def is_readable(self):
        return bool(self.backlog)

    def accept(self):
        self.process.need_descriptor()
        return self.backlog.popleft(), None

    def close(self):
        super().close()
        del self.kernel.listeners[self._path]


class Socket(Descriptor):
    """On one host, what is written has arrived. Between hosts it is under way for a while."""

    family = socket.AF_UNIX
    peer = None  # With none, it is closed from the start.

    def __init__(self, process):
        super().__init__(process)
        self._inbox = bytearray()
        self._has_ended = self._blocks = self._has_own_thread = False
        self._error = 0  # The next read reports it, once it has had all that has arrived.
        self._last_arrival = 0

    def setblocking(self, blocks):
        self._blocks = blocks
        self._has_own_thread |= blocks  # A reactor's socket never blocks.

    def is_readable(self):
        return not self.closed and bool(self._inbox or self._has_ended or not self.peer)

    def send(self, data, flags=0):
        if self._has_own_thread:
            self.kernel.preempt()
        if self.closed or not self.peer or (self.peer.closed and self.family == socket.AF_UNIX):
            raise BrokenPipeError
        if self.kernel.on_write:
            self.kernel.on_write(self, data)
        self._carry(data)
        if self._has_own_thread:
            # The peer's answer may come before this thread's next line runs.
            self.kernel.preempt(long_share=self.kernel.late_after_sending)
        return len(data)

    sendall = send

    def recv(self, size, flags=0):
        if not self.is_readable():
            if not self._blocks:
                raise BlockingIOError
            self.process.wait(self.is_readable)
        if self._error and not self._inbox:
            error, self._error = self._error, 0
            raise os_error(error)
        data = bytes(self._inbox[:size])
        if flags != socket.MSG_PEEK:
            del self._inbox[:size]
        return data

    def close(self):
        if not self.closed:
            super().close()
            if self.peer and not self.peer.closed:
                if self._inbox and self.family == socket.AF_UNIX:
                    self.peer._error = errno.ECONNRESET
                self._carry(b"")

    def hold_up(self, seconds):
        """Between hosts, nothing that is sent from now on arrives any sooner."""
        self._last_arrival = self.kernel.time + seconds

    def hosts(self):
        return {self.process.host, self.peer.process.host}

    def silence(self):
        """For how long what it has sent has gone unanswered."""
        outage = self.peer and self.kernel.outage(self.process.host, self.peer.process.host)
        return self.kernel.time - outage[0] if outage and self._last_arrival >= outage[1] else 0

    def undelivered(self):
        return self.kernel.time < self._last_arrival

    def time_out_if_idle(self):
        if not (self.silence() or self._has_ended):
            self._arrive(b"")
            self._error = errno.ETIMEDOUT

    def _carry(self, data):
        kernel = self.kernel
        if self.family == socket.AF_UNIX:
            self.peer._arrive(data)
        else:
            outage = kernel.outage(self.process.host, self.peer.process.host)
            departure = outage[1] if outage else kernel.time
            self._last_arrival = max(self._last_arrival, departure + kernel.lag())
            kernel.at(self._last_arrival, None, self.peer._arrive, (data,))

    def _arrive(self, data):
        if not (self.closed or self._has_ended):
            self._inbox += data
            self._has_ended = not data
            self.alert()


class Pipe(Descriptor):
    """A named pipe that any process of the host may write to. It holds only a few writes."""

    def __init__(self, process):
        super().__init__(process)
        self.writes = []
        self.is_watched = True
        self._room = self.kernel.random.choice([2, 100, 100])

    def is_readable(self):
        return self.is_watched and bool(self.writes)

    def write(self, data):
        self.kernel.preempt(long_share=0.1)  # What the writer has just seen may then be stale.
        if not self.kernel.process.alive:
            raise Killed
        if has_room := len(self.writes) < self._room:
            self.writes.append(data)
            self.alert()
        return has_room

    def read(self):
        data, self.writes = b"".join(self.writes), []
        return data


class Poller:
    """Only a main thread is woken by it."""

    def __init__(self, process, unit=1.0):
        self._process = process
        self._unit = unit
        self._watched = []

    def register(self, descriptor, events):
        self._watched.append(descriptor)

    def unregister(self, descriptor):
        self._watched.remove(descriptor)

    def poll(self, timeout, most=None):
        ready = self._process.wait(self._ready, timeout and timeout * self._unit)
        if len(ready) > 1:
            self._process.kernel.random.shuffle(ready)
        return ready

    def _ready(self):
        return [(descriptor, 1) for descriptor in self._watched if descriptor.is_readable()]


class Queue:
    """A `WakeQueue` or a `SimpleQueue`."""

    def __init__(self, process):
        self._process = process
        self._items = deque()
        self._sleepers = []

    def put(self, item):
        self._items.append(item)
        for thread in self._sleepers:
            self._process.wake(thread)

    def empty(self):
        return not self._items

    def wait(self, timeout):
        """Whether an item has come in time."""
        self._sleepers.append(thread := getcurrent())
        try:
            return self._process.wait(self._items.__len__, timeout)
        finally:
            self._sleepers.remove(thread)

    def get(self, timeout=None):
        if not self.wait(timeout):
            raise Empty
        return self._items.popleft()
