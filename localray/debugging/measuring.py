"""coverage.py in a worker. What is new goes to the driver ahead of each reply.

So whoever has a call's result can count on its lines, however the worker ends later. The other
side is `merging.py`.

coverage.py's public way to its data opens a database and searches the source tree, which no call
could wait for. So this takes the data from its collector, whose names are private. If a version
lacks one, the worker says so and serves its calls unmeasured.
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
        _apologize("it lacks coverage.py.")
        return None
    root, options = json.loads(settings)
    here = system.working_directory()
    try:
        with suppress(OSError):  # On another host.
            os.chdir(root)  # What relative paths and patterns start from.
        measurer = coverage.Coverage(data_file=None, config_file=False)
        for name, value in options.items():
            if value:  # This host's version may lack an option that the driver leaves unset.
                measurer.set_option(name, value)
        measurer.set_option("run:disable_warnings", ["already-imported"])
        measurer.start()
        return Measurement(measurer._collector)
    except Exception as error:
        _apologize(f"coverage.py {coverage.__version__} raised {error!r}")
        if current := coverage.Coverage.current():
            current.stop()
        return None
    finally:
        os.chdir(here)


def _apologize(reason: str) -> None:
    print(f"This worker's lines are not counted: {reason}", file=sys.stderr)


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
        if not (client := self._client) or client.control.failure:
            return
        with self._lock:
            news = self._news = Covered([], [])
            try:
                size = sum(map(len, list(self._collector.data.values())))
                if size != self._size:
                    self._size = size
                    self._collector.flush_data()
            except Exception as error:  # The reply that waits behind this report must still go.
                self._client = None
                _apologize(f"coverage.py raised {error!r}")
            if news.lines or news.arcs:
                client.control.ask_briefly(news, _PATIENCE)

    def _answer(self, client: Client, request: ReportCoverage) -> None:
        try:
            self.report()
        finally:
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
