"""Kills the processes that dead workers had started, except those in a session of their own."""

import os
from collections.abc import Collection

from localray.core import system
from localray.transport import processes

WORKER_MARK = "LOCALRAY_WORKER"  # Each process that a worker starts inherits this variable.


def kill_orphans(living: Collection[str], known_pids: Collection[int]) -> None:
    """Only the daemon may call this. `living` has the WORKER_MARK of each living worker."""
    daemon = os.getpid()
    for pid in set(system.session_members(daemon)) - {daemon, *known_pids}:
        if not _is_wanted(pid, living):
            processes.kill(pid)


def _is_wanted(pid: int, living: Collection[str]) -> bool:
    import psutil

    try:
        if os.getpid() in processes.ancestors(pid):
            return True
        # A process that a living worker put in the background no longer descends from the daemon.
        return psutil.Process(pid).environ().get(WORKER_MARK) in living
    except psutil.Error:
        return False
