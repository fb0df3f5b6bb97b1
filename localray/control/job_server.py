"""Starts the job server when it is first needed, and passes requests on to it.

Until then a cluster pays nothing for jobs: control holds the ports of the REST API, and only
watches for their first connection. A job server that has died is started again in the same way.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from localray.core import shortages
from localray.core.clock import now
from localray.protocol.messages import JobAnswer, JobCall, Launch
from localray.transport import processes
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

_UNAVAILABLE = 503
_RESTART_DELAY = 1.0  # Seconds, so that a waiting connection cannot make a crash repeat at once.
_EXIT_TIMEOUT = 5.0


class JobServerLink:
    def __init__(self, reactor: Reactor, launch: Launch) -> None:
        self._reactor = reactor
        self._launch = launch
        self._connection: Connection | None = None
        self._is_watching = False
        self.pid: int | None = None  # Until it is reaped.
        self._watch_ports()

    def call(self, request: JobCall, answer: Callable[[JobAnswer | None], object]) -> None:
        def refuse(text: str) -> None:
            answer(JobAnswer(_UNAVAILABLE, text.encode(errors="replace")))

        if not (self._connection or request.may_start):
            answer(None)
            return
        try:
            connection = self._connection or self._start()
        except OSError as error:
            refuse(f"The job server cannot start. {shortages.explain(error)}.")
            return
        lost = "The job server has died. `localray logs runtime.log` may say why. Try again."
        connection.request(copy(request), answer, lambda: refuse(lost))

    def stop(self) -> None:
        """Give the job server the time to record what becomes of its jobs."""
        if self.pid is None:
            return
        os.kill(self.pid, signal.SIGTERM)
        deadline = now() + _EXIT_TIMEOUT
        with suppress(ChildProcessError):
            while not os.waitpid(self.pid, os.WNOHANG)[0]:
                if now() > deadline:
                    processes.kill(self.pid)
                    return
                time.sleep(0.002)

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), *self._launch.job_listeners)
            command, environment = processes.interpreter("jobs", *descriptors)
            environment["RAY_ADDRESS"] = self._launch.access.address
            try:
                for fd in descriptors:  # Control starts no other program that could inherit them.
                    os.set_inheritable(fd, True)
                self.pid = os.posix_spawn(command[0], command, environment)
            except OSError:
                ours.close()
                raise
        self._unwatch_ports()
        self._connection = Connection(self._reactor, ours, on_close=self._on_closed)
        return self._connection

    def _on_closed(self) -> None:
        self._connection = None
        self._reactor.call_later(_RESTART_DELAY, self._watch_ports)

    def _on_knock(self, _: int) -> None:
        try:
            self._start()
        except OSError as error:
            print(f"The job server cannot start. {shortages.explain(error)}.", file=sys.stderr)
            self._unwatch_ports()
            self._on_closed()

    def _watch_ports(self) -> None:
        if not (self._connection or self._is_watching):
            self._is_watching = True
            for fd in self._launch.job_listeners:
                self._reactor.watch(fd, self._on_knock)

    def _unwatch_ports(self) -> None:
        if self._is_watching:
            self._is_watching = False
            for fd in self._launch.job_listeners:
                self._reactor.unwatch(fd)
