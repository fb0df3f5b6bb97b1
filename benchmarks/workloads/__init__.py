"""The rows of the report, in suites.

To add one, write a function under `@workload` in one of these modules, against Ray's API. Time
only the work, and check every result outside the timing.
"""

from collections.abc import Iterable
from importlib import import_module

from benchmarks.workload import Workload

# Modules are imported on demand, so that a worker that needs one does not pay for all.
SUITES = {
    "core": ("tasks", "actors", "streams", "objects", "cluster", "footprint"),
    "micro": ("micro",),
    "paths": ("arrays", "calling", "contention", "weights"),
    "programs": ("programs",),
    "scale": ("scale",),
    "hosts": ("hosts",),
    "libraries": ("libraries",),
    "jobs": ("jobs",),
    "tune": ("tune",),
    "data": ("data",),
    "train": ("train",),
    "serve": ("serve",),
}


def load_workloads(suites: Iterable[str] = SUITES) -> dict[str, Workload]:
    return {
        member.name: member
        for suite in suites
        for module in SUITES[suite]
        for member in vars(import_module(f"{__name__}.{module}")).values()
        if isinstance(member, Workload)
    }
