"""What an engine costs before it does any work. These probes watch it from outside, in order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from benchmarks.workload import workload

if TYPE_CHECKING:
    from benchmarks.session import Session


@workload("`import`", "ms", probe=True)
def import_time(session: Session) -> float:
    source = (
        "from time import perf_counter; start = perf_counter()\n"
        f"import {session.engine.library}\n"
        "print(perf_counter() - start)"
    )
    session.run_python(source)  # Warms the file cache and writes the bytecode.
    return 1000 * float(session.run_python(source))


@workload("`init()` to first result", "ms", probe=True)
def init_time(session: Session) -> float:
    return 1000 * session.start().init_seconds


@workload("Idle memory of all processes (PSS)", "MB", probe=True)
def idle_memory(session: Session) -> float:
    return session.idle_processes().pss() / 1e6


@workload("Idle CPU of all processes", "% of a core", probe=True)
def idle_cpu(session: Session) -> float:
    return 100 * session.idle_processes().cpu_load(seconds=2 * session.scale)
