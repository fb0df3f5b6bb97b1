"""The engines under comparison."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

SYSTEM_PROGRAMS = {"wrk"}  # A workload needs these as it needs a library, but pip has none of them.


@dataclass(frozen=True)
class Engine:
    name: str
    label: str
    library: str  # What its users import.
    api: str  # The module that workloads get as `ray`.
    init_options: Mapping[str, object] = field(default_factory=dict)
    python: str = sys.executable

    def on(self, python: str) -> Engine:
        # Following the symbolic link, as resolve() does, would leave the venv.
        return replace(self, python=os.path.abspath(python))

    def is_installed(self) -> bool:
        return self.can_import(self.library)

    def can_import(self, library: str) -> bool:
        return has_library(self.python, library)


@cache
def has_library(python: str, library: str) -> bool:
    """A name with a hyphen is that of a package which holds only a program."""
    if library in SYSTEM_PROGRAMS:
        return bool(shutil.which(library))
    search = f"import importlib.util as u; raise SystemExit(not u.find_spec({library!r}))"
    if "-" in library:
        search = f"import importlib.metadata as m; m.version({library!r})"
    return subprocess.run([python, "-c", search], cwd=ROOT, capture_output=True).returncode == 0


# Settings are the defaults, except that no engine joins a running cluster or serves a dashboard.
ENGINES = {
    engine.name: engine
    for engine in (
        Engine("localray", "localray", "localray", "localray", {"address": "local"}),
        Engine("ray", "Ray", "ray", "ray", {"address": "local", "include_dashboard": False}),
        Engine("pool", "Pool", "multiprocessing.pool", "benchmarks.adapters.pool"),
        Engine("dask", "Dask", "distributed", "benchmarks.adapters.dask"),
    )
}
