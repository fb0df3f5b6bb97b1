"""The rows of the report.

To add one, write a function under `@workload` in one of these modules, against Ray's API. Time
only the work, and check every result outside the timing.
"""

from importlib import import_module

from benchmarks.workload import Workload

# Imported on demand, so that a worker that needs one module does not pay for all.
MODULES = ("tasks", "actors", "streams", "objects", "cluster", "footprint", "libraries", "tune")


def load_workloads() -> dict[str, Workload]:
    return {
        member.name: member
        for module in MODULES
        for member in vars(import_module(f"{__name__}.{module}")).values()
        if isinstance(member, Workload)
    }
