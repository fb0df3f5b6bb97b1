"""Ends what dead workers had started. A process that began its own session is spared."""

import os
from collections.abc import Collection

from localray.core import system
from localray.transport import processes

WORKER_MARK = "LOCALRAY_WORKER"  # Inherited by what a worker starts.


def kill_orphans(living: Collection[str], known_pids: Collection[int]) -> None:
    """Called by the daemon, with the marks of the living workers."""
    daemon = os.getpid()
    for pid in set(system.session_members(daemon)) - {daemon, *known_pids}:
        if not _is_wanted(pid, living):
            processes.kill(pid)


def _is_wanted(pid: int, living: Collection[str]) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        if any(ancestor.pid == os.getpid() for ancestor in process.parents()):
            return True
        return process.environ().get(WORKER_MARK) in living  # One that it put in the background.
    except psutil.Error:
        return False
