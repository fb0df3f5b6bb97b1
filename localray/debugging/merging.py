"""Adds what workers have run to the data of the coverage.py that measures the driver."""

from __future__ import annotations

import json
import os
import warnings
from functools import partial
from typing import Any

from coverage import Coverage, __version__, files
from coverage.exceptions import ConfigError

from localray.client.client import Client
from localray.core.background import Background
from localray.protocol.messages import Covered

_OPTIONS = ("branch", "cover_pylib", "include", "omit", "source", "source_dirs", "source_pkgs")
_CLOSE_TIMEOUT = 10


class Merger:
    def __init__(self, measurer: Coverage) -> None:
        self._measurer: Any = measurer
        self._thread = Background("coverage")

    def settings(self) -> str:
        """What a worker needs in order to measure the same, or "" if it should not measure."""
        try:
            # coverage.py promises none of these names.
            root, *_ = files.relative_directory(), files.relative_filename, self._measurer._data
        except AttributeError as error:
            message = f"Workers' lines are not counted with coverage.py {__version__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return ""
        options = {}
        for name in _OPTIONS:
            try:
                options[f"run:{name}"] = self._measurer.get_option(f"run:{name}")
            except ConfigError:  # Before 7.8, this is no CoverageException.
                continue  # The option came with a later version.
        return json.dumps([root, options], default=os.fspath)

    def serve(self, client: Client) -> None:
        client.control.handle(
            Covered, lambda covered: self._thread.submit(self._add, client, covered)
        )
        client.after_close.append(partial(self._thread.close, _CLOSE_TIMEOUT))

    def _add(self, client: Client, covered: Covered) -> None:
        try:
            data = self._measurer._data  # get_data() would flush what other threads are adding.
            if covered.arcs:
                data.add_arcs({self._name(file): arcs for file, arcs in covered.arcs})
            if covered.lines:
                data.add_lines({self._name(file): lines for file, lines in covered.lines})
        except Exception as error:
            notice = f"Some lines that a worker ran are not counted: {error}"
            client.reactor.call_soon(client.console.notify, notice)
        finally:
            client.reactor.call_soon(client.control.reply, covered, None)

    def _name(self, file: bytes) -> str:
        name, is_relative = os.fsdecode(file), self._measurer.get_option("run:relative_files")
        return files.relative_filename(name) if is_relative else name
