"""The daemon's side of its templates: it chooses the one that forks each worker.

The plain template has imported only localray. Control groups similar workers into families, and
gives each family a list of modules that only grows. A warm template has imported the first so many
modules of one list. It is forked from its *base*, the template that has the most of those already.
"""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from localray.core import shortages
from localray.core.clock import now
from localray.protocol import messages as m
from localray.protocol.specs import WorkerSpec
from localray.transport import processes
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

_KEEP_WARM = 30.0  # The least number of seconds by which a warm template outlasts its last worker.
_CHECK_PERIOD = 1.0
_MOST_IDLE_FAMILIES = 256  # Those without a template are kept only to remember what was unsafe.


class _Template:
    connection: Connection

    def __init__(self, descriptors: socket.socket, base: _Template | None) -> None:
        self.descriptors = descriptors  # This socket carries two for each process to be forked.
        descriptors.setblocking(False)  # A template that is frozen must not hold up the daemon.
        self.base = base
        self.is_ready = base is None
        self.module_count = 0
        self.waiting: dict[bytes, tuple[WorkerSpec, list[int]]] = {}  # Until it is ready.
        self.pids: dict[bytes, int] = {}  # By worker. A pid is 0 until the template reports it.
        self.started_at = self.last_used = now()
        self.keep_for = _KEEP_WARM

    def nearest_ready(self) -> _Template:
        """This template if it can fork now, and otherwise the warmest ancestor that can."""
        if self.base is None or (self.is_ready and not self.connection.closed):
            return self
        return self.base.nearest_ready()


class _Family:
    """The warm templates of one family. Each waits for its base, so one imports at a time."""

    def __init__(self, id: int, start_timeout: float) -> None:
        self.id = id
        self.start_timeout = start_timeout
        self.templates: dict[int, _Template] = {}  # By their number of modules.
        self.safe_count = sys.maxsize  # A template that imports more modules cannot be forked.
        self.last_import = ""
        self.progress_at = now()

    @property
    def is_stuck(self) -> bool:
        return now() > self.progress_at + self.start_timeout


class Forker:
    def __init__(
        self,
        reactor: Reactor,
        orders: socket.socket,
        descriptors: socket.socket,
        report: Callable[[m.Message], None],
    ) -> None:
        self._reactor = reactor
        self._report = report  # It gets one WorkerExited for each worker, whatever happens.
        self._plain = _Template(descriptors, base=None)
        on_report = partial(self._on_worker_report, self._plain)
        self._plain.connection = Connection(reactor, orders, on_report, reactor.stop)
        self._families: dict[int, _Family] = {}
        self._idle_families: dict[int, _Family] = {}  # The least recently used comes first.

    def start(self, spec: WorkerSpec, streams: list[int]) -> None:
        """Takes over `streams`, the worker's stdout and stderr."""
        if spec.preload is None:
            self._fork(self._plain, spec, streams)
            return
        id, timeout = spec.preload.family, spec.config.worker_register_timeout_seconds
        family = self._families.get(id) or self._idle_families.pop(id, _Family(id, timeout))
        template = self._template_for(family, spec)
        self._file(family)
        if template.is_ready or family.is_stuck:
            self._fork(template.nearest_ready(), spec, streams)
        else:
            template.waiting[spec.id] = (spec, streams)

    def kill(self, id: bytes) -> None:
        warm = [each for family in self._families.values() for each in family.templates.values()]
        for template in (self._plain, *warm):
            if id in template.pids:
                template.connection.send(m.KillWorker(id))
            elif id in template.waiting:
                _close_all(template.waiting.pop(id)[1])
                self._report(m.WorkerExited(id, "was not started"))

    # Workers

    def _fork(self, template: _Template, spec: WorkerSpec, streams: list[int]) -> None:
        try:
            socket.send_fds(template.descriptors, [b"!"], streams)
        except BlockingIOError:
            self._report(m.WorkerExited(spec.id, "could not be started: its template is stuck"))
        except OSError as error:
            why = shortages.explain(error)
            self._report(m.WorkerExited(spec.id, f"could not be started by its daemon. {why}"))
        else:
            template.pids[spec.id], spec.preload = 0, None
            template.connection.send(m.StartWorker(spec))
        _close_all(streams)

    def _restart_waiting(self, template: _Template) -> None:
        """Choose afresh for the workers that wait for a template that is ready, stuck or gone."""
        waiting, template.waiting = template.waiting, {}
        for spec, streams in waiting.values():
            self.start(spec, streams)

    def _on_worker_report(self, template: _Template, message: m.Message) -> None:
        template.last_used = now()
        match message:
            case m.WorkerStarted(id, pid):
                template.pids[id] = pid
            case m.WorkerExited(id):
                del template.pids[id]
        self._report(message)

    # Warm templates

    def _file(self, family: _Family) -> None:
        """Put a family in the table that suits it, now that it has gained or lost a template."""
        if family.templates:
            self._families[family.id] = family
            return
        self._families.pop(family.id, None)
        if family.safe_count < sys.maxsize:
            self._idle_families[family.id] = family
            if len(self._idle_families) > _MOST_IDLE_FAMILIES:
                del self._idle_families[next(iter(self._idle_families))]

    def _template_for(self, family: _Family, spec: WorkerSpec) -> _Template:
        assert spec.preload
        modules = spec.preload.modules[: family.safe_count]
        most = max((count for count in family.templates if count <= len(modules)), default=0)
        base = family.templates.get(most, self._plain)
        if most == len(modules):
            return base
        try:
            preload = replace(spec.preload, modules=modules)
            template = self._start_warm(family, base, replace(spec, preload=preload))
        except OSError:  # The daemon is out of descriptors, or the base has just died.
            return base.nearest_ready()
        template.module_count = len(modules)
        family.templates[len(modules)] = template
        return template

    def _start_warm(self, family: _Family, base: _Template, spec: WorkerSpec) -> _Template:
        with ExitStack() as ours, ExitStack() as theirs:
            orders, their_orders = _socket_pair(ours, theirs)
            descriptors, their_descriptors = _socket_pair(ours, theirs)
            shortages.check_reserve(descriptors.fileno())
            passed = [their_orders.fileno(), their_descriptors.fileno()]
            socket.send_fds(base.descriptors, [b"!"], passed)
            ours.pop_all()
        base.connection.send(m.StartTemplate(spec))
        if base.is_ready:
            family.progress_at = now()
        template = _Template(descriptors, base)
        template.connection = Connection(
            self._reactor,
            orders,
            partial(self._on_warm_report, family, template),
            partial(self._on_gone, family, template),
        )
        self._check_later(family, template)
        return template

    def _on_warm_report(self, family: _Family, template: _Template, message: m.Message) -> None:
        match message:
            case m.TemplateImporting(module):
                family.last_import, family.progress_at = module, now()
            case m.TemplateUnsafe(safe_count):
                family.safe_count = min(family.safe_count, safe_count)
            case m.TemplateReady():
                template.is_ready = True
                template.last_used = family.progress_at = now()
                # A template that was slow to make is worth keeping for longer.
                template.keep_for = max(_KEEP_WARM, now() - template.started_at)
                self._restart_waiting(template)
            case _:
                self._on_worker_report(template, message)

    def _check_later(self, family: _Family, template: _Template) -> None:
        delay = min(_CHECK_PERIOD, family.start_timeout / 4)
        self._reactor.call_later(delay, self._check, family, template)

    def _check(self, family: _Family, template: _Template) -> None:
        if template.connection.closed:
            return
        self._check_later(family, template)
        if template.waiting:
            # Without this message, control would kill the workers for taking too long to start.
            is_stuck = family.is_stuck
            notice = _describe_stuck_import(family) if is_stuck else ""
            self._report(m.StartDelayed(list(template.waiting), notice))
            if is_stuck:
                self._restart_waiting(template)
        elif not _is_needed(family, template):
            template.connection.close()

    def _on_gone(self, family: _Family, template: _Template) -> None:
        assert template.base
        del family.templates[template.module_count]
        template.descriptors.close()
        if not template.is_ready and family.safe_count >= template.module_count:
            # It crashed without naming a module, so any import beyond its base's may be at fault.
            family.safe_count = template.base.module_count
        self._file(family)
        self._restart_waiting(template)
        for id, pid in template.pids.items():  # No process is left to report these workers' exits.
            if pid:
                processes.kill(pid)
            self._report(m.WorkerExited(id, "was ended with the template that it was forked from"))


def _is_needed(family: _Family, template: _Template) -> bool:
    # A base must outlive the templates forked from it, or the daemon would kill them as orphans.
    is_base = any(other.base is template for other in family.templates.values())
    is_in_use = bool(template.pids) or now() < template.last_used + template.keep_for
    return is_in_use or is_base or not template.is_ready


def _describe_stuck_import(family: _Family) -> str:
    return (
        "The process that imports libraries ahead of new workers has been stuck for "
        f"{family.start_timeout:g} seconds. The last module that it began to import is "
        f"{family.last_import or 'unknown'}. Until it goes on, each worker imports what it needs "
        "by itself, and may get stuck in the same way. Check that module and the disk that holds "
        "it. If they are only slow, raise the setting worker_register_timeout_seconds."
    )


def _socket_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair()
    return ours.enter_context(near), theirs.enter_context(far)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
