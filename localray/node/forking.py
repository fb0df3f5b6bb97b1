"""The daemon's side of its templates: the plain one, and the warm ones forked from that."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from functools import partial

from localray.core.clock import now
from localray.protocol import messages as m
from localray.protocol.specs import WorkerSpec
from localray.transport import processes
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

_KEEP_WARM = 30.0  # Seconds that a warm template outlasts its last worker.


class _Template:
    connection: Connection

    def __init__(self, descriptors: socket.socket, *, is_ready: bool) -> None:
        self.descriptors = descriptors  # Carries two for each process to be forked.
        self.is_ready = is_ready
        self.waiting: dict[bytes, tuple[WorkerSpec, list[int]]] = {}
        self.pids: dict[bytes, int] = {}  # Of its workers. 0 until it is known.
        self.last_used = now()


class Forker:
    def __init__(
        self,
        reactor: Reactor,
        orders: socket.socket,
        descriptors: socket.socket,
        report: Callable[[m.Message], None],
    ) -> None:
        self._reactor = reactor
        self._report = report  # Gets one WorkerExited for each worker, whatever happens.
        self._plain = _Template(descriptors, is_ready=True)
        on_report = partial(self._on_report, self._plain)
        self._plain.connection = Connection(reactor, orders, on_report, reactor.stop)
        self._warm: dict[int, _Template] = {}
        self._unsafe: set[int] = set()

    def start(self, spec: WorkerSpec, streams: list[int]) -> None:
        """Takes over `streams`, the worker's stdout and stderr."""
        template = self._template_for(spec)
        if template.is_ready:
            self._fork(template, spec, streams)
        else:
            template.waiting[spec.id] = (spec, streams)

    def kill(self, id: bytes) -> None:
        for template in (self._plain, *self._warm.values()):
            if id in template.pids:
                template.connection.send(m.KillWorker(id))
            elif id in template.waiting:
                _close_all(template.waiting.pop(id)[1])
                self._report(m.WorkerExited(id, "was not started"))

    def _template_for(self, spec: WorkerSpec) -> _Template:
        if spec.preload is None or (key := spec.preload.id) in self._unsafe:
            return self._plain
        if key not in self._warm:
            try:
                self._warm[key] = self._start_warm(key, spec)
            except OSError:
                return self._plain  # Out of descriptors.
        return self._warm[key]

    def _start_warm(self, key: int, spec: WorkerSpec) -> _Template:
        (orders, their_orders), (descriptors, theirs) = socket.socketpair(), socket.socketpair()
        with their_orders, theirs:
            socket.send_fds(
                self._plain.descriptors, [b"!"], [their_orders.fileno(), theirs.fileno()]
            )
        self._plain.connection.send(m.StartTemplate(spec))
        template = _Template(descriptors, is_ready=False)
        on_report, on_close = partial(self._on_report, template), partial(self._on_gone, key)
        template.connection = Connection(self._reactor, orders, on_report, on_close)
        self._reactor.call_later(_KEEP_WARM, self._close_if_unused, template)
        return template

    def _fork(self, template: _Template, spec: WorkerSpec, streams: list[int]) -> None:
        try:
            socket.send_fds(template.descriptors, [b"!"], streams)
        except OSError as error:
            self._report(m.WorkerExited(spec.id, f"could not be started: {error}"))
        else:
            template.pids[spec.id], spec.preload = 0, None
            template.connection.send(m.StartWorker(spec))
        _close_all(streams)

    def _on_report(self, template: _Template, message: m.Message) -> None:
        template.last_used = now()
        match message:
            case m.TemplateReady():
                template.is_ready = True
                while template.waiting:
                    self._fork(template, *template.waiting.pop(next(iter(template.waiting))))
                return
            case m.WorkerStarted(id, pid):
                template.pids[id] = pid
            case m.WorkerExited(id):
                del template.pids[id]
        self._report(message)

    def _close_if_unused(self, template: _Template) -> None:
        is_needed = template.pids or now() < template.last_used + _KEEP_WARM
        if is_needed and not template.connection.closed:
            self._reactor.call_later(_KEEP_WARM / 4, self._close_if_unused, template)
        else:
            template.connection.close()

    def _on_gone(self, key: int) -> None:
        template = self._warm.pop(key)
        template.descriptors.close()
        if not template.is_ready:
            self._unsafe.add(key)
        for spec, streams in template.waiting.values():
            self._fork(self._plain, spec, streams)
        for id, pid in template.pids.items():  # Nobody would tell us of their exits any more.
            if pid:
                processes.kill(pid)
            self._report(m.WorkerExited(id, "was ended with the template that it was forked from"))


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
