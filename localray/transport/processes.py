"""Starting interpreters, and ending whole sessions of processes."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, NoReturn

from localray.core import shortages, system

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PATH_VARIABLE = "LOCALRAY_IMPORT_PATH"
_BOOT = (
    "import gc, os, sys; gc.disable(); "
    f"sys.path[:] = os.environ.pop('{_PATH_VARIABLE}').split(os.pathsep); "
    "import localray.bootstrap as b; b.main()"
)


def interpreter(role: str, *descriptors: int) -> tuple[list[str], dict[str, str]]:
    """The command and environment of a new process that finds the modules which this one does."""
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # -u also unbuffers C's streams, so native output is not lost when a worker is killed.
    command = [sys.executable, "-u", "-c", _BOOT, role, *map(str, descriptors)]
    path = os.pathsep.join([*system.import_path(), package_root])
    return command, {**os.environ, _PATH_VARIABLE: path}


def fork(child: Callable[[], object]) -> int:
    """Run `child` in a new process, which never returns into the caller's code."""
    if pid := os.fork():
        return pid
    run_and_exit(child)


def run_and_exit(function: Callable[[], object]) -> NoReturn:
    status = 1
    try:
        function()
        status = 0
    except BaseException as error:
        sys.excepthook(*sys.exc_info())
        if cause := shortages.cause(error):
            print(f"{cause}.", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


class _LossyFile(io.FileIO):
    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError:
            return memoryview(data).nbytes


def make_stderr_lossy() -> None:
    """Our stderr is a log. If its disk is full, reporting one fault must not raise another."""
    raw = _LossyFile(2, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def ancestors(pid: int) -> Iterator[int]:
    """The pids of a process's parent and so on, up to the first that this user may not inspect."""
    import psutil

    try:
        while pid := psutil.Process(pid).ppid():
            yield pid
    except psutil.Error:  # It has ended, or /proc is mounted with hidepid.
        return


def reap() -> Iterator[tuple[int, int]]:
    """The pid and status of each child that has ended."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended
    except ChildProcessError:
        return


def kill(pid: int) -> None:
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return


def kill_session(session: int, *, spare_self: bool = False) -> None:
    """Kill all that is in a node's session, this process last if it is one of them.

    Parents go first. A worker that saw its child die would report that as its task's own failure.
    """
    killed = {os.getpid()}
    while found := set(system.session_members(session)) - killed:  # Some may have just forked.
        for pid in _parents_first(found):
            kill(pid)
        killed |= found
    if os.getsid(0) == session and not spare_self:
        kill(os.getpid())


def _parents_first(pids: set[int]) -> Iterable[int]:
    parents = {pid: {system.parent_of(pid)} & pids for pid in pids}
    return TopologicalSorter(parents).static_order()


def describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with exit code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
