"""coverage.py in a worker. What is new goes to the driver ahead of each reply.

So whoever has a call's result can count on its lines, however the worker ends later. The other
side is `merging.py`.

coverage.py's public way to its data opens a database and searches the source tree, which no call
could wait for. So this takes the data from its collector.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from localray.client.client import Client
from localray.core import locks, system
from localray.core.background import Background
from localray.protocol.messages import Covered, ReportCoverage

_PATIENCE = 10.0  # Seconds, with a driver that is stopped.


def start(settings: str) -> Measurement | None:
    try:
        import coverage
    except ImportError:
        print("This worker's lines are not counted: it lacks coverage.py.", file=sys.stderr)
        return None
    root, options = json.loads(settings)
    here = system.working_directory()
    try:
        with suppress(OSError):  # On another host.
            os.chdir(root)  # What relative paths and patterns start from.
        measurer = coverage.Coverage(data_file=None, config_file=False)
        for name, value in options.items():
            measurer.set_option(name, value)
        measurer.set_option("run:disable_warnings", ["already-imported"])
        measurer.start()
    except coverage.CoverageException as error:
        print(f"This worker's lines are not counted: {error}", file=sys.stderr)
        return None
    finally:
        os.chdir(here)
    return Measurement(measurer._collector)


class Measurement:
    def __init__(self, collector: Any) -> None:
        self._collector = collector
        collector.use_data(self, None)
        # A flush would empty it, and lose what other threads had added meanwhile.
        collector._clear_data = lambda: None
        self._client: Client | None = None
        self._lock = locks.plain()
        self._size = 0
        self._reported: dict[str, set[Any]] = {}
        self._news = Covered([], [])

    def report_through(self, client: Client) -> None:
        self._client, thread = client, Background("coverage")
        client.control.handle(ReportCoverage, lambda ask: thread.submit(self._answer, client, ask))

    def report(self) -> None:
        if not self._client or self._client.control.failure:
            return
        with self._lock:
            size = sum(map(len, list(self._collector.data.values())))
            if size != self._size:
                self._size, self._news = size, Covered([], [])
                self._collector.flush_data()
                if self._news.lines or self._news.arcs:
                    self._client.control.ask_briefly(self._news, _PATIENCE)

    def _answer(self, client: Client, request: ReportCoverage) -> None:
        self.report()
        client.reactor.call_soon(client.control.reply, request, [])

    # What a collector needs of its data file

    def add_lines(self, lines: Mapping[str, Collection[int]]) -> None:
        self._news.lines = self._unreported(lines)

    def add_arcs(self, arcs: Mapping[str, Collection[tuple[int, int]]]) -> None:
        self._news.arcs = self._unreported(arcs)

    def add_file_tracers(self, tracers: object) -> None:
        """Those of plugins, which workers do not load."""

    def set_context(self, context: object) -> None:
        """The driver's applies."""

    def _unreported(self, data: Mapping[str, Collection[Any]]) -> list[tuple[bytes, list[Any]]]:
        found = []
        for file, items in data.items():
            reported = self._reported.setdefault(file, set())
            if new := set(items) - reported:
                reported |= new
                found.append((os.fsencode(file), list(new)))
        return found
